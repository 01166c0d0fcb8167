"""The journal's commits and queries. The table of live jobs is always current, so a restart replays nothing."""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from xce.journal import audit, commit_mark, events, history, live_blocks, predictions, prune, schema
from xce.journal.commit_mark import Loss, Mark
from xce.journal.schema import (
    JournalDamaged,
    check_tables,
    close_untouched,
    damaged,
    open_database,
    prepare_database,
    trying_to,
)
from xce.model.advance_reservation import StoredReservations
from xce.model.audit import AuditEvent
from xce.model.blocks import decode_job
from xce.model.changes import Changes, ClusterState, PastUse, Snapshot, Transition, UnixMembers
from xce.model.job import FINISHED, Job, State
from xce.model.job_groups import JobGroup
from xce.model.prediction import StoredGroup
from xce.model.selection import Search, Selection
from xce.model.spec import SpecInterner
from xce.util.system import sync

_JOB_GROUP = "job_group:"  # the start of their names in the table of facts
_PROBE_BYTES = 256 * 1024
_CHECKSUMS = "checksums_of_config"
_encode = msgpack.Encoder().encode


class Journal:
    """An open journal. It implements `xce.model.changes.History`, and has one writing process at a time."""

    def __init__(self, path: Path, *, synced: bool = True) -> None:
        """Open or create the journal. Without `synced`, a power cut may undo the latest commits, but does no damage."""
        self.path = path
        self._is_damaged = False
        self._mark: Mark | None = None  # of the last commit, once commits are counted
        self._staged_mark: Mark | None = None
        self._synced_mark: Mark | None = None
        self._loss: Loss | None = None
        prepare_database(path)
        with trying_to("open", path):
            self._opened = path.stat()
            if loss := commit_mark.find_loss(path):
                loss = replace(loss, copy=commit_mark.keep_copy(path))
        self._database = open_database(path, synced=synced)
        if loss:
            self._record_loss(loss)

    def count_commits(self) -> None:
        """Start maintaining the mark by which a later start detects missing commits. A replica does not need it."""
        with self._reading() as database:
            self._mark = commit_mark.stored_mark(database)
            self._loss = commit_mark.recorded_loss(database)
        commit_mark.write_mark(self.path, self._mark, create=commit_mark.read_mark(self.path) is None)

    @property
    def is_mark_synced(self) -> bool:
        return self._mark == self._synced_mark

    def sync_mark(self) -> None:
        """Sync the mark to disk. It may be called from another thread."""
        mark = self._mark
        with suppress(OSError):
            sync(commit_mark.mark_path(self.path))
        self._synced_mark = mark

    def lost_commits(self) -> str | None:
        """A message about acknowledged commits that were found missing, until the damaged copy is deleted."""
        return commit_mark.describe_if_kept(self._loss, self.path)

    def _record_loss(self, loss: Loss) -> None:
        """Skip the lost jobs' ids, and forget the launcher's lineage so that no started job is launched again."""
        state = self.cluster_state()
        state.next_id = loss.next_id + (0 if loss.is_exact else commit_mark.SKIPPED_IDS)
        with self._reading() as database:
            found = commit_mark.stored_mark(database)
        self._mark = found._replace(commits=found.commits + loss.commits)
        self.stage(Changes(cluster_state=state), {commit_mark.LOSS: _encode(loss), "lineage": _encode("")})
        self.commit_staged()
        self._loss = loss

    def close(self) -> None:
        if self._is_damaged:
            close_untouched(self._database, self.path)
        else:
            self._database.close()

    def commit(self, changes: Changes, lineage: str | None = None) -> None:
        """Commit `changes` atomically and durably, with the lineage of the launcher that runs the started jobs."""
        self.stage(changes, {"lineage": _encode(lineage)} if lineage else {})
        self.commit_staged()

    def stage(self, changes: Changes, facts: Mapping[str, bytes | None]) -> None:
        """Write `changes` in an open transaction, which `commit_staged` ends. A failure rolls all of it back.

        A fact whose value is None is deleted.
        """
        latest = {job.key: job for job in changes.jobs}
        live = [(*key, _encode(job)) for key, job in latest.items() if job.state not in FINISHED]
        ended = {key: history.row(job, _encode(job)) for key, job in latest.items() if job.state in FINISHED}
        facts = {**facts, schema.CLUSTER_STATE: _encode(changes.cluster_state)} if changes.cluster_state else facts
        if mark := self._staged_mark or self._mark:
            next_id = changes.cluster_state.next_id if changes.cluster_state else mark.next_id
            self._staged_mark = Mark(mark.commits + 1, next_id, mark.boot_id)
            facts = {**facts, commit_mark.COMMITS: _encode(mark.commits + 1)}
        if changes.unix_members is not None:
            facts = {**facts, "unix_members": _encode(changes.unix_members)}
        if changes.config_checksums is not None:
            facts = {**facts, _CHECKSUMS: _encode(changes.config_checksums)}
        if groups := {_JOB_GROUP + key: group for key, group in changes.job_groups.items()}:
            facts = {**facts, **{name: _encode(group) if group else None for name, group in groups.items()}}
        if changes.advance_reservations:
            facts = {**facts, "advance_reservations": _encode(changes.advance_reservations)}
        past_use = [(use.project, use.group, use.user, float(use.amount), float(use.time)) for use in changes.past_use]
        with self._transaction() as database:
            if changes.expired:
                prune.delete(database, changes.expired)
            for statement, keys in (
                ("DELETE FROM history WHERE id = ? AND last = ?", changes.revived),
                ("DELETE FROM contents WHERE digest = ?", [(key,) for key in changes.forgotten]),
                ("DELETE FROM facts WHERE name = ?", [(name,) for name, value in facts.items() if value is None]),
            ):
                if keys:
                    database.executemany(statement, keys)
            schema.write(database, "live", live)
            if gone := [*ended, *changes.dropped]:
                database.executemany("DELETE FROM live WHERE id = ? AND last = ?", gone)
            schema.write(database, "history", ended.values())
            # Many jobs share one environment, so let the next submission replace a damaged copy.
            schema.write(database, "contents", changes.contents.items(), "REPLACE" if self._is_damaged else "IGNORE")
            schema.write(database, "submissions", changes.submissions.items())
            schema.write(database, "past_use", past_use)
            schema.write(database, "facts", [(name, value) for name, value in facts.items() if value is not None])
            events.write(database, changes)
            if changes.predictions:
                predictions.write(database, changes.predictions)
            if changes.audit:
                audit.append(database, changes.audit)

    def commit_staged(self) -> None:
        with self._transaction() as database:
            database.execute("COMMIT")
        if self._staged_mark:
            self._mark, self._staged_mark = self._staged_mark, None
            commit_mark.write_mark(self.path, self._mark)

    def checkpoint(self) -> None:
        """Move the WAL into the main file if possible, where damage is detected instead of silently dropped."""
        if not self._is_damaged:
            with suppress(sqlite3.Error):
                self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def probe(self) -> None:
        """Test that the disk has room: raise JournalError unless a sizeable commit succeeds now."""
        with suppress(sqlite3.Error):
            self._database.execute("PRAGMA wal_checkpoint(PASSIVE)")  # lets the log's space be used again
        with self._transaction() as database:
            schema.write(database, "facts", [("probe", os.urandom(_PROBE_BYTES))])
            database.execute("DELETE FROM facts WHERE name = 'probe'")
        self.commit_staged()

    def snapshot(self, *, encoded: bool = False) -> Snapshot:
        """Read the state that a restart needs. Iterate its jobs and predictions before the next commit.

        With `encoded` it has `blocks` in place of `jobs`. Raise `damaged` if a record in them cannot be decoded.
        """
        with self._reading() as database:
            check_tables(database, self.path, ("facts", "past_use") if encoded else ("facts", "past_use", "live"))
            events.check_ends(database)
            past_use = [PastUse(*row) for row in schema.read(database, "past_use")]
            stored = self.facts("unix_members").get("unix_members")
            unix_members = msgpack.decode(stored, type=UnixMembers) if stored else {}
            job_groups = {
                name.removeprefix(_JOB_GROUP): msgpack.decode(value, type=JobGroup)
                for name, value in self.facts(_JOB_GROUP).items()
            }
            stored = self.facts("advance_reservations").get("advance_reservations")
            reservations = msgpack.decode(stored, type=StoredReservations) if stored else StoredReservations()
        jobs, blocks = ((), self._live_blocks()) if encoded else (self._live_jobs(), ())
        state = self.cluster_state()
        return Snapshot(state, jobs, past_use, unix_members, job_groups, reservations, self._predictions(), blocks)

    def damaged(self, cause: object) -> JournalDamaged:
        """Note that the journal is damaged, and return the error to raise."""
        self._is_damaged = True
        return damaged(self.path, cause)

    def cluster_state(self) -> ClusterState:
        with self._reading():
            return schema.cluster_state(self.facts(schema.CLUSTER_STATE))

    def lineage(self) -> str | None:
        """The lineage of the launcher that was given the started jobs. `xce.worker.client` explains the term."""
        with self._reading():
            stored = self.facts("lineage").get("lineage")
            return msgpack.decode(stored, type=str) if stored else None

    def config_checksums(self) -> dict[str, int] | None:
        """The checksums of the configuration that a private cluster last loaded."""
        with self._reading():
            stored = self.facts(_CHECKSUMS).get(_CHECKSUMS)
            return msgpack.decode(stored, type=dict[str, int]) if stored else None

    def facts(self, prefix: str) -> dict[str, bytes]:
        """The named values, such as the cluster's state and the launcher's lineage, whose names start with `prefix`."""
        with self._reading() as database:
            stored = schema.read(database, "facts")  # read all, or a row with a damaged name would go unnoticed
        return {name: value for name, value in stored if name.startswith(prefix)}

    def fact(self, name: str) -> bytes | None:
        """One of the `facts`. The others, which include a large cluster's hosts, are read only if it is missing."""
        with self._reading() as database:
            row = schema.first(database, "facts", "WHERE name = ?", name)
        return bytes(row[1]) if row and row[0] == name else self.facts(name).get(name)

    def records(self, job_id: int, index: int | None = None) -> Iterator[Job]:
        with self._reading() as database:
            yield from history.records(database, job_id, index)

    def records_between(self, job_id: int, first: int, last: int) -> Iterator[Job]:
        with self._reading() as database:
            yield from history.records_between(database, job_id, first, last)

    def last_indices(self, job_id: int) -> list[int]:
        with self._reading() as database:
            return history.last_indices(database, job_id)

    def failed(self, job_id: int) -> Iterator[Job]:
        with self._reading() as database:
            yield from history.failed(database, job_id)

    def finished(self, selection: Selection, newest_first: bool = False) -> Iterator[Job]:
        with self._reading() as database:
            yield from history.finished(database, selection, newest_first)

    def audit_log(self) -> Iterator[AuditEvent]:
        with self._reading() as database:
            yield from audit.events(database)

    def search(self, wanted: Search, before: history.Key, limit: int) -> tuple[list[Job], history.Key | None]:
        with self._reading() as database:
            return history.search(database, wanted, before, limit)

    def ended_after(self, after: history.End, limit: int) -> list[tuple[history.End, Job]]:
        with self._reading() as database:
            return history.ended_after(database, after, limit)

    def count_finished(self, since: float) -> int:
        with self._reading() as database:
            return history.count_finished(database, since)

    def counts(self, job_id: int) -> Counter[State]:
        with self._reading() as database:
            return history.counts(database, job_id)

    def latest_transition(self) -> int:
        with self._reading() as database:
            return events.latest(database)

    def transitions(self, first: int, count: int) -> list[tuple[int, Transition]]:
        with self._reading() as database:
            return events.transitions(database, first, count)

    def level_sums(self, moments: list[float]) -> list[events.Sums]:
        with self._reading() as database:
            return list(events.sums(database, moments))

    def inventory(self) -> prune.PruneReader:
        return prune.PruneReader(self._reading)

    def submitted_as(self, key: str) -> int | None:
        with self._reading() as database:
            row = schema.first(database, "submissions", "WHERE key = ?", key)
        return None if row is None else int(row[1])

    def content(self, digest: bytes) -> bytes:
        with self._reading() as database:
            row = schema.first(database, "contents", "WHERE digest = ?", digest)
        if row is None or row[0] != digest:  # a caller may expect this: a sweep's output is deleted once it is read
            raise damaged(self.path, f"the script or environment {digest.hex()} is missing")
        return bytes(row[1])

    def _predictions(self) -> Iterator[StoredGroup]:
        with self._reading() as database:
            yield from predictions.read(database)

    def _live_jobs(self) -> Iterator[Job]:
        share = SpecInterner().share
        with self._reading() as database:
            for _, _, record in schema.stream(database, "live", "ORDER BY id, last"):
                job = decode_job(record)
                share(job.spec)
                yield job

    def _live_blocks(self) -> Iterator[bytes]:
        with self._reading() as database:
            yield from live_blocks.read(database, self.path, self._opened)

    @contextmanager
    def _reading(self, verb: str = "read") -> Iterator[sqlite3.Connection]:
        try:
            with trying_to(verb, self.path):
                yield self._database
        except JournalDamaged:
            self._is_damaged = True
            raise

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._reading("write") as database:
            try:
                if not database.in_transaction:
                    database.execute("BEGIN IMMEDIATE")
                yield database
            except BaseException:
                self._staged_mark = None
                database.rollback()
                raise
