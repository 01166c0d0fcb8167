"""Resolves a job name or pattern in a dependency to job ids."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import translate
from heapq import heappop, heappush

from msgspec.structs import replace

from xce.core.jobs.store import JobStore
from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.job import FINISHED, Job
from xce.model.selection import Selection, as_glob, job_name

RECENT = 3600  # seconds for which a finished job still matches its name beside newer ones
_REMEMBERED_NAMES = 10_000
_CACHED_PATTERNS = 256
_MIN_CACHED_JOBS = 16  # jobs: fewer are found again as quickly

Name = tuple[str, str]  # a user, and a job's name or a pattern


class _Matches:
    """A user's unfinished and recently finished jobs that match a pattern, kept current from one use to the next."""

    def __init__(self, user: str, pattern: str, now: float) -> None:
        self.user, self.used = user, now
        self.matches = re.compile(translate(as_glob(pattern))).match if "*" in pattern else pattern.__eq__
        self.names: dict[int, str] = {}
        self.latest: dict[str, int] = {}  # of the names that have changed since the last use: the highest id seen
        self._ended: dict[int, float] = {}
        self._by_end: list[tuple[float, int]] = []  # a heap
        self._finished: dict[str, list[int]] = {}  # by name: a heap of ids
        self._ids: Indices | None = None

    def add(self, job_id: int, name: str, ended: float | None) -> None:
        if job_id not in self.names and self._ids is not None:
            self._ids = self._ids.followed_by(job_id) if self._ids and job_id > self._ids.last else None
        self.names[job_id] = name
        self.latest[name] = max(job_id, self.latest.get(name, 0))
        if ended is None:
            self._ended.pop(job_id, None)
        else:
            self._ended[job_id] = ended = max(ended, self._ended.get(job_id, ended))
            heappush(self._by_end, (ended, job_id))
            heappush(self._finished.setdefault(name, []), job_id)

    def remove_ended_before(self, moment: float) -> None:
        while self._by_end and self._by_end[0][0] < moment:
            ended, job_id = heappop(self._by_end)
            if self._ended.get(job_id) == ended:
                self._remove(job_id)

    def remove_finished_up_to(self, name: str, last: int) -> None:
        finished = self._finished.get(name)
        while finished and finished[0] <= last:
            if (job_id := heappop(finished)) in self._ended:
                self._remove(job_id)

    def _remove(self, job_id: int) -> None:
        name = self.names.pop(job_id)
        del self._ended[job_id]
        if self._finished.get(name) == [job_id]:
            del self._finished[name]
        if self._ids is not None:
            self._ids = self._ids.without(job_id)

    def ids(self) -> Indices:
        if self._ids is None:
            self._ids = Indices.of(sorted(self.names))
        return self._ids


class Names:
    """Finds the jobs that a name or pattern refers to, and caches the patterns that match many."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._cache: OrderedDict[Name, _Matches] = OrderedDict()  # the least recently used first
        # The highest id that a dependency has referred to by a name, and the previous such id.
        self._referenced: dict[Name, tuple[int, int]] = {}
        self._referenced_limit = _REMEMBERED_NAMES
        self._undo: dict[Name, tuple[int, int]] = {}
        store.on_name_change = self._note

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Wrap the look-ups of one dependency. If it is rejected, they leave no trace."""
        if len(self._referenced) > self._referenced_limit:
            in_use = {(each.user, name) for each in self._cache.values() for name in each.names.values()}
            self._referenced = {name: ids for name, ids in self._referenced.items() if name in in_use}
            self._referenced_limit = _REMEMBERED_NAMES + 2 * len(self._referenced)
        self._undo = {}
        try:
            yield
        except XceError:
            self._referenced |= self._undo
            for user, name in self._undo:
                self._drop(user, name)
            raise

    def ids(self, user: str, pattern: str, now: float, own_id: int) -> Indices:
        """Unfinished and recently finished jobs of that name, or else the latest one.

        A finished job that an earlier dependency has referred to is replaced by a newer one of its name, so a
        resubmitted pipeline does not wait on the failures of its last run.
        """
        finished = Selection(frozenset({user}), FINISHED, name=pattern)
        found = self._cache.pop((user, pattern), None)
        if found is None or own_id in found.names:
            found = self._find(replace(finished, ended_after=now - RECENT), _Matches(user, pattern, now), own_id)
        found.used = now
        found.remove_ended_before(now - RECENT)
        for name, latest in found.latest.items():
            referenced, before = was = self._referenced.get((user, name), (0, 0))
            if referenced < latest:
                self._undo.setdefault((user, name), was)
                _, before = self._referenced[user, name] = latest, referenced
            found.remove_finished_up_to(name, before)
        found.latest = {}
        if len(found.names) >= _MIN_CACHED_JOBS and not self._is_named(own_id, found):
            self._cache[user, pattern] = found
            if len(self._cache) > _CACHED_PATTERNS:
                self._cache.popitem(last=False)
        if found.names:
            return found.ids()
        if (job := self._store.latest_finished(finished)) is None:
            raise XceError(f"{pattern[:100]}: No matching job found")
        return Indices.one(job.id)

    def forget(self, job_ids: set[int]) -> None:
        """Drop the cached matches that include jobs which leave the history."""
        for key in [key for key, found in self._cache.items() if not found.names.keys().isdisjoint(job_ids)]:
            del self._cache[key]

    def _find(self, finished: Selection, found: _Matches, own_id: int) -> _Matches:
        assert finished.name is not None
        for job in self._store.select(finished):
            if job.id != own_id and job.outcome:
                is_over = self._store.any_unfinished(job.id) is None
                found.add(job.id, job_name(job), job.outcome.ended if is_over else None)
        for job_id, name in self._store.unfinished_named(found.user, finished.name).items():
            if job_id != own_id:
                found.add(job_id, name, None)
        return found

    def _is_named(self, job_id: int, found: _Matches) -> bool:
        job = self._store.any_unfinished(job_id)
        return bool(job and found.matches(job_name(job)))

    def _drop(self, user: str, name: str) -> None:
        for key in [key for key, found in self._cache.items() if found.user == user and found.matches(name)]:
            del self._cache[key]

    def _note(self, job: Job) -> None:
        """Update the cache after a job was submitted, modified or requeued, or has finished altogether."""
        if not self._cache:
            return
        user, name, ended = job.spec.request.user, job_name(job), job.outcome if job.state in FINISHED else None
        for key, found in list(self._cache.items()):
            if found.user != user:
                continue
            if found.names.get(job.id, name) != name or job.submitted > found.used + RECENT:
                del self._cache[key]  # the job has been renamed, or the pattern is no longer in use
            elif found.matches(name):
                found.add(job.id, name, ended.ended if ended else None)
