"""The states of the jobs and array elements that dependencies refer to, kept current as they change."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from xce.core.jobs.store import JobStore
from xce.model.indices import Indices
from xce.model.job import Job, State
from xce.model.selection import JobRef

Status = int  # a state and, for EXIT, the exit code, packed for NumPy
Positions = NDArray[np.intp]

UNKNOWN: Status = 7  # of an element whose record a copy of the cluster was not given
_STATES = list(State)
_NUMBERS = {state: number for number, state in enumerate(_STATES)}
_SPARE_ARRAYS = 16  # kept in memory although no dependency uses them


def status_of(job: Job) -> Status:
    code = job.outcome.exit_code if job.outcome and job.state is State.EXIT else None
    return _NUMBERS[job.state] + 8 * (code or 0)


def unpack(status: Status) -> tuple[State, int]:
    """The state and the exit code, which is 0 if there is none."""
    return _STATES[status % 8], status // 8


def aligned_blocks(first: int, last: int) -> Iterator[tuple[int, int]]:
    """Cover a range with the fewest blocks of 2**level numbers that start at a multiple of their size.

    Yields (level, start). Overlapping ranges share blocks, and a number lies in one block of each level.
    """
    while first <= last:
        level = min((first & -first).bit_length(), (last - first + 1).bit_length()) - 1
        yield level, first
        first += 1 << level


class Numbering:
    """Converts between an array's indices and their positions."""

    def __init__(self, array: Indices) -> None:
        self.indices = np.concatenate([np.arange(run.start, run.stop, run.step) for run in array.ranges()])

    def position(self, index: int) -> int:
        return int(self.indices.searchsorted(index))

    def select(self, chosen: Indices) -> Iterator[slice | Positions]:
        """The positions of those of `chosen` that the array has."""
        for run in chosen.ranges():
            start, end = self.position(run[0]), self.position(run[-1] + 1)
            if run.step == 1:
                yield slice(start, end)
            else:
                yield start + np.flatnonzero((self.indices[start:end] - run[0]) % run.step == 0)


class ArrayStatus:
    """The status of each element of one array, by position."""

    def __init__(self, array: Indices, records: Iterable[Job]) -> None:
        self.numbering = Numbering(array)
        self.statuses = np.full(len(array), UNKNOWN, np.int64)
        self.listeners: dict[Callable[[int | None], None], None] = {}  # get the changed position, or None for many
        self._counted: dict[Indices, Counter[Status]] = {}  # since the last change
        for job in records:
            self.set_all(job)

    def set_all(self, job: Job) -> None:
        assert job.indices
        self._counted.clear()
        for positions in self.numbering.select(job.indices):
            self.statuses[positions] = status_of(job)
        for listener in self.listeners:
            listener(None)

    def set_one(self, index: int, status: Status) -> Status:
        """Returns the status that it had."""
        self._counted.clear()
        position = self.numbering.position(index)
        before, self.statuses[position] = int(self.statuses[position]), status
        for listener in self.listeners:
            listener(position)
        return before

    def count(self, indices: Indices) -> Counter[Status]:
        if indices not in self._counted:
            chosen = np.concatenate([self.statuses[positions] for positions in self.numbering.select(indices)])
            values, counts = np.unique(chosen[chosen != UNKNOWN], return_counts=True)
            self._counted[indices] = Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        return self._counted[indices].copy()


class Target:
    """A job, or some elements of an array, with how many have each status."""

    __slots__ = ("counts", "is_range", "listeners", "ref", "with_codes")

    def __init__(self, ref: JobRef, with_codes: bool, counts: Counter[Status]) -> None:
        self.ref, self.with_codes, self.counts = ref, with_codes, counts
        self.is_range = ref.indices is not None and ref.indices.first < ref.indices.last
        self.listeners: dict[Callable[[], None], None] = {}


class _JobTargets:
    """The targets within one job, indexed so that an element finds those that contain it."""

    __slots__ = ("blocks", "targets", "whole")

    def __init__(self) -> None:
        self.targets: dict[tuple[Indices | None, bool], Target] = {}
        self.whole: list[Target] = []
        self.blocks: dict[int, dict[int, dict[Target, None]]] = {}  # by level and start

    def add(self, target: Target) -> None:
        self.targets[target.ref.indices, target.with_codes] = target
        if target.ref.indices is None:
            self.whole.append(target)
        for level, start in _blocks_of(target):
            self.blocks.setdefault(level, {}).setdefault(start, {})[target] = None

    def remove(self, target: Target) -> None:
        del self.targets[target.ref.indices, target.with_codes]
        if target.ref.indices is None:
            self.whole.remove(target)
        for level, start in _blocks_of(target):
            starts = self.blocks[level]
            del starts[start][target]
            if not starts[start]:
                del starts[start]

    def containing(self, index: int) -> Iterator[Target]:
        for level, starts in self.blocks.items():
            for target in starts.get(index >> level << level, ()):
                if target.ref.indices and index in target.ref.indices:
                    yield target


