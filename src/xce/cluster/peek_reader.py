"""`python -m xce.cluster.peek_reader FOLDER`: copies one job's output to the socket that is its standard input."""

import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import msgpack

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


def _copy(channel: wire.Channel, folder: Path) -> tuple[bytes, bytes]:
    """Become the job's owner and copy its output. Return the last frame to send."""
    job, stream, last = msgpack.decode(channel.receive()[1], type=tuple[Job, Literal["stdout", "stderr"], int])
    try:
        account_of(job.spec.request.user, allow_root=True).become()
    except CannotStart as failure:
        return wire.ERROR, str(failure).encode()
    path = peek_path(folder, job, stream)
    if path is None:
        return wire.ERROR, f"The job's {stream} does not go to a file of its own".encode()
    wanted = b"%d %s" % (last, path)
    return streams.peek(channel, wanted, lambda _, data: channel.socket.sendall(wire.frame(wire.OUT, data)))


def main() -> None:
    channel = _Inherited("")
    with suppress(wire.ClientError, ConnectionError):
        channel.send(*_copy(channel, Path(sys.argv[1])))


if __name__ == "__main__":
    main()
