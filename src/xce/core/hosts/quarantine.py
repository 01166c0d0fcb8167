"""Closes a "black hole" host, on which job after job fails to start. Left open, it would empty the queue in seconds."""

from xce.core.outbox import Outbox
from xce.core.scheduler.scheduler import Scheduler
from xce.model.audit import HOST, AuditEvent
from xce.model.changes import ClusterState
from xce.model.job import Job, Outcome, Term

STREAK = 5

_FAILURES_TO_START = (Term.CWD_NOTEXIST, Term.PRE_EXEC_FAIL)


class Quarantine:
    """Keeps jobs off a host with a streak of failures, until an administrator opens it."""

    def __init__(self, scheduler: Scheduler, cluster_state: ClusterState, outbox: Outbox) -> None:
        self._scheduler, self._cluster_state, self._outbox = scheduler, cluster_state, outbox
        self._streaks = FailureStreaks()

    def job_ended(self, job: Job, outcome: Outcome) -> None:
        """Count a job's end. A cluster's only host is never quarantined, since its jobs have nowhere else to go."""
        assert job.run
        host = job.run.allocation.buckets[0].host
        if len(self._scheduler.config.hosts) > 1 and (why := self._streaks.add(host, job, outcome)):
            self._cluster_state.quarantined_hosts[host] = why
            self._outbox.changes.cluster_state = self._cluster_state
            self._scheduler.set_quarantined(host, True)
            self._outbox.changes.audit.append(AuditEvent(outcome.ended, "", HOST, host, "quarantined", detail=why))

    def forget(self, host: str) -> None:
        """Drop a removed host's failures and its quarantine."""
        self._streaks.forget(host)
        if host in self._cluster_state.quarantined_hosts:
            self.release(host)
            self._outbox.changes.cluster_state = self._cluster_state

    def release(self, host: str) -> None:
        if self._cluster_state.quarantined_hosts.pop(host, None) is not None:
            self._scheduler.set_quarantined(host, False)


class FailureStreaks:
    """Counts each host's consecutive failures to start a job."""

    def __init__(self) -> None:
        self._streaks: dict[str, list[str | None]] = {}  # the failed jobs' owners; None where the host was at fault

    def forget(self, host: str) -> None:
        self._streaks.pop(host, None)

    def add(self, host: str, job: Job, outcome: Outcome) -> str | None:
        """The reason to quarantine the host, if this end completes a streak.

        A missing folder may be one user's mistake, which must not close hosts to other users. So a failure that the
        host does not report as its own fault counts only once a second user's job has failed too.
        """
        if outcome.term is Term.PRE_EXEC_FAIL and job.pre_exec_failures:  # one job's tries count once
            return None
        never_ran = outcome.term in _FAILURES_TO_START or (outcome.term is None and outcome.exit_code is None)
        if not never_ran:
            if outcome.exit_code is not None:
                self._streaks.pop(host, None)
            return None
        streak = self._streaks.setdefault(host, [])
        streak.append(None if outcome.host_fault else job.spec.request.user)
        del streak[:-STREAK]
        if len(streak) < STREAK or (len(set(streak) - {None}) < 2 and any(streak)):
            return None
        del self._streaks[host]
        return f"{STREAK} jobs in a row failed to start; the last was {job.label}: {outcome.detail}".rstrip(": ")
