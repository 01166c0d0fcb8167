"""The conditions of `bsub -w` and `bwait -w`, as stored. `dependency_syntax` reads them."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from xce.model.indices import Indices

Comparison = Literal["==", "!=", ">", ">=", "<", "<="]
Milestone = Literal["done", "ended", "exit", "started", "post_done", "post_err"]
Counter = Literal["numdone", "numended", "numexit", "numhold", "numpend", "numrun", "numstart"]


class _Node(Struct, frozen=True, omit_defaults=True, tag=str.lower, gc=False):
    pass


class Test(_Node, frozen=True):
    """`done(7)`, `exit(build[1-3], >2)` or `numdone(7, *)`."""

    what: Milestone | Counter
    job: int | str  # a name, which may hold `*`, only until admission
    indices: Indices | None = None
    pairwise: bool = False  # `[*]`: each element waits for its counterpart
    compare: tuple[Comparison, int] | None = None  # None: any exit code, or all elements


class Not(_Node, frozen=True):
    operand: Condition


class All(_Node, frozen=True):
    operands: tuple[Condition, ...]


class AnyOf(_Node, frozen=True):
    operands: tuple[Condition, ...]


Condition = Test | Not | All | AnyOf
