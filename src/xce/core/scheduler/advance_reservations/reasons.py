"""The pending reasons that advance reservations and hosts' end times cause."""

import math
import time

import numpy as np

from xce.core.scheduler.advance_reservations.calendar import Calendar, Entry
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable, expected_length
from xce.core.scheduler.resources.end_times import RunningJob
from xce.core.scheduler.resources.hosts import Counts, Mask
from xce.core.scheduler.resources.ledger import SLOTS, Charges
from xce.core.scheduler.state import SchedulerState
from xce.model.advance_reservation import AdvanceReservation, Occurrence
from xce.model.reasons import Code, Reason
from xce.model.spec import Request
from xce.util.text import counted, duration


def inactive(calendar: Calendar) -> dict[str, Reason]:
    """For each reservation that is not active, why its jobs wait."""
    reasons = {}
    for occurrence, entry in calendar.coming:
        if (id := entry.reservation.id) not in calendar.active and entry.reservation.users:
            text = f"its advance reservation {id} begins on {local_time(occurrence.begin, calendar)}"
            reasons[id] = Reason(Code.ADVANCE_RESERVATION_INACTIVE, text, subject=id)
    return reasons


def pending(
    state: SchedulerState,
    compiled: CompiledRequest,
    request: Request,
    alternatives: int,
    found: Placement | Unschedulable,
    now: float,
) -> Reason | None:
    """The reason, if reservations keep a job from starting. `found` is its placement on the live ledger."""
    calendar, live = state.calendar, state.ledgers.live
    if isinstance(found, Placement):
        free = calendar.free(request, now)
        if free.covers(found.charges) or calendar.fits_now(compiled, alternatives, request, now):
            return None
        hosts = _hosts_of(state, found.charges) & (free.vector(SLOTS) < live.vector(SLOTS))
    elif state.placer.fits_drained(compiled) and (
        calendar.stops(compiled, request, now) or _is_full(state, compiled, request, now)
    ):
        hosts = _allowed(compiled)
    else:
        return None
    own = calendar.reservation_of(request)
    end = now + calendar.length(request)
    if own and not calendar.entries[own].reservation.is_open:
        end = min(end, calendar.active[own].end)
    if first := _first_in_the_way(calendar, hosts, end, maintenance_only=bool(own)):
        return _overlap(calendar, request, *first, now)
    ending = hosts & (calendar.end_times < now + calendar.longest(request))
    if ending.any() and (not own or isinstance(found, Placement) or calendar.stops(compiled, request, now)):
        return _hosts_end(state, hosts | _allowed(compiled), request, now)
    free_slots = calendar.free(request, now).free_slots
    text = f"needs {counted(compiled.min_tasks, 'slot')}; its advance reservation {own} has {free_slots:,} free"
    return Reason(Code.ADVANCE_RESERVATION_FULL, text, subject=own)


def _hosts_end(state: SchedulerState, among: Mask, request: Request, now: float) -> Reason:
    """The reason that names the last to end of those of these hosts that end too soon for a job."""
    calendar, length = state.calendar, state.calendar.longest(request)
    hosts = np.flatnonzero(among & (calendar.end_times < now + length))
    last = int(hosts[calendar.end_times[hosts].argmax()])
    name, when = state.table.names[last], local_time(calendar.end_times[last], calendar)
    run = f"a run of {duration(length)}"
    if not expected_length(request):
        run = f"with no run limit it counts as {duration(length)}, which"
    which = f"{len(hosts):,} hosts; the last is {name}," if len(hosts) > 1 else f"host {name},"
    return Reason(Code.HOST_ENDS, f"{run} would go past the end time of {which} on {when}", subject=name)


def _is_full(state: SchedulerState, compiled: CompiledRequest, request: Request, now: float) -> bool:
    """Whether a job has a reservation, and too few of its slots are free."""
    calendar = state.calendar
    return bool(calendar.reservation_of(request)) and calendar.free(request, now).free_slots < compiled.min_tasks


def _first_in_the_way(
    calendar: Calendar, hosts: Mask, end: float, *, maintenance_only: bool
) -> tuple[Occurrence, AdvanceReservation] | None:
    """The first reservation of any of these hosts that begins before `end`."""
    for occurrence, entry in calendar.coming:
        if occurrence.begin < end and not (maintenance_only and entry.reservation.users) and entry.hosts[hosts].any():
            return occurrence, entry.reservation
    return None


