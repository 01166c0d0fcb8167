"""Notices a host on which job after job fails to start. Left open, it would empty the queue in seconds."""

from xce.model.job import Job, Outcome, Term

STREAK = 5

_FAILURES_TO_START = (Term.CWD_NOTEXIST, Term.PRE_EXEC_FAIL)


class Quarantine:
    def __init__(self) -> None:
        self._streaks: dict[str, list[str | None]] = {}  # the failed jobs' owners; None where the host was at fault

    def judge(self, host: str, job: Job, outcome: Outcome) -> str | None:
        """Why the host must take no more jobs, if this end shows it.

        A folder that is missing may be one user's mistake, and nobody's mistakes may close hosts to the others. So a
        failure that the host does not own up to counts only once a second user's job has met one too.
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
