"""Updates a sweep's progress: takes items for a chunk, and records their results or puts them back."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from xce.model.spec import JobSpec
from xce.model.sweep import MAX_KEPT_OUTPUT, NO_COMMAND, Failure, Halt, Results, Span, SweepProgress
from xce.util.text import counted

SUSPECT_AFTER = 2  # losses, after which items go one to a chunk, since one of them may be the cause
MAX_LOSSES = 5
_SPANS_SEARCHED = 64  # failed items that may wait for another host than the one on which they failed


class ChunkOutcome(NamedTuple):
    """A sweep's progress after a chunk has ended, and the items that have failed for good."""

    progress: SweepProgress
    failures: list[Failure]  # the final ones


def next_span(progress: SweepProgress, host: str) -> Span:
    """The first waiting items that have not just failed on this host."""
    waiting = progress.waiting
    return next((span for span in waiting[:_SPANS_SEARCHED] if span.failed_on != host), waiting[0])


def take_items(progress: SweepProgress, span: Span, most: int) -> tuple[SweepProgress, Span]:
    """Take the first items of one of the waiting spans."""
    count = 1 if span.losses >= SUSPECT_AFTER else min(most, span.count)
    at, rest = progress.waiting.index(span), _after(span, count)
    waiting = (*progress.waiting[:at], *rest, *progress.waiting[at + 1 :])
    return replace(progress, waiting=waiting, chunks=progress.chunks + 1), replace(span, count=count)


def record_results(progress: SweepProgress, span: Span, results: Results, host: str, *, last_try: bool) -> ChunkOutcome:
    ran = max(0, min(results.ran, span.count))
    failed = {each.number: each for each in results.failures if span.first <= each.number < span.first + ran}
    again = [] if last_try else [Span(number, 1, span.failures + 1, span.losses, host) for number in failed]
    final = [replace(each, host=host, tries=span.failures + 1) for each in failed.values()] if last_try else []
    progress = replace(progress, done=progress.done + ran - len(failed), failed=progress.failed + len(final))
    return ChunkOutcome(put_back(progress, [*again, *_after(span, ran)]), final)


def record_loss(progress: SweepProgress, span: Span, host: str, detail: str) -> ChunkOutcome:
    """Put back the items of a chunk that was lost without results or, after too many losses, fail them."""
    if span.losses + 1 < MAX_LOSSES:
        return ChunkOutcome(put_back(progress, [replace(span, losses=span.losses + 1)]), [])
    why = f"Its chunk was lost {MAX_LOSSES} times. {detail}".rstrip()
    failures = [Failure(number, detail=why, host=host, tries=MAX_LOSSES) for number in range(span.first, span.end)]
    return ChunkOutcome(replace(progress, failed=progress.failed + span.count), failures)


def reason_to_halt(spec: JobSpec, progress: SweepProgress, latest: Results | None) -> Halt | None:
    """Why the sweep must stop, if it must. A command that goes missing after items have run may be being rebuilt."""
    assert spec.sweep
    if 0 < spec.sweep.halt_after <= progress.failed:
        return Halt(f"It was halted after {counted(spec.sweep.halt_after, 'failure')}.")
    if progress.output_size > MAX_KEPT_OUTPUT:
        return Halt(f"Its items have printed more than {MAX_KEPT_OUTPUT // 2**30} GiB. Have them write to files.")
    is_final = spec.sweep.is_on_one_machine and not (spec.sweep.programs or progress.done or progress.failed)
    if is_final and latest and latest.unfit == NO_COMMAND:
        return Halt(f"The command {command_name(spec)} was not found, or is not executable.", 127)
    return None


def command_name(spec: JobSpec) -> str:
    return shlex.quote(spec.program.arguments[0][:200].decode(errors="backslashreplace"))


def put_back(progress: SweepProgress, spans: Iterable[Span]) -> SweepProgress:
    merged: list[Span] = []
    for span in sorted([*progress.waiting, *spans], key=lambda span: span.first):
        if merged and _after(replace(merged[-1], count=merged[-1].count + span.count), merged[-1].count) == [span]:
            merged[-1] = replace(merged[-1], count=merged[-1].count + span.count)
        else:
            merged.append(span)
    return replace(progress, waiting=tuple(merged))


def _after(span: Span, count: int) -> list[Span]:
    return [replace(span, first=span.first + count, count=span.count - count)] if count < span.count else []
