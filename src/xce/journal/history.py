"""Queries on finished jobs.

They read a page at a time, so no cursor is open during a commit, and each step is short however long the history is.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from xce.journal import schema
from xce.model.blocks import decode_job
from xce.model.job import FINISHED, Job, State
from xce.model.selection import Search, Selection, as_glob, job_name

PAGE = 256
MAX_INDEX_MATCHES = 10_000  # more matches than this are found by a scan in key order
NAME_PREFIX = 100  # characters of a name that are indexed; a name may be a whole command


class _Filter(NamedTuple):
    sql: str
    values: tuple[object, ...]
    indexed: bool = False


def row(job: Job, record: bytes) -> schema.Row:
    request = job.spec.request
    ended = float(job.outcome.ended if job.outcome else job.submitted)
    name = job_name(job)[:NAME_PREFIX]
    return (*job.key, job.index, ended, job.state.value, request.user, request.queue, request.project, name, record)


def jobs_where(database: sqlite3.Connection, clauses: str, *values: object) -> list[Job]:
    return [decode_job(row[-1]) for row in schema.read(database, "history", clauses, *values)]


def records(database: sqlite3.Connection, job_id: int, index: int | None) -> Iterator[Job]:
    if index is None:
        yield from _scan(database, [], (job_id, -1), only_that_job=True)
        return
    found = _by_key(database, (job_id, index))
    if not found:
        clauses = "INDEXED BY history_ranges WHERE first < last AND id = ?1 AND last > ?2 AND first <= ?2"
        found = [job for job in jobs_where(database, clauses, job_id, index) if job.indices and index in job.indices]
    yield from found


def records_between(database: sqlite3.Connection, job_id: int, first: int, last: int) -> Iterator[Job]:
    yield from takewhile(lambda job: job.key[1] <= last, _scan(database, [], (job_id, first - 1), only_that_job=True))
    clauses = "INDEXED BY history_ranges WHERE first < last AND id = ?1 AND last > ?2 AND first <= ?2 ORDER BY last"
    yield from jobs_where(database, clauses, job_id, last)


def last_indices(database: sqlite3.Connection, job_id: int) -> list[int]:
    return [last for (last,) in database.execute("SELECT last FROM history WHERE id = ?", (job_id,))]


def failed(database: sqlite3.Connection, job_id: int) -> Iterator[Job]:
    return _scan(database, [_Filter("state = ?", (State.EXIT.value,))], (job_id, -1), only_that_job=True)


def finished(database: sqlite3.Connection, selection: Selection, newest_first: bool) -> Iterator[Job]:
    if selection.states is not None and not selection.states & FINISHED:
        return
    filters = _filters(selection)
    keys = _keys_from_index(database, filters)
    if keys is None:
        jobs = _scan(database, filters, (2**63 - 1, 0) if newest_first else (0, 0), descending=newest_first)
    else:
        jobs = (job for key in sorted(keys, reverse=newest_first) for job in _by_key(database, key))
    yield from filter(selection.matches, jobs)


def _filters(selection: Selection) -> list[_Filter]:
    """SQL conditions that every match meets, most selective first. `Selection.matches` makes the final test."""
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


def _keys_from_index(database: sqlite3.Connection, filters: list[_Filter]) -> list[tuple[int, int]] | None:
    for sql, values, indexed in filters:
        if indexed:
            keys = database.execute(
                f"SELECT id, last FROM history WHERE {sql} LIMIT {MAX_INDEX_MATCHES + 1}", values
            ).fetchall()
            if len(keys) <= MAX_INDEX_MATCHES:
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
    # The unary plus stops SQLite from using other indices, with which it would sort every match for every page.
    where = " AND ".join([start, *(f"+{each.sql}" for each in filters)])
    clauses = f"WHERE {where} ORDER BY id {order}, last {order} LIMIT {PAGE}"
    values = [value for each in filters for value in each.values]
    while True:
        page = schema.read(database, "history", clauses, *after, *values)
        for found in page:
            yield decode_job(found[-1])
        if len(page) < PAGE:
            return
        after = page[-1][:2]


Key = tuple[int, int]
End = tuple[float, int, int]  # a job's end time, and its key

SEARCH_ROWS = 4000  # scanned in one call of `search`


def search(database: sqlite3.Connection, wanted: Search, before: Key, limit: int) -> tuple[list[Job], Key | None]:
    """Scan backwards from `before`. Returns candidates, highest key first, and where to resume; None at the end."""
    within, values = "(id, last) < (?, ?)", list[object](before)
    if wanted.id is not None:
        within, values = "id = ? AND last < ?", [wanted.id, before[1] if before[0] == wanted.id else 2**62]
    elif wanted.user is not None:
        within, values = f"user = ? AND {within}", [wanted.user, *before]
    order = "ORDER BY id DESC, last DESC"
    edge: Key | None = database.execute(
        f"SELECT id, last FROM history WHERE {within} {order} LIMIT 1 OFFSET {SEARCH_ROWS}", values
    ).fetchone()
    filters = [("(id, last) >= (?, ?)", edge)] if edge and wanted.id is None else []
    tests, more = zip(*filters, *_search_filters(wanted, edge), strict=True)
    clauses = f"WHERE {within} AND {' AND '.join(tests)} {order} LIMIT {limit}"
    jobs = jobs_where(database, clauses, *values, *(value for each in more for value in each))
    return jobs, jobs[-1].key if len(jobs) == limit else edge


def _search_filters(wanted: Search, edge: Key | None) -> list[tuple[str, tuple[object, ...]]]:
    """SQL conditions that every match meets. The unary plus keeps SQLite on the index that gives the sort order."""
    states = tuple(state.value for state in wanted.states)
    filters: list[tuple[str, tuple[object, ...]]] = [(f"+state IN ({', '.join('?' * len(states))})", states)]
    if edge and wanted.id is not None:
        filters.append(("last >= ?", (edge[1],)))
    for column, value in (("queue", wanted.queue), ("project", wanted.project)):
        if value is not None:
            filters.append((f"+{column} = ?", (value,)))
    if wanted.host is not None:
        filters.append(("instr(record, ?)", (wanted.host.encode(),)))
    if wanted.text and wanted.text.isascii():  # SQLite folds the case of ASCII only
        # This column truncates a long name, and is empty for an array that is named by its command.
        named = f"(instr(lower(name), ?) OR length(name) IN (0, {NAME_PREFIX}))"
        name, indices = wanted.elements()
        if indices:
            values = (wanted.text.lower(), name.lower(), indices.last, indices.first)
            in_text = f"instr(lower(name), ?) OR length(name) = {NAME_PREFIX}"
            filters.append((f"({in_text} OR ({named} AND +first <= ? AND +last >= ?))", values))
        else:
            filters.append((named, (name.lower(),)))
    return filters


def ended_after(database: sqlite3.Connection, after: End, limit: int) -> list[tuple[End, Job]]:
    """Jobs by end time, each with the value of `after` that resumes behind it."""
    clauses = "INDEXED BY history_ended WHERE (ended, id, last) > (?, ?, ?) ORDER BY ended, id, last LIMIT ?"
    found = schema.read(database, "history", clauses, *after, limit)
    return [((ended, job_id, last), decode_job(record)) for job_id, last, _, ended, *_, record in found]


def count_finished(database: sqlite3.Connection, since: float) -> int:
    """Count the jobs and array elements that ended at or after `since`. Only records of ranges are decoded."""
    (records,) = database.execute("SELECT count(*) FROM history WHERE ended >= ?", (since,)).fetchone()
    ranges = jobs_where(database, "INDEXED BY history_ranges WHERE first < last AND ended >= ?", since)
    return int(records) + sum(job.count - 1 for job in ranges)


def counts(database: sqlite3.Connection, job_id: int) -> Counter[State]:
    """Count a job's finished elements by state. Only records of ranges are decoded."""
    query = "SELECT state, count(*) FROM history WHERE id = ? AND first = last GROUP BY state"
    counted = dict(database.execute(query, (job_id,)))
    if not counted.keys() <= set(State):
        raise sqlite3.DatabaseError(f"job {job_id} in the table history has an unknown state")
    found = Counter({State(state): count for state, count in counted.items()})
    for job in jobs_where(database, "INDEXED BY history_ranges WHERE first < last AND id = ?", job_id):
        found[job.state] += job.count
    return found
