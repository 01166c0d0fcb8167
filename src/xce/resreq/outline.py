"""Describes a requirement for `xce resreq` and `xce check`: each part, its tasks and what they reserve.

The structs are those commands' JSON, and `outline_lines` prints them as a tree. Sizes are MB, and times are seconds.
"""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from xce.resreq.demand import terms
from xce.resreq.names import MB, scale
from xce.resreq.printing import section_texts
from xce.resreq.tree import Alternative, Compound, Primary, Requirement, Scope, Span, Usage
from xce.resreq.units import amount_text, format_amount
from xce.util.text import columns, duration

Range = tuple[int, int]  # least and most


class Accounting(NamedTuple):
    """Whether a resource is shared by the cluster, and its default reservation scope."""

    shared: bool = False
    default_scope: Scope = "host"


class PhaseOutline(Struct):
    """One phase of a reservation."""

    amount: float
    duration: int | None
    decay: bool


class UsageOutline(Struct, omit_defaults=True):
    """One reserved resource, with its amounts per host and in total."""

    resource: str
    scope: Scope
    phases: list[PhaseOutline]
    per_host: tuple[float, float] | None  # at the start; None: the resource is shared, or the tasks are not known
    total: tuple[float, float] | None
    gpu_model: str | None = None
    gpu_memory: float | None = None


class PrimaryOutline(Struct, tag="primary", tag_field="kind"):
    """A simple requirement, with the ranges of tasks and hosts that it can take."""

    tasks: Range | None  # None: only -n can tell
    hosts: Range | None
    tasks_per_host: Range | None
    sections: dict[str, str]
    rusage: list[list[UsageOutline]]  # the `||` options


class CompoundOutline(Struct, tag="compound", tag_field="kind"):
    """A compound requirement and its terms."""

    tasks: Range | None
    same: tuple[str, ...]
    terms: list[PrimaryOutline]


class BranchOutline(Struct):
    """One branch of an alternative requirement."""

    delay: int  # since the job became eligible
    requirement: PrimaryOutline | CompoundOutline


class AlternativeOutline(Struct, tag="alternative", tag_field="kind"):
    """An alternative requirement and its branches."""

    branches: list[BranchOutline]


Outline = PrimaryOutline | CompoundOutline | AlternativeOutline


class Outliner:
    """Builds the outline of a requirement."""

    def __init__(self, accounting: Callable[[str], Accounting] = lambda _: Accounting()) -> None:
        self._accounting = accounting

    def written(self, requirement: Requirement) -> Outline:
        """Outline the requirement alone. Only a compound's counts give numbers of tasks."""
        return self._outline(requirement, _written_terms)

    def for_job(self, requirement: Requirement, tasks: Range | None, hosts: int | None = None) -> Outline:
        """Outline it for a job's -n and -nnodes, which may be None. Raises ResreqError if they conflict with it."""
        return self._outline(requirement, lambda part: [(p, (a, b)) for p, a, b in terms(part, tasks, hosts)])

    def _outline(
        self, requirement: Requirement, divide: Callable[[Primary | Compound], list[tuple[Primary, Range | None]]]
    ) -> Outline:
        def branch_outline(part: Primary | Compound) -> PrimaryOutline | CompoundOutline:
            outlines = [self._primary(*term) for term in divide(part)]
            if isinstance(part, Primary):
                return outlines[0]
            counts = [term.tasks for term in outlines if term.tasks]
            total = (sum(least for least, _ in counts), sum(most for _, most in counts))
            return CompoundOutline(total if len(counts) == len(outlines) else None, part.same, outlines)

        if not isinstance(requirement, Alternative):
            return branch_outline(requirement)
        branches, delay = [], 0
        for branch in requirement.branches:
            delay += branch.delay
            branches.append(BranchOutline(delay, branch_outline(branch.requirement)))
        return AlternativeOutline(branches)

    def _primary(self, primary: Primary, tasks: Range | None) -> PrimaryOutline:
        hosts, each = layout(primary.span, *tasks) if tasks else (None, None)
        outline = PrimaryOutline(tasks, hosts, each, section_texts(primary), [])
        outline.rusage = [[self._usage(usage, outline) for usage in option] for option in primary.rusage]
        return outline

    def _usage(self, usage: Usage, part: PrimaryOutline) -> UsageOutline:
        def written(units: int, times: int = 1) -> float:
            return _number(Decimal(amount_text(units, scale(usage.resource))) * times)

        def between(factors: Range) -> tuple[float, float]:
            return written(usage.amount, factors[0]), written(usage.amount, factors[1])

        accounting = self._accounting(usage.resource)
        scope = usage.scope or accounting.default_scope
        per_host = total = None
        if part.tasks and part.hosts and part.tasks_per_host:
            total = between({"task": part.tasks, "host": part.hosts, "job": (1, 1)}[scope])
            # An amount per job is reserved on the first host only.
            on_one = {"task": part.tasks_per_host, "host": (1, 1), "job": (int(part.hosts[1] == 1), 1)}[scope]
            per_host = None if accounting.shared else between(on_one)
        phases = [PhaseOutline(written(phase.amount), phase.duration, phase.decay) for phase in usage.phases]
        memory = _number(Decimal(amount_text(usage.gpu_memory, MB))) if usage.gpu_memory else None
        return UsageOutline(usage.resource, scope, phases, per_host, total, usage.gpu_model, memory)


