"""What the end of one attempt tells the estimators."""

from enum import Enum, auto

from msgspec import Struct

from xce.model.job import Job, Outcome, Term, Usage
from xce.model.spec import Request


class Result(Enum):
    """How an attempt ended, as far as that matters to a prediction."""

    SUCCEEDED = auto()
    FAILED = auto()  # by itself, with an exit code or a signal
    TIME_LIMIT = auto()  # it needed at least this much time
    MEMORY_LIMIT = auto()  # it needed at least this much memory
    INTERRUPTED = auto()  # killed, requeued, preempted or lost


_LIMITS = {
    Term.RUNLIMIT: Result.TIME_LIMIT,
    Term.CPULIMIT: Result.TIME_LIMIT,
    Term.MEMLIMIT: Result.MEMORY_LIMIT,
    Term.SWAP: Result.MEMORY_LIMIT,
}


class Observation(Struct, frozen=True, gc=False):
    """The measurements of one attempt whose command ran."""

    result: Result
    run_time: float  # without suspensions
    peak_mem: int  # 0: not measured
    request: Request


def observe(job: Job, outcome: Outcome, usage: Usage | None) -> Observation | None:
    """Return the measurements of an attempt that has ended, or None if its command never ran."""
    if job.run is None or outcome.exit_code is None or outcome.term is Term.PRE_EXEC_FAIL:
        return None
    request, peak = job.spec.request, usage.peak_mem if usage else 0
    if peak and len(job.run.allocation.buckets) > 1:  # tasks that blaunch did not start are not measured
        peak = 0
    if outcome.term is None and outcome.exit_code == 0:
        result = Result.SUCCEEDED
    elif term := outcome.term or (job.ending and job.ending.term):
        result = _LIMITS.get(term, Result.INTERRUPTED)
        if term is Term.MEMLIMIT:
            peak = max(peak, request.mem_limit or 0)
    else:
        result = Result.FAILED
    return Observation(result, max(0.0, outcome.ended - job.run.started - job.paused), peak, request)
