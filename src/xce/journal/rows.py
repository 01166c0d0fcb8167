"""Each row ends with a checksum of its other columns, since SQLite notices no change within a value."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any
from zlib import crc32

from msgspec import msgpack

Row = tuple[Any, ...]

_encode = msgpack.Encoder().encode


def write(database: sqlite3.Connection, table: str, rows: Iterable[Row], existing: str = "REPLACE") -> None:
    """Values must have their columns' types: SQLite would give back 1.0 for a REAL column's 1."""
    if sealed := [(*row, crc32(_encode(row))) for row in rows]:
        database.executemany(f"INSERT OR {existing} INTO {table} VALUES ({', '.join('?' * len(sealed[0]))})", sealed)


def stream(database: sqlite3.Connection, table: str, clauses: str = "", *values: object) -> Iterator[Row]:
    """Checked, and without their checksums. Its cursor is open until it ends, so it must end before a commit."""
    for stored in database.execute(f"SELECT * FROM {table} {clauses}", values):
        row = stored[:-1]
        if crc32(_encode(row)) != stored[-1]:
            name = f"job {row[0]!a:.20}" if table in ("live", "history") else f"the row {row[0]!a:.60}"
            raise sqlite3.DatabaseError(f"{name} in the table {table} does not match its checksum")
        yield row


def read(database: sqlite3.Connection, table: str, clauses: str = "", *values: object) -> list[Row]:
    return list(stream(database, table, clauses, *values))


def first(database: sqlite3.Connection, table: str, clauses: str, *values: object) -> Row | None:
    found = read(database, table, f"{clauses} LIMIT 1", *values)
    return found[0] if found else None