def _blocks_of(target: Target) -> Iterator[tuple[int, int]]:
    for first, last, _ in target.ref.indices.runs if target.ref.indices else ():
        yield from aligned_blocks(first, last)


class Targets:
    """Counts the states of the jobs and elements that conditions refer to, and notifies their listeners."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._jobs: dict[int, _JobTargets] = {}
        self._arrays: dict[int, ArrayStatus] = {}
        self._array_limit = _SPARE_ARRAYS
        self._array_indices: dict[int, Indices | None] = {}
        self.changed: dict[Target, None] = {}  # their listeners are yet to be notified

    def array_of(self, job_id: int) -> Indices | None:
        """A job's array indices. None for a plain job, and for one that a copy of the cluster was not given."""
        if job := self._store.any_unfinished(job_id):
            return job.spec.array
        if job_id not in self._array_indices:
            if (job := next(self._store.each_finished(job_id), None)) is None:
                return None
            if len(self._array_indices) > 4096:
                self._array_indices.clear()
            self._array_indices[job_id] = job.spec.array
        return self._array_indices[job_id]

    def array_status(self, job_id: int) -> ArrayStatus | None:
        """The statuses of an array's elements, kept current while they have a listener or the job has a target."""
        if job_id not in self._arrays and (array := self.array_of(job_id)):
            if len(self._arrays) > self._array_limit:
                self._arrays = {key: each for key, each in self._arrays.items() if each.listeners or key in self._jobs}
                self._array_limit = _SPARE_ARRAYS + 2 * len(self._arrays)
            status = self._arrays[job_id] = ArrayStatus(array, self._store.each_finished(job_id))
            for job in self._store.unfinished(JobRef(job_id)):
                status.set_all(job)
        return self._arrays.get(job_id)

    def count(self, ref: JobRef, with_codes: bool = False) -> Counter[Status]:
        if ref.indices is None and not with_codes:
            return Counter({_NUMBERS[state]: count for state, count in self._store.counts(ref.id).items()})
        if ref.indices is None or ref.indices.first == ref.indices.last:
            return Counter(map(status_of, self._store.find(ref)))
        array = self.array_status(ref.id)
        return array.count(ref.indices) if array else Counter()

    def listen(self, ref: JobRef, with_codes: bool, listener: Callable[[], None]) -> Target:
        """`with_codes` asks for exit codes, which a whole job's counts otherwise leave out."""
        indices = ref.indices or (self.array_of(ref.id) if with_codes else None)
        with_codes = with_codes or indices is not None
        job = self._jobs.get(ref.id) or self._jobs.setdefault(ref.id, _JobTargets())
        if (target := job.targets.get((indices, with_codes))) is None:
            ref = JobRef(ref.id, indices)
            job.add(target := Target(ref, with_codes, self.count(ref, with_codes)))
        target.listeners[listener] = None
        return target

    def stop_listening(self, target: Target, listener: Callable[[], None]) -> None:
        del target.listeners[listener]
        if not target.listeners:
            job = self._jobs[target.ref.id]
            job.remove(target)
            if not job.targets:
                del self._jobs[target.ref.id]

    def state_changed(self, job: Job) -> bool:
        """Call when a record's state has changed. Returns whether any condition tests its job."""
        if is_tested := job.id in self._jobs or job.id in self._arrays:
            self._update(job)
        return is_tested

    def _update(self, job: Job) -> None:
        targets, array = self._jobs.get(job.id) or _JobTargets(), self._arrays.get(job.id)
        self.changed.update(dict.fromkeys(targets.whole))
        if job.indices is None:
            return
        status = status_of(job)
        if job.count <= max(64, len(targets.targets)):
            for index in job.indices:
                before = array.set_one(index, status) if array else UNKNOWN
                for target in targets.containing(index):
                    self.changed[target] = None
                    if target.is_range:
                        target.counts[before] -= 1
                        target.counts[status] += 1
                        target.counts.pop(UNKNOWN, None)
                    else:
                        target.counts = Counter([status])
            return
        if array:
            array.set_all(job)
        for target in targets.targets.values():
            self.changed[target] = None
            if target.is_range:
                target.counts = self.count(target.ref)
            elif target.ref.indices and target.ref.indices.first in job.indices:
                target.counts = Counter([status])

    def notify_listeners(self) -> None:
        changed, self.changed = self.changed, {}
        for target in changed:
            if target.ref.indices is None:
                target.counts = self.count(target.ref, target.with_codes)
            for listener in target.listeners:
                listener()

    def forget(self, job_id: int) -> bool:
        """Drop what is known of a job that leaves the history. Returns whether anything still listens to it."""
        self._array_indices.pop(job_id, None)
        if job_id in self._jobs or (job_id in self._arrays and self._arrays[job_id].listeners):
            return True
        self._arrays.pop(job_id, None)
        return False
