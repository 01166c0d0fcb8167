"""Handler of the `usage` request, behind `xce report`: resources used in a period, and those requested but unused."""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from itertools import count
from math import inf
from operator import attrgetter

from xce.core import Queries
from xce.model.job import Job, LicenceUse, State
from xce.protocol import requests
from xce.resreq.names import FIXED_POINT
from xce.server.pacing import TimeSlice, batches
from xce.server.rpc.context import Context
from xce.server.rpc.jobs import JobViewer

_HOUR, _GB = 3600, 2**30
_DIGITS = 6  # of hours


@dataclass(slots=True)
class UsageTotals:
    """One row of the report."""

    jobs: int = 0
    failed: int = 0
    slot_hours: float = 0.0
    cpu_hours: float = 0.0
    gpu_hours: float = 0.0
    mem_gb_hours: float = 0.0
    starts: int = 0
    waited: float = 0.0
    max_wait: float = 0.0

    def to_json(self) -> dict[str, float | None]:
        hours = ("slot_hours", "cpu_hours", "gpu_hours", "mem_gb_hours")
        return {
            "jobs": self.jobs,
            "failed": self.failed,
            **{name: round(getattr(self, name), _DIGITS) for name in hours},
            "mean_wait": round(self.waited / self.starts, 3) if self.starts else None,
            "max_wait": round(self.max_wait, 3) if self.starts else None,
        }


@dataclass(slots=True)
class LicenceTotals:
    """One user's, project's or queue's use of one licence, by the jobs that a poll of its server could judge."""

    jobs: int = 0
    never_checked_out: int = 0  # of those jobs
    reserved_hours: float = 0.0
    unused_hours: float = 0.0


