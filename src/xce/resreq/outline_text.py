"""An outline as an indented tree."""

from collections.abc import Iterable, Iterator

from xce.resreq.names import scale
from xce.resreq.outline import AlternativeOutline, CompoundOutline, Outline, PrimaryOutline, Range, UsageOutline
from xce.resreq.units import format_amount
from xce.text import columns


def outline_lines(outline: Outline, lead: str = "") -> Iterator[str]:
    if isinstance(outline, AlternativeOutline):
        yield "Alternative: the first branch that fits"
        for number, branch in enumerate(outline.branches, 1):
            wait = f", after waiting {duration_text(branch.delay)}" if branch.delay else ""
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


def duration_text(seconds: int) -> str:
    parts = {"h": seconds // 3600, "min": seconds // 60 % 60, "s": seconds % 60}
    return " ".join(f"{count} {unit}" for unit, count in parts.items() if count) or "0 s"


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
            text += f", decaying to {_amount(usage.resource, following)} over {duration_text(phase.duration)}"
        else:
            text += f" for {duration_text(phase.duration)}"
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
