"""What a node and the leader say to each other.

Envelopes travel over NATS, which may lose any of them. `Packet`s carry a session's `Link`, which loses nothing.
Keep `Connect` and `ConnectRefused` as they are in every version: they tell an outdated node what is wrong.
"""

import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, msgpack

from xce.config.schema import Host
from xce.model.orders import AttemptId, Ended, Order, Running
from xce.protocol.launcher import Acknowledge, Environment, RemoteUsage, Script, Settings, StartTask

PROTOCOL = 1
VERSION = version("xce")


class SessionId(NamedTuple):
    epoch: int  # the leader's, which is higher than that of any before it
    serial: int


class _Tagged(Struct, frozen=True):
    pass


# Envelopes


class Connect(_Tagged, frozen=True, tag="Knock"):
    """Asks for a session, and ends the node's last one."""

    nonce: bytes
    protocol: int
    version: str
    machine: str = ""  # tells a restart from a second machine with the same certificate
    heartbeat: float = 5
    uptime: float = 0


class ConnectRefused(_Tagged, frozen=True, tag="Refusal"):
    nonce: bytes
    why: str
    revoked: bool = False


class Packet(_Tagged, frozen=True, tag="Packet"):
    session: SessionId
    received: int  # the packets that the sender has had, in order
    number: int = 0  # from 1; 0 if it only acknowledges
    data: bytes = b""


class Heartbeat(_Tagged, frozen=True, tag="Beat"):
    session: SessionId
    uptime: float
    time: float
    load: dict[str, float | bool] = {}
    site: dict[str, str] = {}  # what the site's script printed
    is_full: bool = False  # the disk of its folder
    standby_problem: str = ""  # why its controller cannot follow the journal


class HostLeaseGrant(_Tagged, frozen=True, tag="Grant"):
    """No job of this host will be given to another for `seconds` from the `uptime` at which it asked."""

    session: SessionId
    uptime: float
    seconds: float


class Connected(_Tagged, frozen=True, tag="Welcome"):
    nonce: bytes
    grant: HostLeaseGrant


class UnknownSession(_Tagged, frozen=True, tag="Unknown"):
    """The leader has no such session. With a serial of 0 it goes to every node, and tells of a new leader."""

    session: SessionId
    epoch: int


# Through a link, either way


class OpenTunnel(_Tagged, frozen=True, tag="Open"):
    """From a node, a local connection of `user`. From the leader, a call of one of the node's services."""

    tunnel: int
    user: str = ""
    is_daemon: bool = False  # the user is the one who runs the node
    service: str = ""


class Data(_Tagged, frozen=True, tag="Data"):
    tunnel: int
    data: bytes


class Credit(_Tagged, frozen=True, tag="Credit"):
    tunnel: int
    size: int


class CloseTunnel(_Tagged, frozen=True, tag="Shut"):
    tunnel: int


# Through a link, one way


class NodeState(_Tagged, frozen=True, tag="Arrival"):
    """A session's first message: what the node is, and what its launcher holds."""

    conf_dir: str
    machine: Host | None = None
    lineage: str | None = None  # None: it has no launcher
    known: list[AttemptId] = []
    problem: str = ""  # why it has none


class Reports(_Tagged, frozen=True, tag="Reports"):
    reports: list[Running | Ended]


class NodeStopping(_Tagged, frozen=True, tag="Leaving"):
    """The node's daemon is being stopped. Its jobs run on."""


class Setup(_Tagged, frozen=True, tag="Setup"):
    settings: Settings
    conf_files: dict[str, str]


UpEnvelope = Connect | Packet | Heartbeat
DownEnvelope = ConnectRefused | Connected | Packet | HostLeaseGrant | UnknownSession
Tunnelled = OpenTunnel | Data | Credit | CloseTunnel
Up = NodeState | Reports | NodeStopping | Tunnelled
Down = Setup | Environment | Script | Order | StartTask | RemoteUsage | Acknowledge | Tunnelled


def _decoder(kind: Any) -> Callable[[bytes | bytearray], Any]:
    return msgpack.Decoder(kind, dec_hook=lambda _, path: Path(os.fsdecode(path))).decode


decode_up_envelope: Callable[[bytes], UpEnvelope] = _decoder(UpEnvelope)
decode_down_envelope: Callable[[bytes], DownEnvelope] = _decoder(DownEnvelope)
decode_up: Callable[[bytearray], Up] = _decoder(Up)
decode_down: Callable[[bytearray], Down] = _decoder(Down)
