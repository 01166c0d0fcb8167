"""The decision trace: how a session reached its decision on a chosen job."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from msgspec import Struct

from xce.model.reasons import Reason
from xce.model.tracing import TraceSettings
from xce.protocol.cluster import LimitUse

EntryKind = Literal[
    "begin", "end", "plan", "bucket", "host_passed", "host_rejected", "shared", "limit", "cache_hit", "reservation",
    "preemption", "commit", "rollback",
]  # fmt: skip
Result = Literal["dispatch", "pend", "pend_without_reason", "job_not_found", "nothing_to_schedule", "internal_error"]

MAX_LINES = 100_000
KEPT_RECORDS = 1000
RECORDS_PER_ARRAY = 100  # in one session; the elements behind them share a record


class TraceEntry(Struct, frozen=True):
    """One step of a traced decision."""

    kind: EntryKind
    text: str
    path: tuple[str, ...]  # the alternative, compound and primary that it lies in; a begin or end includes its own


class Selected(Struct, frozen=True):
    """Why the picker reached a job when it did."""

    picker: str
    queue: str
    queue_priority: int
    queued: float  # seconds
    standing: str = ""  # the picker's description of the job's place


class TraceRecord(Struct):
    """One session's decision on one job."""

    job: str
    session: int
    position: int
    user: str = ""
    selection: Selected | None = None
    limits: list[LimitUse] | None = None
    entries: list[TraceEntry] = []
    omitted: int = 0
    outcome: Result = "internal_error"
    hosts: dict[str, int] = {}
    reasons: list[Reason] = []
    error: str = ""


class Recorder:
    """Writes one record's entries, up to a limit on their number."""

    def __init__(self, record: TraceRecord, lines: int) -> None:
        self._record, self._left = record, lines
        self._path: tuple[str, ...] = ()

    @property
    def has_room(self) -> bool:
        return self._left > 0

    def note(self, kind: EntryKind, text: str) -> None:
        if self._left > 0:
            self._left -= 1
            self._record.entries.append(TraceEntry(kind, text, self._path))
        else:
            self._record.omitted += 1

    def omit(self, lines: int) -> None:
        self._record.omitted += lines

    @contextmanager
    def inside(self, name: str, text: str = "") -> Iterator[None]:
        # A begin also counts its end, so that the limit never leaves one without the other.
        stored = self._left >= 2
        self._path += (name,)
        if stored:
            self._left -= 2
            self._record.entries.append(TraceEntry("begin", text, self._path))
        else:
            self._left = 0
            self._record.omitted += 2
        try:
            yield
        finally:
            if stored:
                self._record.entries.append(TraceEntry("end", "", self._path))
            self._path = self._path[:-1]


class Tracer:
    """The trace settings, which a session reads once as it begins, and the latest records."""

    def __init__(self) -> None:
        self.settings: TraceSettings | None = None
        self.records: deque[TraceRecord] = deque(maxlen=KEPT_RECORDS)
