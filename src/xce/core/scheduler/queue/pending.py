"""The pending queue: the jobs that are eligible to start, in request classes, and the classes in priority tiers."""

from collections.abc import Callable
from functools import lru_cache
from itertools import count

from xce.core.prediction.predictor import Predictor
from xce.core.prediction.similarity import keys_of
from xce.core.scheduler.advance_reservations.reasons import inactive
from xce.core.scheduler.queue.bounds import Profiles
from xce.core.scheduler.queue.index import ClassIndex, can_index
from xce.core.scheduler.queue.predicted import ClassPredictions
from xce.core.scheduler.queue.request_classes import (
    FROM_TEMPLATE,
    ClassKey,
    PendingJob,
    PriorityTier,
    RequestClass,
    Waits,
)
from xce.core.scheduler.queue.templates import Template, Templates
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.state import SchedulerState
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.spec import JobSpec, Request

# Beyond this many classes, a tier is indexed, and a rebuild is done in interruptible steps.
MANY_CLASSES = 256
_STEPS_BETWEEN_CHECKS = 128


def invalid(error: XceError) -> Reason:
    """The pending reason for a request that no longer compiles: the first line of the error."""
    return Reason(Code.INVALID, str(error).partition("\n")[0].rstrip("."))


@lru_cache(maxsize=1024)
def _precedence(project_priority: int, job_priority: int) -> tuple[int, int]:
    """The start of a class's sort key. Classes share it, since identical numbers compare fastest."""
    return -project_priority, -job_priority


def throttled(should_stop: Callable[[], bool] | None) -> Callable[[], bool]:
    """Wrap `should_stop` for a loop of many small steps, so that only some of the steps call it."""
    steps = count(1)
    return lambda: should_stop is not None and next(steps) % _STEPS_BETWEEN_CHECKS == 0 and should_stop()


