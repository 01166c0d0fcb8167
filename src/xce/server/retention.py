"""Prunes the journal according to `keep_history` and `keep_output`, a little in each turn of the engine.

A pass is a mark and sweep: it marks what is in use, and then deletes the rest. Jobs that change meanwhile are marked
as they are committed. Deletions are committed like any other change, so every copy of a journal makes the same ones.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from xce.config.schema import Config
from xce.journal import Journal, JournalError
from xce.journal.prune import BATCH_ROWS
from xce.model.changes import Changes, Expired
from xce.model.dependency import id_ranges
from xce.model.job import Job
from xce.model.sweep import block_key, released_key
from xce.util.pruning import FIRST_PASS, pass_interval

log = logging.getLogger("xce")

_SWEEP_KEY = re.compile(rb"(failures|output|released) (\d{20})")
_LARGE_DELETIONS = 8  # in one commit: a sweep's output comes in megabytes


class Retention:
    """Runs incremental pruning passes. A job for which `is_awaited` is true is kept."""

    def __init__(self, journal: Journal, now: float, is_awaited: Callable[[int], bool]) -> None:
        self._journal, self._inventory, self._is_awaited = journal, journal.inventory(), is_awaited
        self._idle_since = now
        self._periods: tuple[float | None, float | None] = (None, None)
        self._had_pass = False
        self._pass: Iterator[None] | None = None
        self._changes = Changes()  # of this turn
        self._needed_jobs: set[int] = set()
        self._marked_until: dict[tuple[int, int], int] = {}  # ranges of ids in it, by their start and step
        self._needed_contents: set[bytes] = set()  # with all that was stored since the last pass, for jobs yet to come

    @property
    def is_busy(self) -> bool:
        return self._pass is not None

    def step(self, changes: Changes, config: Config, now: float) -> None:
        """Do one step of a pass, adding its deletions to `changes`. Call it with all changes before their commit."""
        period, periods = config.output_period, (config.keep_history, config.keep_output)
        if periods != self._periods:
            self._periods, self._had_pass = periods, False
            self.interrupt(now)
        if period is None:
            return
        self._needed_contents.update(changes.contents)
        interval = pass_interval(period)
        self._idle_since = min(self._idle_since, now)  # the clock may have been set back
        if not self._pass and now - self._idle_since >= (interval if self._had_pass else min(interval, FIRST_PASS)):
            self._pass = self._prune(config.keep_history, now - period, now)
        if not self._pass:
            return
        self._changes = changes
        for job in changes.jobs:
            self._mark(job)
        try:
            next(self._pass)
        except (StopIteration, JournalError) as end:
            if isinstance(end, JournalError):
                log.error("Cannot prune the history: %s", end)
            self._had_pass = True
            self.interrupt(now)

    def interrupt(self, now: float) -> None:
        """Abandon the current pass. The next one starts from the beginning, after the usual interval."""
        self._pass, self._idle_since = None, now
        self._needed_jobs.clear()
        self._marked_until.clear()
        self._needed_contents.clear()

    def _prune(self, keep_history: float | None, output_before: float, now: float) -> Iterator[None]:
        if keep_history is not None:
            old: list[int] = []
            yield from self._find_old_jobs(now - keep_history, old)
            yield from self._delete_jobs(old)
            for keys in self._inventory.keys_of_no_job():
                self._expire(Expired(submissions=[key for key in keys if key not in self._changes.submissions]))
                yield
            for last in self._inventory.transitions_before(now - keep_history):
                self._expire(Expired(transitions_before=last))  # that row stays, so the numbering goes on
                yield
        yield from self._delete_contents(output_before, is_marked=keep_history is not None)

    def _expire(self, expired: Expired) -> None:
        if expired != Expired():
            self._changes.expired = expired

    # Marking

    def _find_old_jobs(self, before: float, old: list[int]) -> Iterator[None]:
        """Collect in `old` the jobs whose records all ended before `before`, and mark what the others need."""
        recent = 0
        for jobs in self._inventory.jobs():
            for job in jobs:
                if job.outcome is None:
                    self._mark(job)
                    continue
                self._mark_contents(job)  # even an old job's, which a request may be copying: they go in the next pass
                if job.outcome.ended >= before:
                    self._mark_dependencies(job)  # brequeue would bring them back
                    recent = job.id
                    if old and old[-1] == job.id:
                        old.pop()
                elif job.id != recent and not (old and old[-1] == job.id):
                    old.append(job.id)
            yield

    def _mark(self, job: Job) -> None:
        self._needed_jobs.add(job.id)
        self._mark_dependencies(job)
        self._mark_contents(job)

    def _mark_dependencies(self, job: Job) -> None:
        for ids in id_ranges(job.condition) if job.condition else ():
            start = self._marked_until.get((ids.start, ids.step), ids.start)  # many jobs may wait for the same ones
            if start < ids.stop:
                self._needed_jobs.update(range(start, ids.stop, ids.step))
                if len(ids) > 1:
                    self._marked_until[ids.start, ids.step] = ids[-1] + ids.step

    def _mark_contents(self, job: Job) -> None:
        spec = job.spec
        self._needed_contents.update(filter(None, (spec.program.environment, spec.program.script)))
        for piece in spec.sweep.pieces if spec.sweep else ():
            if piece.block:
                self._needed_contents.add(block_key(spec.request.user, piece.block))

    # Deleting

    def _delete_jobs(self, old: list[int]) -> Iterator[None]:
        old.reverse()
        while old:
            keys: list[tuple[int, int]] = []
            for _ in range(BATCH_ROWS):
                if not old or len(keys) == BATCH_ROWS:
                    break
                if old[-1] not in self._needed_jobs and not self._is_awaited(old[-1]):
                    keys += self._inventory.record_keys(old[-1], BATCH_ROWS - len(keys))
                if len(keys) < BATCH_ROWS:  # or else it may have more
                    old.pop()
            self._expire(Expired(records=keys))
            yield

    def _delete_contents(self, output_before: float, *, is_marked: bool) -> Iterator[None]:
        for keys in self._inventory.content_keys():
            unneeded = iter(self._unneeded(keys, output_before, is_marked=is_marked))
            while True:
                batch = list(islice(unneeded, _LARGE_DELETIONS))
                self._changes.forgotten.extend(batch)
                yield
                if len(batch) < _LARGE_DELETIONS:
                    break

    def _unneeded(self, keys: list[bytes], output_before: float, *, is_marked: bool) -> Iterable[bytes]:
        """Yield the keys that can be deleted, lazily, so that each is checked in the turn that deletes it."""
        for key in keys:
            if key in self._needed_contents:
                continue
            if (found := _SWEEP_KEY.match(key)) is None:
                if is_marked:
                    yield key
            elif not self._inventory.has_job(job_id := int(found[2])):
                yield key
            elif found[1] == b"output" and self._ended_before(job_id, output_before):
                self._changes.contents[released_key(job_id)] = b""
                yield key

    def _ended_before(self, job_id: int, moment: float) -> bool:
        sweep = next(self._journal.records(job_id, 0), None)
        return bool(sweep and sweep.outcome and sweep.outcome.ended < moment and not self._is_awaited(job_id))
