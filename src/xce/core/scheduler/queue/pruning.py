"""Skips the request classes of an indexed tier that a session need not try.

A class is skipped only if it can neither start nor get a reservation, so the decisions are those of a full pass.
"""

import math
from heapq import heapify, heappop, heappush, heapreplace

from xce.core.scheduler.advance_reservations.calendar import EVERY_JOB
from xce.core.scheduler.backfill.policy import Backfill
from xce.core.scheduler.preemption.planner import PreemptionClaims, most_that_preemption_frees
from xce.core.scheduler.queue.bounds import Profile
from xce.core.scheduler.queue.fairshare import FairShare
from xce.core.scheduler.queue.index import ClassIndex, SortedRows
from xce.core.scheduler.queue.pickers import FirstCome, JobSequence, Key, next_job
from xce.core.scheduler.queue.request_classes import PlaceholderClass, RequestClass
from xce.core.scheduler.resources.ledger import POOLS, Ledger
from xce.core.scheduler.session_result import SessionResult
from xce.core.scheduler.state import SchedulerState
from xce.model.reasons import Code

FEW_ROWS = 4  # trying this many classes costs less than working out the ceilings
_RUN_TIME_RANGES = 4  # the begins of advance reservations that divide run times into ranges

Ceilings = list[list[float]]


