"""Builds the explanation for `xce why`. The controller must be a forked copy, because the estimate runs it forward."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import inf

from msgspec.structs import replace

from xce.core import Controller, WhatIf
from xce.explain import blockers, elastic, finished, job_groups, licences, right_sizing, sentences
from xce.explain.advice import Advisor, InCopy
from xce.explain.context import ExplainContext, live_record
from xce.explain.estimates import estimate
from xce.explain.explanation import Cause, Explanation, Pick
from xce.explain.forking import Stopwatch
from xce.explain.relaxations import find_relaxations, reserved_memory
from xce.explain.sweeps import explain_sweep
from xce.explain.text import Clock
from xce.model.job import WAITING, EventKind, Job, State
from xce.model.reasons import Code, Reason, on_idle
from xce.resreq import format_amount
from xce.util.text import counted, listed

# Advice is bounded in CPU seconds, so that a busy machine makes it later but no poorer. The estimate comes last, and
# goes on until the answer is due.
ADVICE_CPU_TIME = 0.25
ANSWER_DUE = 0.4
_MIN_CPU_TIME = 0.08  # for each of the two, however late it is

_HOLDERS_SHOWN = 5
_FAR_BELOW = 0.5  # of the memory asked for
_NEEDS_ACTION = {Code.HELD: "it starts only when released", Code.QUEUE_INACTIVE: "its queue must first be activated"}


def explain(
    controller: Controller, context: ExplainContext, in_copy: InCopy, watch: Stopwatch, *, with_picks: bool = False
) -> Explanation:
    what_if = controller.start_what_if(context.history)
    if context.job.progress:
        return explain_sweep(controller, context)
    job, clock = context.job, Clock(controller.now, controller.utc_offset)
    explanation = Explanation(job=job.label, state=job.state, summary="", waits=finished.waits(job))
    explanation.prediction = context.prediction
    explanation.better_memory = right_sizing.better_memory(controller, job, context.is_privileged)
    counts = [f"{context.elements[state]:,} {state}" for state in State if context.elements.get(state)]
    array = f"Array {job.id} has {listed(counts)}" if sum(context.elements.values()) > job.count else ""
    summarise_array = (
        array and context.is_whole_array and job.state not in WAITING
    )  # or one element would seem to speak for all
    if array and not summarise_array:
        explanation.notes.append(f"{array}.")
    if job.state in WAITING:
        _PendingExplainer(what_if, context, explanation).run(in_copy, watch, with_picks)
    else:
        explanation.summary, explanation.reasons = finished.summary(job, clock), finished.suspension(job)
        if unavailable := finished.unavailable_hosts(job, controller.inspector.unavailable_hosts):
            explanation.summary = f"{explanation.summary[:-1]}, as far as is known."
            explanation.notes += unavailable
        if summarise_array:
            explanation.summary = f"{array}; j{explanation.summary[1:]}"
            explanation.notes.append(f"These figures are of {job.label} alone, not of the whole array.")
        explanation.notes += [*licences.unused(job), *right_sizing.notes(job)]
        if context.is_privileged:
            explanation.notes += finished.hints(job)
        explanation.receipt = finished.receipt(job, clock, context.is_privileged)
        if with_picks:
            explanation.picks = [Pick(*host) for host in controller.inspector.rank_hosts(job.spec.request)]
    return explanation


class _PendingExplainer:
    """Fills in the explanation of a waiting job."""

    def __init__(self, what_if: WhatIf, context: ExplainContext, explanation: Explanation) -> None:
        controller = what_if.controller
        self._what_if, self._controller, self._context, self._explanation = what_if, controller, context, explanation
        self._inspector, self._request = controller.inspector, context.job.spec.request
        self._terms = self._inspector.terms(replace(self._request, mem_reservation=None))  # none if it is invalid
        self._clock = Clock(controller.now, controller.utc_offset)
        self._reasons = context.dependency_reasons or controller.reasons(context.job)
        self._codes = {reason.code for reason in self._reasons}
        self._full_groups = job_groups.full_groups(controller, self._reasons)
        self._on_idle = self._inspector.never(self._request)
        # The job whose reservation this one may not delay, and when that reservation begins.
        self._reserving = blockers.reserving_job(controller, self._reasons)
        self._reserved_start = self._inspector.reserved_start(self._reserving) if self._reserving else None

    def run(self, in_copy: InCopy, watch: Stopwatch, with_picks: bool) -> None:
        explanation = self._explanation
        self._add_reasons()
        if self._context.problem:
            self._add_problem(self._context.problem)
            return
        if self._terms and not explanation.never:
            self._add_holders()
            self._add_licences()
            self._add_place()
        if with_picks:
            explanation.picks = [Pick(*host) for host in self._inspector.rank_hosts(self._request, self._reserving)]
        notes, new_host = elastic.outlook(self._controller, self._context.first, self._request, self._reasons, in_copy)
        explanation.notes += [*notes, *self._notes()]
        explanation.summary = f"{explanation.summary} {new_host}".rstrip()
        if self._context.is_privileged:
            most = max(ADVICE_CPU_TIME, watch.cpu_time() + _MIN_CPU_TIME)
            self._add_advice(in_copy, lambda: watch.cpu_time() > most)
        least = watch.cpu_time() + _MIN_CPU_TIME
        self._add_estimate(lambda: watch.elapsed() > ANSWER_DUE and watch.cpu_time() > least)
        if new_host and explanation.start_estimate is None:
            explanation.estimate_basis = "it depends on when a new host joins"
        elif new_host:
            explanation.estimate_basis += ", or sooner on a new host"

    def _add_reasons(self) -> None:
        explanation, label, hosts = self._explanation, self._context.job.label, len(self._controller.config.hosts)
        explanation.reasons = [_cause(reason) for reason in self._reasons]
        explanation.never = bool(self._on_idle) or Code.DEPENDENCY_NEVER in self._codes
        if self._on_idle:
            reworded = [replace(reason, text=on_idle(reason)) for reason in self._on_idle]
            explanation.never_reasons = [_cause(reason) for reason in reworded]
            explanation.summary = sentences.never(label, self._on_idle, hosts)
        else:
            explanation.summary = sentences.pending(label, self._reasons, hosts)

    def _add_problem(self, problem: str) -> None:
        """Report that the daemon cannot dispatch. Advice or an estimate from a copy would then mean nothing."""
        explanation = self._explanation
        if not explanation.never and not self._codes & {Code.HELD, Code.DEPENDENCY, Code.BEGIN_TIME}:
            explanation.summary = f"Job {explanation.job} waits because XCE can start no job at present."
        others = [reason for reason in explanation.reasons if reason.code != Code.NEW]
        explanation.reasons = [Cause(Code.ERROR, problem, 0, ""), *others]
        explanation.estimate_basis = "XCE must recover first"

    def _add_holders(self) -> None:
        holders = blockers.holders(self._inspector.blockers(self._request, self._reasons))
        if self._full_groups:
            holders = job_groups.holders(self._controller, self._full_groups[0])
        found = list(islice(holders, _HOLDERS_SHOWN + 1))
        self._explanation.holders = found[:_HOLDERS_SHOWN]
        usable, hosts = self._inspector.usable_hosts(self._request), len(self._controller.config.hosts)
        if found and 0 < len(usable) < hosts and any(reason.hosts for reason in self._reasons):
            which = listed(usable) if len(usable) <= _HOLDERS_SHOWN else f"{len(usable):,} of the {hosts:,} hosts"
            self._explanation.notes.append(f"Even with no other jobs, it could use only {which}.")
        if len(found) > _HOLDERS_SHOWN:
            self._explanation.notes.append(
                f"Of the jobs in its way, only the {_HOLDERS_SHOWN} that end soonest are shown."
            )

    def _add_licences(self) -> None:
        lacking = licences.lacking(self._controller, self._reasons)
        self._explanation.other_holders = list(licences.other_holders(self._controller, lacking))
        self._explanation.notes += licences.notes(lacking, self._reasons, self._clock)

    def _add_place(self) -> None:
        record = None if self._full_groups else live_record(self._controller, self._context.first)
        if record and (position := self._inspector.position(record, self._context.job.index)):
            is_blocked = not self._codes & {Code.NEW, Code.RESERVED, Code.PREEMPTING, Code.PLUGIN, Code.ERROR}
            reserved = self._inspector.reserved_for(record, is_first=not position.ahead) if is_blocked else None
            self._explanation.place = blockers.place(self._request.queue, position, reserved)

    def _notes(self) -> Iterator[str]:
        job, earlier, clock = self._context.job, self._context.earlier, self._clock
        if self._reserving and self._reserved_start is not None:
            yield _describe_reservation(self._reserving, self._reserved_start, clock)
        for label in self._context.stuck_predecessors:
            yield f"It waits for job {label}, which will never start as things stand: ask why of that job."
        if self._context.doomed and not self._explanation.never:
            element, reason = self._context.doomed
            yield f"Element {element} will never start: {reason.text}."
        yield from (job_groups.note(self._controller, job, group) for group in self._full_groups)
        yield from self._window_notes()
        if Code.HOST_CLOSED in self._codes:
            yield from self._closing_comments()
        requeued = next((event for event in reversed(job.events) if event.what is EventKind.REQUEUED), None)
        if requeued:
            why = f" {requeued.detail}" if requeued.detail and self._context.is_privileged else ""
            yield f"It has run before, and was requeued at {clock.at(requeued.time)}.{why}"
        asked = reserved_memory(self._terms)
        if 0 < earlier.peak_mem <= asked * _FAR_BELOW and not self._explanation.better_memory:
            yield (
                f"It asks for {format_amount('mem', asked)} of memory, but peaked at "
                f"{format_amount('mem', earlier.peak_mem)} in {counted(earlier.count, 'earlier run')}."
            )

    def _window_notes(self) -> Iterator[str]:
        queue, inspector, coming = self._request.queue, self._inspector, self._clock.coming
        if Code.RUN_WINDOW in self._codes:
            yield f"The next run window of queue {queue} opens {coming(inspector.next_run_window(queue))}."
        if Code.DISPATCH_WINDOW in self._codes:
            yield f"The next dispatch window of queue {queue} opens {coming(inspector.next_dispatch_window(queue))}."
        if Code.HOST_DISPATCH_WINDOW in self._codes and (opening := inspector.next_host_window(self._request)):
            yield f"The next dispatch window of host {opening[1]} opens {coming(opening[0])}."

    def _closing_comments(self) -> Iterator[str]:
        """The administrators' comments on closed hosts: on those that the job names, if it names any."""
        config, asked = self._controller.config, self._request.hosts
        wanted = config.expand_hosts(asked) if asked else config.hosts
        hosts: dict[str, list[str]] = {}
        for host, comment in self._inspector.closed_host_comments().items():
            if host in wanted:
                hosts.setdefault(comment, []).append(host)
        for comment, names in islice(hosts.items(), _HOLDERS_SHOWN):
            which = listed(names) if len(names) <= _HOLDERS_SHOWN else f"{len(names):,} hosts"
            yield f'An administrator closed {which}: "{comment}".'

    def _add_advice(self, in_copy: InCopy, is_late: Callable[[], bool]) -> None:
        explanation, context = self._explanation, self._context
        until = inf if self._reserved_start is None else self._reserved_start
        options = (
            find_relaxations(self._controller, self._request, self._terms, context.earlier, until)
            if self._terms
            else []
        )
        advisor = Advisor(self._controller, context, self._reasons, in_copy, is_late)
        change = advisor.to_fit_at_all(options) if self._on_idle else None
        explanation.advice = advisor.advise(options)
        if change and all(advice.command != change.command for advice in explanation.advice):
            explanation.notes.append(f"To make it fit and wait its turn, {change.text}: {change.command}")
        if advisor.was_cut_short:
            explanation.notes.append("There was no time to try every change.")

    def _add_estimate(self, is_late: Callable[[], bool]) -> None:
        explanation = self._explanation
        if explanation.never:
            explanation.estimate_basis = "it cannot start as it is"
        elif closed := [group.path for group in self._full_groups if not group.limit]:
            explanation.estimate_basis = f"the limit of job group {closed[0]} must first be raised"
        elif actions := [why for code, why in _NEEDS_ACTION.items() if code in self._codes]:
            explanation.estimate_basis = actions[0]
        else:
            explanation.start_estimate, explanation.estimate_basis = estimate(self._what_if, self._context, is_late)
            if explanation.other_holders and (explanation.start_estimate or 0) > self._clock.now:
                explanation.estimate_basis += ", and others keep their licences"
        if self._codes == {Code.NEW}:
            is_next = explanation.start_estimate == self._clock.now
            outlook = "which will start it" if is_next else "in which other jobs will go first"
            explanation.summary = f"Job {explanation.job} is waiting for the next scheduling session, {outlook}."


def _cause(reason: Reason) -> Cause:
    return Cause(reason.code, reason.text, reason.hosts, reason.where)


def _describe_reservation(job: Job, start: float, clock: Clock) -> str:
    whose = f"Job {job.label} of {job.spec.request.user}"
    if start == inf:
        return f"{whose} waits for jobs of unknown length. Any job that has a -W or -We may pass it."
    return f"{whose} is due to start {clock.coming(start)}. A job that ends by then may pass it."
