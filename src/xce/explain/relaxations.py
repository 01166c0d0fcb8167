"""Relaxations: the ways to make a request easier to satisfy, each in steps from the smallest to the largest."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from math import ceil, inf

from msgspec.structs import replace

from xce.core import Queries
from xce.core.scheduler.inspect import TermSummary
from xce.explain.context import EarlierRuns
from xce.model.spec import Request
from xce.resreq import (
    Expression,
    Name,
    Number,
    Operation,
    Phase,
    Primary,
    Span,
    Usage,
    canonical,
    effective,
    format_amount,
    map_primaries,
    with_size_unit,
)
from xce.resreq.names import MB
from xce.util.text import counted, duration

TIME_TO_PASTE = 60  # seconds by which an advised -W ends before the reservation that it must not delay

_GB = 1024 * MB
_ENDS_TRIED = 5000
_DAY = 24 * 60  # minutes
_MEMORY = re.compile(r"(?<![\w.])(mem(?:=|>=?))([0-9]+)(?![\w.])")
_GPU_COUNT = re.compile(r"(?<![\w.])num=[0-9]+")


@dataclass(frozen=True, eq=False)
class Relaxation:
    """One way to relax a request: the values to try, how to apply one, and how to describe it."""

    values: Sequence[int]
    apply: Callable[[Request, int], Request]
    describe: Callable[[int], str]


def on_or_off(text: str, apply: Callable[[Request], Request]) -> Relaxation:
    return Relaxation((1,), lambda request, _: apply(request), lambda _: text)


def find_relaxations(
    queries: Queries,
    request: Request,
    terms: list[TermSummary],
    earlier: EarlierRuns,
    until: float,
) -> list[Relaxation]:
    """The relaxations that apply to a request, most drastic first.

    `until` is when the reservation in the job's way begins, or else infinity.
    """
    found = [
        *_fewer_tasks(request, terms, earlier),
        *_fewer_gpus(request),
        *_less_memory(terms, earlier),
        *_shorter_run(queries, request, earlier, until),
        *_anywhere(queries, request, terms),
    ]
    return [relaxation for relaxation in found if relaxation.values]


def reserved_memory(terms: list[TermSummary]) -> int:
    """The memory that a request's smallest run reserves on one host."""
    return max((term.reserved_memory for term in terms), default=0)


