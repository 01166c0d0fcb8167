"""The event tables: every change of a job's state (transitions), and slot use and pending jobs over time (levels).

Both are derived only from the committed changes, so all replicas of a journal agree on them.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import msgpack

from xce.journal import schema
from xce.model.changes import Changes, Transition, UtilisationSample

KEPT_TRANSITIONS = 1_000_000
KEPT_SECONDS = 32 * 86400
STEP = 10  # seconds; of the levels within one step, only the last is kept, with the sums up to it

_ROW = 1000  # transitions
_decode = msgpack.Decoder(list[Transition]).decode


class Sums(NamedTuple):
    """Slot use and pending jobs, integrated over time since the journal was created."""

    slot_seconds: float
    waiting_seconds: float


def write(database: sqlite3.Connection, changes: Changes) -> None:
    if changes.transitions:
        _append(database, changes.transitions)
    if changes.level:
        _record_level(database, changes.level)


def _append(database: sqlite3.Connection, transitions: Sequence[Transition]) -> None:
    before = last = latest(database)
    for start in range(0, len(transitions), _ROW):
        row = transitions[start : start + _ROW]
        last += len(row)
        schema.write(database, "transitions", [(last, msgpack.encode(row))])
    if before // _ROW != last // _ROW:
        database.execute("DELETE FROM transitions WHERE last < ?", (last - KEPT_TRANSITIONS,))


def latest(database: sqlite3.Connection) -> int:
    """The number of the latest transition. They are numbered from 1, without gaps."""
    return int(database.execute("SELECT max(last) FROM transitions").fetchone()[0] or 0)


def transitions(database: sqlite3.Connection, first: int, count: int) -> list[tuple[int, Transition]]:
    """Up to `count` numbered transitions from `first` on, or from the oldest that is still kept."""
    found: list[tuple[int, Transition]] = []
    for last, stored in schema.stream(database, "transitions", "WHERE last >= ? ORDER BY last", first):
        batch = _decode(stored)
        found += [each for each in enumerate(batch, last - len(batch) + 1) if each[0] >= first]
        if len(found) >= count:
            break
    return found[:count]


def check_ends(database: sqlite3.Connection) -> None:
    """Verify the checksums of the last rows, on which the next commit builds."""
    schema.first(database, "transitions", "ORDER BY last DESC")
    schema.first(database, "levels", "ORDER BY step DESC")


def _record_level(database: sqlite3.Connection, level: UtilisationSample) -> None:
    row = schema.first(database, "levels", "ORDER BY step DESC")
    if row and tuple(row[2:4]) == (level.slots, level.waiting):
        return
    time = max(level.time, row[1]) if row else level.time  # the clock may have been set back
    step = int(time // STEP)
    schema.write(database, "levels", [(step, float(time), level.slots, level.waiting, *_sums(row, time))])
    if row and row[0] != step:  # keep the newest expired row, which gives the period's starting level
        old = "SELECT max(step) FROM levels WHERE step < ?"
        database.execute(f"DELETE FROM levels WHERE step < ({old})", (step - KEPT_SECONDS // STEP,))


def sums(database: sqlite3.Connection, moments: Sequence[float]) -> Iterator[Sums]:
    """The sums at each moment. They are exact at multiples of STEP, and after the latest commit."""
    for moment in moments:
        clauses = "WHERE step <= ? AND time <= ? ORDER BY step DESC"
        yield _sums(schema.first(database, "levels", clauses, int(moment // STEP), moment), moment)


def _sums(row: schema.Row | None, moment: float) -> Sums:
    if row is None:
        return Sums(0.0, 0.0)
    _, time, slots, waiting, slot_seconds, waiting_seconds = row
    return Sums(slot_seconds + slots * (moment - time), waiting_seconds + waiting * (moment - time))
