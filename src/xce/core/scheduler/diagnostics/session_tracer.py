"""Traces one session: counts each job's position in the order, and opens a record for each job chosen for tracing."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice, takewhile
from operator import attrgetter

from msgspec.structs import replace

from xce.core.scheduler.diagnostics.trace import (
    KEPT_RECORDS,
    RECORDS_PER_ARRAY,
    Recorder,
    Selected,
    Tracer,
    TraceRecord,
)
from xce.core.scheduler.queue.pending import PendingQueue
from xce.core.scheduler.queue.request_classes import PendingJob, PlaceholderClass, RequestClass, job_order
from xce.core.scheduler.resources.ledger import POOLS
from xce.core.scheduler.state import SchedulerState
from xce.model.indices import Indices
from xce.model.job import Job
from xce.model.tracing import TraceSettings

# These pickers treat alike all of a class's jobs that came before some other job, and likewise all that came after it.
_COUNTABLE = ("fcfs", "fairshare")
LEAST_SKIPPED = 4  # jobs in the average class, for each chosen job. With fewer, visiting them is quicker than counting


def begin_tracing(
    tracer: Tracer, state: SchedulerState, pending: PendingQueue, session: int, now: float
) -> "SessionTracer | None":
    """A tracer for this session, or None if no chosen job is pending, so that tracing left on costs little."""
    settings = tracer.settings
    if settings is None:
        return None
    if settings.jobs is None:
        return SessionTracer(tracer, settings, state, session, now, None)
    ids = {ref.id for ref in settings.jobs}
    classes = [request_class for request_class in pending.classes.values() if request_class.tier]
    found = [
        (request_class, entry.job)
        for request_class in classes
        for entry in request_class.entries
        if entry.job_id in ids
    ]
    if not (awaited := {job.key: request_class for request_class, job in found if settings.chosen(job)}):
        return None
    skips = sum(len(request_class.entries) for request_class in classes) >= LEAST_SKIPPED * len(awaited) * len(classes)
    return SessionTracer(tracer, settings, state, session, now, awaited, skips)


class SessionTracer:
    """Writes one session's trace records."""

    def __init__(
        self,
        tracer: Tracer,
        settings: TraceSettings,
        state: SchedulerState,
        session: int,
        now: float,
        awaited: dict[tuple[int, int], RequestClass] | None,
        skips: bool = False,
    ) -> None:
        self._tracer, self._settings, self._state = tracer, settings, state
        self._session, self._now = session, now
        self._position = self._written = 0
        self._awaited = awaited  # by key, the chosen records that the picker has yet to yield; None: all jobs
        self._ids = None if settings.jobs is None else {ref.id for ref in settings.jobs}
        self._skips, self._chosen_classes = skips, set(awaited.values() if awaited else ())
        self._skipped: dict[RequestClass, list[PendingJob]] = {}  # and not yet counted
        self._counted_for: tuple[int, ...] = ()

    @property
    def is_full(self) -> bool:
        """Whether no chosen job is left, or more records would only push out this session's first ones."""
        return self._written >= KEPT_RECORDS or (self._awaited is not None and not self._awaited)

    def _chosen(self, job: Job) -> Indices | bool:
        return not self.is_full and (self._ids is None or job.id in self._ids) and self._settings.chosen(job)

    def open(self, request_class: RequestClass, index: int) -> TraceRecord | None:
        """A record for the job that the picker has just yielded, if any of its elements is chosen."""
        job = request_class.entries[index].job
        if not self._chosen(job):
            return None
        if self._skipped and self._counted_for != (order := request_class.order_at(index)):
            self._counted_for = order
            self._count_skipped(request_class, order)
        return TraceRecord(job.label, self._session, self._position + 1)

    def skip_ahead(self, request_class: RequestClass, index: int) -> int:
        """The index of a blocked class's next traced job. Those before it cannot start, and are only counted."""
        ids, tier = self._ids, request_class.tier
        if not (self._skips and ids and tier and tier.picker in _COUNTABLE):
            return index
        if request_class.request.queue in self._state.predicted_queues:
            return index
        rest: Iterator[PendingJob] = islice(request_class.entries, index, None)
        if request_class in self._chosen_classes:
            rest = takewhile(lambda entry: entry.job_id not in ids, rest)
        skipped = list(rest)
        self._skipped.setdefault(request_class, []).extend(skipped)
        return index + len(skipped)

    def _count_skipped(self, chosen: RequestClass, order: tuple[int, ...]) -> None:
        """Count the skipped jobs that come before a traced one. The picker orders a placeholder for each stretch."""
        tier = chosen.tier
        assert tier
        stretches: dict[RequestClass, tuple[RequestClass, list[PendingJob]]] = {}
        for request_class, entries in self._skipped.items():
            if request_class.tier is not tier:
                self._position += _count(entries)
                continue
            cut = bisect_left(entries, order, key=lambda entry: request_class.precedence + job_order(entry))
            for stretch in filter(None, (entries[:cut], entries[cut:])):
                stretches[PlaceholderClass(request_class, request_class.precedence + job_order(stretch[0]))] = (
                    request_class,
                    stretch,
                )
        goal = PlaceholderClass(chosen, order)
        heads = [PlaceholderClass(request_class) for request_class in tier.classes()]  # they break ties between users
        shown = sorted([goal, *heads, *stretches], key=attrgetter("order"))
        for offered, _ in self._state.plugins.pickers[tier.picker].order(shown, self._now):
            if offered is goal:
                break
            if offered in stretches:
                self._position += _count(stretches.pop(offered)[1])
        self._skipped = {}
        for request_class, stretch in stretches.values():
            self._skipped.setdefault(request_class, []).extend(stretch)

    def recorder(self, record: TraceRecord) -> Recorder | None:
        return Recorder(record, self._settings.lines) if self._settings.level == "full" else None

    def note_selection(self, record: TraceRecord, request_class: RequestClass, index: int) -> None:
        assert request_class.tier
        picker = self._state.plugins.pickers[request_class.tier.picker]
        standing = picker.describe(request_class, index, self._now)
        queued = self._now - request_class.entries[index].job.submitted
        record.user = request_class.request.user
        record.selection = Selected(
            request_class.tier.picker, request_class.request.queue, request_class.tier.priority, queued, standing
        )

    def note_limits(self, record: TraceRecord, request_class: RequestClass) -> None:
        assert request_class.compiled
        limits, live = self._state.limits, self._state.ledgers.live
        summed = (quota for quota in request_class.compiled.quotas if quota.account == POOLS)
        record.limits = [use for quota in summed for use in limits.use_of(quota, live)]

    def close(self, record: TraceRecord | None, decided: Job) -> None:
        """Count the elements that the decision covers, and keep a record for each that is chosen."""
        if record is not None:
            for each in self._by_element(record, decided):
                self._tracer.records.append(each)
                self._written += 1
            if self._awaited:
                self._awaited.pop(decided.key, None)
        self._position += decided.count

    def _by_element(self, record: TraceRecord, job: Job) -> Iterator[TraceRecord]:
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


def _count(entries: list[PendingJob]) -> int:
    return sum([entry.count for entry in entries])
