"""A job's output, by bpeek's own conversation: so it is read where, and as whom, bpeek reads it."""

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
_REFUSALS = {
    "is not found": "NoSuchJob",
    "User permission denied": "NotPermitted",
    "Not yet started": "WrongState",
    "Job ended before it started": "WrongState",
    "ended before it started again": "WrongState",
}


def read_output(link: Connection, label: str, last: int | None = None) -> dict[str, bytes]:
    """By stream. There is no "stderr" where it joins the output."""
    words = [word.encode() for word in (*(() if last is None else ("-c", str(last))), label)]
    call = [wire.VERSION, b"bpeek", submission_key().encode(), b"/", b"0", b"00", b"%d" % len(words), *words]
    streams: dict[str, bytearray] = {}
    try:
        with closing(link.connect()) as channel:
            channel.send(wire.CALL, b"\0".join(call))
            for data in _printed(channel):
                if _HEADINGS.get(data) not in (None, *streams):
                    current = streams[_HEADINGS[data]] = bytearray()
                else:
                    current += data
    except ClientError as error:
        raise (Unreachable if isinstance(error, ConnectionLost) else XceError)(str(error)) from None
    return {name: bytes(data) for name, data in streams.items()}


def _printed(channel: Channel) -> Iterator[bytes]:
    complaint = ""
    while True:
        kind, payload = channel.receive()
        if kind == wire.OUT:
            yield payload
        elif kind == wire.PEEK:
            yield from _read_here(channel, payload)
        elif kind == wire.ERR:
            complaint += payload.decode(errors="replace").rstrip("\n")
        elif int(payload):
            raise error_from(
                [next((name for end, name in _REFUSALS.items() if complaint.endswith(end)), ""), complaint]
            )
        else:
            return


def _read_here(channel: Channel, wanted: bytes) -> list[bytes]:
    pieces: list[bytes] = []
    channel.send(*peek(channel, wanted, lambda _, data: pieces.append(data)))
    return pieces


def read_results(link: Connection, job: int) -> list[SweepItem]:
    """The cluster tells only of the items that printed or failed."""
    told: dict[int, SweepItem] = {}
    for update in sweeps.follow(link, job):
        progress = update.progress
        if update.was_released:
            raise WrongState(f"Job <{job}>: The sweep's output has been delivered before, and is gone")
        if progress.state in FINISHED and (left := progress.items - progress.done - progress.failed):
            raise WrongState(f"Job <{job}>: The sweep ended with {left:,} items to go. {progress.why}".strip())
        for number, *streams, _ in update.printed:
            stdout, stderr = (data.decode(errors="replace") for data in streams)
            told[number] = replace(told.get(number) or SweepItem(number), stdout=stdout, stderr=stderr)
        for failure in update.failures:
            known = told.get(failure.number) or SweepItem(
                failure.number, stderr=failure.stderr.decode(errors="replace")
            )
            told[failure.number] = replace(known, ok=False, exit_code=failure.exit_code)
    return [told.get(number) or SweepItem(number) for number in range(1, progress.items + 1)]
