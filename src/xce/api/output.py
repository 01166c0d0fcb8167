"""Reads the output of jobs and sweeps. A job's is read by running bpeek, so the same permissions apply."""

from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from xce.api import sweeps
from xce.api.connection import Connection, Unreachable, error_from
from xce.client import wire
from xce.client.command import submission_key
from xce.client.streams import peek
from xce.client.wire import Channel, ClientError, ConnectionLost
from xce.model.errors import WrongState, XceError
from xce.model.job import FINISHED
from xce.protocol.views import SweepItem

_HEADINGS = {b"<< output from stdout >>\n": "stdout", b"\n<< output from stderr >>\n": "stderr"}
_ERROR_CLASSES = {
    "is not found": "NoSuchJob",
    "User permission denied": "NotPermitted",
    "Not yet started": "WrongState",
    "Job ended before it started": "WrongState",
    "ended before it started again": "WrongState",
}


def read_output(connection: Connection, label: str, last: int | None = None) -> dict[str, bytes]:
    """A job's output, by stream. "stderr" is missing if it has no file of its own."""
    words = [word.encode() for word in (*(() if last is None else ("-c", str(last))), label)]
    call = [wire.VERSION, b"bpeek", submission_key().encode(), b"/", b"0", b"00", b"%d" % len(words), *words]
    streams: dict[str, bytearray] = {}
    try:
        with closing(connection.connect()) as channel:
            channel.send(wire.CALL, b"\0".join(call))
            for data in _receive_output(channel):
                if _HEADINGS.get(data) not in (None, *streams):
                    current = streams[_HEADINGS[data]] = bytearray()
                else:
                    current += data
    except ClientError as error:
        raise (Unreachable if isinstance(error, ConnectionLost) else XceError)(str(error)) from None
    return {name: bytes(data) for name, data in streams.items()}


def _receive_output(channel: Channel) -> Iterator[bytes]:
    error_text = ""
    while True:
        kind, payload = channel.receive()
        if kind == wire.OUT:
            yield payload
        elif kind == wire.PEEK:
            yield from _read_local_file(channel, payload)
        elif kind == wire.ERR:
            error_text += payload.decode(errors="replace").rstrip("\n")
        elif int(payload):
            raise error_from(
                [next((name for end, name in _ERROR_CLASSES.items() if error_text.endswith(end)), ""), error_text]
            )
        else:
            return


def _read_local_file(channel: Channel, wanted: bytes) -> list[bytes]:
    pieces: list[bytes] = []
    channel.send(*peek(channel, wanted, lambda _, data: pieces.append(data)))
    return pieces


def read_results(connection: Connection, job: int) -> list[SweepItem]:
    """Wait for a sweep and return every item's outcome. The cluster reports only those that printed or failed."""
    reported: dict[int, SweepItem] = {}
    for update in sweeps.follow(connection, job):
        progress = update.progress
        if update.was_released:
            raise WrongState(f"Job <{job}>: The sweep's output has been delivered before, and is gone")
        if progress.state in FINISHED and (left := progress.items - progress.done - progress.failed):
            raise WrongState(f"Job <{job}>: The sweep ended with {left:,} items to go. {progress.why}".strip())
        for number, *streams, _ in update.printed:
            stdout, stderr = (data.decode(errors="replace") for data in streams)
            reported[number] = replace(reported.get(number) or SweepItem(number), stdout=stdout, stderr=stderr)
        for failure in update.failures:
            known = reported.get(failure.number) or SweepItem(
                failure.number, stderr=failure.stderr.decode(errors="replace")
            )
            reported[failure.number] = replace(known, ok=False, exit_code=failure.exit_code)
    return [reported.get(number) or SweepItem(number) for number in range(1, progress.items + 1)]
