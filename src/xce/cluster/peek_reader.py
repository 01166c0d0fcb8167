"""`python -m xce.cluster.peek_reader FOLDER`: copies one job's output to the socket that is its standard input."""

import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, msgpack
from msgspec.structs import astuple

from xce.client import streams, wire
from xce.model.job import Job
from xce.worker.job_setup.failures import CannotStart
from xce.worker.os.accounts import account_of
from xce.worker.spool import peek_path


class _Inherited(wire.Channel):
    """A channel over the socket on standard input."""

    def _connect(self, path: str) -> None:
        self.socket.close()
        self.socket = socket.socket(fileno=0)
        self.socket.setblocking(True)


class _Wanted(Struct, array_like=True):
    """The leader's request."""

    job: Job
    stream: Literal["stdout", "stderr"]
    last: int
    resume_offset: int | None = None


def _copy(channel: wire.Channel, folder: Path) -> tuple[bytes, bytes]:
    """Become the job's owner and copy its output. Return the last frame to send."""
    kind, payload = channel.receive()
    job, stream, last, resume_offset = astuple(msgpack.decode(payload, type=_Wanted))

    def send(offset: int, data: bytes) -> None:
        frame = wire.frame(kind, b"%d %s" % (offset, data)) if kind == wire.OUTPUT_AT else wire.frame(wire.OUT, data)
        channel.socket.sendall(frame)

    try:
        account_of(job.spec.request.user, allow_root=True).become()
    except CannotStart as failure:
        return wire.ERROR, str(failure).encode()
    path = peek_path(folder, job, stream)
    if path is None:
        return wire.ERROR, f"The job's {stream} does not go to a file of its own".encode()
    if kind == wire.OUTPUT_AT:
        send(0, b"")  # tells the client that this host answers
    return streams.peek(channel, b"%d %s" % (last, path), send, resume_offset)


def main() -> None:
    channel = _Inherited("")
    with suppress(wire.ClientError, ConnectionError):
        channel.send(*_copy(channel, Path(sys.argv[1])))


if __name__ == "__main__":
    main()
