"""What a dependency refers to, and whether it holds."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from xce.control.records import Records
from xce.model.cluster import Truth
from xce.model.dependency import All, AnyOf, Condition, Not, Test
from xce.model.dependency_syntax import dependency_text, parse_dependency
from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.job import FINISHED, STARTED, WAITING, Job, State
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef, Selection, job_name

RECENT = 3600  # seconds for which a finished job still answers to its name beside newer ones
_REMEMBERED_NAMES = 10_000
_REASONS_SHOWN = 5
_READ_FOR_DOOM = 10_000  # finished records of each array
_TRIED_FOR_DOOM = 5  # elements whose counterparts ended alike

_COMPARE: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le,
}  # fmt: skip
_DONE, _EXIT = frozenset({State.DONE}), frozenset({State.EXIT})
_STATES = {
    "done": _DONE, "post_done": _DONE, "numdone": _DONE,
    "exit": _EXIT, "post_err": _EXIT, "numexit": _EXIT,
    "ended": FINISHED, "numended": FINISHED,
    "started": STARTED | FINISHED,
    "numstart": STARTED, "numrun": frozenset({State.RUN}),
    "numpend": frozenset({State.PEND}), "numhold": frozenset({State.PSUSP}),
}  # fmt: skip


class Verdict(NamedTuple):
    holds: bool
    final: bool  # only a requeue by hand could change it

    @property
    def truth(self) -> Truth:
        return Truth.MET if self.holds else Truth.NEVER if self.final else Truth.NOT_YET


class Dependencies:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._named: dict[tuple[str, str], int] = {}  # by user and name: the highest id that a dependency has meant

    def resolve(self, user: str, text: str, now: float, array: Indices | None = None, own_id: int = 0) -> Condition:
        """`array` and `own_id` are the dependent job's."""
        named: dict[tuple[str, str], int] = {}

        def bind(test: Test) -> Condition:
            ids = [test.job] if isinstance(test.job, int) else self._ids_named(user, test.job, now, own_id, named)
            bound = tuple(self._checked(replace(test, job=job_id), array, own_id) for job_id in ids)
            return bound[0] if len(bound) == 1 else All(bound)

        condition = rewrite(parse_dependency(text), bind)
        if len(self._named) > _REMEMBERED_NAMES:
            self._named.clear()
        self._named |= named
        return condition

    def _ids_named(
        self, user: str, pattern: str, now: float, own_id: int, named: dict[tuple[str, str], int]
    ) -> list[int]:
        """Unfinished and recently finished jobs of that name, or else the latest one.

        A finished job that an earlier dependency has meant gives way to a newer one of its name, so a pipeline that
        is submitted again does not wait on the failures of its last run.
        """
        records, theirs = self._records, Selection(frozenset({user}), FINISHED, name=pattern)
        unfinished = records.unfinished_named(user, pattern)
        found = {
            job.id: job_name(job) for job in records.select(replace(theirs, ended_after=now - RECENT))
        } | unfinished
        found.pop(own_id, None)
        if not found:
            latest = records.latest_finished(theirs)
            if latest is None:
                raise XceError(f"{pattern[:100]}: No matching job found")
            return [latest.id]
        named |= {(user, name): job_id for job_id, name in sorted(found.items())}
        return [
            job_id
            for job_id, name in sorted(found.items())
            if job_id in unfinished or not job_id <= self._named.get((user, name), 0) < named[user, name]
        ]

    def _checked(self, test: Test, array: Indices | None, own_id: int) -> Test:
        ref = _ref(test)
        if ref.id == own_id:
            raise XceError("A job cannot depend on itself")
        size = sum(self._counts(ref).values())
        if not size or (ref.indices and size < len(ref.indices)):
            raise XceError(f"{ref}: No matching job found")
        if test.pairwise and array is None:
            return replace(test, pairwise=False)
        if test.pairwise and array and (size != len(array) or self.array_of(ref.id) is None):
            raise XceError(f"{ref.id}[*] pairs arrays of one size, but it has {size:,} elements and not {len(array):,}")
        return test

    def array_of(self, job_id: int) -> Indices | None:
        """None too for a job that a copy of the cluster was not given."""
        job = self._records.any_unfinished(job_id) or next(iter(self._records.finished(JobRef(job_id))), None)
        return job.spec.array if job else None

    def _counts(self, ref: JobRef) -> Mapping[State, int]:
        if ref.indices is None:
            return self._records.counts(ref.id)
        counts: Counter[State] = Counter()
        for job in self._records.find(ref):
            counts[job.state] += job.count
        return counts

    def verdict(self, condition: Condition) -> Verdict:
        match condition:
            case Test():
                return self._test(condition)
            case Not(operand):
                holds, final = self.verdict(operand)
                return Verdict(not holds, final)
        verdicts = [self.verdict(operand) for operand in condition.operands]
        decisive = isinstance(condition, AnyOf)
        if any(verdict.holds is decisive for verdict in verdicts):
            return Verdict(decisive, Verdict(decisive, True) in verdicts)
        return Verdict(not decisive, all(verdict.final for verdict in verdicts))

    def _test(self, test: Test) -> Verdict:
        ref, states = _ref(test), _STATES[test.what]
        counts = self._counts(ref)
        total = sum(counts.values())
        count = sum(counts.get(state, 0) for state in states)
        open_ones = total - sum(counts.get(state, 0) for state in FINISHED)
        sign, wanted = test.compare or ("==", total)
        if test.what == "exit" and test.compare:
            ended = (job for job in self._records.finished(ref) if job.state is State.EXIT) if count else ()
            codes = ((job.outcome and job.outcome.exit_code, job) for job in ended)
            count = sum(_within(job.indices, ref) for code, job in codes if code and _COMPARE[sign](code, wanted))
            sign, wanted = "==", total
        # The counts that are still possible lie between these two.
        least = count if states & FINISHED else 0
        most = min(total, count + open_ones) if states & FINISHED else open_ones
        outcomes = {_COMPARE[sign](n, wanted) for n in (least, most, min(max(wanted, least), most))}
        return Verdict(_COMPARE[sign](count, wanted), len(outcomes) == 1)

    def obstacle(self, condition: Condition) -> Condition | None:
        """One conjunct that does not hold. Jobs mostly end in order, so the last is the one worth watching."""
        return next((each for each in reversed(conjuncts(condition)) if not self.verdict(each).holds), None)

    def reasons(self, condition: Condition) -> list[Reason]:
        unmet = [(verdict.final, each) for each in conjuncts(condition) if not (verdict := self.verdict(each)).holds]
        unmet.sort(key=lambda found: not found[0])
        reasons = [self._reason(each, never) for never, each in unmet[:_REASONS_SHOWN]]
        if len(unmet) > _REASONS_SHOWN:
            reasons.append(Reason(Code.DEPENDENCY, f"waits for {len(unmet) - _REASONS_SHOWN:,} more conditions"))
        return reasons

    def _reason(self, condition: Condition, never: bool) -> Reason:
        refs = list(dict.fromkeys(map(_ref, tests_in(condition))))
        facts = "; ".join(self._describe(ref) for ref in refs[:_REASONS_SHOWN])
        text = dependency_text(condition)[:200]
        if never:
            return Reason(Code.DEPENDENCY_NEVER, f"its dependency {text} can never be met: {facts}", 0, str(refs[0]))
        return Reason(Code.DEPENDENCY, f"waits for {text}: {facts}", 0, str(refs[0]))

    def _describe(self, ref: JobRef) -> str:
        counts = self._counts(ref)
        if sum(counts.values()) == 1:
            return f"job {ref} is {next(iter(counts))}"
        return f"job {ref} has " + ", ".join(f"{counts[state]:,} {state}" for state in State if state in counts)

    # Arrays that wait element by element

    def for_element(self, condition: Condition, position: int) -> Condition:
        """The condition of the element in this position of its array."""

        def counterpart(test: Test) -> Test:
            theirs = self.array_of(_ref(test).id) if test.pairwise else None
            return replace(test, pairwise=False, indices=Indices.one(theirs.at(position))) if theirs else test

        return rewrite(condition, counterpart)

    def doomed(self, job: Job) -> tuple[JobRef, Reason] | None:
        """A waiting record's job, or one of its elements, whose dependency can never be met."""
        if job.condition is None:
            return None
        array = job.spec.array
        is_pairwise = any(test.pairwise for test in tests_in(job.condition))
        for index in self._suspects(job) if is_pairwise else [job.index]:
            condition = self.for_element(job.condition, array.position(index)) if array else job.condition
            if self.verdict(condition).truth is Truth.NEVER:
                return JobRef(job.id, Indices.one(index) if is_pairwise else job.indices), self.reasons(condition)[0]
        return None

    def _suspects(self, job: Job) -> Iterator[int]:
        """The first element, and some of those that still wait although their counterparts have ended."""
        assert job.condition and job.spec.array and job.indices
        yield job.index
        tried: Counter[object] = Counter()
        for job_id in sorted({_ref(test).id for test in tests_in(job.condition) if test.pairwise}):
            for ended in islice(self._records.each_finished(job_id), _READ_FOR_DOOM):
                fate = job_id, ended.state, ended.outcome and ended.outcome.exit_code
                if tried[fate] < _TRIED_FOR_DOOM and ended.spec.array:
                    index = job.spec.array.at(ended.spec.array.position(ended.index))
                    if index in job.indices:
                        tried[fate] += 1
                        yield index

    def positions_stirred(self, condition: Condition) -> list[list[int]]:
        """The positions in which some counterpart is no longer simply waiting, in groups that share one verdict."""
        fates: dict[int, tuple[object, ...]] = {}
        for job_id in {_ref(test).id for test in tests_in(condition) if test.pairwise}:
            for job in self._records.find(JobRef(job_id)):
                if job.state not in WAITING and job.spec.array and job.indices:
                    fate = ((job_id, job.state, job.outcome and job.outcome.exit_code),)
                    for position in map(job.spec.array.position, job.indices):
                        fates[position] = fates.get(position, ()) + fate
        groups: dict[tuple[object, ...], list[int]] = {}
        for position, fate_of_all in fates.items():
            groups.setdefault(fate_of_all, []).append(position)
        return list(groups.values())


def conjuncts(condition: Condition) -> list[Condition]:
    if isinstance(condition, All):
        return [each for operand in condition.operands for each in conjuncts(operand)]
    return [condition]


def tests_in(condition: Condition) -> Iterator[Test]:
    if isinstance(condition, Test):
        yield condition
    else:
        for operand in (condition.operand,) if isinstance(condition, Not) else condition.operands:
            yield from tests_in(operand)


def rewrite(condition: Condition, change: Callable[[Test], Condition]) -> Condition:
    if isinstance(condition, Test):
        return change(condition)
    if isinstance(condition, Not):
        return Not(rewrite(condition.operand, change))
    return type(condition)(tuple(rewrite(operand, change) for operand in condition.operands))


def _ref(test: Test) -> JobRef:
    assert isinstance(test.job, int)
    return JobRef(test.job, test.indices)


def _within(indices: Indices | None, ref: JobRef) -> int:
    return 1 if indices is None else len(indices.split(ref.indices)[0] if ref.indices else indices)
