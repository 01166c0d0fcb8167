"""Watches: a dependency condition with the records that wait for it, as a whole or element by element."""

from collections import Counter

import numpy as np

from xce.core.dependencies.conditions import Graph, Node, Verdict, combine, evaluate, progress
from xce.core.dependencies.targets import UNKNOWN, ArrayStatus, Numbering, Status, Targets
from xce.core.jobs.store import Key
from xce.model.dependency import All, AnyOf, Condition, Not, Test, has_pairwise
from xce.model.indices import Indices
from xce.model.job import Job
from xce.protocol.cluster import Truth


class Watch:
    """A condition that is the same for all of its waiting records."""

    def __init__(self, condition: Condition, graph: Graph, changed: dict["AnyWatch", None]) -> None:
        self.key = condition, 0
        self.jobs: dict[Key, Job] = {}
        self.end_if_orphaned: dict[Key, Job] = {}  # those of `jobs` that have -ti
        self._graph, self._changed = graph, changed
        self.node = graph.listen(condition, self._on_verdict)

    def _on_verdict(self, _: Verdict, verdict: Verdict) -> None:
        self._changed[self] = None

    def close(self) -> None:
        self._graph.stop_listening(self.node, self._on_verdict)


class ElementWatch:
    """The condition of one array whose elements each wait for their counterparts, as in `done(a[*])`."""

    def __init__(self, job: Job, graph: Graph, targets: Targets, changed: dict["AnyWatch", None]) -> None:
        assert job.condition and job.spec.array
        self.key = job.condition, job.id
        self.jobs: dict[Key, Job] = {}
        self._graph, self._targets, self._changed = graph, targets, changed
        self._numbering = Numbering(job.spec.array)
        self._arrays: dict[int, ArrayStatus] = {}  # the counterparts, by job id
        self._common: dict[Condition, Node] = {}  # the parts that are the same for every element
        self._condition = self._follow(job.condition)
        self._truths: dict[tuple[Status, ...], Truth] = {}  # by the counterparts' statuses
        self._has = {truth: np.zeros(len(job.spec.array), np.bool_) for truth in (Truth.MET, Truth.NEVER)}
        self._stale: set[int] | None = None  # positions; None: all
        self._decided: set[int] | None = set()  # indices, since `take_decided`; None: any
        self._refresh()
        self._decided = set()

    def _follow(self, condition: Condition) -> Condition:
        """Listen to a condition's parts. Returns it with the common operands of each operator gathered into one."""
        if isinstance(condition, Test) and condition.pairwise:
            if array := self._targets.array_status(int(condition.job)):
                self._arrays[int(condition.job)] = array
                array.listeners[self._on_element] = None
                return condition
        elif isinstance(condition, Not) and has_pairwise(condition):
            return Not(self._follow(condition.operand))
        elif isinstance(condition, All | AnyOf) and has_pairwise(condition):
            operands = [each for each in condition.operands if has_pairwise(each)]
            if common := tuple(each for each in condition.operands if not has_pairwise(each)):
                operands.append(type(condition)(common))
            return type(condition)(tuple(map(self._follow, operands)))
        self._common[condition] = self._graph.listen(condition, self._on_verdict)
        return condition

    def close(self) -> None:
        for array in self._arrays.values():
            del array.listeners[self._on_element]
        for node in self._common.values():
            self._graph.stop_listening(node, self._on_verdict)

    def _on_verdict(self, _: Verdict, verdict: Verdict) -> None:
        self._truths.clear()
        self._on_element(None)

    def _on_element(self, position: int | None) -> None:
        self._changed[self] = None
        if position is None:
            self._stale = None
        elif self._stale is not None:
            self._stale.add(position)

    def take_decided(self) -> set[int] | None:
        """The indices that have become met or impossible since the last call, or None if any may have."""
        self._refresh()
        decided, self._decided = self._decided, set()
        return decided

    def having(self, truth: Truth, among: Indices) -> Indices:
        """The elements whose conditions are MET, or NEVER can be."""
        self._refresh()
        indices, has = self._numbering.indices, self._has[truth]
        found = np.concatenate([indices[positions][has[positions]] for positions in self._numbering.select(among)])
        return among if len(found) == len(among) else Indices.of(found.tolist())

    def _refresh(self) -> None:
        stale, self._stale = self._stale, set()
        if stale is None:
            self._refresh_all()
        for position in stale or ():
            truth = self._truth(position)
            if truth in self._has and not self._has[truth][position] and self._decided is not None:
                self._decided.add(int(self._numbering.indices[position]))
            for each, has in self._has.items():
                has[position] = each is truth

    def _refresh_all(self) -> None:
        """Evaluate one element of each group whose counterparts have the same statuses."""
        groups, firsts = np.zeros(len(self._numbering.indices), np.int64), [0]
        for array in self._arrays.values():
            values, kinds = np.unique(array.statuses, return_inverse=True)
            _, found, groups = np.unique(groups * len(values) + kinds, return_index=True, return_inverse=True)
            firsts = found.tolist()
        truths = [self._truth(position) for position in firsts]
        for truth in self._has:
            self._has[truth] = np.array([each is truth for each in truths])[groups]
        self._decided = None

    def _truth(self, position: int) -> Truth:
        statuses = tuple([int(array.statuses[position]) for array in self._arrays.values()])
        if statuses not in self._truths:
            by_id = dict(zip(self._arrays, statuses, strict=True))
            self._truths[statuses] = self._verdict(self._condition, by_id).truth
        return self._truths[statuses]

    def _verdict(self, condition: Condition, statuses: dict[int, Status]) -> Verdict:
        if node := self._common.get(condition):
            return node.verdict
        if isinstance(condition, Test):
            status = statuses[int(condition.job)]
            return evaluate(condition, progress(condition, {} if status == UNKNOWN else {status: 1}))
        assert isinstance(condition, Not | All | AnyOf)
        operands = [condition.operand] if isinstance(condition, Not) else condition.operands
        return combine(condition, Counter(self._verdict(operand, statuses) for operand in operands))


AnyWatch = Watch | ElementWatch
