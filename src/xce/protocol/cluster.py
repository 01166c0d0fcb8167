"""The interface through which commands use a cluster, live or simulated. Every rejection is an `XceError`."""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Literal, Protocol

from msgspec import Struct

from xce.config.resolver import Resolver
from xce.config.schema import Config, Host, Queue, ShareLevel
from xce.model.advance_reservation import AdvanceReservation
from xce.model.audit import AuditEvent
from xce.model.dependency import Condition
from xce.model.job import Job, State
from xce.model.licences import LicenceStatus
from xce.model.prediction import Prediction
from xce.model.reasons import Reason
from xce.model.selection import JobRef, Selection
from xce.model.spec import JobSpec
from xce.protocol.elastic import ElasticState


class Truth(Enum):
    """Whether a dependency condition is met, may yet be met, or never can be."""

    MET = "met"
    NOT_YET = "not yet"
    NEVER = "never"


HostState = Literal[
    "ok", "unavail", "closed_Adm", "closed_Fail", "closed_Busy", "closed_Full", "closed_Excl", "closed_Wind"
]


class HostStatus(Struct, frozen=True):
    """A host's state and use, as `bhosts` shows it."""

    host: Host
    status: HostState
    tasks: Mapping[State, int]  # in RUN, USUSP and SSUSP
    free: Mapping[str, int]  # slots and each consumable, in the units of `resreq.names.scale`
    reserved: Mapping[str, int]
    load: Mapping[str, float]
    trouble: str = ""  # why it is unavailable or quarantined
    comment: str = ""  # the -C of the latest badmin hclose or hopen
    reserved_slots: int = 0  # of active advance reservations, and free


class QueueStatus(Struct, frozen=True):
    """A queue's state and tasks, as `bqueues` shows it."""

    queue: Queue
    open: bool
    active: bool  # false outside its run windows or dispatch windows too
    tasks: Mapping[State, int]  # of unfinished jobs
    comment: str = ""  # the -C of the latest badmin qclose or qopen, and of the latest qinact or qact


class LimitUse(Struct, frozen=True):
    """The use of one resource under one limit, as `blimits` shows it."""

    limit: str
    consumer: Mapping[str, str]  # the value of each `per` dimension
    resource: str
    used: int
    allowed: int


class JobGroupStatus(Struct, frozen=True):
    """A job group, as `bjgroup` shows it."""

    path: str
    owner: str  # empty: the administrators
    limit: int | None
    started: int  # running and suspended jobs, array elements and chunks, with those of its subgroups


class ShareStatus(Struct, frozen=True):
    """One node of the fair share tree."""

    path: tuple[str, ...]  # names, from the top level down; "" for no group
    shares: float
    running: int  # slots
    used: float  # decayed slot-seconds
    use_per_share: float  # the lowest among siblings goes first
    level: ShareLevel = "user"