class UsageReport:
    """Sums the usage of jobs by user, project or queue, and ranks the jobs by what they left unused.

    A job counts with the part of its latest attempt that lies in the period, and with its wait if it started in it.
    """

    def __init__(self, by: str, since: float, until: float, now: float, top: int) -> None:
        self.rows: dict[str, UsageTotals] = defaultdict(UsageTotals)
        self.total = UsageTotals()
        self._row_of, self._since, self._until, self._now, self._top = attrgetter(by), since, until, now, top
        self._worst: dict[str, list[tuple[float, int, float, float, Job]]] = {"cpu": [], "mem": []}
        self._licences: dict[tuple[str, str], LicenceTotals] = defaultdict(LicenceTotals)
        self._by = by
        self._order = count()

    def add(self, job: Job) -> None:
        if job.run is None:
            return
        started, ended = job.run.started, job.outcome.ended if job.outcome else self._now
        if started >= self._until or ended < self._since:
            return
        inside = (min(ended, self._until) - max(started, self._since)) / (ended - started) if ended > started else 1.0
        ran, buckets = job.run_time(self._now), job.run.allocation.buckets
        hours = ran * inside / _HOUR
        slots: float = sum([bucket.slots for bucket in buckets])
        gpus: float = sum([len(bucket.gpus) for bucket in buckets])
        mem: float = sum([hold.amount for bucket in buckets for hold in bucket.holds if hold.resource == "mem"])
        if job.progress and ran:  # a sweep's chunks come and go
            slots, gpus, mem = (
                job.progress.slot_seconds / ran,
                job.progress.gpu_seconds / ran,
                job.progress.mem_seconds / ran,
            )
        cpu_time, peak = (job.usage.cpu_time, job.usage.peak_mem) if job.usage else (0.0, 0)
        for totals in (self.total, self.rows[self._row_of(job.spec.request)]):
            totals.jobs += 1
            totals.failed += job.state is State.EXIT and ended < self._until
            totals.slot_hours += slots * hours
            totals.cpu_hours += cpu_time * inside / _HOUR
            totals.gpu_hours += gpus * hours
            totals.mem_gb_hours += mem / _GB * hours
            if started >= self._since:
                totals.starts += 1
                totals.waited += started - job.submitted
                totals.max_wait = max(totals.max_wait, started - job.submitted)
        for use in job.run.licences:
            self._add_licence(job, use, ended - started, inside)
        # Use is measured only on the host where the command runs, so a job on several cannot be judged.
        if (
            job.outcome
            and job.usage
            and ran
            and not job.progress
            and all(bucket.host == buckets[0].host for bucket in buckets)
        ):
            self._rank("cpu", slots, cpu_time / ran, hours, job)
            if peak:
                self._rank("mem", (job.run.asked_mem or mem) / _GB, peak / _GB, hours, job)

    def _add_licence(self, job: Job, use: LicenceUse, held_for: float, inside: float) -> None:
        """A suspended job keeps its tokens, and one with a `duration` reserves them only for that long."""
        assert job.run
        holds = [hold for hold in job.run.allocation.shared if hold.resource == use.resource]
        durations = [seconds for hold in holds for _, seconds, _ in hold.phases or [(0, None, False)]]
        hours = min(held_for, sum(inf if seconds is None else seconds for seconds in durations)) * inside / _HOUR
        reserved, used = sum(hold.amount for hold in holds) / FIXED_POINT, use.most / FIXED_POINT
        totals = self._licences[use.resource, self._row_of(job.spec.request)]
        totals.jobs += 1
        totals.never_checked_out += not used
        totals.reserved_hours += reserved * hours
        totals.unused_hours += max(0, reserved - used) * hours
        self._worst.setdefault(use.resource, [])
        self._rank(use.resource, reserved, used, hours, job)

    def licences(self) -> list[dict[str, object]]:
        """The token-hours that were reserved, and those of them that were never checked out, most first."""
        return [
            {
                "resource": resource,
                self._by: name,
                "jobs": totals.jobs,
                "never_checked_out": totals.never_checked_out,
                "reserved_hours": round(totals.reserved_hours, _DIGITS),
                "unused_hours": round(totals.unused_hours, _DIGITS),
            }
            for (resource, name), totals in sorted(self._licences.items(), key=lambda item: -item[1].unused_hours)
        ]

    def _rank(self, resource: str, requested: float, used: float, hours: float, job: Job) -> None:
        worst = self._worst[resource]
        entry = ((requested - used) * hours, next(self._order), requested, used, job)
        if round(entry[0], _DIGITS) > 0:
            (heapq.heappush if len(worst) < self._top else heapq.heappushpop)(worst, entry)

    def waste(self, viewer: JobViewer, queries: Queries) -> list[dict[str, object]]:
        """The jobs that left most unused. Amounts are cores, GB or tokens; `unused_hours` is the gap times hours."""
        return [
            {
                "resource": resource,
                "job": job.label,
                "user": job.spec.request.user,
                "name": viewer.name(job)[:200],
                "asked": round(requested, 3),
                "used": round(used, 3),
                "unused_hours": round(unused, _DIGITS),
                "better": advice.rusage if resource == "mem" and (advice := queries.memory_advice(job)) else None,
            }
            for resource, worst in self._worst.items()
            for unused, _, requested, used, job in sorted(worst, reverse=True)
        ]


async def usage(context: Context, request: requests.Usage) -> object:
    engine, time_slice, wanted = context.service.engine, TimeSlice(), request.search
    by, since, until = request.by, request.since, request.until
    controller = engine.current()
    report = UsageReport(by, since, until, controller.now, request.top)
    running = controller.started_jobs()
    counted = {job.key for job in running}
    for batch in batches(running, 200):
        for job in filter(wanted.matches, batch):
            report.add(job)
        await time_slice.yield_if_due()
    await engine.committed()
    position = (since, 0, 0)
    while page := engine.journal.ended_after(position, 200):
        for _, job in page:
            if wanted.matches(job) and job.key not in counted:
                report.add(job)
        position = page[-1][0]
        await time_slice.yield_if_due()
    ranked = sorted(report.rows.items(), key=lambda item: (-item[1].slot_hours, item[0]))
    return {
        "by": by,
        "since": since,
        "until": until,
        "rows": [{by: name, **totals.to_json()} for name, totals in ranked],
        "total": report.total.to_json(),
        "licences": report.licences(),
        "waste": report.waste(JobViewer(context), engine.controller),
    }
