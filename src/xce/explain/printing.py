"""Formats an explanation as text."""

import textwrap
from collections.abc import Iterable, Iterator
from itertools import groupby

from xce.explain.explanation import Cause, Explanation, Holder, Pick, Receipt, Use
from xce.explain.text import Clock, page
from xce.model.job import WAITING
from xce.model.licences import OtherHolder
from xce.util.text import columns, counted, duration, size

_WIDTH = 100
_LABEL = 8
_CAUSES_SHOWN = 10
_LINES_FOR_EACH_CAUSE = 3


def explanation_text(explanation: Explanation, clock: Clock) -> str:
    if explanation.receipt:
        blocks = [_receipt(explanation, explanation.receipt)]
    elif explanation.start_estimate is None and not explanation.estimate_basis:  # a sweep
        blocks = [_reasons(explanation)]
    else:
        blocks = [
            _reasons(explanation),
            _holders(explanation.holders, clock),
            _other_holders(explanation.other_holders),
            _outlook(explanation, clock),
        ]
    lines = [explanation.summary]
    for block in (
        *blocks,
        _failures(explanation),
        _next_step(explanation),
        _advice(explanation),
        _better_memory(explanation),
        iter(explanation.notes),
        _picks(explanation),
    ):
        if written := list(block):
            lines += ["", *written]
    return page(lines)


def _labelled(label: str, text: str) -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=label.ljust(_LABEL),
        subsequent_indent=" " * _LABEL,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _reasons(explanation: Explanation) -> Iterator[str]:
    if explanation.never_reasons:
        yield "Even on the idle cluster"
        yield from _causes(explanation.never_reasons)
    # What hosts lack at present is beside the point for a job that they could never run.
    known = {cause.code for cause in explanation.never_reasons}
    causes = [each for each in explanation.reasons if not known or not (each.hosts or each.where or each.code in known)]
    only_repeats = len(causes) == 1 and not causes[0].hosts and causes[0].text in explanation.summary
    if causes and not only_repeats and (known or [cause.code for cause in causes] not in (["new"], ["held"])):
        yield "Besides" if known else "Why"
        yield from _causes(causes)


def _causes(causes: list[Cause]) -> Iterator[str]:
    rows = [
        (counted(cause.hosts, "host").ljust(len(f"{cause.hosts:,}") + 6) * bool(cause.hosts), cause.text)
        for cause in causes
    ]
    where = ""
    for cause, line in zip(causes, columns(rows, right=[0]), strict=True):
        if cause.where and cause.where != where:
            yield f"  {cause.where}:"
        where = cause.where
        yield "  " * bool(where) + (line if cause.hosts else f"  {cause.text}")


def _holders(holders: list[Holder], clock: Clock) -> Iterator[str]:
    def ends(until: float | None) -> str:
        if until is None:
            return "no known end"
        return f"ends {clock.coming(until)}" if until > clock.now else "due to end"

    if holders:
        yield "In its way"
        yield from columns([(f"job {each.job}", each.user, each.holds, ends(each.until)) for each in holders])


def _other_holders(holders: list[OtherHolder]) -> Iterator[str]:
    if holders:
        yield "Other holders of its licences"
        yield from columns(
            [(f"{h.user}@{h.host}" if h.user else "", f"{h.tokens:,g} of {h.resource}", h.text) for h in holders]
        )


def _outlook(explanation: Explanation, clock: Clock) -> Iterator[str]:
    yield from _waited(explanation)
    if explanation.place:
        yield from _labelled("Place", explanation.place.text)
        yield from _labelled("", explanation.place.rule)
    if explanation.start_estimate is not None:
        when = clock.coming(explanation.start_estimate) if explanation.start_estimate > clock.now else "now"
        yield from _labelled("Start", when)
        yield from _labelled("", explanation.estimate_basis)
    elif not explanation.never:
        yield from _labelled("Start", f"unknown: {explanation.estimate_basis}")
    if explanation.prediction and not explanation.never:
        yield from _labelled("Expect", explanation.prediction.text)


