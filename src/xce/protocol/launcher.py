"""The messages between the daemon, the launcher and its shepherds, and the channel that carries them.

A launcher may outlive an upgrade of its daemon, so add fields with defaults, and never rename a field or a tag.
"""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import Raw, Struct, msgpack

from xce.model.job import Usage
from xce.model.orders import AttemptId, Ended, Recall, Resume, Running, SetLimits, Signal, Suspend, Terminate

T = TypeVar("T")

# Raise it in each release that changes how jobs are run: a daemon replaces a launcher with a lower one.
PROTOCOL = 2


class Settings(Struct, frozen=True, tag="Settings"):
    """The configuration for every job that starts from now on."""

    cluster: str = "xce"
    kill_grace: float = 10
    job_report: bool = True
    environment: dict[bytes, bytes] = {}
    daemon_socket: Path = Path()
    lease: Path | None = None  # the host lease's file, in a shared cluster: see `xce.worker.host_lease`
    root_jobs: bool = True
    keep_output: float | None = None  # seconds; enforced by the host's daemon
    host: str = ""  # this host's name in a shared cluster; empty in a private one, where all hosts are this machine
    job_shell: str | None = None  # None: bash in its sh mode, else /bin/sh
    strict_lsf: bool = False
    confine_jobs: bool = False
    gpu_devices: dict[str, tuple[tuple[int, int], ...]] = {}  # each GPU's major and minor numbers, for confine_jobs
    commands: tuple[str, ...] = ()  # bsub and the rest, which a container gets too
    result_window: float = 0  # seconds after a job's start for which its result may wait for others
    min_new_jobs: int = 1  # a result waits only while so many jobs run that are within that window


class Environment(Struct, frozen=True, tag="Environment"):
    """The environment for every later `Start` on the channel, so that an array sends it once."""

    entries: bytes = b""


class Script(Struct, frozen=True, tag="Script"):
    """The script for every later `Start` on the channel."""

    text: bytes | None = None


class Start(Struct, frozen=True, tag="Start"):
    """Start a job. The launcher passes it on to a shepherd."""

    attempt: AttemptId
    job: Raw  # only its shepherd decodes it


class StartTask(Struct, frozen=True, tag="Summon"):
    """Tells a shepherd that a blaunch waits at the daemon. The shepherd connects there, and presents the ticket."""

    attempt: AttemptId
    host: str
    task: bytes  # stays the same when the blaunch reconnects
    ticket: bytes


class RemoteUsage(Struct, frozen=True, tag="Elsewhere"):
    """The job's usage on its other hosts."""

    attempt: AttemptId
    usage: Usage


class Acknowledge(Struct, frozen=True, tag="Acknowledge"):
    """These results are in the journal, so the launcher may forget them."""

    attempts: list[AttemptId]


class Close(Struct, frozen=True, tag="Close"):
    """To the launcher: exit once no job runs. To an idle shepherd: exit. From a shepherd: send no more jobs."""


class Hello(Struct, frozen=True, tag="Hello"):
    """The launcher's greeting. `LauncherClient` describes `lineage` and `known`."""

    pid: int
    tracking: str
    lineage: str
    known: list[AttemptId]
    protocol: int = 1


Control = Terminate | Signal | Suspend | Resume | SetLimits | Recall | StartTask | RemoteUsage
Downward = Settings | Environment | Script | Start | Control | Acknowledge | Close
Upward = Hello | Running | Ended | Close

encode = msgpack.Encoder(enc_hook=os.fsencode).encode  # paths are the only values that msgpack lacks
decode_downward: Callable[[bytearray], Downward] = msgpack.Decoder(
    Downward, dec_hook=lambda _, path: Path(os.fsdecode(path))
).decode
decode_upward: Callable[[bytearray], Upward] = msgpack.Decoder(Upward).decode


def frame(message: object) -> bytes:
    """Encode a message, with its length in front."""
    body = encode(message)
    return len(body).to_bytes(4) + body


def take_frames(buffer: bytearray) -> list[bytearray]:
    """Remove the complete frames from the front of `buffer`, and return their bodies."""
    bodies = []
    start = 0
    while (end := start + 4 + int.from_bytes(buffer[start : start + 4])) <= len(buffer):
        bodies.append(buffer[start + 4 : end])
        start = end
    del buffer[:start]
    return bodies


class Channel(Generic[T]):
    """Length-prefixed messages over a non-blocking stream socket. The caller polls `fd`."""

    def __init__(self, sock: socket.socket, decode: Callable[[bytearray], T]) -> None:
        sock.setblocking(False)
        self.socket = sock
        self.fd = sock.fileno()
        self.unsent = bytearray()
        self._unread = bytearray()
        self._decode = decode
        self._context: tuple[Environment, Script] = (Environment(), Script())

    def put(self, message: object) -> None:
        self.unsent += frame(message)

    def put_start(self, start: Start, environment: Environment, script: Script) -> None:
        if environment != self._context[0]:
            self.put(environment)
        if script != self._context[1]:
            self.put(script)
        self._context = (environment, script)
        self.put(start)

    def flush(self) -> bool:
        """Send as much as the socket accepts, and return whether all was sent. `receive` detects a closed peer."""
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()
        return not self.unsent

    def receive(self) -> list[T] | None:
        """Return the complete messages that have arrived, or None if the peer has closed."""
        try:
            data = self.socket.recv(2**16)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        if not data:
            return None
        self._unread += data
        return [self._decode(body) for body in take_frames(self._unread)]
