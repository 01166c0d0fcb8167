"""The audit log's table. It is created with its first row, so a journal of any release has the same format."""

import sqlite3
from collections.abc import Iterator, Sequence

from msgspec import msgpack

from xce.journal import schema
from xce.model.audit import KEPT_EVENTS, AuditEvent

_PAGE = 256
# `number` orders all events, and `ordinal` counts those of one kind.
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS audit (
        number INTEGER PRIMARY KEY, kind TEXT NOT NULL, ordinal INTEGER NOT NULL, event BLOB NOT NULL,
        checksum INTEGER NOT NULL
    )""",
    "CREATE INDEX IF NOT EXISTS audit_kind ON audit (kind, ordinal)",
)
_decode = msgpack.Decoder(AuditEvent).decode


def append(database: sqlite3.Connection, events: Sequence[AuditEvent]) -> None:
    """Add events, and delete the oldest of their kinds beyond `KEPT_EVENTS`."""
    for statement in _SCHEMA:
        database.execute(statement)
    latest = database.execute("SELECT max(number) FROM audit").fetchone()[0] or 0
    ordinals = {
        kind: database.execute("SELECT max(ordinal) FROM audit WHERE kind = ?", (kind,)).fetchone()[0] or 0
        for kind in {event.kind for event in events}
    }
    rows = []
    for number, event in enumerate(events, latest + 1):
        ordinals[event.kind] += 1
        rows.append((number, event.kind, ordinals[event.kind], msgpack.encode(event)))
    schema.write(database, "audit", rows)
    expired = [(kind, ordinal - KEPT_EVENTS) for kind, ordinal in ordinals.items()]
    database.executemany("DELETE FROM audit WHERE kind = ? AND ordinal <= ?", expired)


def events(database: sqlite3.Connection) -> Iterator[AuditEvent]:
    """Yield the events, oldest first. They are read a page at a time, so commits may happen between two of them."""
    if not schema.has_table(database, "audit"):
        return
    after = 0
    while page := schema.read(database, "audit", f"WHERE number > ? ORDER BY number LIMIT {_PAGE}", after):
        yield from (_decode(row[-1]) for row in page)
        after = page[-1][0]
