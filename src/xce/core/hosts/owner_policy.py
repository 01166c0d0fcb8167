"""Owner policies: when a borrowed workstation is needed by its owner, and what happens to the jobs on it."""

from collections.abc import Iterable, Mapping
from functools import partial
from math import inf

from xce.config.schema import OwnerPolicy
from xce.core.job_kinds import Lifecycles
from xce.core.outbox import Outbox
from xce.core.scheduler.queue import windows
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.changes import ClusterState
from xce.model.errors import NotPermitted

CLAIMED = "its owner has said so"
IN_HOURS = "these are its owner's hours"
ACTIVE = "its owner is active"
ON_BATTERY = "it is on battery"
LOADED = "load that is not XCE's is high"
TAKEN_BACK = "The owner has taken"  # begins the event of a job that was suspended or requeued for the owner

LOAD_TIMEOUT = 15  # seconds for which load must stay high, so that a short burst counts for nothing


def sign_of_owner(policy: OwnerPolicy, load: Mapping[str, float]) -> str:
    """Why one load report suggests that the owner needs the host. Empty if it does not."""
    if policy.idle is not None and load.get("it", inf) * 60 < policy.idle:
        return ACTIVE
    if policy.battery and load.get("on_battery"):
        return ON_BATTERY
    if policy.load is not None and load.get("other_ut", 0) > policy.load:
        return LOADED
    return ""


class OwnerPolicies:
    """Applies the hosts' owner policies. A host turns busy at once, and idle after `calm` with no sign of its owner."""

    def __init__(
        self,
        scheduler: Scheduler,
        timers: Timers,
        cluster_state: ClusterState,
        lifecycles: Lifecycles,
        outbox: Outbox,
    ) -> None:
        self._scheduler, self._timers, self._cluster_state, self._lifecycles = (
            scheduler,
            timers,
            cluster_state,
            lifecycles,
        )
        self._outbox = outbox
        # The latest sign of each owner, and when. After a restart, the stored reason counts as a new sign.
        self._signs = {
            host: (why, timers.now) for host, why in cluster_state.busy_hosts.items() if why not in (CLAIMED, IN_HOURS)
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

    def claim(self, by: str, names: Iterable[str], seconds: float) -> None:
        """Mark hosts busy for this long (`xce owner`). 0 withdraws the claim."""
        config = self._scheduler.config
        hosts = sorted(config.known_hosts(tuple(names)))
        for host in hosts if by not in config.admins else ():
            policy = config.hosts[host].owner
            if not policy or by not in policy.users:
                raise NotPermitted(
                    f"Only an administrator, or one of the users under [hosts.{host}.owner], may do that"
                )
        for host in hosts:
            self._cluster_state.claimed_hosts[host] = self._timers.now + seconds
            self._review(host)
            self._on_change()

    def _on_change(self) -> None:
        self._outbox.changes.cluster_state = self._cluster_state
        self._lifecycles.sweeps.hosts_changed()

    def review_all(self) -> None:
        """Call at the start, and when the configuration or the time zone has changed."""
        hosts, cluster_state = self._scheduler.config.hosts, self._cluster_state
        for name in sorted(
            {*cluster_state.busy_hosts, *cluster_state.claimed_hosts, *(n for n in hosts if hosts[n].owner)}
        ):
            self._review(name)

    def follow_host(self, host: str) -> None:
        """Call when a host was added, changed or removed."""
        if host not in self._scheduler.config.hosts:
            self._cluster_state.claimed_hosts.pop(host, None)
            self._loaded_since.pop(host, None)
        self._review(host)

    def _policy(self, host: str) -> OwnerPolicy | None:
        known = self._scheduler.config.hosts.get(host)
        return known.owner if known else None

    def _review(self, host: str) -> None:
        policy, busy = self._policy(host), self._cluster_state.busy_hosts
        why = self._busy_reason(host, policy)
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
                self._vacate(host, f"{TAKEN_BACK} host {host} back ({why}).", evict=action == "evict")

    def _busy_reason(self, host: str, policy: OwnerPolicy | None) -> str:
        now, claimed = self._timers.now, self._cluster_state.claimed_hosts
        if claimed.get(host, now) > now:
            self._wake_at(host, claimed[host])
            return CLAIMED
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

    def _vacate(self, host: str, why: str, *, evict: bool) -> None:
        for job in [running_job.job for running_job in self._scheduler.scheduler_state.running_jobs.on_host(host)]:
            if not job.ending and job.run and host in job.run.allocation.tasks_by_host():
                self._lifecycles.of(job).vacate_host(job, why, evict=evict)
