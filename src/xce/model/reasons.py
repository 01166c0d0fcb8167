"""Pending reasons: why a job has not started."""

from enum import StrEnum

from msgspec import Struct


class Code(StrEnum):
    """The kinds of pending reason."""

    # The job itself
    NEW = "new"  # it fits, and the next session starts it
    HELD = "held"
    DEPENDENCY = "dependency"
    DEPENDENCY_NEVER = "dependency_never"
    BEGIN_TIME = "begin_time"
    PRE_EXEC_FAILED = "pre_exec_failed"  # it waits before its next try
    REQUEUED = "requeued"  # likewise, after many reruns
    ARRAY_LIMIT = "array_limit"
    JOB_GROUP_LIMIT = "job_group_limit"
    BRANCH_DELAY = "branch_delay"
    ADVANCE_RESERVATION_INACTIVE = "advance_reservation_inactive"  # the one that it names with -U
    ADVANCE_RESERVATION_FULL = "advance_reservation_full"  # likewise
    # Its queue
    SCHEDULING_DELAY = "scheduling_delay"
    QUEUE_INACTIVE = "queue_inactive"
    RUN_WINDOW = "run_window"
    DISPATCH_WINDOW = "dispatch_window"
    INVALID = "invalid"  # the configuration no longer has a queue, host or resource that it names
    # The whole cluster
    LIMIT = "limit"
    SHARED = "shared"
    LICENCE_SERVER = "licence_server"  # it is not known how many tokens are free
    ORDER = "order"  # an earlier job goes first
    RESERVED = "reserved"
    ADVANCE_RESERVATION = "advance_reservation"  # its run would overlap one
    HOST_ENDS = "host_ends"  # its run would go past the end time of the hosts that are free
    PREEMPTING = "preempting"  # the jobs that it preempted are still ending
    # One host
    HOST_NOT_ASKED = "host_not_asked"
    HOST_NOT_IN_QUEUE = "host_not_in_queue"
    HOST_NOT_RESERVED = "host_not_reserved"  # by the job's advance reservation
    HOST_EXCLUDED = "host_excluded"  # by EXCLUDE() in the job's -Q
    HOST_OUTDATED = "host_outdated"  # its release of XCE lacks something that the job needs
    HOST_CLOSED = "host_closed"
    HOST_DISPATCH_WINDOW = "host_dispatch_window"
    HOST_UNAVAILABLE = "host_unavailable"
    HOST_QUARANTINED = "host_quarantined"
    HOST_BUSY = "host_busy"  # its owner needs it
    HOST_SHORT_OF_MEMORY = "host_short_of_memory"  # jobs there have outgrown their predicted memory
    HOST_NOT_ELIGIBLE = "host_not_eligible"  # for a sweep's chunks
    SELECT = "select"
    ACCEPT_INTERVAL = "accept_interval"
    EXCLUSIVE = "exclusive"
    SLOTS = "slots"
    RESOURCE = "resource"
    GPU = "gpu"
    AFFINITY = "affinity"
    HOST_LIMIT = "host_limit"
    # Hosts taken together
    NO_ELIGIBLE_HOST = "no_eligible_host"
    TOO_FEW_SLOTS = "too_few_slots"
    SPAN = "span"
    SAME = "same"
    COMPUTE_UNIT = "compute_unit"
    COMPOUND = "compound"
    SEARCH_LIMIT = "search_limit"
    # Plugins
    NO_ALLOCATOR = "no_allocator"
    PLUGIN = "plugin"
    ERROR = "error"


class Reason(Struct, frozen=True):
    """One pending reason, with the figures behind it."""

    code: Code
    text: str  # lower case, no full stop: "needs 64 GB of mem; the most free is 41 GB, on n017"
    hosts: int = 0  # how many hosts it rules out; 0 where it is not about single hosts
    subject: str = ""  # the resource, limit or job that it is about
    where: str = ""  # "branch 2, term 1" in a requirement of several parts


# Hosts with these reasons were never candidates, so other reasons are more useful to the user.
RULED_OUT = frozenset({Code.HOST_NOT_ASKED, Code.HOST_NOT_IN_QUEUE, Code.HOST_NOT_RESERVED, Code.SELECT})


def on_idle(reason: Reason) -> str:
    """Reword a reason for an idle cluster, where the free amount is the total."""
    text = reason.text.replace("the most free is", "the most is").replace("none is free", "no host has any")
    if reason.code is Code.SHARED:
        return f"{text.partition(';')[0]}; the cluster has {text.rpartition(' of ')[2].removesuffix(' free')}"
    return text.removesuffix(", with 0 in use").removesuffix(", with 0 MB in use")


def never_notice(reasons: list[Reason]) -> str:
    """Say in one line why a job cannot run even on an idle cluster."""
    own = [reason for reason in reasons if reason.where == reasons[0].where]
    chief = min(own, key=lambda reason: (reason.code in RULED_OUT, reason.code in RULED_OUT - {Code.SELECT}))
    text = on_idle(chief)
    if chief.hosts and len(own) > 1:
        text = text.replace("no host has any", "no host that it may use has any")
    return f"This job cannot run even on the idle cluster: {text}" + (f" ({chief.where})" if chief.where else "")
