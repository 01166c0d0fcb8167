"""LSF's texts for pending, suspending and termination reasons."""

from collections.abc import Iterable

from xce.model.job import EventKind, Job, State
from xce.model.reasons import Code, Reason

_UNSATISFIED = "Job's resource requirements not satisfied"
_RESERVING = "Job's requirements for reserving resource ({}) not satisfied"

PENDING = {
    Code.NEW: "New job is waiting for scheduling",
    Code.HELD: "The job was suspended by the user while pending",
    Code.DEPENDENCY: "Job dependency condition not satisfied",
    Code.DEPENDENCY_NEVER: "Dependency condition invalid or never satisfied",
    Code.BEGIN_TIME: "The job has a specified start time",
    Code.PRE_EXEC_FAILED: "The job's pre-exec command exited with non-zero status",
    Code.REQUEUED: "The job has been requeued",
    Code.ARRAY_LIMIT: "The job array has reached its running element limit",
    Code.JOB_GROUP_LIMIT: "The specified job group has reached its job limit ({})",
    Code.BRANCH_DELAY: "The job is waiting for its next alternative resource requirement",
    Code.SCHEDULING_DELAY: "The schedule of the job is postponed for a while",
    Code.QUEUE_INACTIVE: "The queue is inactivated by the administrator",
    Code.RUN_WINDOW: "The queue is inactivated by its time windows",
    Code.DISPATCH_WINDOW: "The queue is inactivated by its time windows",
    Code.INVALID: "The job names a queue, host or resource that no longer exists",
    Code.LIMIT: "Resource limit ({}) has been reached",
    Code.SHARED: _RESERVING,
    Code.LICENCE_SERVER: "Cannot get the status of the license server for resource ({})",
    Code.ORDER: "An earlier job is waiting to be dispatched first",
    Code.RESERVED: "Resources are reserved for an earlier job",
    Code.PREEMPTING: "The job is waiting for the jobs that it preempted to end",
    Code.ADVANCE_RESERVATION: "Not enough slots free of advance reservation ({}) for the whole duration of the job",
    Code.HOST_ENDS: "The job's run limit goes past the end time of host ({})",
    Code.ADVANCE_RESERVATION_INACTIVE: "The job's advance reservation ({}) is not active",
    Code.ADVANCE_RESERVATION_FULL: "Not enough free slots in the job's advance reservation ({})",
    Code.HOST_NOT_RESERVED: "Not in the job's advance reservation",
    Code.HOST_NOT_ASKED: "Not specified in job submission",
    Code.HOST_NOT_IN_QUEUE: "Not usable to the queue",
    Code.HOST_OUTDATED: "The host must be upgraded to run this job",
    Code.HOST_EXCLUDED: "The job exited on this host with an exclusive requeue value",
    Code.HOST_CLOSED: "Closed by LSF administrator",
    Code.HOST_DISPATCH_WINDOW: "Dispatch windows closed",
    Code.HOST_UNAVAILABLE: "Unable to reach slave batch server",
    Code.HOST_QUARANTINED: "Host is closed because jobs fail to start on it",
    Code.HOST_BUSY: "The host's owner needs it",
    Code.HOST_SHORT_OF_MEMORY: "Host is short of memory, because jobs outgrew their predicted memory",
    Code.HOST_NOT_ELIGIBLE: "Not eligible for the sweep's leases ({})",
    Code.NO_ELIGIBLE_HOST: "No host is eligible for the sweep's leases",
    Code.SELECT: _UNSATISFIED,
    Code.ACCEPT_INTERVAL: "Just started a job recently",
    Code.EXCLUSIVE: "Job's requirement for exclusive execution not satisfied",
    Code.SLOTS: "Job slot limit reached",
    Code.RESOURCE: _RESERVING,
    Code.GPU: _RESERVING.format("ngpus_physical"),
    Code.AFFINITY: "Affinity resource requirement cannot be met",
    Code.HOST_LIMIT: "Resource limit ({}) defined on the host has been reached",
    Code.TOO_FEW_SLOTS: "Not enough job slot(s)",
    Code.SPAN: "Not enough processors to meet the job's spanning requirement",
    Code.SAME: "Not enough hosts to meet the job's same[] requirement",
    Code.COMPUTE_UNIT: "Job's compute unit requirement not satisfied",
    Code.COMPOUND: "Job's compound resource requirement not satisfied",
    Code.SEARCH_LIMIT: "The search for hosts reached its limit",
    Code.NO_ALLOCATOR: "No allocator accepts the job's resource requirements",
    Code.PLUGIN: "A scheduler plugin holds the job back",
    Code.ERROR: "The scheduler failed while placing the job",
}


def pending_line(reason: Reason, *, counted: bool = True) -> str:
    message = PENDING.get(reason.code, _UNSATISFIED).format(reason.subject).replace(" ()", "")
    hosts = f": {reason.hosts} host{'s' if reason.hosts > 1 else ''}" if reason.hosts and counted else ""
    return f"{message}{hosts};"


def pending_lines(reasons: Iterable[Reason], *, counted: bool = True) -> list[str]:
    return list(dict.fromkeys(pending_line(reason, counted=counted) for reason in reasons))


def suspension(job: Job) -> str:
    if job.state is State.USUSP:
        return "The job was suspended by user;"
    if job.state is State.SSUSP:
        by = next((event.by for event in reversed(job.events) if event.what is EventKind.PREEMPTED), "")
        return f"The job was preempted by job <{by}>;" if by else "The job was suspended by the scheduler;"
    return ""


def termination(job: Job) -> str:
    term = job.outcome.term if job.outcome and job.state is State.EXIT else None
    return f"{term}: {term.meaning}" if term else ""
