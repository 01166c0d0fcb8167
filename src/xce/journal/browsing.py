"""Reading the history a stretch at a time. Each stretch is short, however long the history or rare the match."""

import sqlite3
from collections import Counter

from xce.journal import rows
from xce.journal.history import NAME_PREFIX, decode_job, jobs_where
from xce.model.job import Job, State
from xce.model.selection import Search

Key = tuple[int, int]
End = tuple[float, int, int]  # a job's end, and its key

STRETCH = 4000  # rows


def search(database: sqlite3.Connection, wanted: Search, before: Key, limit: int) -> tuple[list[Job], Key | None]:
    """Candidates with lower keys, highest first, and the key that the search has reached; None at the end."""
    within, values = "(id, last) < (?, ?)", list[object](before)
    if wanted.id is not None:
        within, values = "id = ? AND last < ?", [wanted.id, before[1] if before[0] == wanted.id else 2**62]
    elif wanted.user is not None:
        within, values = f"user = ? AND {within}", [wanted.user, *before]
    order = "ORDER BY id DESC, last DESC"
    edge: Key | None = database.execute(
        f"SELECT id, last FROM history WHERE {within} {order} LIMIT 1 OFFSET {STRETCH}", values
    ).fetchone()
    filters = [("(id, last) >= (?, ?)", edge)] if edge and wanted.id is None else []
    tests, more = zip(*filters, *_filters(wanted, edge), strict=True)
    clauses = f"WHERE {within} AND {' AND '.join(tests)} {order} LIMIT {limit}"
    jobs = jobs_where(database, clauses, *values, *(value for each in more for value in each))
    return jobs, jobs[-1].key if len(jobs) == limit else edge


def _filters(wanted: Search, edge: Key | None) -> list[tuple[str, tuple[object, ...]]]:
    """Conditions that every match meets. The plus keeps SQLite on the index that gives the order."""
    states = tuple(state.value for state in wanted.states)
    filters: list[tuple[str, tuple[object, ...]]] = [(f"+state IN ({', '.join('?' * len(states))})", states)]
    if edge and wanted.id is not None:
        filters.append(("last >= ?", (edge[1],)))
    for column, value in (("queue", wanted.queue), ("project", wanted.project)):
        if value is not None:
            filters.append((f"+{column} = ?", (value,)))
    if wanted.host is not None:
        filters.append(("instr(record, ?)", (wanted.host.encode(),)))
    if wanted.text and wanted.text.isascii():  # SQLite knows the case of no other letters
        # A long name is cut short in this column, and an array that goes by its command has none.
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
    """In the order of their ends, each with the value of `after` that goes on behind it."""
    clauses = "INDEXED BY history_ended WHERE (ended, id, last) > (?, ?, ?) ORDER BY ended, id, last LIMIT ?"
    found = rows.read(database, "history", clauses, *after, limit)
    return [((ended, job_id, last), decode_job(record)) for job_id, last, _, ended, *_, record in found]


def count_finished(database: sqlite3.Connection, since: float) -> int:
    """The jobs and array elements that ended at or after `since`. Only the records that stand for several are read."""
    (records,) = database.execute("SELECT count(*) FROM history WHERE ended >= ?", (since,)).fetchone()
    ranges = jobs_where(database, "INDEXED BY history_ranges WHERE first < last AND ended >= ?", since)
    return int(records) + sum(job.count - 1 for job in ranges)


def counts(database: sqlite3.Connection, job_id: int) -> Counter[State]:
    """A job's finished elements by state. Only the records that stand for several are read."""
    query = "SELECT state, count(*) FROM history WHERE id = ? AND first = last GROUP BY state"
    counted = dict(database.execute(query, (job_id,)))
    if not counted.keys() <= set(State):
        raise sqlite3.DatabaseError(f"job {job_id} in the table history has an unknown state")
    found = Counter({State(state): count for state, count in counted.items()})
    for job in jobs_where(database, "INDEXED BY history_ranges WHERE first < last AND id = ?", job_id):
        found[job.state] += job.count
    return found
