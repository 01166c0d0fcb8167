"""Handler of the `events` request: the stream of job state changes.

A cursor is an event's number and a checksum of the event, so a cursor from another journal is detected.
"""

import asyncio
import re
import zlib
from contextlib import suppress

from msgspec import msgpack

from xce.journal import Journal
from xce.model.changes import Transition
from xce.model.errors import StaleCursor, XceError
from xce.model.selection import JobRef
from xce.protocol import requests
from xce.protocol.views import Event
from xce.server.engine import ANY_JOB
from xce.server.pacing import LONGEST_POLL
from xce.server.rpc.context import Context

PAGE = 2000
BEGINNING = "0"  # the cursor before a journal's first event


async def events(context: Context, request: requests.Events) -> object:
    engine = context.service.engine
    after, user = request.after, request.user
    found: list[tuple[int, Transition]] = []
    if after is None:
        latest = engine.journal.transitions(engine.journal.latest_transition(), 1)
        after = _cursor(*latest[0]) if latest else BEGINNING
    else:
        with engine.watching([ANY_JOB]) as changed, suppress(TimeoutError):
            while not (found := _read_after(engine.journal, after)):
                async with asyncio.timeout(min(request.seconds, LONGEST_POLL)):
                    await changed.wait()
                changed.clear()
    await context.commit()  # a shared cluster's leader can read what is not yet durable
    chosen = [_event(number, each) for number, each in found if user in (None, each.user)]
    return {"events": chosen, "after": _cursor(*found[-1]) if found else after, "more": len(found) >= PAGE - 1}


def _read_after(journal: Journal, cursor: str) -> list[tuple[int, Transition]]:
    match = re.fullmatch(r"0|([1-9][0-9]{0,17})-[0-9a-f]{8}", cursor)
    if not match:
        raise XceError(f"{cursor[:40]!a} is not a cursor")
    number = int(match[1] or 0)
    found = journal.transitions(number or 1, PAGE)
    if found and found[0][0] > (number or 1):
        raise StaleCursor(f"The events after cursor {cursor} are no longer kept")
    if number and not (found and _cursor(*found[0]) == cursor):
        raise StaleCursor(
            f"Cursor {cursor} belongs to another cluster, or this one was restored from an earlier backup"
        )
    return found[1:] if number else found


def _cursor(number: int, transition: Transition) -> str:
    return f"{number}-{zlib.crc32(msgpack.encode((transition.time, transition.id))):08x}"


def _event(number: int, each: Transition) -> Event:
    return Event(
        cursor=_cursor(number, each),
        time=each.time,
        id=each.id,
        label=str(JobRef(each.id, each.indices)),
        user=each.user,
        state=each.state.value,
        exit_code=each.exit_code,
    )