def bmod_options(before: Request, after: Request) -> list[str]:
    words = []
    if after.queue != before.queue:
        words += ["-q", after.queue]
    if after.tasks and after.tasks != before.tasks:
        words += ["-n", ",".join(map(str, dict.fromkeys(after.tasks)))]
    if after.requirements != before.requirements:
        words += ["-R", *after.requirements] if after.requirements else ["-Rn"]
    if after.gpu and after.gpu != before.gpu:
        words += ["-gpu", after.gpu]
    if after.run_limit and after.run_limit != before.run_limit:
        hours, minutes = divmod(after.run_limit // 60, 60)
        words += ["-W", f"{hours}:{minutes:02}" if hours else str(minutes)]
    return words + ["-xn"] * (after.exclusive != before.exclusive) + ["-mn"] * (after.hosts != before.hosts)


def _fewer_tasks(request: Request, terms: list[TermSummary], earlier: EarlierRuns) -> Iterator[Relaxation]:
    if request.tasks is None:
        return
    least, most = request.tasks
    span = terms[-1].span
    step = span.size if span and span.kind == "block" and span.size else 1
    each = [usage.amount for term in terms for usage, scope in term.memory if scope == "task"]
    fewest = max(1, ceil(earlier.peak_mem / max(each)) if each else 1)
    yield Relaxation(
        range((least - 1) // step * step, fewest - 1, -step),
        lambda request, tasks: replace(request, tasks=(tasks, tasks if least == most else most)),
        lambda tasks: f"{'ask for' if least == most else 'accept'} {counted(tasks, 'task')} instead of {least:,}",
    )


def _fewer_gpus(request: Request) -> Iterator[Relaxation]:
    if request.gpu and (count := _GPU_COUNT.search(request.gpu)):
        gpu_option, asked = request.gpu, int(count[0].removeprefix("num="))
        yield Relaxation(
            range(asked - 1, 0, -1),
            lambda request, gpus: replace(request, gpu=_GPU_COUNT.sub(f"num={gpus}", gpu_option)),
            lambda gpus: f"ask for {counted(gpus, 'GPU')} instead of {asked}",
        )


def _less_memory(terms: list[TermSummary], earlier: EarlierRuns) -> Iterator[Relaxation]:
    usages = [(usage, scope, term) for term in terms for usage, scope in term.memory]
    floors = [floor for term in terms for floor in term.memory_floors]
    asked = max([*(usage.amount for usage, _, _ in usages), *(floor // MB * MB for floor in floors)], default=0)
    if asked < 2 * MB:
        return
    sharing = min((term.min_tasks if scope == "task" else 1 for _, scope, term in usages), default=1)
    least = ceil(earlier.peak_mem / sharing)
    step = max(MB, min(_GB, 1 << max(0, min(asked, least * 4 or asked).bit_length() - 5)))
    each = " for each task" if any(scope == "task" for _, scope, _ in usages) else ""
    yield Relaxation(
        range((asked - 1) // step * step, max(least, 1) - 1, -step),
        lambda request, amount: with_less_memory(request, terms, amount),
        lambda amount: (
            f"ask for {format_amount('mem', amount)} of memory{each} instead of {format_amount('mem', asked)}"
        ),
    )


def with_less_memory(request: Request, terms: list[TermSummary], amount: int) -> Request:
    inherited = terms[0].memory[0][0] if len(terms) == 1 and terms[0].memory else None
    return rewrite_requirement(request, lambda primary: _capped(primary, amount, inherited))


def _capped(primary: Primary, amount: int, inherited: Usage | None) -> Primary:
    """Cap a term's memory. `inherited` is written out if it came from the queue, whose rusage is only a default."""
    options = primary.rusage
    if inherited and not any(usage.resource == "mem" for option in options for usage in option):
        options = tuple((*option, inherited) for option in options or ((),))

    def cap(usage: Usage) -> Usage:
        phases = tuple(Phase(min(phase.amount, amount), phase.duration, phase.decay) for phase in usage.phases)
        return replace(usage, phases=phases) if usage.resource == "mem" else usage

    select = primary.select and _capped_test(primary.select, amount)
    return replace(primary, select=select, rusage=tuple(tuple(map(cap, option)) for option in options))


def _capped_test(condition: Expression, amount: int) -> Expression:
    match condition:
        case Operation(">" | ">=", (Name("mem"), Number(megabytes))) if megabytes * MB >= amount:
            return Operation(">=", (Name("mem"), Number(amount / MB)))
        case Operation("&&", operands):
            return Operation("&&", tuple(_capped_test(operand, amount) for operand in operands))
    return condition


def _shorter_run(queries: Queries, request: Request, earlier: EarlierRuns, until: float) -> Iterator[Relaxation]:
    """Only the limits that just precede a job's end, or an advance reservation's begin, are worth trying."""
    now = queries.now
    last = min(until, now + (request.run_limit or inf))
    ends = takewhile(lambda end: end <= last, (end for end, _ in queries.inspector.expected_ends()))
    moments = [*islice(ends, _ENDS_TRIED), *([until] if until < inf else [])]
    moments += [begin for begin in queries.inspector.advance_reservation_begins() if begin <= last]
    minutes = {max(int(moment - now - TIME_TO_PASTE) // 60, int(moment - now >= 60)) for moment in moments}
    minutes |= {queue.max_run_limit // 60 for queue in queries.config.queues.values() if queue.max_run_limit}
    if request.run_limit is None:
        minutes.add(max(_DAY, ceil(earlier.longest / 30)))
    longest = min(until - now, (request.run_limit or inf) - 1)
    instead = f" instead of {duration(request.run_limit)}" if request.run_limit else ""
    yield Relaxation(
        sorted((each * 60 for each in minutes if earlier.longest < each * 60 <= longest), reverse=True),
        lambda request, seconds: replace(request, run_limit=seconds),
        lambda seconds: f"limit its run to {duration(seconds)}{instead}",
    )


def _anywhere(queries: Queries, request: Request, terms: list[TermSummary]) -> Iterator[Relaxation]:
    spans = [span for term in terms if (span := term.span) and span.kind != "any"]
    if spans and not request.host_count:
        cancelling = Span("any") if "span" in "".join(queries.config.site_requirements(request)) else None
        yield on_or_off(
            f"drop {canonical(Primary(span=spans[0]))} (if its tasks can work across hosts)",
            lambda request: rewrite_requirement(request, lambda primary: replace(primary, span=cancelling)),
        )
    if request.exclusive:
        yield on_or_off("let it share its hosts", lambda request: replace(request, exclusive=False))
    if request.hosts:
        yield on_or_off("let it run on any host", lambda request: replace(request, hosts=()))


def rewrite_requirement(request: Request, change: Callable[[Primary], Primary]) -> Request:
    text = _MEMORY.sub(_with_unit, canonical(map_primaries(effective(request.requirements), change)))
    text = with_size_unit(text, "MB")  # bmod would read a bare size in the unit_for_limits
    return replace(request, requirements=(text,) if text else ())


def _with_unit(match: re.Match[str]) -> str:
    gigabytes, rest = divmod(int(match[2]), 1024)
    return f"{match[1]}{gigabytes}GB" if gigabytes and not rest else f"{match[0]}MB"