def _waited(explanation: Explanation) -> Iterator[str]:
    waits = [wait for wait in explanation.waits if wait.seconds >= 0.05]
    if waits and explanation.never_reasons:  # whatever else was lacking meanwhile made no difference
        yield from _labelled("Waited", duration(sum(wait.seconds for wait in waits)))
    elif len(waits) == 1:
        yield from _labelled("Waited", f"{duration(waits[0].seconds)} {waits[0].text}")
    elif waits:
        yield from _labelled("Waited", duration(sum(wait.seconds for wait in waits)))
        yield from columns([(duration(wait.seconds), wait.text) for wait in waits], [0], " " * (_LABEL + 2))
    elif explanation.state not in WAITING:
        yield from _labelled("Waited", "no time")


def _advice(explanation: Explanation) -> Iterator[str]:
    if explanation.advice:
        yield f"To start it now ({'each ' * (len(explanation.advice) > 1)}tried on a copy of the cluster)"
    for advice in explanation.advice:
        yield f"  {advice.text}:"
        yield f"    {advice.command}"


def _failures(explanation: Explanation) -> Iterator[str]:
    groups = explanation.failures
    if len(groups) == 1 and groups[0].example == explanation.job and groups[0].count == 1:
        if groups[0].stderr:
            yield "The end of its stderr"
            yield from (f"  | {line}" for line in groups[0].stderr)
        return
    if groups:
        yield "Failures by cause"
    width = max((len(f"{group.count:,}") for group in groups), default=0)
    for group in groups[:_CAUSES_SHOWN]:
        yield f"  {group.count:>{width},}  {group.text}" + f" [{group.indices}]" * bool(group.indices)
        lines = group.stderr if len(groups) == 1 else group.stderr[-_LINES_FOR_EACH_CAUSE:]
        yield from (f"  {'':{width}}    {group.example} | {line}" for line in lines)
    if rest := groups[_CAUSES_SHOWN:]:
        yield f"  and {sum(group.count for group in rest):,} with {counted(len(rest), 'other cause')}"


def _next_step(explanation: Explanation) -> Iterator[str]:
    if explanation.next_step:
        yield f"{explanation.next_step.text}:"
        yield f"  {explanation.next_step.command}"


def _better_memory(explanation: Explanation) -> Iterator[str]:
    if better := explanation.better_memory:
        yield better.text
        if better.command:
            yield f"  {better.command}"


def _receipt(explanation: Explanation, receipt: Receipt) -> Iterator[str]:
    yield from _waited(explanation)
    if receipt.choice:
        yield from _labelled("Host", f"{next(iter(receipt.hosts))} ranked best of the hosts that fit")
        yield from _labelled("", receipt.choice)
    if receipt.container:
        yield from _labelled("Image", receipt.container)
    for use in receipt.use:
        if text := _use(use):
            yield from _labelled({"mem": "Memory", "time": "Time", "cpu": "CPU"}[use.resource], text)
    if (prediction := explanation.prediction) and (prediction.run_time or prediction.memory):
        yield from _labelled("Expect", prediction.text)
    for place, event in enumerate(receipt.events):
        yield from _labelled("" if place else "Events", event)
    yield from _labelled("Ended", receipt.ending)


def _use(use: Use) -> str:
    def amount(value: float) -> str:
        if use.resource == "cpu":
            return f"{value:g} core{'s' * (value != 1)}"
        return size(value, 1) if use.resource == "mem" else duration(value)

    if use.used is None:
        return f"asked for {amount(use.asked)}; no use was measured" if use.asked and use.resource == "mem" else ""
    used = f"{'peaked at' if use.resource == 'mem' else 'used'} {amount(use.used)}"
    return f"asked for {amount(use.asked)}, {used} ({use.used / use.asked:.0%})" if use.asked else used


def _picks(explanation: Explanation) -> Iterator[str]:
    when = "" if explanation.state in WAITING else " as they stand now"
    for where, picks in groupby(explanation.picks, lambda pick: pick.where):
        yield f"Hosts{f' for {where}' if where else ''}{when}, best first"
        yield from (f"  {line}" for line in _pick_lines(picks))


def _pick_lines(picks: Iterable[Pick]) -> Iterator[str]:
    """`n017  pick system 16 eligible 1.420 = perf 1.00 ...`, or `n018  pick system 17 rejected: ...`."""
    picks = list(picks)
    width = max((len(pick.host) for pick in picks), default=0)
    for pick in picks:
        verdict = "eligible" if pick.eligible else "rejected:"
        yield f"{pick.host:<{width}}  pick system {pick.system} {verdict} {pick.text}"
