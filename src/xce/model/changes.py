"""What passes between the controller and the journal: changes to commit, and the snapshot for a restart."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

from msgspec import Struct, field

from xce.model.advance_reservation import StoredReservations
from xce.model.audit import AuditEvent
from xce.model.indices import Indices
from xce.model.job import Job, State
from xce.model.job_groups import JobGroup
from xce.model.prediction import StoredGroup
from xce.model.selection import Selection
from xce.model.sweep import Offer
from xce.model.tracing import TraceSettings

UnixMembers = dict[str, tuple[str, ...]]  # users by the name of a UNIX group


class ClusterState(Struct, omit_defaults=True):
    """The persistent state that belongs to no single job."""

    next_id: int = 1
    closed_hosts: dict[str, bool] = {}  # set by badmin, which overrides the configuration
    open_queues: dict[str, bool] = {}
    active_queues: dict[str, bool] = {}
    quarantined_hosts: dict[str, str] = {}  # with the reason
    programs: dict[str, dict[str, Offer]] = {}  # what each host advertises, by name
    busy_hosts: dict[str, str] = {}  # why their owners need them
    claimed_hosts: dict[str, float] = {}  # until when their owners have claimed them
    # The -C of the latest badmin command that wrote to `closed_hosts`, `open_queues` and `active_queues`:
    host_comments: dict[str, str] = {}
    queue_open_comments: dict[str, str] = {}
    queue_active_comments: dict[str, str] = {}
    tracing: TraceSettings | None = None


class PastUse(Struct, frozen=True, array_like=True):
    """The decayed slot-seconds of one user in one project and group at `time`, for fair share."""

    project: str
    group: str
    user: str
    amount: float
    time: float


class Transition(Struct, frozen=True, array_like=True, gc=False):
    """A job event: a record was submitted, or changed state."""

    time: float
    id: int
    indices: Indices | None
    user: str
    state: State
    exit_code: int | None


class UtilisationSample(Struct, frozen=True, array_like=True):
    """A sample of the cluster's utilisation."""

    time: float
    slots: int  # in use
    waiting: int  # jobs and array elements


class Expired(Struct, frozen=True, omit_defaults=True):
    """What to delete because it is older than `keep_history`."""

    records: list[tuple[int, int]] = []  # keys in the history
    submissions: list[str] = []
    transitions_before: int = 0  # a number


class Changes(Struct):
    """One atomic commit to the journal. Each record replaces the one stored under its `Job.key`."""

    jobs: list[Job] = []  # a finished one moves to the history
    revived: list[tuple[int, int]] = []  # keys that leave the history, before `jobs` are written
    contents: dict[bytes, bytes] = {}  # scripts and environments by digest
    submissions: dict[str, int] = {}  # job ids by the client's submission key
    past_use: list[PastUse] = []
    cluster_state: ClusterState | None = field(default=None, name="standing")
    dropped: list[tuple[int, int]] = []  # keys of chunks that have ended, of which nothing is kept
    forgotten: list[bytes] = []  # keys of `contents` to delete
    transitions: list[Transition] = []  # of `jobs`, in the order in which they happened
    level: UtilisationSample | None = None  # after this commit
    expired: Expired | None = None
    unix_members: UnixMembers | None = None  # replaces all that is stored
    audit: list[AuditEvent] = []
    config_checksums: dict[str, int] | None = None  # of a private cluster's file; stored with an event in `audit`
    job_groups: dict[str, JobGroup | None] = {}  # those that have changed; None deletes one
    advance_reservations: StoredReservations | None = None  # replaces all that is stored
    predictions: list[StoredGroup] = []  # the groups of similar jobs that have changed

    def __bool__(self) -> bool:
        facts = self.jobs or self.revived or self.past_use or self.cluster_state or self.unix_members is not None
        others = self.dropped or self.contents or self.forgotten or self.expired or self.audit or self.job_groups
        return bool(facts or others or self.advance_reservations or self.predictions)


class Snapshot(Struct):
    """The state from which a controller starts."""

    cluster_state: ClusterState = field(name="standing")
    jobs: Iterable[Job]  # the unfinished ones, in key order
    past_use: Iterable[PastUse] = ()
    unix_members: UnixMembers = {}
    job_groups: dict[str, JobGroup] = {}
    advance_reservations: StoredReservations = field(default_factory=StoredReservations)
    predictions: Iterable[StoredGroup] = ()
    blocks: Iterable[bytes] = ()  # in place of `jobs`: the same, as `xce.model.blocks` encodes them


class History(Protocol):
    """Read access to committed data that is no longer in the controller's memory."""

    def records(self, job_id: int, index: int | None = None) -> Iterator[Job]:
        """The finished records of one job in key order; with an index, only the one that holds it."""

    def records_between(self, job_id: int, first: int, last: int) -> Iterator[Job]:
        """An array's finished records that reach into this range, in key order. Commits may happen between two."""

    def last_indices(self, job_id: int) -> list[int]:
        """The last index of each of an array's finished records. None of them is decoded."""

    def counts(self, job_id: int) -> Counter[State]:
        """The finished elements of one job, by state."""

    def failed(self, job_id: int) -> Iterator[Job]:
        """The records of one job that are in EXIT, in key order. Commits may happen between two of them."""

    def finished(self, selection: Selection, newest_first: bool = False) -> Iterator[Job]:
        """The finished records that `selection.matches`, in key order. Commits may happen between two of them."""

    def audit_log(self) -> Iterator[AuditEvent]:
        """The audit log, oldest first. Commits may happen between two events."""

    def submitted_as(self, key: str) -> int | None: ...

    def content(self, digest: bytes) -> bytes: ...