def layout(span: Span | None, least: int, most: int) -> tuple[Range, Range]:
    """Bounds on the hosts that `least` to `most` tasks take, and on the tasks that one of them gets."""
    kind, size = (span.kind, span.size) if span and not span.tiles else ("any", None)
    if kind == "hosts" and size:
        return (min(size, least), min(size, most)), (least if size == 1 else 1, max(1, most - size + 1))
    if kind == "ptile" and size:
        hosts = (-(-least // size), -(-most // size))
        return hosts, ((least - 1) % size + 1 if hosts[0] == hosts[1] else 1, min(size, most))
    if kind == "block" and size:
        return (1, most // size), (size, most)
    if kind == "stripe" and size:
        return (-(-least // size), most), (1, min(size, most))
    return (1, most), (1, most)


def _written_terms(requirement: Primary | Compound) -> list[tuple[Primary, Range | None]]:
    if isinstance(requirement, Primary):
        return [(requirement, None)]
    return [
        (term.primary, terms(term.primary, (term.count, term.count))[0][1:] if term.count else None)
        for term in requirement.terms
    ]


def _number(value: Decimal) -> float:
    return int(value) if value == int(value) else float(value)


def outline_lines(outline: Outline, lead: str = "") -> Iterator[str]:
    if isinstance(outline, AlternativeOutline):
        yield "Alternative: the first branch that fits"
        for number, branch in enumerate(outline.branches, 1):
            wait = f", after waiting {duration(branch.delay, exact=True)}" if branch.delay else ""
            yield from indented(outline_lines(branch.requirement, f"Branch {number}{wait}: "))
    elif isinstance(outline, CompoundOutline):
        yield f"{lead}Compound" + (f", {_counted(outline.tasks, 'task')}" if outline.tasks else "")
        if outline.same:
            yield f"  same      {':'.join(outline.same)}, over all terms"
        for number, term in enumerate(outline.terms, 1):
            yield from indented(_primary(term, f"Term {number}: ", ", the remaining tasks"))
    else:
        yield from _primary(outline, lead)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _primary(part: PrimaryOutline, lead: str, uncounted: str = "") -> Iterator[str]:
    size = f", {_counted(part.tasks, 'task')} on {_counted(part.hosts, 'host')}" if part.tasks and part.hosts else None
    yield f"{lead}Primary{size or uncounted}"
    for name, text in ({"select": "any host"} | part.sections).items():
        if name != "rusage":
            yield f"  {name:<10}{text}"
            continue
        for number, option in enumerate(part.rusage):
            for place, usage in enumerate(option):
                yield f"  {'' if place else 'or else' if number else name:<10}{_usage(usage)}"
    if part.tasks and part.tasks_per_host:
        slots = ("slots", _between("slots", part.tasks_per_host), _between("slots", part.tasks))
        for number, option in enumerate(part.rusage or [[]], 1):
            title = f"Reserved by option {number}" if len(part.rusage) > 1 else "Reserved"
            rows = [(title, "Per host", "Cluster-wide"), *((f"  {a}", b, c) for a, b, c in [slots, *map(_row, option)])]
            yield from columns(rows)


def _usage(usage: UsageOutline) -> str:
    stretches = []
    for place, phase in enumerate(usage.phases):
        text = _amount(usage.resource, phase.amount) + ("" if place else f" per {usage.scope}")
        if phase.duration is None:
            text += " to the end" if place else " for the whole run"
        elif phase.decay:
            following = usage.phases[place + 1].amount if place + 1 < len(usage.phases) else 0
            text += f", decaying to {_amount(usage.resource, following)} over {duration(phase.duration, exact=True)}"
        else:
            text += f" for {duration(phase.duration, exact=True)}"
        stretches.append(text)
    model = f", model {usage.gpu_model}" if usage.gpu_model else ""
    memory = f", each with {_amount('mem', usage.gpu_memory)} or more" if usage.gpu_memory else ""
    return f"{usage.resource}: {', then '.join(stretches)}{model}{memory}"


def _row(usage: UsageOutline) -> tuple[str, str, str]:
    assert usage.total
    if usage.per_host is None:
        per_host = "(shared)"
    elif usage.scope == "job" and usage.per_host[0] != usage.per_host[1]:
        per_host = f"{_amount(usage.resource, usage.per_host[1])} on the first"
    else:
        per_host = _between(usage.resource, usage.per_host)
    return usage.resource, per_host, _between(usage.resource, usage.total)


def _amount(resource: str, written: float) -> str:
    return format_amount(resource, round(written * scale(resource)))


def _between(resource: str, bounds: tuple[float, float]) -> str:
    return " to ".join(_amount(resource, bound) for bound in dict.fromkeys(bounds))


def _counted(bounds: Range, noun: str) -> str:
    return f"{_between('slots', bounds)} {noun}{'s' * (bounds[1] != 1)}"
