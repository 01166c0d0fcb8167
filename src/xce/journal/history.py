"""Queries on finished jobs. They read a page at a time, so that no cursor is open while the caller commits."""

import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import msgpack

from xce.journal import rows
from xce.model.job import FINISHED, Job
from xce.model.selection import Selection, as_glob, job_name

PAGE = 256
FEW = 10_000  # up to this many matches are taken from an index and sorted; more are worth a scan in key order
NAME_PREFIX = 100  # of a name, which may be a whole command, only this much is indexed

decode_job = msgpack.Decoder(Job).decode


class _Filter(NamedTuple):
    sql: str
    values: tuple[object, ...]
    indexed: bool = False


def row(job: Job, record: bytes) -> rows.Row:
    request = job.spec.request
    ended = float(job.outcome.ended if job.outcome else job.submitted)
    name = job_name(job)[:NAME_PREFIX]
    return (*job.key, job.index, ended, job.state.value, request.user, request.queue, request.project, name, record)


def jobs_where(database: sqlite3.Connection, clauses: str, *values: object) -> list[Job]:
    return [decode_job(row[-1]) for row in rows.read(database, "history", clauses, *values)]


def records(database: sqlite3.Connection, job_id: int, index: int | None) -> Iterator[Job]:
    if index is None:
        yield from _scan(database, [], (job_id, -1), only_that_job=True)
        return
    found = _by_key(database, (job_id, index))
    if not found:
        clauses = "INDEXED BY history_ranges WHERE first < last AND id = ?1 AND last > ?2 AND first <= ?2"
        found = [job for job in jobs_where(database, clauses, job_id, index) if job.indices and index in job.indices]
    yield from found


def finished(database: sqlite3.Connection, selection: Selection, newest_first: bool) -> Iterator[Job]:
    if selection.states is not None and not selection.states & FINISHED:
        return
    filters = _filters(selection)
    keys = _few_keys(database, filters)
    if keys is None:
        jobs = _scan(database, filters, (2**63 - 1, 0) if newest_first else (0, 0), descending=newest_first)
    else:
        jobs = (job for key in sorted(keys, reverse=newest_first) for job in _by_key(database, key))
    yield from filter(selection.matches, jobs)


def _filters(selection: Selection) -> list[_Filter]:
    """Conditions that every match meets, likeliest to be narrow first. `Selection.matches` has the last word."""
    filters = []
    if selection.name is not None:
        prefix, star, _ = _storable(selection.name)[:NAME_PREFIX].partition("*")
        if not star:
            filters.append(_Filter("name = ?", (prefix,), indexed=True))
        elif prefix:
            filters.append(_Filter("name BETWEEN ? AND ?", (prefix, prefix + "\U0010ffff"), indexed=True))
        if star:
            pattern = as_glob(_storable(selection.name))
            filters.append(_Filter(f"(name GLOB ? OR length(name) = {NAME_PREFIX})", (pattern,)))
    if selection.ended_after is not None:
        filters.append(_Filter("ended >= ?", (selection.ended_after,), indexed=True))
    for column, values in (("user", selection.users), ("state", selection.states)):
        if values is not None:
            marks = ", ".join("?" * len(values))
            filters.append(_Filter(f"{column} IN ({marks})", tuple(map(_storable, values)), indexed=column == "user"))
    for column, value in (("queue", selection.queue), ("project", selection.project)):
        if value is not None:
            filters.append(_Filter(f"{column} = ?", (_storable(value),)))
    return filters


def _storable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _few_keys(database: sqlite3.Connection, filters: list[_Filter]) -> list[tuple[int, int]] | None:
    for sql, values, indexed in filters:
        if indexed:
            keys = database.execute(f"SELECT id, last FROM history WHERE {sql} LIMIT {FEW + 1}", values).fetchall()
            if len(keys) <= FEW:
                return keys
    return None


def _by_key(database: sqlite3.Connection, key: tuple[int, int]) -> list[Job]:
    return jobs_where(database, "WHERE id = ? AND last = ?", *key)


def _scan(
    database: sqlite3.Connection,
    filters: list[_Filter],
    after: tuple[int, int],
    *,
    descending: bool = False,
    only_that_job: bool = False,
) -> Iterator[Job]:
    beyond, order = ("<", "DESC") if descending else (">", "ASC")
    start = f"id = ? AND last {beyond} ?" if only_that_job else f"(id, last) {beyond} (?, ?)"
    # The plus keeps SQLite off the other indices, with which it would sort every match for every page.
    where = " AND ".join([start, *(f"+{each.sql}" for each in filters)])
    clauses = f"WHERE {where} ORDER BY id {order}, last {order} LIMIT {PAGE}"
    values = [value for each in filters for value in each.values]
    while True:
        page = rows.read(database, "history", clauses, *after, *values)
        for found in page:
            yield decode_job(found[-1])
        if len(page) < PAGE:
            return
        after = page[-1][:2]
