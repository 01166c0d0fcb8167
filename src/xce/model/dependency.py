"""The conditions of `bsub -w` and `bwait -w`, as stored. `dependency_syntax` reads them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from xce.model.indices import Indices

Comparison = Literal["==", "!=", ">", ">=", "<", "<="]
Milestone = Literal["done", "ended", "exit", "started", "post_done", "post_err"]
Counter = Literal["numdone", "numended", "numexit", "numhold", "numpend", "numrun", "numstart"]


class _Node(Struct, frozen=True, omit_defaults=True, gc=False, cache_hash=True):
    pass


class Test(_Node, frozen=True, tag="test"):
    """`done(7)`, `exit(build[1-3], >2)` or `numdone(7, *)`."""

    what: Milestone | Counter
    job: int | str  # a name, which may hold `*`, only until admission
    indices: Indices | None = None
    pairwise: bool = False  # `[*]`: each element waits for its counterpart
    compare: tuple[Comparison, int] | None = None  # None: any exit code, or all elements


class Not(_Node, frozen=True, tag="not"):
    operand: Condition


class All(_Node, frozen=True, tag="all"):
    operands: tuple[Condition, ...]


class AnyOf(_Node, frozen=True, tag="anyof"):
    operands: tuple[Condition, ...]


class Each(_Node, frozen=True, tag="each"):
    """One test that must hold for each of several whole jobs: what a name that several jobs have resolves to."""

    test: Test  # its `job` is 0
    jobs: Indices  # two or more ids

    def tests(self) -> Iterator[Test]:
        return (replace(self.test, job=job_id) for job_id in self.jobs)


Condition = Test | Not | All | AnyOf | Each


def has_pairwise(condition: Condition) -> bool:
    if isinstance(condition, Test | Each):
        return isinstance(condition, Test) and condition.pairwise
    return has_pairwise(condition.operand) if isinstance(condition, Not) else any(map(has_pairwise, condition.operands))


def id_ranges(condition: Condition) -> Iterator[range]:
    """The ids of the jobs that a resolved condition refers to. They may repeat."""
    if isinstance(condition, Test):
        yield range(int(condition.job), int(condition.job) + 1)
    elif isinstance(condition, Each):
        yield from condition.jobs.ranges()
    else:
        for operand in (condition.operand,) if isinstance(condition, Not) else condition.operands:
            yield from id_ranges(operand)


def job_ids(condition: Condition) -> frozenset[int]:
    return frozenset().union(*id_ranges(condition))
