"""The job records: unfinished ones in memory, and finished ones in the history.

A record is a `Job`. It stands for a plain job, one array element, or many elements that so far share one history.
Most records of a long queue are packed (`xce.core.jobs.packing`). Asking for one by its id unpacks it, and listings get
copies.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from heapq import merge
from itertools import chain
from operator import attrgetter

from msgspec.structs import replace

from xce.core.jobs.name_index import NameIndex
from xce.core.scheduler.queue.request_classes import PackedJob
from xce.model.changes import History
from xce.model.indices import MAX_INDEX, Indices
from xce.model.job import FINISHED, STARTED, WAITING, Job, State
from xce.model.selection import JobRef, Selection, job_name
from xce.model.spec import Request

Key = tuple[int, int]

_KEY = attrgetter("key")
_CACHED_COUNTS = 4096
RECORDS_IN_PART = 1000  # of an array, which one request changes in about 0.1 s


class JobArray:
    """An array's unfinished records, by their last index."""

    __slots__ = ("counts", "has_all_counts", "range_keys", "ranges", "records")

    def __init__(self) -> None:
        self.records: dict[int, Job] = {}
        self.ranges: dict[int, Job] = {}  # those that may stand for several elements
        self.range_keys: list[int] = []  # the keys of `ranges`, sorted
        self.counts: Counter[State] = Counter()
        self.has_all_counts = False  # whether `counts` includes elements that finished before it was loaded


