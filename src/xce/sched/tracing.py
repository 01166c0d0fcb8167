"""One session's part in the decision trace: it counts positions, and opens a record for each chosen job."""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from xce.model.indices import Indices
from xce.model.job import Job
from xce.sched.backlog import Backlog
from xce.sched.ledger import POOLS
from xce.sched.lines import Line
from xce.sched.machinery import Machinery
from xce.sched.trace import KEPT_RECORDS, RECORDS_PER_ARRAY, Record, Recorder, Selected, Settings, Tracer


def begin_tracing(tracer: Tracer, machinery: Machinery, backlog: Backlog, session: int, now: float) -> "Tracing | None":
    """None if the session has nobody to trace, so that settings which were left on do not slow it down."""
    settings, awaited = tracer.settings, None
    if settings is None:
        return None
    if settings.jobs is not None:
        ids = {ref.id for ref in settings.jobs}
        lines = (line for line in backlog.lines.values() if line.tier)
        entries = (entry for line in lines for entry in line.entries if entry[1] in ids)
        awaited = {entry[3].key for entry in entries if settings.chosen(entry[3])}
    return None if awaited == set() else Tracing(tracer, settings, machinery, session, now, awaited)


class Tracing:
    def __init__(
        self,
        tracer: Tracer,
        settings: Settings,
        machinery: Machinery,
        session: int,
        now: float,
        awaited: set[tuple[int, int]] | None,
    ) -> None:
        self._tracer, self._settings, self._machinery = tracer, settings, machinery
        self._session, self._now = session, now
        self._position = self._written = 0
        self._awaited = awaited  # the keys of the chosen records that the picker has yet to yield; None: all jobs
        self._ids = None if settings.jobs is None else {ref.id for ref in settings.jobs}

    @property
    def is_full(self) -> bool:
        """No chosen job is left, or more records would only push this session's first ones out."""
        return self._written >= KEPT_RECORDS or (self._awaited is not None and not self._awaited)

    def _chosen(self, job: Job) -> Indices | bool:
        return not self.is_full and (self._ids is None or job.id in self._ids) and self._settings.chosen(job)

    def open(self, line: Line) -> Record | None:
        """A record for the job that the picker has just yielded, if any of its elements is chosen."""
        job = line.job
        return Record(job.label, self._session, self._position + 1) if self._chosen(job) else None

    def recorder(self, record: Record) -> Recorder | None:
        return Recorder(record, self._settings.lines) if self._settings.level == "full" else None

    def note_selection(self, record: Record, line: Line) -> None:
        assert line.tier
        standing = self._machinery.plugins.pickers[line.tier.picker].describe(line, self._now)
        queued = self._now - line.job.submitted
        record.user = line.request.user
        record.selection = Selected(line.tier.picker, line.request.queue, line.tier.priority, queued, standing)

    def note_limits(self, record: Record, line: Line) -> None:
        assert line.demand
        limits, live = self._machinery.limits, self._machinery.books.live
        summed = (quota for quota in line.demand.quotas if quota.account == POOLS)
        record.limits = [use for quota in summed for use in limits.use_of(quota, live)]

    def close(self, record: Record | None, decided: Job) -> None:
        """Count the elements that the decision covers, and keep a record for each that is chosen."""
        if record is not None:
            for each in self._by_element(record, decided):
                self._tracer.records.append(each)
                self._written += 1
            if self._awaited:
                self._awaited.discard(decided.key)
        self._position += decided.count

    def _by_element(self, record: Record, job: Job) -> Iterator[Record]:
        chosen = self._chosen(job)
        if job.indices is None or not isinstance(chosen, Indices):
            yield from [record] if chosen else []
            return
        elements = iter(chosen)
        for index in islice(elements, RECORDS_PER_ARRAY):
            yield replace(record, job=f"{job.id}[{index}]", position=record.position + job.indices.position(index))
        if (index := next(elements, 0)) > 0:
            position = record.position + job.indices.position(index)
            yield replace(record, job=f"{job.id}[{index}..{chosen.last}]", position=position)
