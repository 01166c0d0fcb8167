"""Moves items out of a tally for a lease, and back into it with their results."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from xce.model.spec import JobSpec
from xce.model.sweep import MAX_KEPT_OUTPUT, NO_COMMAND, Failure, Halt, Results, Span, SweepProgress
from xce.util.text import counted

SUSPECT_AFTER = 2  # losses, after which items go one to a lease, since one of them may be the cause
MAX_LOSSES = 5
_SET_ASIDE = 64  # failed items that may wait for another host than the one on which they failed


class ChunkOutcome(NamedTuple):
    tally: SweepProgress
    failures: list[Failure]  # the final ones


def next_span(tally: SweepProgress, host: str) -> Span:
    waiting = tally.waiting
    return next((span for span in waiting[:_SET_ASIDE] if span.failed_on != host), waiting[0])


def take(tally: SweepProgress, span: Span, most: int) -> tuple[SweepProgress, Span]:
    """Lease the first items of one of the waiting spans."""
    count = 1 if span.losses >= SUSPECT_AFTER else min(most, span.count)
    at, rest = tally.waiting.index(span), _after(span, count)
    waiting = (*tally.waiting[:at], *rest, *tally.waiting[at + 1 :])
    return replace(tally, waiting=waiting, leases=tally.leases + 1), replace(span, count=count)


def settle(tally: SweepProgress, span: Span, results: Results, host: str, *, last_try: bool) -> ChunkOutcome:
    ran = max(0, min(results.ran, span.count))
    failed = {each.number: each for each in results.failures if span.first <= each.number < span.first + ran}
    again = [] if last_try else [Span(number, 1, span.failures + 1, span.losses, host) for number in failed]
    final = [replace(each, host=host, tries=span.failures + 1) for each in failed.values()] if last_try else []
    tally = replace(tally, done=tally.done + ran - len(failed), failed=tally.failed + len(final))
    return ChunkOutcome(put_back(tally, [*again, *_after(span, ran)]), final)


def lose(tally: SweepProgress, span: Span, host: str, detail: str) -> ChunkOutcome:
    """Nothing is known of what the lease did."""
    if span.losses + 1 < MAX_LOSSES:
        return ChunkOutcome(put_back(tally, [replace(span, losses=span.losses + 1)]), [])
    why = f"Its lease was lost {MAX_LOSSES} times. {detail}".rstrip()
    failures = [Failure(number, detail=why, host=host, tries=MAX_LOSSES) for number in range(span.first, span.end)]
    return ChunkOutcome(replace(tally, failed=tally.failed + span.count), failures)


def reason_to_halt(spec: JobSpec, tally: SweepProgress, latest: Results | None) -> Halt | None:
    """A command that goes missing after items have run may only be in the midst of being built again."""
    assert spec.sweep
    if 0 < spec.sweep.halt_after <= tally.failed:
        return Halt(f"It was halted after {counted(spec.sweep.halt_after, 'failure')}.")
    if tally.output_size > MAX_KEPT_OUTPUT:
        return Halt(f"Its items have printed more than {MAX_KEPT_OUTPUT // 2**30} GiB. Have them write to files.")
    is_final = spec.sweep.is_on_one_machine and not (spec.sweep.programs or tally.done or tally.failed)
    if is_final and latest and latest.unfit == NO_COMMAND:
        return Halt(f"The command {command_name(spec)} was not found, or is not executable.", 127)
    return None


def command_name(spec: JobSpec) -> str:
    return shlex.quote(spec.program.arguments[0][:200].decode(errors="backslashreplace"))


def put_back(tally: SweepProgress, spans: Iterable[Span]) -> SweepProgress:
    merged: list[Span] = []
    for span in sorted([*tally.waiting, *spans], key=lambda span: span.first):
        if merged and _after(replace(merged[-1], count=merged[-1].count + span.count), merged[-1].count) == [span]:
            merged[-1] = replace(merged[-1], count=merged[-1].count + span.count)
        else:
            merged.append(span)
    return replace(tally, waiting=tuple(merged))


def _after(span: Span, count: int) -> list[Span]:
    return [replace(span, first=span.first + count, count=span.count - count)] if count < span.count else []
