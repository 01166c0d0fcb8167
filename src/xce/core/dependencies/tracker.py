"""Resolves job dependencies, and tracks the jobs that wait for them."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from xce.core.dependencies.conditions import UNMET_KEPT, Graph, Node, Verdict
from xce.core.dependencies.names import Names
from xce.core.dependencies.targets import Targets, unpack
from xce.core.dependencies.watches import AnyWatch, ElementWatch, Watch
from xce.core.jobs.store import JobStore, Key
from xce.model.dependency import All, Condition, Each, Not, Test, dependency_text, has_pairwise, parse_dependency
from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.job import Job, State
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef
from xce.protocol.cluster import Truth

_IDLE_WATCHES = 1024  # conditions that are kept current although no job waits for them, such as those of bwait
_TEXT_SHOWN = 200  # characters of a condition
_OPERANDS_SHOWN = 20  # enough to fill those


class Dependencies:
    """Keeps the verdict of every watched dependency current, and reports the waiting jobs that are decided."""

    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._names = Names(store)
        self._targets = Targets(store)
        self._graph = Graph(self._targets)
        self._watches: dict[tuple[Condition, int], AnyWatch] = {}
        self._idle: OrderedDict[AnyWatch, None] = OrderedDict()  # the least recently used first
        self._changed: dict[AnyWatch, None] = {}
        self.state_changed = self._targets.state_changed
        self.array_of = self._targets.array_of

    # Turning names into ids

    def resolve(self, user: str, text: str, now: float, array: Indices | None = None, own_id: int = 0) -> Condition:
        """Parse a dependency and turn its job names into ids. `array` and `own_id` are the dependent job's."""

        def bind(test: Test) -> Condition:
            if test.pairwise and array is None:
                test = replace(test, pairwise=False)
            if isinstance(test.job, int):
                return self._checked(test, array, own_id)
            ids = self._names.ids(user, test.job, now, own_id)
            if ids.first < ids.last and not test.indices and not test.pairwise:
                return Each(replace(test, job=0), ids)
            bound = tuple(self._checked(replace(test, job=job_id), array, own_id) for job_id in ids)
            return bound[0] if len(bound) == 1 else All(bound)

        with self._names.resolving():
            return rewrite(parse_dependency(text), bind)

    def _checked(self, test: Test, array: Indices | None, own_id: int) -> Test:
        ref = _ref(test)
        if ref.id == own_id:
            raise XceError("A job cannot depend on itself")
        size = self._targets.count(ref).total()
        if not size or (ref.indices and size < len(ref.indices)):
            raise XceError(f"{ref}: No matching job found")
        if test.pairwise and array and (size != len(array) or self.array_of(ref.id) is None):
            raise XceError(f"{ref.id}[*] pairs arrays of one size, but it has {size:,} elements and not {len(array):,}")
        return test

    def forget(self, job_ids: set[int]) -> None:
        """Drop what is known of finished jobs that leave the history. No job may be waiting for them."""
        self._names.forget(job_ids)
        if watched := [job_id for job_id in job_ids if self._targets.forget(job_id)]:
            while self._idle:
                self._close(next(iter(self._idle)))
            for job_id in watched:
                self._targets.forget(job_id)

    # Waiting

    def watch(self, job: Job) -> AnyWatch:
        """The watch on a waiting record's condition. Unless a record is added, a later call may close it."""
        assert job.condition
        return self._watch(job.condition, job if job.indices and has_pairwise(job.condition) else None)

    def _watch(self, condition: Condition, by_element: Job | None = None) -> AnyWatch:
        self._targets.notify_listeners()
        watch = self._watches.get((condition, by_element.id if by_element else 0))
        if watch is None:
            if by_element:
                watch = ElementWatch(by_element, self._graph, self._targets, self._changed)
            else:
                watch = Watch(condition, self._graph, self._changed)
            self._watches[watch.key] = watch
        if not watch.jobs:
            self._idle[watch] = None
            self._idle.move_to_end(watch)
            while len(self._idle) > _IDLE_WATCHES:
                self._close(next(iter(self._idle)))
        return watch

    def add_waiting(self, watch: AnyWatch, job: Job) -> None:
        self._idle.pop(watch, None)
        watch.jobs[job.key] = job
        if job.spec.end_if_orphaned and isinstance(watch, Watch):
            watch.end_if_orphaned[job.key] = job

    def remove_waiting(self, watch: AnyWatch, key: Key) -> None:
        del watch.jobs[key]
        if isinstance(watch, Watch):
            watch.end_if_orphaned.pop(key, None)
        if not watch.jobs:
            self._idle[watch] = None

    def close_if_idle(self, watch: AnyWatch) -> None:
        if watch in self._idle:
            self._close(watch)

    def _close(self, watch: AnyWatch) -> None:
        del self._idle[watch], self._watches[watch.key]
        self._changed.pop(watch, None)
        watch.close()

    def take_decided(self) -> list[tuple[Job, list[int] | None]]:
        """The waiting records that may now be released or ended, in key order, with their indices if only some may."""
        self._targets.notify_listeners()
        decided: dict[Key, tuple[Job, list[int] | None]] = {}
        for watch in self._changed:
            whole: Iterable[Job] = ()
            if isinstance(watch, Watch):
                holds, final = watch.node.verdict
                whole = watch.jobs.values() if holds else watch.end_if_orphaned.values() if final else ()
            elif (indices := watch.take_decided()) is None:
                whole = watch.jobs.values()
            else:
                by_record: dict[Key, list[int]] = {}
                for index in sorted(indices) if watch.jobs else ():
                    if (job := self._store.holder(watch.key[1], index)) and job.key in watch.jobs:
                        by_record.setdefault(job.key, []).append(index)
                decided |= {key: (watch.jobs[key], some) for key, some in by_record.items()}
            decided |= {job.key: (job, None) for job in whole}
        self._changed.clear()
        return [decided[key] for key in sorted(decided)]

    # Answering questions

    def _node(self, condition: Condition) -> Node:
        watch = self._watch(condition)
        assert isinstance(watch, Watch)
        return watch.node

    def verdict(self, condition: Condition) -> Verdict:
        return self._node(condition).verdict

    def reasons(self, condition: Condition) -> list[Reason]:
        unmet = self._node(condition).unmet()
        shown = [(each, True) for each in unmet.never] + [(each, False) for each in unmet.not_yet]
        reasons = [self._reason(each, never) for each, never in shown[:UNMET_KEPT]]
        if unmet.number > UNMET_KEPT:
            reasons.append(Reason(Code.DEPENDENCY, f"waits for {unmet.number - UNMET_KEPT:,} more conditions"))
        return reasons

    def _reason(self, condition: Condition, never: bool) -> Reason:
        condition = _abridged(condition)
        refs = list(dict.fromkeys(map(_ref, tests_in(condition))))
        facts = "; ".join(self._describe(ref) for ref in refs[:UNMET_KEPT])
        text = dependency_text(condition)[:_TEXT_SHOWN]
        if never:
            return Reason(Code.DEPENDENCY_NEVER, f"its dependency {text} can never be met: {facts}", 0, str(refs[0]))
        return Reason(Code.DEPENDENCY, f"waits for {text}: {facts}", 0, str(refs[0]))

    def _describe(self, ref: JobRef) -> str:
        counts: Counter[State] = Counter()
        for status, count in self._targets.count(ref).items():
            counts[unpack(status)[0]] += count
        if counts.total() == 1:
            return f"job {ref} is {next(iter(counts))}"
        return f"job {ref} has " + ", ".join(f"{counts[state]:,} {state}" for state in State if state in counts)

    def for_element(self, job: Job, index: int) -> Condition:
        """The condition of one element of a waiting record."""
        assert job.condition
        if not (job.spec.array and has_pairwise(job.condition)):
            return job.condition
        position = job.spec.array.position(index)

        def counterpart(test: Test) -> Test:
            their_array = self.array_of(_ref(test).id) if test.pairwise else None
            return replace(test, pairwise=False, indices=Indices.one(their_array.at(position))) if their_array else test

        return rewrite(job.condition, counterpart)

    def doomed(self, job: Job) -> tuple[JobRef, Reason] | None:
        """A waiting record's job, or one of its elements, whose dependency can never be met."""
        if job.condition is None:
            return None
        watch = self.watch(job)
        if isinstance(watch, Watch):
            is_doomed = watch.node.verdict.truth is Truth.NEVER
            return (JobRef(job.id, job.indices), self.reasons(job.condition)[0]) if is_doomed else None
        assert job.indices
        if doomed := watch.having(Truth.NEVER, job.indices):
            return JobRef(job.id, Indices.one(doomed.first)), self.reasons(self.for_element(job, doomed.first))[0]
        return None


