"""When a host's owner needs it, and what then becomes of the jobs on it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from xce.config.schema import OwnerPolicy
from xce.core.scheduler.queue import windows
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.changes import ClusterState
from xce.model.job import Ending, EventKind, State, Term

if TYPE_CHECKING:
    from xce.core.jobs.lifecycle import Lifecycle

TOLD = "its owner has said so"
IN_HOURS = "these are its owner's hours"
ACTIVE = "its owner is active"
ON_BATTERY = "it is on battery"
LOADED = "load that is not XCE's is high"
TAKEN_BACK = "The owner has taken"  # begins the event of a job that gave way

LOAD_TIMEOUT = 15  # seconds for which load must stay high, so that a short burst counts for nothing


def sign_of_owner(policy: OwnerPolicy, load: Mapping[str, float]) -> str:
    """What one report of load shows, by itself."""
    if policy.idle is not None and load.get("it", inf) * 60 < policy.idle:
        return ACTIVE
    if policy.battery and load.get("on_battery"):
        return ON_BATTERY
    if policy.load is not None and load.get("other_ut", 0) > policy.load:
        return LOADED
    return ""


class OwnerPolicies:
    """A host turns busy at once, and idle only after its policy's calm has passed with no sign of its owner."""

    def __init__(
        self,
        scheduler: Scheduler,
        timers: Timers,
        standing: ClusterState,
        lifecycle: Lifecycle,
        on_change: Callable[[], None],
    ) -> None:
        self._scheduler, self._timers, self._standing, self._lifecycle = scheduler, timers, standing, lifecycle
        self._on_change = on_change
        # After a restart, what was last known stands for a fresh sign.
        self._signs = {
            host: (why, timers.now) for host, why in standing.busy_hosts.items() if why not in (TOLD, IN_HOURS)
        }
        self._loaded_since: dict[str, float] = {}
        self._wakes: set[tuple[str, float]] = set()

    def observe(self, host: str, load: Mapping[str, float]) -> None:
        policy, now = self._policy(host), self._timers.now
        if policy is None:
            return
        sign = sign_of_owner(policy, load)
        if sign != LOADED:
            self._loaded_since.pop(host, None)
        elif now - self._loaded_since.setdefault(host, now) < LOAD_TIMEOUT and host not in self._signs:
            sign = ""
        if sign:
            self._signs[host] = (sign, now)
        elif host in self._signs and now - self._signs[host][1] >= policy.calm:
            del self._signs[host]
        self._review(host)

    def tell(self, host: str, busy_for: float) -> None:
        """The owner's own word, which 0 takes back."""
        self._standing.claimed_hosts[host] = self._timers.now + busy_for
        self._review(host)
        self._on_change()

    def review_all(self) -> None:
        """Call at the start, and when the configuration or the time zone has changed."""
        hosts, standing = self._scheduler.config.hosts, self._standing
        for name in sorted({*standing.busy_hosts, *standing.claimed_hosts, *(n for n in hosts if hosts[n].owner)}):
            self._review(name)

    def _policy(self, host: str) -> OwnerPolicy | None:
        known = self._scheduler.config.hosts.get(host)
        return known.owner if known else None

    def _review(self, host: str) -> None:
        policy, busy = self._policy(host), self._standing.busy_hosts
        why = self._why(host, policy)
        if why != busy.get(host, ""):
            if why:
                busy[host] = why
            else:
                del busy[host]
            self._on_change()
        action = policy.jobs if policy and why else "run"
        if (action != "run") != (host in self._scheduler.reclaimed):
            self._scheduler.set_reclaimed(host, action != "run")
            if action in ("suspend", "evict"):
                self._clear(host, f"{TAKEN_BACK} host {host} back ({why}).", evict=action == "evict")

    def _why(self, host: str, policy: OwnerPolicy | None) -> str:
        now, claimed = self._timers.now, self._standing.claimed_hosts
        if claimed.get(host, now) > now:
            self._wake_at(host, claimed[host])
            return TOLD
        claimed.pop(host, None)
        if policy is None:
            self._signs.pop(host, None)
            return ""
        if policy.hours:
            local_time = now + self._scheduler.utc_offset
            self._wake_at(host, max(round(now + windows.until_edge(policy.hours, local_time)), int(now) + 1))
            if windows.is_within(policy.hours, local_time):
                return IN_HOURS
        return self._signs[host][0] if host in self._signs else ""

    def _wake_at(self, host: str, time: float) -> None:
        if time < inf and (host, time) not in self._wakes:
            self._wakes.add((host, time))
            self._timers.at(time, partial(self._wake, host, time))

    def _wake(self, host: str, time: float) -> None:
        self._wakes.remove((host, time))
        self._review(host)

    def _clear(self, host: str, why: str, *, evict: bool) -> None:
        """A lease is always ended, since other hosts can do its items. An interactive job cannot be requeued."""
        lifecycle = self._lifecycle
        for job in [running_job.job for running_job in self._scheduler.scheduler_state.running_jobs.by_key.values()]:
            if job.ending or not job.run or host not in job.run.allocation.tasks_by_host():
                continue
            if job.chunk or (evict and not job.spec.program.interactive):
                lifecycle.note(job, EventKind.PREEMPTED, detail=why)
                lifecycle.terminate(job, Ending(Term.PREEMPT, State.PEND, why))
            elif job.state is State.RUN:
                lifecycle.suspend(job, EventKind.STOPPED, "", State.SSUSP, why)
