"""Why a job waits."""

from enum import StrEnum

from msgspec import Struct


class Code(StrEnum):
    # The job itself
    NEW = "new"  # it fits, and the next session starts it
    HELD = "held"
    DEPENDENCY = "dependency"
    DEPENDENCY_NEVER = "dependency_never"
    BEGIN_TIME = "begin_time"
    ARRAY_LIMIT = "array_limit"
    BRANCH_DELAY = "branch_delay"
    # Its queue
    SCHEDULING_DELAY = "scheduling_delay"
    QUEUE_INACTIVE = "queue_inactive"
    RUN_WINDOW = "run_window"
    INVALID = "invalid"  # the configuration no longer has a queue, host or resource that it names
    # The whole cluster
    LIMIT = "limit"
    SHARED = "shared"
    ORDER = "order"  # an earlier job goes first
    RESERVED = "reserved"
    PREEMPTING = "preempting"  # jobs that it displaced are still ending
    # One host
    HOST_NOT_ASKED = "host_not_asked"
    HOST_NOT_IN_QUEUE = "host_not_in_queue"
    HOST_CLOSED = "host_closed"
    HOST_UNAVAILABLE = "host_unavailable"
    HOST_QUARANTINED = "host_quarantined"
    HOST_BUSY = "host_busy"  # its owner needs it
    HOST_NOT_ELIGIBLE = "host_not_eligible"  # for a sweep's leases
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
    code: Code
    text: str  # lower case, no full stop: "needs 64 GB of mem; the most free is 41 GB, on n017"
    hosts: int = 0  # how many hosts it rules out; 0 where it is not about single hosts
    subject: str = ""  # the resource, limit or job that it is about
    where: str = ""  # "branch 2, term 1" in a requirement of several parts