def _overlap(
    calendar: Calendar, request: Request, occurrence: Occurrence, reservation: AdvanceReservation, now: float
) -> Reason:
    begin, end = (local_time(moment, calendar) for moment in occurrence)
    if occurrence.begin <= now:
        text = f"hosts that it needs are in {describe(reservation)} until {end}"
    else:
        length = duration(calendar.length(request))
        run = f"a run of {length}" if expected_length(request) else f"with no run limit it counts as {length}, which"
        text = f"{run} would overlap {describe(reservation)}, from {begin} to {end}"
    return Reason(Code.ADVANCE_RESERVATION, text, subject=reservation.id)


def against_extension(state: SchedulerState, running_job: RunningJob, longer: Request, now: float) -> Reason | None:
    """The reason, if a started job is clear of all reservations and with a longer run time would not be."""
    calendar, job, slots = state.calendar, running_job.job, running_job.charges
    was_clear = calendar.may_continue(running_job, slots, job.spec.request, now)
    if not was_clear or calendar.may_continue(running_job, slots, longer, now):
        return None
    own, end = calendar.reservation_of(longer), now + calendar.length(longer, job.run_time(now))
    first = _first_in_the_way(calendar, _hosts_of(state, slots), end, maintenance_only=bool(own))
    assert first
    return _overlap(calendar, longer, *first, now)


def _hosts_of(state: SchedulerState, charges: Charges) -> Mask:
    hosts = np.zeros(state.table.size, np.bool_)
    hosts[[host for account, host, _ in charges if account == SLOTS]] = True
    return hosts


def ends_first(calendar: Calendar, request: Request, host: int, now: float) -> str:
    """Why a host cannot take a job, if that is because of its end time. Else empty."""
    if not calendar.is_in_use or calendar.end_times[host] >= now + calendar.longest(request):
        return ""
    return f"its end time, {local_time(calendar.end_times[host], calendar)}, comes before the job's"


def of_host(state: SchedulerState, request: Request, host: int, tasks: int, now: float) -> str:
    """Why reservations keep a job's tasks from free slots of one host. Empty if they do not."""
    calendar = state.calendar
    if not calendar.is_in_use or calendar.free(request, now).free[SLOTS][host] >= tasks:
        return ""
    if why := ends_first(calendar, request, host, now):
        return why
    own, end = calendar.reservation_of(request), now + calendar.length(request)
    first = _first_in_the_way(calendar, np.arange(state.table.size) == host, end, maintenance_only=bool(own))
    return f"in {describe(first[1])}" if first else f"too few free slots in advance reservation {own}"


def never(state: SchedulerState, compiled: CompiledRequest, request: Request, now: float) -> Reason | None:
    """The reason, if reservations leave no room at any time for a job that fits the idle cluster."""
    calendar, idle = state.calendar, state.ledgers.idle
    if own := calendar.reservation_of(request):
        reserved = idle.with_slots_up_to(_slots_of(calendar.entries[own], state))
        if calendar.fits(idle, compiled, len(compiled.alternatives), reserved):
            return None
        text = f"it does not fit the {counted(reserved.free_slots, 'slot')} of its advance reservation {own}"
        return Reason(Code.ADVANCE_RESERVATION_FULL, text, subject=own)
    if not calendar.entries or calendar.hosts_ending(request, math.inf):  # other hosts may come
        return None
    hosts = _allowed(compiled)
    recurring = [e.reservation for e in calendar.entries.values() if e.reservation.windows and e.hosts[hosts].any()]
    if not recurring or any(calendar.fits_empty(idle, compiled, request, start) for start in (now, *calendar.ends)):
        return None
    others = f" and {len(recurring) - 1:,} more" if len(recurring) > 1 else ""
    length = duration(calendar.length(request))
    text = f"a run of {length} does not fit between the windows of {describe(recurring[0])}{others}"
    return Reason(Code.ADVANCE_RESERVATION, text, subject=recurring[0].id)


def _slots_of(entry: Entry, state: SchedulerState) -> Counts:
    slots = state.ledgers.idle.vector(SLOTS) * entry.hosts
    slots[list(entry.partial)] = list(entry.partial.values())
    return slots


def _allowed(compiled: CompiledRequest) -> Mask:
    allowed: Mask = np.logical_or.reduce([term.allowed for term in compiled.terms])
    return allowed


def describe(reservation: AdvanceReservation) -> str:
    users = reservation.users or ("maintenance",)
    return f"advance reservation {reservation.id} for {users[0]}" + " and others" * (len(users) > 1)


def local_time(moment: float, calendar: Calendar) -> str:
    then = time.gmtime(moment + calendar.utc_offset)
    return time.strftime(f"%a %b {then.tm_mday} %H:%M", then)