class PendingQueue:
    """All request classes, and their tiers in order of priority.

    A class with an `ineligible_reason`, such as an inactive queue, is in no tier, so sessions spend nothing on it.
    Each active advance reservation has tiers of its own, ahead of all others.
    """

    def __init__(self, state: SchedulerState, predictor: Predictor) -> None:
        self.classes: dict[ClassKey, RequestClass] = {}
        self._predictions, predictor.on_learn = ClassPredictions(predictor), self._job_ended
        self._split_queues = state.predicted_queues  # whose classes hold only similar jobs
        self.unconsidered: dict[RequestClass, None] = {}  # classes whose cause of waiting no session has set yet
        self.indexes: dict[PriorityTier, ClassIndex] = {}
        self._to_rebuild: list[RequestClass] = []  # classes that the last rebuild has yet to reach
        self._generation, self._rebuilt_at = 0, 0.0  # the number and time of the last rebuild
        self._configured_in = 0  # the first rebuild under this version of the configuration
        self._state, self._eligibility = state, dict[str, Reason]()
        self._calendar_version, self._inactive = state.calendar.version, dict[str, Reason]()
        self._profiles = Profiles(state.ledgers, state.preempting, by_length=False)
        self._templates = Templates(state, self._profiles)
        self._make_tiers()

    @property
    def tiers(self) -> list[PriorityTier]:
        if self._to_rebuild:
            self._finish_rebuild(lambda: False)
        return self._tiers

    def rebuild(self, state: SchedulerState, eligibility: dict[str, Reason], now: float) -> None:
        """Compile and sort the classes again after a change in the configuration, the hosts or the queues.

        `eligibility` has the reason for each queue that starts no jobs. With many classes, `prepare` does the work.
        """
        is_long = len(self.classes) > MANY_CLASSES
        state.table.update_unusable()
        calendar = state.calendar
        is_same = state is self._state and calendar.version == self._calendar_version
        if is_long and is_same and eligibility == self._eligibility:
            return  # only hosts' states have changed, and `refresh` follows those
        if not is_same:
            self._profiles = Profiles(state.ledgers, state.preempting, by_length=calendar.has_been_in_use)
            self._templates = Templates(state, self._profiles)
            self._configured_in = self._generation + 1
            self._calendar_version, self._inactive = calendar.version, inactive(calendar)
        self._state, self._eligibility = state, eligibility
        self._generation, self._rebuilt_at = self._generation + 1, now
        self._make_tiers()
        self._split_classes(state.predicted_queues)
        self._to_rebuild = [*reversed(self.classes.values())]
        if not is_long:
            self._finish_rebuild(lambda: False)

    def _split_classes(self, queues: frozenset[str]) -> None:
        """Divide these queues' classes by group of similar jobs. Classes that were divided earlier stay so."""
        added = queues - self._split_queues
        self._split_queues = queues | self._split_queues if self.classes else queues
        for whole in [each for each in self.classes.values() if each.request.queue in added] if added else ():
            del self.classes[whole.key]
            self.unconsidered.pop(whole, None)
            for entry in whole.entries:
                key = self._key_of(entry.job)
                if (part := self.classes.get(key)) is None:
                    part = self._new_class(key, entry.job, whole.clock.since, whole.cause)
                    part.clock = whole.clock
                part.entries.append(entry)

    def _key_of(self, job: Job) -> ClassKey:
        request = job.spec.request
        if request.queue in self._split_queues and not (job.spec.sweep or job.chunk):
            return request, keys_of(job)[0][1]
        return request

    def _new_class(self, key: ClassKey, job: Job, since: float, cause: str) -> RequestClass:
        request_class = self.classes[key] = RequestClass(job.spec.request, since, cause, key)
        if isinstance(key, tuple):
            self._predictions.add(request_class, job)
        return request_class

    def _job_ended(self, job: Job) -> None:
        if self._split_queues:
            self._predictions.job_ended(job.spec.request.user, self.classes.get(self._key_of(job)))

    def _make_tiers(self) -> None:
        config = self._state.config
        tiers: dict[tuple[str, int, str], PriorityTier] = {}
        self._tiers_by_queue: dict[str, dict[str, PriorityTier]] = {}  # for each advance reservation, and for none
        for id in (*filter(self._state.table.reserved_hosts.__contains__, self._state.calendar.active), ""):
            tier_of = self._tiers_by_queue[id] = {}
            for queue in sorted(config.queues.values(), key=lambda queue: -queue.priority):
                picker = (queue.picker or config.picker).removeprefix("builtin_")
                tier = PriorityTier(queue.priority, queue.picker or config.picker, id)
                tier_of[queue.name] = tiers.setdefault((id, queue.priority, picker), tier)
        self._tier_of, pickers = tier_of, self._state.plugins.pickers
        self._indexable = {queue for queue, tier in tier_of.items() if can_index(pickers[tier.picker])}
        self._tiers, self.indexes = list(tiers.values()), {}
        self.order_changes = any(picker != "fcfs" for _, _, picker in tiers)  # with time alone

    def _finish_rebuild(self, should_stop: Callable[[], bool]) -> bool:
        while self._to_rebuild:
            request_class = self._to_rebuild.pop()
            if request_class.entries and request_class.generation != self._generation:
                self._rebuild_class(request_class)
            if should_stop():
                return False
        return True

    def _rebuild_class(self, request_class: RequestClass) -> None:
        since = request_class.clock.since
        self._compile(request_class, since if request_class.generation < 0 else max(self._rebuilt_at, since))
        if request_class.tier:
            request_class.tier.refile(request_class)

    def prepare(self, now: float, should_stop: Callable[[], bool] | None) -> bool:
        """Bring the tiers and their indexes up to date for a session. Returns False if stopped early."""
        if self._predictions.due:
            stop = throttled(should_stop)
            if any(stop() for _ in self._predictions.update()):
                return False
        if len(self.classes) <= MANY_CLASSES and not self.indexes and not self._to_rebuild:
            return True
        stop = throttled(should_stop)
        return self._finish_rebuild(stop) and all(self._update_index(tier, now, stop) for tier in self._tiers)

    def _update_index(self, tier: PriorityTier, now: float, should_stop: Callable[[], bool]) -> bool:
        if tier.changed is None:
            self.indexes.pop(tier, None)
            picker = self._state.plugins.pickers[tier.picker]
            if tier.size <= MANY_CLASSES or tier.advance_reservation or not can_index(picker):
                return True
            self.indexes[tier] = ClassIndex(picker, self._profiles)
            tier.track_changes(down_to=MANY_CLASSES // 2)
        assert tier.changed is not None
        return self.indexes[tier].update(tier.changed, now, should_stop)

    def index_of(self, tier: PriorityTier, now: float) -> ClassIndex | None:
        """The tier's index, brought up to date. None if the tier is too small to have one."""
        self._update_index(tier, now, lambda: False)
        return self.indexes.get(tier)

    def refresh(self, request_class: RequestClass) -> None:
        """Compile the class's request if it has only a template, or the configuration or a host's state has changed."""
        state = self._state
        if request_class.generation != self._generation:
            self._rebuild_class(request_class)
        elif request_class.compiled_in not in (state.host_state_version, FROM_TEMPLATE) and request_class.tier:
            tier, was_considered = request_class.tier, request_class not in self.unconsidered
            self._compile(request_class, request_class.clock.since)
            if was_considered:
                self.unconsidered.pop(request_class, None)
            if not request_class.tier:  # a plugin has failed
                tier.discard(request_class)
        compiled = request_class.compiled  # that of an ineligible class serves only to answer questions
        if request_class.compiled_in == FROM_TEMPLATE or (compiled and compiled.hosts_version != state.table.version):
            request_class.compiled = state.compiler.compile(request_class.request)
            request_class.compiled_in = state.host_state_version

    def compile_similar(self, request: Request) -> CompiledRequest:
        """Compile a request, for a caller to whom its amount of memory does not matter."""
        found = self._template(request)
        return found[0].compiled if found else self._state.compiler.compile(request)

    def _template(self, request: Request) -> tuple[Template, int] | None:
        """A template is used only where sessions can skip the class."""
        if len(self.classes) <= MANY_CLASSES or request.queue not in self._indexable or request.advance_reservation:
            return None
        return None if request.mem_reservation else self._templates.find(request)

    def _compile(self, request_class: RequestClass, now: float) -> None:
        request, state = request_class.request, self._state
        if request_class.generation < self._configured_in:
            request_class.bounds = None
        request_class.generation, request_class.compiled_in = self._generation, state.host_state_version
        try:
            if found := self._template(request):
                request_class.compiled, request_class.compiled_in = found[0].compiled, FROM_TEMPLATE
                request_class.bounds = found[0].bounds(request, found[1])
            else:
                request_class.compiled = state.compiler.compile(request)
            request_class.ineligible_reason = self._eligibility.get(request.queue)
        except XceError as error:
            request_class.compiled, request_class.ineligible_reason = None, invalid(error)
        except PluginError as error:
            request_class.compiled, request_class.ineligible_reason = None, Reason(Code.ERROR, str(error))
        tier_of = self._tier_of
        if id := request.advance_reservation:
            tier_of = self._tiers_by_queue.get(id, tier_of)
            request_class.ineligible_reason = request_class.ineligible_reason or self._inactive.get(id)
        if request_class.ineligible_reason:
            request_class.tier = None
            request_class.set_wait_reason(request_class.ineligible_reason.code, now)
            self.unconsidered.pop(request_class, None)
        else:
            request_class.precedence = _precedence(state.config.project_priority(request), request.priority)
            request_class.tier = tier_of[request.queue]
            self.unconsidered[request_class] = None

    def add(self, job: Job, since: float, cause: str = Code.NEW, *, is_restored: bool = False) -> None:
        key = self._key_of(job)
        request_class = self.classes.get(key)
        if request_class is None:
            request_class = self._new_class(key, job, since, cause)
            if is_restored and len(self.classes) > MANY_CLASSES:
                self._to_rebuild.append(request_class)  # so that the daemon serves requests before all are compiled
            else:
                self._compile(request_class, since)
        request_class.add(job, since)
        if request_class.tier and request_class.entries[0].job is job and request_class.generation == self._generation:
            request_class.tier.refile(request_class)

    def change_spec(self, job: Job, spec: JobSpec, now: float) -> None:
        before = self.classes[self._key_of(job)]
        at = before.find(job)
        assert at is not None
        since, waits = before.entries[at].since, before.waits(before.entries[at], now)
        self.remove_at(before, at)
        job.spec = spec
        self.add(job, now, before.cause)
        self.classes[self._key_of(job)].backdate(job, since, waits)

    def class_of(self, job: Job) -> RequestClass | None:
        request_class = self.classes.get(self._key_of(job))
        if request_class:
            self.refresh(request_class)
        return request_class

    def locate(self, job: Job) -> tuple[RequestClass, PendingJob] | None:
        request_class = self.class_of(job)
        at = request_class.find(job) if request_class else None
        return None if request_class is None or at is None else (request_class, request_class.entries[at])

    def waits(self, job: Job, now: float) -> Waits:
        request_class = self.classes.get(self._key_of(job))
        at = request_class.find(job) if request_class else None
        return {} if request_class is None or at is None else request_class.waits(request_class.entries[at], now)

    def remove(self, job: Job, now: float) -> Waits:
        request_class = self.classes[self._key_of(job)]
        at = request_class.find(job)
        assert at is not None
        waits = request_class.waits(request_class.entries[at], now)
        self.remove_at(request_class, at)
        return waits

    def remove_at(self, request_class: RequestClass, at: int) -> None:
        del request_class.entries[at]
        if request_class.tier and not at and request_class.generation == self._generation:
            request_class.tier.refile(request_class)
        if not request_class.entries:
            del self.classes[request_class.key]
            if isinstance(request_class.key, tuple):
                self._predictions.remove(request_class)
            self.unconsidered.pop(request_class, None)
            if not self.classes:
                self._to_rebuild, self.indexes = [], {}
