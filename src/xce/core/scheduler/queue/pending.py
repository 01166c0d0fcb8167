"""The jobs that are eligible to start, in lines, and the lines in tiers."""

from collections.abc import Callable
from itertools import count

from xce.core.scheduler.queue.bounds import Profiles
from xce.core.scheduler.queue.index import ClassIndex, can_index
from xce.core.scheduler.queue.request_classes import PendingJob, PriorityTier, RequestClass, Waits
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.state import SchedulerState
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.spec import Request

# Beyond this many lines, a tier is indexed, and a change that concerns every line is followed a slice at a time.
MANY_LINES = 256
_STEPS_BETWEEN_CHECKS = 128


def invalid(error: XceError) -> Reason:
    """Why a request that no longer compiles waits: the first line of the refusal."""
    return Reason(Code.INVALID, str(error).partition("\n")[0].rstrip("."))


def now_and_then(should_stop: Callable[[], bool] | None) -> Callable[[], bool]:
    """For a loop of many small steps: it asks `should_stop` only after a number of them."""
    steps = count(1)
    return lambda: should_stop is not None and next(steps) % _STEPS_BETWEEN_CHECKS == 0 and should_stop()


class PendingQueue:
    """A line that a gate holds back is in no tier, so sessions spend nothing on it."""

    def __init__(self, scheduler_state: SchedulerState) -> None:
        self.lines: dict[Request, RequestClass] = {}
        self.unseen: dict[RequestClass, None] = {}  # lines whose cause of waiting no session has found yet
        self.indexes: dict[PriorityTier, ClassIndex] = {}
        self._to_fit: list[RequestClass] = []  # lines that may be in no tier, or in one from before the last refit
        self._fitting, self._fitted_at = 0, 0.0  # the number and time of the last refit
        self._configured_in = 0  # the first refit under this version of the configuration
        self._scheduler_state, self._eligibility = scheduler_state, dict[str, Reason]()
        self._profiles = Profiles(scheduler_state.ledgers, scheduler_state.preempting)
        self._make_tiers()

    @property
    def tiers(self) -> list[PriorityTier]:
        if self._to_fit:
            self._finish_refit(lambda: False)
        return self._tiers

    def refit(self, scheduler_state: SchedulerState, eligibility: dict[str, Reason], now: float) -> None:
        """Follow a change in the configuration, in the closed hosts, or in the queues that start no jobs."""
        is_long = len(self.lines) > MANY_LINES
        scheduler_state.table.note_bars()
        if is_long and scheduler_state is self._scheduler_state and eligibility == self._eligibility:
            return  # only hosts' states have changed, and `refresh` follows those
        if scheduler_state is not self._scheduler_state:
            self._profiles = Profiles(scheduler_state.ledgers, scheduler_state.preempting)
            self._configured_in = self._fitting + 1
        self._scheduler_state, self._eligibility, self._fitting, self._fitted_at = (
            scheduler_state,
            eligibility,
            self._fitting + 1,
            now,
        )
        self._make_tiers()
        self._to_fit = [*reversed(self.lines.values())]
        if not is_long:
            self._finish_refit(lambda: False)

    def _make_tiers(self) -> None:
        config = self._scheduler_state.config
        tiers: dict[tuple[int, str], PriorityTier] = {}
        self._tier_of: dict[str, PriorityTier] = {}
        for queue in sorted(config.queues.values(), key=lambda queue: -queue.priority):
            picker = (queue.picker or config.picker).removeprefix("builtin_")
            tier = PriorityTier(queue.priority, queue.picker or config.picker)
            self._tier_of[queue.name] = tiers.setdefault((queue.priority, picker), tier)
        self._tiers, self.indexes = list(tiers.values()), {}

    def _finish_refit(self, should_stop: Callable[[], bool]) -> bool:
        while self._to_fit:
            line = self._to_fit.pop()
            if line.entries and line.fitting != self._fitting:
                self._refit_line(line)
            if should_stop():
                return False
        return True

    def _refit_line(self, line: RequestClass) -> None:
        self._fit(line, line.clock.since if line.fitting < 0 else max(self._fitted_at, line.clock.since))
        if line.tier:
            line.tier.refile(line)

    def prepare(self, now: float, should_stop: Callable[[], bool] | None) -> bool:
        """Bring the tiers and their indexes up to date for a session. Returns False if it was told to stop first."""
        if len(self.lines) <= MANY_LINES and not self.indexes and not self._to_fit:
            return True
        stop = now_and_then(should_stop)
        return self._finish_refit(stop) and all(self._update_index(tier, now, stop) for tier in self._tiers)

    def _update_index(self, tier: PriorityTier, now: float, should_stop: Callable[[], bool]) -> bool:
        if tier.changed is None:
            self.indexes.pop(tier, None)
            picker = self._scheduler_state.plugins.pickers[tier.picker]
            if tier.size <= MANY_LINES or not can_index(picker):
                return True
            self.indexes[tier] = ClassIndex(picker, self._profiles)
            tier.track_changes(down_to=MANY_LINES // 2)
        assert tier.changed is not None
        return self.indexes[tier].update(tier.changed, now, should_stop)

    def index_of(self, tier: PriorityTier, now: float) -> ClassIndex | None:
        self._update_index(tier, now, lambda: False)
        return self.indexes.get(tier)

    def refresh(self, line: RequestClass) -> None:
        """Compile the line's request again if the configuration or a host's state has changed."""
        if line.fitting != self._fitting:
            self._refit_line(line)
        elif line.compiled_in != self._scheduler_state.host_states and line.tier:
            tier = line.tier
            self._fit(line, line.clock.since)
            if not line.tier:  # a plugin has failed
                tier.discard(line)

    def _fit(self, line: RequestClass, now: float) -> None:
        request, scheduler_state = line.request, self._scheduler_state
        if line.fitting < self._configured_in:
            line.bounds = None
        line.fitting, line.compiled_in = self._fitting, scheduler_state.host_states
        try:
            line.demand, line.gate = scheduler_state.compiler.demand(request), self._eligibility.get(request.queue)
        except XceError as error:
            line.demand, line.gate = None, invalid(error)
        except PluginError as error:
            line.demand, line.gate = None, Reason(Code.ERROR, str(error))
        if line.gate:
            line.tier = None
            line.blame(line.gate.code, now)
            self.unseen.pop(line, None)
        else:
            line.precedence = (-scheduler_state.config.project_priority(request), -request.priority)
            line.tier = self._tier_of[request.queue]
            self.unseen[line] = None

    def add(self, job: Job, since: float, cause: str = Code.NEW, *, is_restored: bool = False) -> None:
        request = job.spec.request
        line = self.lines.get(request)
        if line is None:
            line = self.lines[request] = RequestClass(request, since, cause)
            if is_restored and len(self.lines) > MANY_LINES:
                self._to_fit.append(line)  # so that the daemon serves requests before all are compiled
            else:
                self._fit(line, since)
        line.add(job, since)
        if line.tier and line.entries[0][3] is job and line.fitting == self._fitting:
            line.tier.refile(line)

    def line_of(self, request: Request) -> RequestClass | None:
        line = self.lines.get(request)
        if line:
            self.refresh(line)
        return line

    def locate(self, job: Job) -> tuple[RequestClass, PendingJob] | None:
        line = self.line_of(job.spec.request)
        at = line.find(job) if line else None
        return None if line is None or at is None else (line, line.entries[at])

    def waits(self, job: Job, now: float) -> Waits:
        line = self.lines.get(job.spec.request)
        at = line.find(job) if line else None
        return {} if line is None or at is None else line.waits(line.entries[at], now)

    def remove(self, job: Job, now: float) -> Waits:
        line = self.lines[job.spec.request]
        at = line.find(job)
        assert at is not None
        waits = line.waits(line.entries[at], now)
        self.remove_at(line, at)
        return waits

    def remove_at(self, line: RequestClass, at: int) -> None:
        del line.entries[at]
        if line.tier and not at and line.fitting == self._fitting:
            line.tier.refile(line)
        if not line.entries:
            del self.lines[line.request]
            self.unseen.pop(line, None)
            if not self.lines:
                self._to_fit, self.indexes = [], {}
