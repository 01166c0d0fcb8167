"""The syntax tree of a requirement. Nodes are immutable and hashable."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Scope = Literal["task", "host", "job"]
Level = Literal["numa", "socket", "core", "thread"]
Operator = Literal["||", "&&", "==", "!=", ">", "<", ">=", "<=", "+", "-", "*", "/"]


class Node(Struct, frozen=True, cache_hash=True):
    """The base class of all nodes."""


class Number(Node, frozen=True):
    """A constant. A size is in MB, whatever suffix it was written with."""

    value: float


class Text(Node, frozen=True):
    """A string constant."""

    value: str


class Name(Node, frozen=True):
    """A resource, under its main name (`swp`, never `swap`)."""

    name: str


class Defined(Node, frozen=True):
    """The test `defined(name)`."""

    name: str


class Unary(Node, frozen=True):
    """A logical or arithmetic negation."""

    operator: Literal["!", "-"]
    operand: Expression


class Operation(Node, frozen=True):
    """A left-associative operator with two or more operands. Text appears only as the second of two, after a Name."""

    operator: Operator
    operands: tuple[Expression, ...]


Expression = Number | Text | Name | Defined | Unary | Operation


class OrderKey(Node, frozen=True):
    """One sort key of `order[]`."""

    name: str
    reverse: bool = False


class Phase(Node, frozen=True):
    """One phase of a reservation. With decay, the amount falls linearly to the next phase's, or to zero."""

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
    """The `span[]` section: how tasks are spread over hosts. `any` is `hosts=-1`, which only cancels a queue's span."""

    kind: Literal["any", "hosts", "ptile", "block", "stripe"]
    size: int | None = None  # None: `ptile='!'` (a whole host), or a stripe with no cap
    tiles: tuple[tuple[str, int], ...] = ()  # ptile by host type or model


class ComputeUnit(Node, frozen=True):
    """The `cu[]` section: placement within racks or other groups of hosts."""

    type: str | None = None  # a string resource; None: the cluster's default
    prefer: Literal["config", "maxavail", "minavail", "bestfit"] = "config"
    max_units: int | None = None
    min_tasks: int | None = None  # usablecuslots
    balance: bool = False
    exclusive: bool = False


class Affinity(Node, frozen=True):
    """The `affinity[]` section. Each task is bound to `groups` times `count` processor units."""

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
    """A simple requirement: at most one of each section."""

    select: Expression | None = None
    order: tuple[OrderKey, ...] = ()
    rusage: tuple[tuple[Usage, ...], ...] = ()  # the `||` options, most preferred first
    span: Span | None = None
    same: tuple[str, ...] = ()
    cu: ComputeUnit | None = None
    affinity: Affinity | None = None
    unhonoured: tuple[tuple[str, str], ...] = ()  # (section, setting) that was read but has no effect


class Term(Node, frozen=True):
    """One `count*{...}` term of a compound requirement."""

    count: int | None  # None: the tasks that the other terms leave
    primary: Primary


class Compound(Node, frozen=True):
    """A compound requirement, `2*{A} + {B}`, which gives groups of tasks different requirements."""

    terms: tuple[Term, ...]
    same: tuple[str, ...] = ()  # over all terms


class Branch(Node, frozen=True):
    """One choice in an alternative requirement."""

    requirement: Primary | Compound
    delay: int = 0  # seconds after the previous branch became eligible


class Alternative(Node, frozen=True):
    """An alternative requirement, `{A} || {B}`. The first branch that fits is used."""

    branches: tuple[Branch, ...]


Requirement = Primary | Compound | Alternative
