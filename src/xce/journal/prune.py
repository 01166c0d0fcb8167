"""The queries that prune old history. Each covers a small batch, however large the journal is."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from msgspec import msgpack

from xce.journal import schema
from xce.model.blocks import decode_job
from xce.model.changes import Expired, Transition
from xce.model.job import Job

BATCH_ROWS = 200

_HAS_JOB = "(EXISTS (SELECT 1 FROM live WHERE live.id = {0}) OR EXISTS (SELECT 1 FROM history WHERE history.id = {0}))"


def delete(database: sqlite3.Connection, expired: Expired) -> None:
    database.executemany("DELETE FROM history WHERE id = ? AND last = ?", expired.records)
    database.executemany("DELETE FROM submissions WHERE key = ?", [(key,) for key in expired.submissions])
    database.execute("DELETE FROM transitions WHERE last < ?", (expired.transitions_before,))


class PruneReader:
    """Lists what the journal holds, for pruning. Its iterators yield batches, and commits may happen between them."""

    def __init__(self, reading: Callable[[], AbstractContextManager[sqlite3.Connection]]) -> None:
        self._reading = reading

    def jobs(self) -> Iterator[list[Job]]:
        """The unfinished records, then the finished ones, both in key order."""
        for table in ("live", "history"):
            after, clauses = (0, 0), f"WHERE (id, last) > (?, ?) ORDER BY id, last LIMIT {BATCH_ROWS}"
            while True:
                with self._reading() as database:
                    jobs = [decode_job(row[-1]) for row in schema.read(database, table, clauses, *after)]
                if not jobs:
                    break
                after = jobs[-1].key
                yield jobs

    def record_keys(self, job_id: int, limit: int) -> list[tuple[int, int]]:
        return self._rows("SELECT id, last FROM history WHERE id = ? LIMIT ?", job_id, limit)

    def has_job(self, job_id: int) -> bool:
        return bool(self._rows(f"SELECT {_HAS_JOB.format('?1')}", job_id)[0][0])

    def content_keys(self) -> Iterator[list[bytes]]:
        for found in self._batches("contents", "digest", b"", "1"):
            yield [key for key, _ in found]

    def keys_of_no_job(self) -> Iterator[list[str]]:
        for found in self._batches("submissions", "key", "", _HAS_JOB.format("submissions.id")):
            yield [key for key, has_job in found if not has_job]

    def transitions_before(self, moment: float) -> Iterator[int]:
        """Yield increasing transition numbers, up to which every stored row is older than `moment`."""
        last = 0
        step = BATCH_ROWS
        while step:
            with self._reading() as database:
                row = schema.first(database, "transitions", "WHERE last >= ? ORDER BY last", last + step)
                is_old = row and msgpack.decode(row[1], type=list[Transition])[-1].time < moment
            if row and is_old:
                yield (last := row[0])
            else:
                step //= 2

    def _batches(self, table: str, key: str, after: object, wanted: str) -> Iterator[list[Any]]:
        query = f"SELECT {key}, {wanted} FROM {table} WHERE {key} > ? ORDER BY {key} LIMIT {BATCH_ROWS}"
        while found := self._rows(query, after):
            yield found
            after = found[-1][0]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._reading() as database:
            return database.execute(query, values).fetchall()
