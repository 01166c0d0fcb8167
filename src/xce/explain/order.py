"""A job's place in the order, and the reservation that it has or must respect."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

from xce.control import Controller
from xce.explain.explanation import Place
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef
from xce.sched.backfill import Backfill
from xce.sched.embargoes import ResourceReservation
from xce.sched.lines import PendingJob, PriorityTier, RequestClass
from xce.sched.pickers import FirstCome, JobOrder
from xce.sched.reservations import BackfillReservation, BackfillReservations
from xce.sched.scheduler import Scheduler
from xce.text import counted

_LONGEST_WALK = 10_000  # records; a picker other than the first-come one can only be asked job by job


def place(scheduler: Scheduler, line: RequestClass, entry: PendingJob, index: int, now: float) -> Place | None:
    """None if sessions pass the job's line by."""
    tier, tiers, job = line.tier, scheduler.backlog.tiers, entry[3]
    if tier is None:
        return None
    picker = scheduler.scheduler_state.plugins.pickers[tier.picker]
    higher = sum(_count(other.entries) for above in tiers[: tiers.index(tier)] for other in above.lines())
    within, is_exact = (
        (_before(tier, line, entry), True) if isinstance(picker, FirstCome) else _walk(picker, tier, entry, now)
    )
    ahead = higher + within + (job.indices.position(index) if job.indices else 0)
    line.cursor = line.find(job) or 0
    standing = picker.describe(line, now)
    line.cursor = 0
    text = f"{'' if is_exact else 'at least '}{counted(ahead, 'job')} ahead of it" if ahead else "first in line"
    if higher:
        text += f", {'all' if higher == ahead else f'{higher:,}'} in queues that go first"
    rule = f"queue {line.request.queue} (priority {tier.priority}) picks by {tier.picker}"
    return Place(ahead, text, f"{rule}: {standing}")


def _count(entries: Iterable[PendingJob]) -> int:
    return sum([entry[3].count if entry[2] else 1 for entry in entries])


def _before(tier: PriorityTier, line: RequestClass, entry: PendingJob) -> int:
    ahead, own = 0, line.precedence + entry[:3]
    for other in tier.lines():
        if other.order >= own:
            break
        passed = len(other.entries) if other.precedence < line.precedence else bisect_left(other.entries, entry[:3])
        ahead += _count(islice(other.entries, passed))
    return ahead


def _walk(picker: JobOrder, tier: PriorityTier, entry: PendingJob, now: float) -> tuple[int, bool]:
    """Have the picker offer the jobs as in a session that starts none."""
    ahead, moved = 0, set()
    try:
        for line in islice(picker.order(tier.lines(), now), _LONGEST_WALK):
            if line.entries[line.cursor] is entry:
                return ahead, True
            ahead += line.job.count
            moved.add(line)
            line.cursor += 1
            line.again = line.cursor < len(line.entries)
        return ahead, False
    finally:
        for line in moved:
            line.cursor, line.again = 0, False


def kept_for(scheduler: Scheduler, line: RequestClass, entry: PendingJob, is_first: bool, now: float) -> str:
    """What backfill does for a blocked job, if that is known to be anything."""
    job, demand = entry[3], line.demand
    yielding = (reason for reason in scheduler.findings.by_line.values() if reason.code is Code.RESERVED)
    if demand is None or not (is_first or any(reason.subject == job.label for reason in yielding)):
        return ""
    backfill = Backfill(scheduler.scheduler_state, now, lambda job: True)
    backfill.blocked.append((demand, entry))
    held = backfill.settle()
    if isinstance(held, ResourceReservation):
        return f"; it has {held.describe()} reserved, but no host"
    return "; it has a reservation, which no later job may delay" if held else ""


def reservation_against(controller: Controller, reasons: list[Reason]) -> BackfillReservation | None:
    """The reservation that these reasons name, made again. Sessions publish none."""
    scheduler, scheduler_state = controller.scheduler, controller.scheduler.scheduler_state
    label = next((reason.subject for reason in reasons if reason.code is Code.RESERVED), None)
    waiting: list[Job] = [job for job in controller.unfinished(JobRef.parse(label)) if not job.run] if label else []
    found = scheduler.backlog.locate(waiting[0]) if waiting else None
    if found is None or (demand := found[0].demand) is None:
        return None
    reservations = BackfillReservations(
        scheduler_state.ledgers, scheduler_state.running_jobs, scheduler_state.placer, controller.now
    )
    open_options = demand.open_options(controller.now - found[1][4])
    if demand.caps and reservations.embargoes.lacking(demand, open_options, math.inf, search=True):
        return None  # then no host is kept for it
    return reservations.reserve(waiting[0], demand, open_options)
