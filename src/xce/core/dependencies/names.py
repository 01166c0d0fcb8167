"""The jobs that a name or a pattern in a dependency means."""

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

RECENT = 3600  # seconds for which a finished job still answers to its name beside newer ones
_REMEMBERED_NAMES = 10_000
_KEPT_MATCHES = 256
_WORTH_KEEPING = 16  # jobs: fewer are found again as quickly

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
    def __init__(self, records: JobStore) -> None:
        self._records = records
        self._kept: OrderedDict[Name, _Matches] = OrderedDict()  # the least recently used first
        # The highest id that a dependency has meant by a name, and the one that it meant before that.
        self._meant: dict[Name, tuple[int, int]] = {}
        self._meant_limit = _REMEMBERED_NAMES
        self._undo: dict[Name, tuple[int, int]] = {}
        records.on_name_change = self._note

    @contextmanager
    def resolving(self) -> Iterator[None]:
        """Surrounds the look-ups of one dependency, which has meant no job if it is refused."""
        if len(self._meant) > self._meant_limit:
            in_use = {(each.user, name) for each in self._kept.values() for name in each.names.values()}
            self._meant = {name: ids for name, ids in self._meant.items() if name in in_use}
            self._meant_limit = _REMEMBERED_NAMES + 2 * len(self._meant)
        self._undo = {}
        try:
            yield
        except XceError:
            self._meant |= self._undo
            for user, name in self._undo:
                self._drop(user, name)
            raise

    def ids(self, user: str, pattern: str, now: float, own_id: int) -> Indices:
        """Unfinished and recently finished jobs of that name, or else the latest one.

        A finished job that an earlier dependency has meant gives way to a newer one of its name, so a pipeline that
        is submitted again does not wait on the failures of its last run.
        """
        theirs = Selection(frozenset({user}), FINISHED, name=pattern)
        found = self._kept.pop((user, pattern), None)
        if found is None or own_id in found.names:
            found = self._find(replace(theirs, ended_after=now - RECENT), _Matches(user, pattern, now), own_id)
        found.used = now
        found.remove_ended_before(now - RECENT)
        for name, latest in found.latest.items():
            meant, before = was = self._meant.get((user, name), (0, 0))
            if meant < latest:
                self._undo.setdefault((user, name), was)
                _, before = self._meant[user, name] = latest, meant
            found.remove_finished_up_to(name, before)
        found.latest = {}
        if len(found.names) >= _WORTH_KEEPING and not self._is_named(own_id, found):
            self._kept[user, pattern] = found
            if len(self._kept) > _KEPT_MATCHES:
                self._kept.popitem(last=False)
        if found.names:
            return found.ids()
        if (job := self._records.latest_finished(theirs)) is None:
            raise XceError(f"{pattern[:100]}: No matching job found")
        return Indices.one(job.id)

    def forget(self, job_ids: set[int]) -> None:
        """These jobs leave the history."""
        for key in [key for key, found in self._kept.items() if not found.names.keys().isdisjoint(job_ids)]:
            del self._kept[key]

    def _find(self, finished: Selection, found: _Matches, own_id: int) -> _Matches:
        assert finished.name is not None
        for job in self._records.select(finished):
            if job.id != own_id and job.outcome:
                is_over = self._records.any_unfinished(job.id) is None
                found.add(job.id, job_name(job), job.outcome.ended if is_over else None)
        for job_id, name in self._records.unfinished_named(found.user, finished.name).items():
            if job_id != own_id:
                found.add(job_id, name, None)
        return found

    def _is_named(self, job_id: int, found: _Matches) -> bool:
        job = self._records.any_unfinished(job_id)
        return bool(job and found.matches(job_name(job)))

    def _drop(self, user: str, name: str) -> None:
        for key in [key for key, found in self._kept.items() if found.user == user and found.matches(name)]:
            del self._kept[key]

    def _note(self, job: Job) -> None:
        """A job has been submitted, modified or requeued, or the last of its elements has finished."""
        if not self._kept:
            return
        user, name, ended = job.spec.request.user, job_name(job), job.outcome if job.state in FINISHED else None
        for key, found in list(self._kept.items()):
            if found.user != user:
                continue
            if found.names.get(job.id, name) != name or job.submitted > found.used + RECENT:
                del self._kept[key]  # the job has been renamed, or the pattern is no longer in use
            elif found.matches(name):
                found.add(job.id, name, ended.ended if ended else None)