class Cluster(Protocol):
    """What a command may read and change. `Controller` implements it.

    `by` is the authenticated user. Only a job's owner and the administrators may change the job.
    """

    @property
    def config(self) -> Config: ...

    @property
    def now(self) -> float: ...

    @property
    def utc_offset(self) -> float: ...

    @property
    def elastic_state(self) -> ElasticState:
        """The requests for elastic hosts."""

    def submit(self, spec: JobSpec, contents: Mapping[bytes, bytes], key: str | None = None) -> Job:
        """Admit a job, with its script and environment by digest. A key seen before gives the same job again."""

    def submitted_as(self, key: str) -> int | None:
        """The job that the request with this key has submitted."""

    def find(self, ref: JobRef) -> list[Job]:
        """A job's records, finished or not, restricted to the indices in `ref`, in key order."""

    def select(self, selection: Selection) -> Iterator[Job]:
        """Unfinished records in key order, then finished ones. The cluster may change between two of them."""

    def counts(self, job_id: int) -> Mapping[State, int]:
        """A job's elements by state, without reading each of them. Empty if there is no such job."""

    def content(self, digest: bytes) -> bytes: ...

    def kill(self, by: str, ref: JobRef, *, as_done: bool = False, reason: str = "", at_once: bool = False) -> None:
        """`at_once` records a started job's end without waiting for its processes."""

    def signal(self, by: str, ref: JobRef, number: int) -> None:
        """STOP and CONT are `stop` and `resume`. INT, TERM and KILL also end a job that has not started."""

    def stop(self, by: str, ref: JobRef) -> None: ...

    def resume(self, by: str, ref: JobRef) -> None: ...

    @property
    def needs_commit(self) -> bool:
        """Whether so many records have changed that a command should pause before it changes more."""

    def parts(self, ref: JobRef, *, with_finished: bool) -> list[JobRef]:
        """`ref` in ascending parts, each with few enough records to be changed without holding up other clients."""

    def requeue(self, by: str, ref: JobRef, *, states: frozenset[State], hold: bool = False) -> None:
        """Send back to the queue those of its elements that are in `states`, which may be finished ones."""

    def modify(self, by: str, ref: JobRef, change: Callable[[JobSpec], JobSpec]) -> None:
        """Change each unfinished record, or none. `change` gets the spec as it was submitted."""

    def move(self, by: str, ref: JobRef, *, to_top: bool, position: int = 1) -> None: ...

    def force(
        self,
        by: str,
        ref: JobRef,
        hosts: Mapping[str, int | None],
        *,
        by_free_slots: bool = False,
        ignore_run_windows: bool = False,
    ) -> None:
        """Start one waiting or finished job now. `hosts` has the tasks for each host, or None to fill it up."""

    def post(self, by: str, ref: JobRef, index: int, text: str) -> None:
        """Set one of a job's messages."""

    def reasons(self, job: Job) -> list[Reason]:
        """A waiting record's pending reasons, most important first. Never empty."""

    def place_in_queue(self, job: Job) -> tuple[int, ...]:
        """A key that sorts a queue's waiting jobs by project priority, job priority, btop and bbot, and id."""

    def is_unreachable(self, job: Job) -> bool:
        """Whether the job's host has been out of contact for so long that its state is unknown (UNKWN)."""

    def never(self, job: Job) -> str | None:
        """Why the job could not run even on the idle cluster, or None if it could."""

    def doomed(self, job: Job) -> tuple[JobRef, Reason] | None:
        """The waiting job, or one of its elements, if its dependency can never be met."""

    def prediction(self, job: Job) -> Prediction:
        """The job's expected run time and memory, from the similar jobs that have finished so far."""

    def requirement(self, job: Job) -> str:
        """The job's requirement merged with its queue's, in canonical form."""

    def resolve(self, by: str, dependency: str) -> Condition:
        """Parse a dependency and turn the names of `by`'s jobs into ids."""

    def truth(self, condition: Condition) -> Truth: ...

    def hosts(self) -> list[HostStatus]: ...

    def matching_hosts(self, requirement: str, origin: str, order: str = "") -> list[str]:
        """The hosts that pass a requirement's `select`, sorted by its `order`, else by `order`, else as configured."""

    def attribute(self, host: str, resource: str) -> float:
        """A static resource of a host, such as `ncpus`, as `select` sees it."""

    def queues(self) -> list[QueueStatus]:
        """Highest priority first."""

    def applications(self) -> Mapping[str, Mapping[State, int]]:
        """The tasks of unfinished jobs, by application profile."""

    @property
    def resolver(self) -> Resolver: ...

    def users(self) -> Mapping[str, Mapping[State, int]]:
        """The tasks of each user's unfinished jobs."""

    def shares(self, queue: str | None = None) -> list[ShareStatus]:
        """Parents before children, and siblings in the order in which they are served."""

    def shared(self) -> Mapping[str, tuple[int, int]]:
        """The free and the total amount of each shared resource."""

    def shared_demand(self) -> Mapping[str, float]:
        """What the eligible pending jobs ask for of each shared resource, in the units that users write."""

    def licences(self) -> list[LicenceStatus]:
        """The shared resources that follow a licence server."""

    def limits(self) -> list[LimitUse]:
        """The limits that are in use."""

    def audit_log(self) -> Iterator[AuditEvent]:
        """The committed changes to hosts, queues and the like, oldest first. The cluster may change between two."""

    def job_groups(self, path: str = "") -> Iterator[JobGroupStatus]:
        """A job group and those below it, or else all, with parents first. The cluster may change between two."""

    def add_job_group(self, by: str, path: str, limit: int | None) -> None:
        """Create a job group and its missing parents. Here and below, `path` is from `checked_path`."""

    def set_job_group_limit(self, by: str, path: str, limit: int | None) -> None: ...

    def set_job_group_owner(self, by: str, path: str, owner: str) -> None: ...

    def delete_job_group(self, by: str, path: str) -> None:
        """Delete a job group with its subgroups. Raises WrongState if they have an unfinished job."""

    @property
    def advance_reservations(self) -> Mapping[str, AdvanceReservation]:
        """Those that are active or still to come, by id."""

    def advance_reservation_use(self, id: str) -> Mapping[str, int]:
        """The slots that its jobs have, by host."""

    def add_advance_reservation(self, by: str, wanted: AdvanceReservation, *, may_overlap: bool = False) -> str:
        """Returns its id, which is made up if `wanted` has none. `may_overlap` is for a system reservation."""

    def modify_advance_reservation(
        self, by: str, id: str, change: Callable[[AdvanceReservation], AdvanceReservation], *, may_overlap: bool = False
    ) -> None: ...

    def delete_advance_reservation(self, by: str, id: str, *, keep_jobs: bool = False) -> None:
        """Its running jobs are killed, unless it is open or `keep_jobs` is set."""

    def set_host(self, by: str, name: str, *, closed: bool, comment: str = "") -> None: ...

    def set_queue(
        self, by: str, name: str, *, open: bool | None = None, active: bool | None = None, comment: str = ""
    ) -> None: ...
