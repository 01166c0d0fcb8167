"""Incremental evaluation of dependency conditions.

Equal conditions, and equal parts of different ones, share one node of a graph. A node keeps its verdict and tells
its parents only when that changes, so a job's change of state costs about the same however much depends on it.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import NamedTuple, get_args

from msgspec.structs import replace

from xce.core.dependencies.targets import Status, Targets, aligned_blocks, unpack
from xce.model.dependency import AnyOf, Condition, Each, Milestone, Not, Test
from xce.model.indices import Indices
from xce.model.job import FINISHED, STARTED, State
from xce.model.selection import JobRef
from xce.protocol.cluster import Truth

UNMET_KEPT = 5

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
_MILESTONES = frozenset(get_args(Milestone))


class Verdict(NamedTuple):
    """Whether a condition holds, and whether that can still change."""

    holds: bool
    final: bool  # only brequeue could change it

    @property
    def truth(self) -> Truth:
        return Truth.MET if self.holds else Truth.NEVER if self.final else Truth.NOT_YET


class Progress(NamedTuple):
    """How many elements pass a test, the bounds of what that number can still become, and how many there are."""

    passed: int
    least: int
    most: int
    total: int


class Unmet(NamedTuple):
    """The number of conjuncts that do not hold, and the first few of either kind."""

    number: int
    never: tuple[Condition, ...] = ()
    not_yet: tuple[Condition, ...] = ()


def progress(test: Test, counts: Mapping[Status, int]) -> Progress:
    states, codes = _STATES[test.what], test.compare if test.what == "exit" else None
    passed = unfinished = total = 0
    for status, count in counts.items():
        state, code = unpack(status)
        total += count
        if state not in FINISHED:
            unfinished += count
        if state in states and (codes is None or (code and _COMPARE[codes[0]](code, codes[1]))):
            passed += count
    if states.isdisjoint(FINISHED):
        return Progress(passed, 0, unfinished, total)
    return Progress(passed, passed, min(total, passed + unfinished), total)


def evaluate(test: Test, now: Progress) -> Verdict:
    sign, wanted = test.compare if test.compare and test.what != "exit" else ("==", now.total)
    compare = _COMPARE[sign]
    outcomes = {compare(n, wanted) for n in (now.least, now.most, min(max(wanted, now.least), now.most))}
    return Verdict(compare(now.passed, wanted), len(outcomes) == 1)


def combine(condition: Condition, operands: Counter[Verdict]) -> Verdict:
    """The verdict of a negation, a disjunction or else a conjunction, from how many operands have each verdict."""
    if isinstance(condition, Not):
        holds, final = next(operands.elements())
        return Verdict(not holds, final)
    decisive = isinstance(condition, AnyOf)
    if operands[Verdict(decisive, True)]:
        return Verdict(decisive, True)
    if operands[Verdict(decisive, False)]:
        return Verdict(decisive, False)
    return Verdict(not decisive, not operands[Verdict(not decisive, False)])


Listener = Callable[[Verdict, Verdict], None]  # called with the old verdict and the new


class Node:
    """One condition in the graph, with its current verdict."""

    __slots__ = ("_child_verdicts", "_unmet", "children", "condition", "listeners", "parents", "verdict")

    def __init__(self, condition: Condition, children: list["Node"], verdict: Verdict | None = None) -> None:
        self.condition, self.children = condition, children
        self.parents: dict[Node, None] = {}
        self.listeners: dict[Listener, None] = {}
        self._unmet: Unmet | None = None
        self._child_verdicts = Counter(child.verdict for child in dict.fromkeys(children))
        self.verdict: Verdict = verdict or combine(condition, self._child_verdicts)
        for child in children:
            child.parents[self] = None

    def set_verdict(self, verdict: Verdict) -> None:
        before, self.verdict = self.verdict, verdict
        if verdict == before:
            return
        self._forget_unmet()
        for listener in self.listeners:
            listener(before, verdict)
        for parent in self.parents:
            parent._child_verdicts[before] -= 1
            parent._child_verdicts[verdict] += 1
            parent.set_verdict(combine(parent.condition, parent._child_verdicts))

    def unmet(self) -> Unmet:
        if self._unmet is None:
            if not isinstance(self.condition, Test | Not | AnyOf):
                parts = [child.unmet() for child in self.children]
                never = islice(chain.from_iterable(part.never for part in parts), UNMET_KEPT)
                not_yet = islice(chain.from_iterable(part.not_yet for part in parts), UNMET_KEPT)
                self._unmet = Unmet(sum([part.number for part in parts]), tuple(never), tuple(not_yet))
            elif self.verdict.holds:
                self._unmet = Unmet(0)
            else:
                self._unmet = Unmet(1, (self.condition,)) if self.verdict.final else Unmet(1, (), (self.condition,))
        return self._unmet

    def _forget_unmet(self) -> None:
        if self._unmet is not None:
            self._unmet = None
            for parent in self.parents:
                parent._forget_unmet()


class _Counter:
    """The progress of one target, with the tests that compare it to a number, by that number."""

    __slots__ = ("now", "target", "test", "thresholds")

    def __init__(self, test: Test, targets: Targets) -> None:
        self.test = test
        self.target = targets.listen(JobRef(int(test.job), test.indices), test.compare is not None, self.update)
        self.now = progress(test, self.target.counts)
        self.thresholds: dict[int | None, dict[Node, Test]] = {}  # None: all elements

    def update(self) -> None:
        before, self.now = self.now, progress(self.test, self.target.counts)
        if before == self.now:
            return
        crossed = [range(min(old, new), max(old, new) + 1) for old, new in zip(before, self.now, strict=True)]
        is_fewer = sum(map(len, crossed)) < len(self.thresholds)
        for threshold in chain([None], *crossed) if is_fewer else self.thresholds:
            for node, test in self.thresholds.get(threshold, {}).items():
                node.set_verdict(evaluate(test, self.now))


class Graph:
    """The conditions that are being watched. Equal conditions share one node."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._nodes: dict[Condition, Node] = {}
        self._counters: dict[Test, _Counter] = {}

    def listen(self, condition: Condition, listener: Listener) -> Node:
        """The targets' listeners must have been notified of all changes so far."""
        node = self._node(condition)
        node.listeners[listener] = None
        return node

    def stop_listening(self, node: Node, listener: Listener) -> None:
        del node.listeners[listener]
        self._drop_if_unused(node)

    def _node(self, condition: Condition) -> Node:
        if node := self._nodes.get(condition):
            return node
        if children := [self._node(part) for part in _parts(condition)]:
            node = Node(condition, children)
        else:
            assert isinstance(condition, Test)
            counted, threshold = _without_threshold(condition)
            if (counter := self._counters.get(counted)) is None:
                counter = self._counters[counted] = _Counter(counted, self._targets)
            node = Node(condition, [], evaluate(condition, counter.now))
            counter.thresholds.setdefault(threshold, {})[node] = condition
        self._nodes[condition] = node
        return node

    def _drop_if_unused(self, node: Node) -> None:
        if node.parents or node.listeners:
            return
        del self._nodes[node.condition]
        for child in dict.fromkeys(node.children):
            del child.parents[node]
            self._drop_if_unused(child)
        if isinstance(node.condition, Test) and not node.children:
            counted, threshold = _without_threshold(node.condition)
            counter = self._counters[counted]
            del counter.thresholds[threshold][node]
            if not counter.thresholds[threshold]:
                del counter.thresholds[threshold]
            if not counter.thresholds:
                del self._counters[counted]
                self._targets.stop_listening(counter.target, counter.update)


def _without_threshold(test: Test) -> tuple[Test, int | None]:
    """A counting test without its number, and that number."""
    return (replace(test, compare=None), test.compare[1]) if test.compare and test.what != "exit" else (test, None)


def _parts(condition: Condition) -> Iterable[Condition]:
    """A node's children. Sets of jobs and of elements are cut at powers of two, so that similar sets share parts."""
    match condition:
        case Not(operand):
            return [operand]
        case Each(test, jobs):
            level = (jobs.first ^ jobs.last).bit_length() - 1
            halves = jobs.cut(jobs.last >> level << level)
            return [Each(test, ids) if ids.first < ids.last else replace(test, job=ids.first) for ids in halves]
        case Test(what, _, indices):
            if what in _MILESTONES and indices and len(indices.runs) == 1 and indices.runs[0][2] == 1:
                blocks = [(start, start + 2**level - 1, 1) for level, start in aligned_blocks(*indices.runs[0][:2])]
                if len(blocks) > 1:
                    return [replace(condition, indices=Indices((block,))) for block in blocks]
            return ()
    return condition.operands
