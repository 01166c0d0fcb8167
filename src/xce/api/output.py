"""A job's output, by bpeek's own conversation: so it is read where, and as whom, bpeek reads it."""

from collections.abc import Iterator
from contextlib import closing

from xce.api.link import Link, Unreachable, error_from
from xce.client import wire
from xce.client.command import submission_key
from xce.client.streams import peek
from xce.client.wire import Channel, ClientError, ConnectionLost
from xce.model.errors import XceError

_HEADINGS = {b"<< output from stdout >>\n": "stdout", b"\n<< output from stderr >>\n": "stderr"}
_REFUSALS = {
    "is not found": "NoSuchJob",
    "User permission denied": "NotPermitted",
    "Not yet started": "WrongState",
    "Job ended before it started": "WrongState",
}


def read_output(link: Link, label: str, last: int | None = None) -> dict[str, bytes]:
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