def tests_in(condition: Condition) -> Iterator[Test]:
    if isinstance(condition, Test):
        yield condition
    elif isinstance(condition, Each):
        yield from condition.tests()
    else:
        for operand in (condition.operand,) if isinstance(condition, Not) else condition.operands:
            yield from tests_in(operand)


def rewrite(condition: Condition, change: Callable[[Test], Condition]) -> Condition:
    """Replace each test, except those of an `Each`, which are already resolved and are never element by element."""
    if isinstance(condition, Test):
        return change(condition)
    if isinstance(condition, Each):
        return condition
    if isinstance(condition, Not):
        return Not(rewrite(condition.operand, change))
    return type(condition)(tuple(rewrite(operand, change) for operand in condition.operands))


def _abridged(condition: Condition) -> Condition:
    """The condition with only the first operands of each operator."""
    if isinstance(condition, Test):
        return condition
    if isinstance(condition, Each):
        return All(tuple(islice(condition.tests(), _OPERANDS_SHOWN)))
    if isinstance(condition, Not):
        return Not(_abridged(condition.operand))
    return type(condition)(tuple(map(_abridged, condition.operands[:_OPERANDS_SHOWN])))


def _ref(test: Test) -> JobRef:
    assert isinstance(test.job, int)
    return JobRef(test.job, test.indices)
