"""The messages between a node and the leader.

Envelopes travel directly over NATS, which may lose them. The other messages travel in a `ReliableChannel`, inside
`Packet` envelopes. Only add to `Connect` and `ConnectRefused`: they tell an outdated node what is wrong.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, msgpack

from xce.config.schema import Host
from xce.model.orders import AttemptId, Ended, Order, Running
from xce.protocol.elims import ElimReport, ElimSettings
from xce.protocol.launcher import Acknowledge, Environment, RemoteUsage, Script, Settings, StartTask
from xce.util.version import __version__

PROTOCOL = 1
LEVEL = 1
"""What this release can decode and do. A node of 0.1.0 states none, and so has level 0.

Send a message, tag or enum value only to a node whose level has it: see `NodeChannel.level` and `Uplink.leader_level`.
"""
_OLD_SERIES = "0.1.0+"  # a leader of 0.1.0 refuses a node whose version does not begin with 0.1
VERSION = _OLD_SERIES + __version__


def release_of(version: str) -> str:
    """Return a node's release, given the `Connect.version` that it sent."""
    return version.removeprefix(_OLD_SERIES)


class SessionId(NamedTuple):
    """Identifies one connection between a node and a leader."""

    epoch: int  # the leader's, which is higher than that of any before it
    serial: int


class _Tagged(Struct, frozen=True):
    pass


# Envelopes


class Connect(_Tagged, frozen=True, tag="Knock"):
    """A node's request for a connection. It ends the node's previous one."""

    nonce: bytes
    protocol: int
    version: str
    machine: str = ""  # tells a restart from a second machine with the same certificate
    heartbeat: float = 5
    uptime: float = 0
    level: int = 0


class ConnectRefused(_Tagged, frozen=True, tag="Refusal"):
    """The leader's rejection of a `Connect`."""

    nonce: bytes
    why: str
    revoked: bool = False


class Packet(_Tagged, frozen=True, tag="Packet"):
    """A piece of a `ReliableChannel`'s byte stream, with a cumulative acknowledgement."""

    session: SessionId
    received: int  # the packets that the sender has had, in order
    number: int = 0  # from 1; 0 if it only acknowledges
    data: bytes = b""


class Heartbeat(_Tagged, frozen=True, tag="Beat"):
    """A node's periodic report of its load. It also requests a renewal of its host lease."""

    session: SessionId
    uptime: float
    time: float
    load: dict[str, float | bool] = {}
    site: dict[str, str] = {}  # what the site's script printed
    is_full: bool = False  # the disk of its folder
    standby_problem: str = ""  # why its controller cannot follow the journal
    elims: ElimReport | None = None


class HostLeaseGrant(_Tagged, frozen=True, tag="Grant"):
    """A host lease: no job of the host is rerun elsewhere for `seconds` from the `uptime` at which it asked."""

    session: SessionId
    uptime: float
    seconds: float
    usage_factor: int = 1  # a large cluster's hosts multiply the intervals between their usage messages by this


class Connected(_Tagged, frozen=True, tag="Welcome"):
    """The leader's acceptance of a `Connect`, with the first host lease."""

    nonce: bytes
    grant: HostLeaseGrant
    level: int = 0


class UnknownSession(_Tagged, frozen=True, tag="Unknown"):
    """The leader does not know this connection. With a serial of 0 it is a broadcast that announces a new leader."""

    session: SessionId
    epoch: int


# In a channel, in either direction


class OpenTunnel(_Tagged, frozen=True, tag="Open"):
    """Opens a tunnel: from a node for a local client of `user`, and from the leader to call a service of the node."""

    tunnel: int
    user: str = ""
    is_daemon: bool = False  # the user is the one who runs the node
    service: str = ""


class Data(_Tagged, frozen=True, tag="Data"):
    """Bytes for a tunnel."""

    tunnel: int
    data: bytes


class Credit(_Tagged, frozen=True, tag="Credit"):
    """Flow control: the other end may send `size` more bytes through the tunnel."""

    tunnel: int
    size: int


class CloseTunnel(_Tagged, frozen=True, tag="Shut"):
    """Closes a tunnel in both directions."""

    tunnel: int


# In a channel, in one direction


class NodeState(_Tagged, frozen=True, tag="Arrival"):
    """A connection's first message: the node's hardware, and the jobs that its launcher knows."""

    conf_dir: str
    machine: Host | None = None
    lineage: str | None = None  # None: it has no launcher
    known: list[AttemptId] = []
    problem: str = ""  # why it has none
    amended: list[AttemptId] | None = None  # those of `known` that may have been suspended or given new limits


class Reports(_Tagged, frozen=True, tag="Reports"):
    """Usage and results from the node's launcher."""

    reports: list[Running | Ended]


class NodeStopping(_Tagged, frozen=True, tag="Leaving"):
    """The node's daemon is stopping. Its jobs keep running."""


class Setup(_Tagged, frozen=True, tag="Setup"):
    """The launcher's settings, and the configuration files for the node to write."""

    settings: Settings
    conf_files: dict[str, str]
    elims: ElimSettings | None = None
    plan: bytes = b""  # plan.json, once the servers have changed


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
