"""The entry point for placing a request, with a fast path for simple requests and a cache of failures."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from xce.core.scheduler.diagnostics.pending_reasons import diagnose
from xce.core.scheduler.diagnostics.trace import Recorder
from xce.core.scheduler.placement.first_plan import fast_path
from xce.core.scheduler.placement.ranked_hosts import RankedHostSets
from xce.core.scheduler.placement.runner import Attempt
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.request.compiled import CompiledRequest, Placement, Unschedulable
from xce.core.scheduler.resources.ledger import POOLS, Charges, Ledger, ResourceLedgers
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.reasons import Reason

Step = TypeVar("Step")

_GAINS_WORTH_CHECKING = 24  # beyond this many hosts, a fresh attempt is cheaper than asking each
_CHARGES_WORTH_CHECKING = 4 * _GAINS_WORTH_CHECKING
_FEW_TASKS = 256  # placing so many takes at most about a millisecond


class Placer:
    """Places requests on ledgers, without changing them, and remembers which requests failed."""

    def __init__(self, ledgers: ResourceLedgers, ranking: Ranking, running_jobs: RunningJobs) -> None:
        self._ledgers, self._ranking, self._running_jobs = ledgers, ranking, running_jobs
        self._ranked_hosts = RankedHostSets(ranking)
        self.caching = True
        self._reasons: dict[tuple[CompiledRequest, int], list[Reason]] = {}
        self._reasons_version = -1

    def on(
        self,
        ledger: Ledger,
        compiled: CompiledRequest,
        open_alternatives: int,
        filter_ledger: Ledger | None = None,
        trace: Recorder | None = None,
        cancelled: Callable[[], bool] | None = None,
    ) -> Placement | Unschedulable:
        """Place a request on any ledger, using its first `open_alternatives` alternatives."""
        filter_ledger = filter_ledger or ledger
        if compiled.first_plan and open_alternatives and self.caching and not trace and not cancelled:
            if compiled.fast_path is None:
                compiled.fast_path = fast_path(self._ledgers, self._ranked_hosts.of(compiled.terms[0]), compiled)
            if found := compiled.fast_path.place(ledger, filter_ledger):
                return found
        return Attempt(self._ledgers, self._ranking, compiled, ledger, filter_ledger, trace, cancelled).run(
            open_alternatives
        )

    def live(
        self, compiled: CompiledRequest, open_alternatives: int, trace: Recorder | None = None
    ) -> Placement | Unschedulable:
        """Place a request on the live ledger, and cache a failure."""
        result = self.on(self._ledgers.live, compiled, open_alternatives, None, trace)
        if isinstance(result, Placement):
            compiled.failure = None
        else:
            running_jobs = self._running_jobs
            result.open_alternatives, result.version = open_alternatives, running_jobs.version
            result.gains_seen, result.pool_gains_seen = running_jobs.gain_count, running_jobs.pool_gain_count
            result.summed_gains_seen = self._summed_gains(compiled) if compiled.summed_pools else 0
            compiled.failure = result
        return result

    def _summed_gains(self, compiled: CompiledRequest) -> int:
        return sum([self._running_jobs.gains_by_pool[pool] for pool in compiled.summed_pools])

    def cached_failure(self, compiled: CompiledRequest, open_alternatives: int) -> Unschedulable | None:
        """The request's last failure, unless something has been freed or changed since that could make it fit."""
        failure, running_jobs = compiled.failure, self._running_jobs
        if failure is None or failure.open_alternatives != open_alternatives or not self.caching:
            return None
        if failure.version == running_jobs.version:
            return failure
        if compiled.uses_pools and not failure.notes and compiled.lacks_pools(self._ledgers.live, open_alternatives):
            return failure
        new_gains = running_jobs.gain_count - failure.gains_seen
        if compiled.volatile or failure.notes or new_gains > _GAINS_WORTH_CHECKING:
            return None
        if compiled.summed_pools and failure.summed_gains_seen != self._summed_gains(compiled):
            return None
        gain, live = 0, self._ledgers.live
        for host in running_jobs.gains[-new_gains:] if new_gains else ():
            gain += compiled.gain_on(host, live, live)
        pools_gained = compiled.uses_pools and failure.pool_gains_seen != running_jobs.pool_gain_count
        if gain >= failure.short and (gain or pools_gained):
            return None
        failure.short -= gain
        failure.version, failure.gains_seen = running_jobs.version, running_jobs.gain_count
        failure.pool_gains_seen = running_jobs.pool_gain_count
        return failure

    def reasons(self, compiled: CompiledRequest, failure: Unschedulable, waited: float) -> list[Reason]:
        """The full pending reasons for a failure on the live ledger, cached until the ledger changes."""
        if self._reasons_version != self._running_jobs.version or not self.caching:
            self._reasons, self._reasons_version = {}, self._running_jobs.version
        key = (compiled, compiled.open_alternatives(waited))
        if key not in self._reasons:
            self._reasons[key] = diagnose(self._ledgers, self._ranking, compiled, self._ledgers.live, failure, waited)
        return self._reasons[key]

    def fits_drained(self, compiled: CompiledRequest) -> bool:
        """Whether the job could start if every other job ended."""
        host_version = self._running_jobs.host_version
        if compiled.fits_drained[0] != host_version or not self.caching:
            fits = isinstance(self.on(self._ledgers.drained, compiled, len(compiled.alternatives)), Placement)
            compiled.fits_drained = (host_version, fits)
        return compiled.fits_drained[1]

    def is_sure_not_to_fit_drained(self, compiled: CompiledRequest) -> bool:
        """The opposite of `fits_drained`, but False where finding out would mean placing a wide job."""
        is_quick = compiled.min_tasks <= _FEW_TASKS or compiled.fits_drained[0] == self._running_jobs.host_version
        return is_quick and not self.fits_drained(compiled)

    def worth_trying(
        self,
        compiled: CompiledRequest,
        ledger: Ledger,
        steps: Iterable[tuple[Step, Charges | None]],
        last: list[Unschedulable],
    ) -> Iterator[Step]:
        """Filter the steps in which a caller frees a ledger, keeping those after which the request might fit.

        Each step comes with the charges that it freed, or None if it must be tried. The caller keeps its latest failure
        in `last`.
        """
        gain, pools_gained = 0, False
        for step, freed in steps:
            if ledger.free_slots < compiled.min_tasks:
                last.clear()
                continue
            if last and freed is not None and len(freed) <= _CHARGES_WORTH_CHECKING and not compiled.volatile:
                hosts = {entry for account, entry, _ in freed if account != POOLS}
                gain += sum(compiled.gain_on(host, ledger, ledger) for host in hosts)
                pools_gained |= compiled.uses_pools and any(account == POOLS for account, _, _ in freed)
                all_gained = compiled.summed_pools and any(
                    a == POOLS and e in compiled.summed_pools for a, e, _ in freed
                )
                if not all_gained and (gain < last[0].short or not (gain or pools_gained)):
                    continue
            gain, pools_gained = 0, False
            yield step