class JobStore:
    """Finds, counts and splits job records, and tracks which have changed since the last drain."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._live: dict[int, Job | JobArray] = {}
        self.packed: dict[int, PackedJob] = {}  # pending jobs that are not in `_live`
        self.packed_counts: Counter[Request] = Counter()
        self.unpacked_lately: deque[PackedJob] = deque()  # of jobs in `_live` that may be packed, oldest first
        self._changed: dict[Key, Job] = {}  # since the last drain
        self._ended: dict[int, dict[Key, Job]] = {}  # finished, and not yet in the history
        self._revived: set[Key] = set()  # records whose copy in the history is out of date
        self._final_counts: dict[int, Counter[State]] = {}
        self._names: NameIndex | None = None  # built when first needed
        self.on_name_change: Callable[[Job], None] = lambda job: None  # a job has entered or left `_names`
        self.count_in_group: Callable[[Job, int], None] = lambda job, change: None  # unfinished elements of a job group
        self.pending = 0
        self.pending_by_user: dict[str, int] = {}  # has every user who has had an unfinished job since the start

    def drain(self) -> tuple[list[Job], list[Key]]:
        """Take the changed records, and the keys of those that leave the history."""
        drained = list(self._changed.values()), list(self._revived)
        self._changed.clear()
        self._ended.clear()
        self._revived.clear()
        return drained

    @property
    def needs_drain(self) -> bool:
        return len(self._changed) >= RECORDS_IN_PART

    # Changing

    def add(self, job: Job, *, is_new: bool = False) -> None:
        """Take an unfinished record into memory. `is_new` says that its job has no history."""
        self._count_pending(job, job.count * (job.state in WAITING))
        if job.spec.job_group:
            self.count_in_group(job, job.count)
        if job.indices is None:
            self._live[job.id] = job
        else:
            array = self._live.get(job.id) or JobArray()
            assert isinstance(array, JobArray)
            self._live[job.id] = array
            array.has_all_counts |= is_new
            array.counts[job.state] += job.count
            _add_to_array(array, job)
        if self._names is not None:
            self.note_name(job)

    def count_loaded(self, request: Request, count: int) -> None:
        """Count the jobs that a restart has put in `packed`."""
        self.packed_counts[request] += count
        self.pending += count
        self.pending_by_user[request.user] = self.pending_by_user.get(request.user, 0) + count

    def replace_with_packed(self, packed: PackedJob) -> None:
        del self._live[packed.job_id]
        self.packed[packed.job_id] = packed
        self.packed_counts[packed.request] += 1

    def unpack_where(self, matches: Callable[[Request], bool]) -> None:
        if requests := set(filter(matches, self.packed_counts)):
            for job_id in [job_id for job_id, packed in self.packed.items() if packed.request in requests]:
                self._unpack(job_id)

    def _unpack(self, job_id: int) -> Job | None:
        """Move a job to `_live`, if it is packed."""
        packed = self.packed.pop(job_id, None)
        if packed is None:
            return None
        self.packed_counts[packed.request] -= 1
        if not self.packed_counts[packed.request]:
            del self.packed_counts[packed.request]
        self.unpacked_lately.append(packed)
        job = self._live[job_id] = packed.job
        return job

    def _count_pending(self, job: Job, change: int) -> None:
        user = job.spec.request.user
        self.pending += change
        self.pending_by_user[user] = self.pending_by_user.get(user, 0) + change

    def touch(self, job: Job) -> None:
        """Mark a record as changed, so that the next drain writes it."""
        self._changed[job.key] = job

    def set_state(self, job: Job, state: State) -> None:
        key, was, array = job.key, job.state, self._live.get(job.id) or self._unpack(job.id)
        self._changed[key] = job
        job.state = state
        count = 1 if array is job else job.count
        if change := (state in WAITING) - (was in WAITING):
            self._count_pending(job, count * change)
        if type(array) is JobArray:
            array.counts[was] -= count
            array.counts[state] += count
        if state not in FINISHED:
            return
        self._ended.setdefault(job.id, {})[key] = job
        if job.spec.job_group:
            self.count_in_group(job, -count)
        if type(array) is JobArray:
            del array.records[key[1]]
            _remove_range(array, key[1])
            if array.records:
                return
            if array.has_all_counts:
                self._cache_counts(job.id, array.counts)
        del self._live[job.id]
        if self._names is not None:
            self._names.remove(job)
            self.on_name_change(job)

    def split(self, job: Job, chosen: Indices, rest: Indices) -> Job:
        """Give some of an unfinished record's elements a record of their own. `job` keeps the rest."""
        array = self._live[job.id]
        assert isinstance(array, JobArray)
        part = replace(job, indices=chosen)
        job.indices = rest
        for each in (part, job):
            _add_to_array(array, each)
            self._changed[each.key] = each
        return part

    def revive(self, finished: Job, chosen: Indices | None, state: State) -> Job:
        """Bring a finished record, or some of its elements, back into memory."""
        array = self._live.get(finished.id)
        # Counted now, since a query can do that only while the history is up to date.
        counts = self.counts(finished.id) if finished.indices and array is None else None
        self._revived.add(finished.key)
        self._ended.get(finished.id, {}).pop(finished.key, None)
        self._final_counts.pop(finished.id, None)
        job = replace(finished, state=state)
        if finished.indices and chosen:
            job.indices, rest = finished.indices.split(chosen)
            if rest:
                remainder = replace(finished, indices=rest)
                self._changed[remainder.key] = self._ended.setdefault(job.id, {})[remainder.key] = remainder
        if counts:
            array = self._live[job.id] = JobArray()
            array.counts, array.has_all_counts = Counter(counts), True
        if isinstance(array, JobArray):
            array.counts[finished.state] -= job.count
        self.add(job)
        self.touch(job)
        return job

    def rewrite_finished(self, job: Job) -> None:
        """Replace a finished record, or add one that has been split off from it."""
        self._revived.add(job.key)
        self._changed[job.key] = self._ended.setdefault(job.id, {})[job.key] = job

    def forget(self, job_ids: Iterable[int]) -> None:
        for job_id in job_ids:
            self._final_counts.pop(job_id, None)

    # Reading

    def has(self, job: Job) -> bool:
        """Whether this very record is an unfinished one."""
        return self._live.get(job.id) is job or self.holder(*job.key) is job

    def holder(self, job_id: int, index: int) -> Job | None:
        """The unfinished record that stands for an element. A plain job's index is 0."""
        found = self._live.get(job_id) or self._unpack(job_id)
        if not isinstance(found, JobArray):
            return None if index else found
        if index in found.records:
            return found.records[index]
        keys = found.range_keys
        for place in range(bisect_left(keys, index), len(keys)):
            job = found.ranges[keys[place]]
            if job.indices and job.indices.runs[0][0] <= index and index in job.indices:
                return job
        return None

    def any_unfinished(self, job_id: int) -> Job | None:
        found = self._live.get(job_id) or self._unpack(job_id)
        return next(reversed(found.records.values())) if isinstance(found, JobArray) else found

    def unfinished(self, ref: JobRef) -> list[Job]:
        """Whole records, which may stand for more elements than `ref` names."""
        found = self._live.get(ref.id) or self._unpack(ref.id)
        if not isinstance(found, JobArray):
            return [found] if found and ref.indices is None else []
        if ref.indices and len(ref.indices) == 1:
            return list(filter(None, [self.holder(ref.id, ref.indices.first)]))
        records = found.records
        if ref.indices is None:
            return [job for _, job in sorted(records.items())]
        first, last = ref.indices.first, ref.indices.last
        near = [key for key in records if first <= key <= last]
        near += found.range_keys[bisect_right(found.range_keys, last) :]
        return [records[key] for key in sorted(near) if _overlaps(records[key], ref.indices)]

    def finished(self, ref: JobRef) -> list[Job]:
        """Whole finished records, which may stand for more elements than `ref` names."""
        if self._is_unfinished_plain_job(ref.id):
            return []
        stored = [job for job in self._stored(ref) if job.key not in self._revived]
        every = sorted([*stored, *self._ended.get(ref.id, {}).values()], key=_KEY)
        return [job for job in every if _overlaps(job, ref.indices)]

    def _is_unfinished_plain_job(self, job_id: int) -> bool:
        return isinstance(self._live.get(job_id), Job) or job_id in self.packed

    def _stored(self, ref: JobRef) -> Iterator[Job]:
        """The history's records that `ref` overlaps, and perhaps some between them."""
        if ref.indices is None or len(ref.indices) == 1:
            return self.history.records(ref.id, ref.indices.first if ref.indices else None)
        return self.history.records_between(ref.id, ref.indices.first, ref.indices.last)

    def parts(self, ref: JobRef, *, with_finished: bool) -> list[JobRef]:
        """`ref` in ascending parts of about `RECORDS_IN_PART` records each. A smaller one is its own only part."""
        found = self._live.get(ref.id)
        if self._is_unfinished_plain_job(ref.id) or (ref.indices and len(ref.indices) <= RECORDS_IN_PART):
            return [ref]
        keys = [
            *(found.records if isinstance(found, JobArray) else ()),
            *(self.history.last_indices(ref.id) if with_finished else ()),
        ]
        if len(keys) <= RECORDS_IN_PART or not ((job := self.any_record(JobRef(ref.id))) and job.spec.array):
            return [ref]
        parts, rest = [], ref.indices or Indices(((1, MAX_INDEX, 1),))
        for key in sorted(keys)[RECORDS_IN_PART - 1 : -1 : RECORDS_IN_PART]:
            part, rest = rest.cut(key + 1)
            parts.append(part)
        return [JobRef(ref.id, part) for part in (*parts, rest) if part]

    def each_finished(self, job_id: int) -> Iterator[Job]:
        """A job's finished records, in no order. They are read lazily."""
        yield from self._ended.get(job_id, {}).values()
        yield from (job for job in self.history.records(job_id) if job.key not in self._revived)

    def failed(self, ref: JobRef) -> Iterator[Job]:
        """The whole records in EXIT that `ref` overlaps. They are read lazily."""
        if self._is_unfinished_plain_job(ref.id):
            return
        recent = dict(self._ended.get(ref.id, {}))
        candidates = self._stored(ref) if ref.indices else self.history.failed(ref.id)
        stored = (job for job in candidates if job.key not in self._revived and job.key not in recent)
        for job in chain(stored, recent.values()):
            if job.state is State.EXIT and _overlaps(job, ref.indices):
                yield job

    def any_record(self, ref: JobRef) -> Job | None:
        """One whole record that `ref` overlaps: an unfinished one, if there is one."""
        if ref.indices is None:
            return self.any_unfinished(ref.id) or next(self.each_finished(ref.id), None)
        if len(ref.indices) == 1:
            return next(iter(self.unfinished(ref) or self.finished(ref)), None)
        stored = (job for job in self._stored(ref) if job.key not in self._revived)
        records = chain(self.unfinished(ref), self._ended.get(ref.id, {}).values(), stored)
        return next((job for job in records if _overlaps(job, ref.indices)), None)

    def find(self, ref: JobRef) -> list[Job]:
        jobs = self.unfinished(ref)
        if not (jobs and ref.indices and len(ref.indices) == 1):
            jobs += self.finished(ref)
        if ref.indices:
            jobs = [_restricted(job, ref.indices) for job in jobs]
        return sorted(jobs, key=_KEY)

    def counts(self, job_id: int) -> Mapping[State, int]:
        found = self._live.get(job_id)
        if isinstance(found, Job):
            return {found.state: 1}
        if job_id in self.packed:
            return {State.PEND: 1}
        if found is None:
            counts = self._final_counts.get(job_id) or self._cache_counts(job_id, self._finished_counts(job_id))
            return +counts
        if not found.has_all_counts:
            finished = self._finished_counts(job_id)
            for state in FINISHED:
                found.counts[state] = finished[state]
            found.has_all_counts = True
        return +found.counts

    def running(self, job_id: int) -> int:
        """The number of an array's elements that have started and not finished."""
        found = self._live.get(job_id)
        return sum([found.counts[state] for state in STARTED]) if isinstance(found, JobArray) else 0

    def _finished_counts(self, job_id: int) -> Counter[State]:
        if job_id not in self._ended and all(key[0] != job_id for key in self._revived):  # the history has them all
            return self.history.counts(job_id)
        counts: Counter[State] = Counter()
        for job in self.finished(JobRef(job_id)):
            counts[job.state] += job.count
        return counts

    def _cache_counts(self, job_id: int, counts: Counter[State]) -> Counter[State]:
        if len(self._final_counts) >= _CACHED_COUNTS:
            self._final_counts.clear()
        self._final_counts[job_id] = counts
        return counts

    def __iter__(self) -> Iterator[Job]:
        """The unfinished records in key order, with copies of packed ones. They may change between two steps."""
        return self._records(chain(self._live, self.packed))

    def unpacked(self) -> Iterator[Job]:
        """As `__iter__`, without the jobs that `packed_counts` counts now."""
        return self._records(list(self._live))

    def _records(self, ids: Iterable[int]) -> Iterator[Job]:
        for job_id in sorted(ids):
            found = self._live.get(job_id) or self._peek(job_id)
            if isinstance(found, JobArray):
                yield from [job for _, job in sorted(found.records.items())]
            elif found:
                yield found

    def _peek(self, job_id: int) -> Job | None:
        packed = self.packed.get(job_id)
        return packed.peek() if packed else None

    def ids(self) -> list[int]:
        """The ids of the unfinished jobs, in order."""
        return sorted(chain(self._live, self.packed))

    def newest(self, before: Key) -> Iterator[Job]:
        ids = self.ids()
        for job_id in reversed(ids[: bisect_right(ids, before[0])]):
            found = self._live.get(job_id) or self._peek(job_id)
            if isinstance(found, JobArray):
                yield from [job for _, job in sorted(found.records.items(), reverse=True) if job.key < before]
            elif found and (job_id, 0) < before:
                yield found

    def select(self, selection: Selection) -> Iterator[Job]:
        seen: set[Key] = set()  # those that may finish, and so come up again, while the caller reads on
        if selection.states is None or selection.states - FINISHED:
            for job in self._records(self._ids_for(selection)):
                if job.state not in FINISHED and selection.matches(job):
                    if job.run:
                        seen.add(job.key)
                    yield job
        if selection.states is None or selection.states & FINISHED:
            recent = {key: job for jobs in self._ended.values() for key, job in jobs.items() if selection.matches(job)}
            hidden = self._revived | recent.keys()
            stored = (job for job in self.history.finished(selection) if job.key not in hidden)
            for job in merge(stored, sorted(recent.values(), key=_KEY), key=_KEY):
                if job.key not in seen:
                    yield job

    def _ids_for(self, selection: Selection) -> Iterable[int]:
        """The unfinished jobs, without the packed ones that cannot match. Those have no host and no job group."""
        wants_pending = selection.states is None or State.PEND in selection.states
        if not wants_pending or selection.hosts is not None or (selection.job_group or "").strip("/"):
            return self._live
        requests = set(filter(selection.matches_request, self.packed_counts))
        if len(requests) == len(self.packed_counts):
            return chain(self._live, self.packed)
        return chain(self._live, [job_id for job_id, packed in self.packed.items() if packed.request in requests])

    # Names

    def unfinished_named(self, user: str, pattern: str) -> dict[int, str]:
        """The ids and names of a user's unfinished jobs that match."""
        if self._names is None:
            self._names = NameIndex()
            for job in self:
                self.note_name(job)
        return {
            job_id: name
            for job_id, name in self._names.matching(user, pattern)
            if (record := self._peek(job_id) or self.any_unfinished(job_id))
            and job_name(record) == name  # it may have been renamed
        }

    def latest_finished(self, selection: Selection) -> Job | None:
        return next(self.history.finished(selection, newest_first=True), None)

    def note_name(self, job: Job) -> None:
        if self._names is not None:
            self._names.add(job)
            self.on_name_change(job)


def _add_to_array(array: JobArray, job: Job) -> None:
    assert job.indices
    first, last = job.indices.first, job.indices.last
    array.records[last] = job
    if first < last:
        if last not in array.ranges:
            insort(array.range_keys, last)
        array.ranges[last] = job
    else:
        _remove_range(array, last)


def _remove_range(array: JobArray, last: int) -> None:
    if array.ranges.pop(last, None):
        del array.range_keys[bisect_left(array.range_keys, last)]


def _overlaps(job: Job, indices: Indices | None) -> bool:
    return indices is None or (job.indices is not None and bool(job.indices.split(indices)[0]))


def _restricted(job: Job, indices: Indices) -> Job:
    assert job.indices
    inside, outside = job.indices.split(indices)
    return replace(job, indices=inside) if outside else job
