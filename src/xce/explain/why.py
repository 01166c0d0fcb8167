"""Puts an explanation together. The controller must be a copy: it is run forward for the estimate."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import inf
from typing import Protocol

import numpy as np
from msgspec.structs import replace

from xce.core import Controller
from xce.core.scheduler.backfill.host_reservations import BackfillReservation
from xce.core.scheduler.queue import windows
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.resources.running import UNKNOWN_END
from xce.explain import blockers, finished, sentences
from xce.explain.advice import Advisor, InCopy
from xce.explain.blockers import holders, usable_hosts
from xce.explain.context import ExplainContext, live_record
from xce.explain.estimates import detach, estimate
from xce.explain.explanation import Cause, Explanation
from xce.explain.hosts import explain_sweep, picks
from xce.explain.relaxations import knobs, reserved_memory
from xce.explain.text import Clock
from xce.model.errors import XceError
from xce.model.job import WAITING, EventKind, State
from xce.model.reasons import Code, Reason, on_idle
from xce.resreq import format_amount
from xce.util.text import counted, listed

# Advice is bounded in CPU seconds, so that a busy machine makes it later but no poorer. The estimate comes last, and
# goes on until the answer is due.
ADVICE_EFFORT = 0.25
ANSWER_DUE = 0.4
_LEAST_FOR_EACH = 0.08

_HOLDERS_SHOWN = 5
_FAR_BELOW = 0.5  # of the memory asked for
_ONLY_BY_HAND = {Code.HELD: "it starts only when released", Code.QUEUE_INACTIVE: "its queue must first be activated"}


class Watch(Protocol):
    def elapsed(self) -> float: ...

    def effort(self) -> float: ...


def explain(
    controller: Controller, case: ExplainContext, in_copy: InCopy, watch: Watch, *, with_picks: bool = False
) -> Explanation:
    detach(controller, case.history)
    if case.job.progress:
        return explain_sweep(controller, case)
    job, clock = case.job, Clock(controller.now, controller.utc_offset)
    told = Explanation(job=job.label, state=job.state, summary="", waits=finished.waits(job))
    counts = [f"{case.elements[state]:,} {state}" for state in State if case.elements.get(state)]
    array = f"Array {job.id} has {listed(counts)}" if sum(case.elements.values()) > job.count else ""
    array_leads = array and case.is_whole_array and job.state not in WAITING  # or one element would pass for them all
    if array and not array_leads:
        told.notes.append(f"{array}.")
    try:
        demand = controller.scheduler.scheduler_state.compiler.compile(job.spec.request)
    except (XceError, PluginError):
        demand = None
    if job.state in WAITING:
        _Inquiry(controller, case, demand, told).run(in_copy, watch, with_picks)
    else:
        told.summary, told.reasons = finished.summary(job, clock), finished.suspension(job)
        if silent := finished.silent_hosts(job, controller.scheduler.unavailable):
            told.summary = f"{told.summary[:-1]}, as far as is known."
            told.notes += silent
        if array_leads:
            told.summary = f"{array}; j{told.summary[1:]}"
            told.notes.append(f"These figures are of {job.label} alone, not of the whole array.")
        if case.is_privileged:
            told.notes += finished.hints(job)
        told.receipt = finished.receipt(job, clock, case.is_privileged)
        if with_picks and demand:
            told.picks = [pick for part in demand.terms for pick in picks(controller.scheduler.scheduler_state, part)]
    return told


class _Inquiry:
    """Into a job that waits."""

    def __init__(
        self, controller: Controller, case: ExplainContext, demand: CompiledRequest | None, told: Explanation
    ) -> None:
        self._controller, self._case, self._demand, self._told = controller, case, demand, told
        self._scheduler, self._scheduler_state = controller.scheduler, controller.scheduler.scheduler_state
        self._clock = Clock(controller.now, controller.utc_offset)
        self._reasons = case.dependency_reasons or controller.reasons(case.job)
        self._codes = {reason.code for reason in self._reasons}
        self._on_idle = self._scheduler.never(case.job.spec.request)
        self._reservation = blockers.reservation_against(controller, self._reasons)

    def run(self, in_copy: InCopy, watch: Watch, with_picks: bool) -> None:
        told, demand = self._told, self._demand
        self._give_reasons()
        if self._case.problem:
            self._give_problem(self._case.problem)
            return
        if demand and not told.never:
            self._give_holders(demand)
            self._give_place()
        if demand and with_picks:
            told.picks = [
                pick for part in demand.terms for pick in picks(self._scheduler_state, part, self._reservation)
            ]
        told.notes += self._notes()
        if self._case.is_privileged:
            most = max(ADVICE_EFFORT, watch.effort() + _LEAST_FOR_EACH)
            self._give_advice(in_copy, lambda: watch.effort() > most)
        least = watch.effort() + _LEAST_FOR_EACH
        self._give_estimate(lambda: watch.elapsed() > ANSWER_DUE and watch.effort() > least)

    def _give_reasons(self) -> None:
        told, label, hosts = self._told, self._case.job.label, self._scheduler_state.table.size
        told.reasons = [_cause(reason) for reason in self._reasons]
        told.never = bool(self._on_idle) or Code.DEPENDENCY_NEVER in self._codes
        if self._on_idle:
            reworded = [replace(reason, text=on_idle(reason)) for reason in self._on_idle]
            told.never_reasons = [_cause(reason) for reason in reworded]
            told.summary = f"Job {label} can never run on this cluster: {sentences.gist(reworded, hosts)}."
        else:
            told.summary = sentences.pending(label, self._reasons, hosts)

    def _give_problem(self, problem: str) -> None:
        """No session on a copy would prove anything."""
        told = self._told
        if not told.never and not self._codes & {Code.HELD, Code.DEPENDENCY, Code.BEGIN_TIME}:
            told.summary = f"Job {told.job} waits because XCE can start no job at present."
        others = [reason for reason in told.reasons if reason.code != Code.NEW]
        told.reasons = [Cause(Code.ERROR, problem, 0, ""), *others]
        told.estimate_basis = "XCE must recover first"

    def _give_holders(self, demand: CompiledRequest) -> None:
        found = list(islice(holders(self._scheduler_state, demand, self._reasons), _HOLDERS_SHOWN + 1))
        self._told.holders = found[:_HOLDERS_SHOWN]
        usable, names = (
            np.flatnonzero(usable_hosts(self._scheduler_state.ledgers, demand)),
            self._scheduler_state.table.names,
        )
        if found and 0 < len(usable) < len(names) and any(reason.hosts for reason in self._reasons):
            few = len(usable) <= _HOLDERS_SHOWN
            which = listed([names[host] for host in usable]) if few else f"{len(usable):,} of the {len(names):,} hosts"
            self._told.notes.append(f"Even with no other jobs, it could use only {which}.")
        if len(found) > _HOLDERS_SHOWN:
            self._told.notes.append(f"Of the jobs in its way, only the {_HOLDERS_SHOWN} that end soonest are shown.")

    def _give_place(self) -> None:
        record, now = live_record(self._controller, self._case.first), self._clock.now
        found = self._scheduler.pending.locate(record) if record else None
        place = found and blockers.place(self._scheduler, *found, self._case.job.index, now)
        if found and place:
            is_blocked = not self._codes & {Code.NEW, Code.RESERVED, Code.PREEMPTING, Code.PLUGIN, Code.ERROR}
            kept = blockers.kept_for(self._scheduler, *found, not place.ahead, now) if is_blocked else ""
            self._told.place = replace(place, text=place.text + kept)

    def _notes(self) -> Iterator[str]:
        job, earlier, clock = self._case.job, self._case.earlier, self._clock
        if self._reservation:
            yield _describe_reservation(self._reservation, clock)
        for label in self._case.stuck_predecessors:
            yield f"It waits for job {label}, which will never start as things stand: ask why of that job."
        if self._case.doomed and not self._told.never:
            element, reason = self._case.doomed
            yield f"Element {element} will never start: {reason.text}."
        if Code.RUN_WINDOW in self._codes:
            queue = self._scheduler_state.config.queues[job.spec.request.queue]
            opening = clock.now + windows.until_next_edge(queue, clock.now + clock.utc_offset)
            yield f"The next run window of queue {queue.name} opens {clock.coming(opening)}."
        yield from self._dispatch_window_notes()
        if Code.HOST_CLOSED in self._codes:
            yield from self._closing_comments()
        requeued = next((event for event in reversed(job.events) if event.what is EventKind.REQUEUED), None)
        if requeued:
            why = f" {requeued.detail}" if requeued.detail and self._case.is_privileged else ""
            yield f"It has run before, and was requeued at {clock.at(requeued.time)}.{why}"
        asked = reserved_memory(self._demand) if self._demand else 0
        if 0 < earlier.peak_mem <= asked * _FAR_BELOW:
            yield (
                f"It asks for {format_amount('mem', asked)} of memory, but peaked at "
                f"{format_amount('mem', earlier.peak_mem)} in {counted(earlier.count, 'earlier run')}."
            )

    def _dispatch_window_notes(self) -> Iterator[str]:
        """When the queue's window opens, and the first of the closed hosts that the job and its queue name."""
        config, table, request = self._scheduler_state.config, self._scheduler_state.table, self._case.job.spec.request
        clock = self._clock
        local_time = clock.now + clock.utc_offset
        if Code.DISPATCH_WINDOW in self._codes:
            wait = windows.until_edge(config.queues[request.queue].dispatch_windows, local_time)
            yield f"The next dispatch window of queue {request.queue} opens {clock.coming(clock.now + wait)}."
        if Code.HOST_DISPATCH_WINDOW in self._codes:
            closed = table.outside_windows
            for names in filter(None, (request.hosts, config.queues[request.queue].hosts)):
                closed = closed & table.mask(names)
            first = {table.hosts[host].dispatch_windows: table.names[host] for host in closed.nonzero()[0][::-1]}
            if waits := [(windows.until_edge(spans, local_time), host) for spans, host in first.items()]:
                wait, host = min(waits)
                yield f"The next dispatch window of host {host} opens {clock.coming(clock.now + wait)}."

    def _closing_comments(self) -> Iterator[str]:
        """What administrators said when they closed hosts: of those that the job names, if it names any."""
        table, asked = self._scheduler_state.table, self._case.job.spec.request.hosts
        wanted = self._scheduler_state.config.expand_hosts(asked) if asked else table.ids
        hosts: dict[str, list[str]] = {}
        for host, comment in self._controller.standing.host_comments.items():
            if host in wanted and host in table.ids and table.closed[table.ids[host]]:
                hosts.setdefault(comment, []).append(host)
        for comment, names in islice(hosts.items(), _HOLDERS_SHOWN):
            which = listed(names) if len(names) <= _HOLDERS_SHOWN else f"{len(names):,} hosts"
            yield f'An administrator closed {which}: "{comment}".'

    def _give_advice(self, in_copy: InCopy, is_late: Callable[[], bool]) -> None:
        told, case, demand = self._told, self._case, self._demand
        until = self._reservation.moment if self._reservation else inf
        request, now = case.job.spec.request, self._clock.now
        ways = knobs(self._scheduler_state, request, demand, case.earlier, now, until) if demand else []
        advisor = Advisor(self._controller, case, self._reasons, in_copy, is_late)
        change = advisor.to_fit_at_all(ways) if self._on_idle else None
        told.advice = advisor.advise(ways)
        if change and all(advice.command != change.command for advice in told.advice):
            told.notes.append(f"To make it fit and wait its turn, {change.text}: {change.command}")
        if advisor.was_cut_short:
            told.notes.append("There was no time to try every change.")

    def _give_estimate(self, is_late: Callable[[], bool]) -> None:
        told = self._told
        if told.never:
            told.estimate_basis = "it cannot start as it is"
        elif by_hand := [why for code, why in _ONLY_BY_HAND.items() if code in self._codes]:
            told.estimate_basis = by_hand[0]
        else:
            told.start_estimate, told.estimate_basis = estimate(self._controller, self._case, is_late)
        if self._codes == {Code.NEW}:
            is_next = told.start_estimate == self._clock.now
            outlook = "which will start it" if is_next else "in which other jobs will go first"
            told.summary = f"Job {told.job} is waiting for the next scheduling session, {outlook}."


def _cause(reason: Reason) -> Cause:
    return Cause(reason.code, reason.text, reason.hosts, reason.where)


def _describe_reservation(reservation: BackfillReservation, clock: Clock) -> str:
    job = reservation.job
    whose = f"Job {job.label} of {job.spec.request.user}"
    if reservation.moment >= UNKNOWN_END:
        return f"{whose} waits for jobs of unknown length. Any job that has a -W or -We may pass it."
    return f"{whose} is due to start {clock.coming(reservation.moment)}. A job that ends by then may pass it."