class Pruner:
    """Walks indexed tiers for one session, and compares the classes' needs with the current ceilings."""

    def __init__(
        self,
        state: SchedulerState,
        backfill: Backfill,
        claims: PreemptionClaims,
        result: SessionResult,
        now: float,
    ) -> None:
        self._state, self._claims = state, claims
        self._ledgers, self._running_jobs = state.ledgers, state.running_jobs
        self._backfill, self._result, self._now = backfill, result, now
        self._ceilings: dict[Profile, Ceilings] = {}
        self._ceilings_state: tuple[int, ...] = ()
        self._final_ceilings: dict[Profile, list[float]] = {}

    def order(self, index: ClassIndex) -> JobSequence:
        """The tier's jobs in its picker's order, without the classes that need not be tried."""
        groups = [list(group.values()) for group in index.groups.values()]
        return self._walk(index, groups[0]) if len(groups) == 1 else self._in_turns(index, groups)

    def _in_turns(self, index: ClassIndex, groups: list[list[SortedRows]]) -> JobSequence:
        """Let fair share order the groups, each as one placeholder. A group's turn lasts until the ledger changes."""
        picker = index.picker
        assert isinstance(picker, FairShare)
        firsts = sorted([(min([rows.first for rows in group]), group) for group in groups])
        walks = {PlaceholderClass(first[2]): self._walk(index, group) for first, group in firsts}
        replies: dict[RequestClass, int | None] = {}  # to each group's last job, sent on at its next turn
        turns, has_more = picker.turns(list(walks), FirstCome(), self._now), False
        while turn := next_job(turns, 0 if has_more else None):
            group = turn[0]
            assert isinstance(group, PlaceholderClass)
            version, has_more = self._running_jobs.version, False
            while not has_more and (job := next_job(walks[group], replies.get(group))):
                running = picker.running(job[0])
                replies[group] = yield job
                if has_more := self._running_jobs.version != version:
                    group.running += picker.running(job[0]) - running

    def _walk(self, index: ClassIndex, group: list[SortedRows]) -> JobSequence:
        """One group's jobs. After each that changes nothing, its profile skips to the next class that could fit."""
        # Each profile's next class, with its rows; and the later jobs of classes already seen, without rows.
        heap = [_heap_item(rows.first[0], rows.first[2], rows, 0) for rows in group]
        heapify(heap)
        skipping: dict[SortedRows, tuple[int, ...]] = {}  # each with the `_basis` on which classes were skipped
        position: Key = ()
        while heap:
            key, request_class, rows, at = heap[0][-1]
            position, version = key if key > position else position, self._running_jobs.version
            if (at := (yield request_class, at)) is None:
                heappop(heap)
            else:
                heapreplace(heap, _heap_item(index.key(request_class, at, self._now), request_class, None, at))
            has_changed = self._running_jobs.version != version
            if rows:
                skipping.pop(rows, None)
                row = rows.after(key)
                if row and rows.profile and rows.count > FEW_ROWS and not has_changed:
                    following, row = row, rows.first_within(row[0], self._ceilings_of(rows.profile))
                    if row is not following:
                        self._note_skip(rows.profile)
                        skipping[rows] = self._basis(rows.profile)
                if row:
                    heappush(heap, _heap_item(row[0], row[2], rows, 0))
            if skipping and has_changed:
                heap = self._undo_skips(heap, skipping, position)

    def _undo_skips(self, heap: list[Key], skipping: dict[SortedRows, tuple[int, ...]], position: Key) -> list[Key]:
        """Take the profiles that were skipped on an outdated basis back to `position`."""
        outdated = [rows for rows, basis in skipping.items() if basis != self._basis(rows.profile)]
        if outdated:
            for rows in outdated:
                del skipping[rows]
            undone = set(outdated)
            heap = [item for item in heap if item[-1][2] not in undone]
            heap += [_heap_item(row[0], row[2], rows, 0) for rows in outdated if (row := rows.after(position))]
            heapify(heap)
        return heap

    def _note_skip(self, profile: Profile) -> None:
        result, reservations = self._result, self._backfill.reservations
        result.skipped_reserved |= bool(reservations.held or reservations.resources.by_cap)
        if profile.volatile and result.volatile_at is None:
            result.volatile_at = self._running_jobs.version

    def _basis(self, profile: Profile | None) -> tuple[int, ...]:
        """The values whose change could make a skipped class worth trying. Other changes only lower the ceilings."""
        assert profile
        running_jobs, free = self._running_jobs, self._ledgers.live.free[POOLS]
        if not profile.caps:
            return (running_jobs.gain_count,)
        return (running_jobs.gain_count, self._may_reserve_lent_caps(), *[free[pool] for pool in profile.pools])

    def _may_reserve_lent_caps(self) -> bool:
        """Whether some job may get a reservation although it lacks a cap: see `BackfillReservations.is_overtaken`."""
        by_key, overtaken = self._running_jobs.by_key, self._running_jobs.overtaken.values()
        return bool(self._backfill.reservations_left) and any(
            key in by_key for job in overtaken for key in reversed(job.overtakers)
        )

    def _ceilings_of(self, profile: Profile) -> Ceilings:
        """The profile's current ceilings. A class must be tried if its needs are within any of them."""
        backfill, reservations = self._backfill, self._backfill.reservations
        backfill.reserve_for_blocked()
        state = (
            self._running_jobs.version,
            backfill.reservations_left,
            backfill.deferred_left,
            len(reservations.held),
            len(reservations.resources.by_cap),
        )
        if state != self._ceilings_state:
            self._ceilings, self._ceilings_state = {}, state
        if profile not in self._ceilings:
            self._ceilings[profile] = self._find_ceilings(profile)
        return self._ceilings[profile]

    def _find_ceilings(self, profile: Profile) -> Ceilings:
        ledgers = self._ledgers
        profile.follow_hosts(ledgers, self._state.compiler)
        if profile.preempts and self._claims.by_job:  # a claim is held only if the session considers its job
            return [profile.ceiling(ledgers, ledgers.drained, ledgers.drained)]
        freed = most_that_preemption_frees(self._state) if profile.preempts else None
        return self._to_start_or_reserve(profile) + ([profile.ceiling(ledgers, freed, freed)] if freed else [])

    def _to_start_or_reserve(self, profile: Profile) -> Ceilings:
        ledgers, backfill = self._ledgers, self._backfill
        if not (backfill.reservations_left or (profile.pools and not backfill.greedy)):
            return self._to_start(profile)
        drained = profile.ceiling(ledgers, ledgers.drained, ledgers.drained)
        free, reserved = ledgers.live.free[POOLS], backfill.reservations.resources.by_cap
        # A job that lacks what is already reserved for an earlier one gets no reservation.
        for pool in () if self._may_reserve_lent_caps() else profile.pools:
            if (POOLS, pool) in reserved:
                drained[profile.place_of(pool)] = free[pool]
        if backfill.reservations_left:
            if self._state.calendar.is_in_use and not backfill.deferred_left:
                return self._around_advance_reservations([drained], profile, ledgers.drained)
            return [drained]
        ceilings = self._to_start(profile)
        for pool in profile.pools:
            if (POOLS, pool) not in reserved:  # the first job that needs more than is free reserves it
                ceilings.append(drained.copy())
                ceilings[-1][profile.negated_place_of(pool)] = -free[pool] - 1
        return ceilings

    def _to_start(self, profile: Profile) -> Ceilings:
        """The ceilings for starting now, one for each range of run times: a longer job meets more reservations."""
        ledgers, reservations = self._ledgers, self._backfill.reservations
        moments = {held.moment for held in reservations.held if held.moment > -math.inf}
        moments.update(reservation.moment for reservation in reservations.resources.against(profile.caps, math.inf))
        ceilings = []
        for end in (*moments, math.inf):
            ceilings.append(
                profile.ceiling(ledgers, reservations.view(end, profile.caps) or ledgers.live, ledgers.live)
            )
            ceilings[-1][0] = end - self._now + 1  # the second covers rounding
        if self._state.calendar.is_in_use:
            return self._around_advance_reservations(ceilings, profile, ledgers.live)
        return ceilings

    def _around_advance_reservations(self, ceilings: Ceilings, profile: Profile, ledger: Ledger) -> Ceilings:
        """Lower ceilings to what the calendar leaves of a ledger, for a few ranges of run times."""
        calendar, ledgers, now = self._state.calendar, self._ledgers, self._now
        moments = [] if profile.unknown_length else calendar.chief_moments(now, _RUN_TIME_RANGES)
        ends = [math.nextafter(moment, math.inf) for moment in (now, *moments)]  # the earliest of each range
        if profile.unknown_length:
            ends = [now + self._state.config.assumed_run_time]
        lowered: Ceilings = []
        for end, last in zip(ends, (*moments, math.inf), strict=True):
            slots = calendar.ceiling("", now, end, -math.inf if ledger is ledgers.live else EVERY_JOB)
            most = profile.ceiling(ledgers, calendar.without_hosts_ending(ledger.with_slots_up_to(slots), end), ledger)
            most[0] = last - now + 1
            lowered += [list(map(min, ceiling, most)) for ceiling in ceilings]
        return lowered

    def cause(self, request_class: RequestClass) -> str:
        """The cause of waiting of a class that was skipped, as of the session's end."""
        profile, needs = request_class.bounds or (None, ())
        if profile is None:
            return Code.SLOTS
        profile.follow_hosts(self._ledgers, self._state.compiler)
        if profile.hosts is not None and not profile.hosts.any():
            return Code.SELECT
        if profile not in self._final_ceilings:
            self._final_ceilings[profile] = profile.ceiling(self._ledgers, self._ledgers.live, self._ledgers.live)
        for dimension, need, most in zip(
            profile.dimensions, needs[1:], self._final_ceilings[profile][1:], strict=False
        ):
            if need > most:
                return dimension.cause
        calendar, compiled = self._state.calendar, request_class.compiled
        if calendar.is_in_use and request_class.compiled_in != self._state.host_state_version:
            compiled = self._state.compiler.compile(request_class.request)
        if calendar.is_in_use and compiled and calendar.stops(compiled, request_class.request, self._now):
            return calendar.cause(request_class.request, self._now)
        return Code.RESERVED if self._result.skipped_reserved else Code.SLOTS


def _heap_item(key: Key, request_class: RequestClass, rows: SortedRows | None, at: int) -> Key:
    """A job's key, followed by what the walk needs of the job. Flat tuples compare twice as fast as nested ones."""
    return key + ((key, request_class, rows, at),)  # noqa: RUF005 - unpacking is slower
