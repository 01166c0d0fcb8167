"""A requirement as a tree of immutable, hashable values."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Scope = Literal["task", "host", "job"]
Level = Literal["numa", "socket", "core", "thread"]
Operator = Literal["||", "&&", "==", "!=", ">", "<", ">=", "<=", "+", "-", "*", "/"]


class Node(Struct, frozen=True, cache_hash=True):
    pass


class Number(Node, frozen=True):
    """A constant. A size is in MB, whatever suffix it was written with."""

    value: float


class Text(Node, frozen=True):
    value: str


class Name(Node, frozen=True):
    """A resource, under its main name (`swp`, never `swap`)."""

    name: str


class Defined(Node, frozen=True):
    name: str


class Unary(Node, frozen=True):
    operator: Literal["!", "-"]
    operand: Expression


class Operation(Node, frozen=True):
    """Two or more operands, combined from the left. Text appears only as the second of two, after a Name."""

    operator: Operator
    operands: tuple[Expression, ...]


Expression = Number | Text | Name | Defined | Unary | Operation


class OrderKey(Node, frozen=True):
    name: str
    reverse: bool = False


class Phase(Node, frozen=True):
    """A stretch of a job's run. With decay, the amount slides to the next phase's, or to zero after the last."""

    amount: int  # in the resource's own units: see `names.scale`
    duration: int | None = None  # seconds; None lasts to the job's end
    decay: bool = False


class Usage(Node, frozen=True):
    """One resource that a job reserves. Amounts never grow from phase to phase."""

    resource: str
    phases: tuple[Phase, ...]
    scope: Scope | None = None  # None: the resource's default
    gpu_model: str | None = None
    gpu_memory: int | None = None  # bytes

    @property
    def amount(self) -> int:
        return self.phases[0].amount


class Span(Node, frozen=True):
    """How tasks lie on hosts. `any` is `hosts=-1`, which only cancels a queue's span."""

    kind: Literal["any", "hosts", "ptile", "block", "stripe"]
    size: int | None = None  # None: `ptile='!'` (a whole host), or a stripe with no cap
    tiles: tuple[tuple[str, int], ...] = ()  # ptile by host type or model


class ComputeUnit(Node, frozen=True):
    type: str | None = None  # a string resource; None: the cluster's default
    prefer: Literal["config", "maxavail", "minavail", "bestfit"] = "config"
    max_units: int | None = None
    min_tasks: int | None = None  # usablecuslots
    balance: bool = False
    exclusive: bool = False


class Affinity(Node, frozen=True):
    """What each task gets: `groups` times `count` units."""

    unit: Level = "core"
    count: int = 1
    groups: int = 1
    same: Level | None = None
    exclusive: Level | None = None
    exclusive_scope: Literal["intask", "injob", "alljobs"] | None = None
    cpubind: Level | None = None
    membind: Literal["localonly", "localprefer"] | None = None
    distribute: Literal["any", "pack", "balance"] = "any"
    pack_into: Level | None = None  # pack(socket=1)


class Primary(Node, frozen=True):
    select: Expression | None = None
    order: tuple[OrderKey, ...] = ()
    rusage: tuple[tuple[Usage, ...], ...] = ()  # the `||` options, most preferred first
    span: Span | None = None
    same: tuple[str, ...] = ()
    cu: ComputeUnit | None = None
    affinity: Affinity | None = None
    unhonoured: tuple[tuple[str, str], ...] = ()  # (section, setting) that was read but has no effect


class Term(Node, frozen=True):
    count: int | None  # None: the tasks that the other terms leave
    primary: Primary


class Compound(Node, frozen=True):
    terms: tuple[Term, ...]
    same: tuple[str, ...] = ()  # over all terms


class Branch(Node, frozen=True):
    requirement: Primary | Compound
    delay: int = 0  # seconds after the previous branch came into play


class Alternative(Node, frozen=True):
    branches: tuple[Branch, ...]


Requirement = Primary | Compound | Alternative
