"""Accounts for the shared resources that follow a licence server.

A job is charged the greater of what it has reserved and what it has checked out. All else that the server counts is
charged to others. When a job ends, its tokens stay charged until a later poll shows whether they have come back.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from xce.config.schema import Flexlm
from xce.core.scheduler.resources.checkouts import Claim, JobsByHost, KnownCheckout, Pairing, names_of, short_name
from xce.core.scheduler.resources.ledger import POOLS
from xce.core.scheduler.state import SchedulerState
from xce.core.timers import Timers
from xce.model.job import Job, LicenceUse
from xce.model.licences import UNCOUNTED, FeatureUse, LicenceStatus, OtherHolder
from xce.model.orders import AttemptId
from xce.resreq import amount_at
from xce.resreq.names import FIXED_POINT
from xce.util.text import one_line

_NO_POLL_YET = "its licence server has not been polled yet"
_POLL_IS_LATE = "the next poll of its licence server is overdue"
_NO_TOTAL = "it has no limit in this simulation; give its total with the key shared"
_GRACE = 5  # seconds for a poll's result to arrive after its time limit
_SIMULATED_RETURN = 1  # seconds until ended jobs' tokens come back in a what-if run


class _EndedJob(NamedTuple):
    job: Job  # a copy, since a requeue clears the record's run
    time: float
    amount: int


@dataclass
class _Licence:
    """One licence resource's state."""

    flexlm: Flexlm
    problem: str = _NO_POLL_YET
    use: FeatureUse | None = None  # of the latest successful poll
    polled: float | None = None
    has_age_timer: bool = False
    known: dict[str, KnownCheckout] = field(default_factory=dict)
    by_host: dict[tuple[str, str], list[KnownCheckout]] = field(default_factory=dict)  # by user and short name
    unpaired: list[KnownCheckout] = field(default_factory=list)
    paired: dict[AttemptId, Claim] = field(default_factory=dict)
    others: int = 0  # tokens in use that are paired with no job
    queued: int = 0  # tokens that others are queued for, and so get before any job
    ended: dict[AttemptId, _EndedJob] = field(default_factory=dict)  # since the latest poll began
    returning: int = 0  # the sum of their amounts
    lingering: dict[AttemptId, _EndedJob] = field(default_factory=dict)  # ended earlier, within the linger time


class Licences:
    """Applies polls to the ledgers. Without polling, as in a simulation, a licence is an ordinary shared resource."""

    def __init__(self, timers: Timers, is_polled: bool, on_change: Callable[[], None]) -> None:
        self._timers, self._is_polled, self._on_change = timers, is_polled, on_change
        self._is_what_if = False
        self.by_name: dict[str, _Licence] = {}

    def install(self, state: SchedulerState) -> None:
        """Follow a new configuration, before the running jobs are entered again."""
        self._state, earlier = state, self.by_name
        self.by_name = {}
        for name, flexlm in state.config.licences().items():
            if not self._is_polled:
                total = round((state.config.resources[name].shared or UNCOUNTED) * FIXED_POINT)
                state.running_jobs.set_pool(state.ledgers.pools[name], total, 0, 0)
                continue
            licence = earlier.get(name)
            if licence is None or licence.flexlm.feature != flexlm.feature:
                licence = _Licence(flexlm)
            elif licence.flexlm.command != flexlm.command:
                licence.problem = _NO_POLL_YET
            licence.flexlm, self.by_name[name] = flexlm, licence
            for attempt, claim in licence.paired.items():
                if attempt not in licence.ended:
                    state.running_jobs.checked_out[attempt[:2]][state.ledgers.pools[name]] = _amount(claim)
            self._charge(name)

    def _charge(self, name: str) -> None:
        """Update the ledgers. While the numbers are not current, every token counts as held by others."""
        licence, ledgers = self.by_name[name], self._state.ledgers
        total = (licence.use.issued if licence.use else UNCOUNTED) * FIXED_POINT
        if licence.problem:
            ledgers.licence_problems[name] = licence.problem
            self._state.running_jobs.set_pool(ledgers.pools[name], total, total, 0)
        else:
            ledgers.licence_problems.pop(name, None)
            outside = (licence.others + licence.queued) * FIXED_POINT
            self._state.running_jobs.set_pool(ledgers.pools[name], total, outside, licence.returning)
        self._on_change()

    # Jobs

    def job_started(self, job: Job) -> None:
        """Record the checkouts that its user already had on its hosts, so that they stay others' after a restart."""
        assert job.run
        user, earlier = job.spec.request.user, set[str]()
        for name in self.by_name.keys() & {hold.resource for hold in job.run.allocation.shared}:
            for host in names_of(job, self._state.config.hosts):
                near = self.by_name[name].by_host.get((user, short_name(host)), ())
                earlier.update(known.checkout.id for known in near if not (known.owner and self._running(known.owner)))
        if earlier:
            job.run = replace(job.run, earlier_checkouts=tuple(sorted(earlier)))

    def job_ending(self, job: Job) -> None:
        """Keep a job's tokens charged. Call it before the job's own charges are released."""
        running_jobs, attempt = self._state.running_jobs, AttemptId.of(job)
        running_jobs.checked_out.pop(job.key, None)
        if self._is_what_if:
            return
        charges = running_jobs.by_key[job.key].charges
        for name, licence in self.by_name.items():
            place = POOLS, self._state.ledgers.pools[name]
            amount = sum([charge[2] for charge in charges if charge[:2] == place])
            if amount or (job.run and any(hold.resource == name for hold in job.run.allocation.shared)):
                licence.ended[attempt] = _EndedJob(replace(job), self._timers.now, amount)
                licence.returning += amount
                self._charge(name)

    def _running(self, attempt: AttemptId) -> Job | None:
        running_job = self._state.running_jobs.by_key.get(attempt[:2])
        return running_job.job if running_job and running_job.job.attempt == attempt.attempt else None

    # Polls

    def needs_poll(self, name: str) -> bool:
        licence = self.by_name.get(name)
        return licence is not None and (licence.problem == _NO_POLL_YET or bool(licence.ended and not licence.problem))

    def report(self, name: str, use: FeatureUse | str, began: float) -> list[Job]:
        """Apply a poll's result, or its failure. Returns the jobs whose records have changed."""
        licence, now, changed = self.by_name[name], self._timers.now, []
        if isinstance(use, str):
            licence.problem = use
        else:
            # A job that ended during the poll may or may not have held its tokens when the server answered.
            gone = {attempt: each for attempt, each in licence.ended.items() if not began <= each.time <= now}
            licence.ended = {attempt: each for attempt, each in licence.ended.items() if attempt not in gone}
            licence.problem, licence.use, licence.polled = "", use, now
            before = licence.paired
            self._remember(licence, use, gone)
            self._pair(name, use, self._left_over(licence, gone, began))
            self._charge_jobs(name, before)
            changed = list(self._record_use(name, began))
            if not licence.has_age_timer:
                self._check_age(name, licence)
        licence.returning = sum(each.amount for each in licence.ended.values())
        self._charge(name)
        return changed

    def _remember(self, licence: _Licence, use: FeatureUse, gone: dict[AttemptId, _EndedJob]) -> None:
        earlier, licence.known, licence.by_host = licence.known, {}, {}
        users = {checkout.user for checkout in use.checkouts if checkout.id not in earlier}
        jobs = [each.job for each in (*gone.values(), *licence.ended.values())]
        jobs += [each.job for each in self._state.running_jobs.by_key.values()] if users else []
        index = JobsByHost((job for job in jobs if job.spec.request.user in users), self._state.config.hosts)
        for checkout in use.checkouts:
            if twin := licence.known.get(checkout.id):
                twin.checkout = replace(checkout, tokens=checkout.tokens + twin.checkout.tokens)
                continue
            known = earlier.get(checkout.id) or KnownCheckout(checkout, index.candidates(checkout))
            known.checkout, licence.known[checkout.id] = checkout, known
            licence.by_host.setdefault((checkout.user, short_name(checkout.host)), []).append(known)

    def _left_over(self, licence: _Licence, gone: dict[AttemptId, _EndedJob], began: float) -> set[KnownCheckout]:
        """The checkouts that may linger from ended jobs. In doubt they do: a running job may yet take its own."""
        lingering = [known for known in licence.known.values() if known.checkout.linger and known.candidates]
        longest = max((known.checkout.linger for known in lingering), default=-math.inf)
        licence.lingering = {
            key: each for key, each in (licence.lingering | gone).items() if began < each.time + longest
        }
        ended = licence.lingering | licence.ended
        pairing = Pairing(lambda attempt: ended[attempt].amount if attempt in ended else None)
        claims = pairing.pair(lingering, with_excess=False) if ended else []
        return {known for claim in claims if claim.attempt in licence.lingering for known in claim.checkouts}

    def _pair(self, name: str, use: FeatureUse, left_over: set[KnownCheckout]) -> None:
        licence, now = self.by_name[name], self._timers.now

        def reserved(attempt: AttemptId) -> int | None:
            if job := self._running(attempt):
                return _reserved(job, name, now)
            return licence.ended[attempt].amount if attempt in licence.ended else None

        claims = Pairing(reserved).pair([known for known in licence.known.values() if known not in left_over])
        licence.paired = {claim.attempt: claim for claim in claims}
        paired = {known for claim in claims for known in claim.checkouts}
        licence.unpaired = [known for known in licence.known.values() if known not in paired]
        licence.others = max(0, use.in_use - sum(k.checkout.tokens for k in paired if not k.checkout.is_queued))
        licence.queued = sum(known.checkout.tokens for known in licence.unpaired if known.checkout.is_queued)

    def _charge_jobs(self, name: str, before: dict[AttemptId, Claim]) -> None:
        licence, running_jobs, now = self.by_name[name], self._state.running_jobs, self._timers.now
        pool = self._state.ledgers.pools[name]
        for attempt in licence.paired | before:
            amount = _amount(licence.paired[attempt]) if attempt in licence.paired else 0
            if ended := licence.ended.get(attempt):
                licence.ended[attempt] = ended._replace(amount=max(ended.amount, amount))
            elif job := self._running(attempt):
                checked_out = running_jobs.checked_out[job.key]
                earlier, checked_out[pool] = checked_out.get(pool, 0), amount
                if amount != earlier and max(amount, earlier) > _reserved(job, name, now):
                    running_jobs.update(job, now)

    def _record_use(self, name: str, began: float) -> Iterator[Job]:
        """Record the most that each job was seen to hold. A job counts as seen with none only after one interval."""
        licence = self.by_name[name]
        for running_job in self._state.running_jobs.holders.get((POOLS, self._state.ledgers.pools[name]), ()):
            job = running_job.job
            assert job.run
            if job.chunk or not any(hold.resource == name for hold in job.run.allocation.shared):
                continue
            claim = licence.paired.get(AttemptId.of(job))
            held = _amount(claim, with_queued=False) if claim else 0
            most = next((use.most for use in job.run.licences if use.resource == name), None)
            if held > (most or 0) or (most is None and began - job.run.started >= licence.flexlm.interval):
                others = [use for use in job.run.licences if use.resource != name]
                job.run = replace(job.run, licences=(*others, LicenceUse(name, held)))
                yield job

    def _check_age(self, name: str, licence: _Licence) -> None:
        """Stop using numbers that no poll has renewed in time, or else set a timer for when that will be."""
        licence.has_age_timer = False
        if self.by_name.get(name) is not licence or licence.polled is None or licence.problem or self._is_what_if:
            return
        stale_at = licence.polled + licence.flexlm.interval + licence.flexlm.time_limit + _GRACE
        if self._timers.now < stale_at:
            licence.has_age_timer = True
            self._timers.at(stale_at, partial(self._check_age, name, licence))
        else:
            licence.problem = _POLL_IS_LATE
            self._charge(name)

    def start_what_if(self) -> None:
        """Assume from here on that others keep their tokens, and that a job's come back when it ends."""
        self._is_what_if = True
        for name in self.by_name:
            self._timers.at(self._timers.now + _SIMULATED_RETURN, partial(self._return_tokens, name))

    def _return_tokens(self, name: str) -> None:
        self.by_name[name].ended, self.by_name[name].returning = {}, 0
        self._charge(name)

    # Status

    def status(self, name: str) -> LicenceStatus:
        ledgers, running_jobs, licence = self._state.ledgers, self._state.running_jobs, self.by_name.get(name)
        pool = ledgers.pools[name]
        total, usable, free = (ledger.free[POOLS][pool] for ledger in (ledgers.idle, ledgers.drained, ledgers.live))
        by_jobs, free = usable - free - running_jobs.returning.get(pool, 0), max(0, free)
        if licence is None:  # simulated jobs check out all that they reserve
            feature, issued = self._state.config.licences()[name].feature, total // FIXED_POINT
            amounts = by_jobs / FIXED_POINT, 0, 0, free / FIXED_POINT
            return LicenceStatus(name, feature, (), issued, *amounts, None, warning=_NO_TOTAL * (issued == UNCOUNTED))
        use, in_use = licence.use, sum(_amount(claim, with_queued=False) for claim in licence.paired.values())
        return LicenceStatus(
            resource=name,
            feature=licence.flexlm.feature,
            servers=use.servers if use else (),
            issued=use.issued if use else None,
            in_use=in_use / FIXED_POINT,
            reserved=max(0, by_jobs + licence.returning - in_use) / FIXED_POINT,
            others=licence.others,
            free=free / FIXED_POINT,
            polled=licence.polled,
            problem=licence.problem,
            warning=use.warning if use else "",
        )

    def other_holders(self, name: str) -> list[OtherHolder]:
        """Who holds the tokens that no running job accounts for, largest first. Empty while that is not known."""
        licence = self.by_name.get(name)
        if licence is None or licence.use is None or licence.problem:
            return []
        tokens: Counter[tuple[str, str, str]] = Counter()
        unlisted = licence.others
        for known in licence.unpaired:
            checkout = known.checkout
            text = f"left over from job {_label(known.owner)}" if known.owner else "outside XCE"
            text = "queued at the licence server" if checkout.is_queued else text
            tokens[one_line(checkout.user), one_line(checkout.host), text] += checkout.tokens
            unlisted -= 0 if checkout.is_queued else checkout.tokens
        for whom, count in licence.use.reservations:
            tokens["", "", f"reserved by the licence server for {whom}"] += count
            unlisted -= count
        if unlisted > 0:
            tokens["", "", "in use, but not listed by the licence server"] = unlisted
        holders = [OtherHolder(name, user, host, count, text) for (user, host, text), count in tokens.items()]
        for attempt, (job, _, amount) in licence.ended.items():
            assert job.run
            text = f"job {_label(attempt)} has ended, and the next poll will show if they are back"
            host = job.run.allocation.buckets[0].host
            holders += [OtherHolder(name, job.spec.request.user, host, amount / FIXED_POINT, text)] * bool(amount)
        return sorted(holders, key=lambda holder: -holder.tokens)


def _amount(claim: Claim, *, with_queued: bool = True) -> int:
    return sum([known.amount for known in claim.checkouts if with_queued or not known.checkout.is_queued])


def _reserved(job: Job, name: str, now: float) -> int:
    """What a job's `rusage` reserves at present."""
    assert job.run
    holds, elapsed = job.run.allocation.shared, now - job.run.started
    return sum([amount_at(h.phases, elapsed) if h.phases else h.amount for h in holds if h.resource == name])


def _label(attempt: AttemptId) -> str:
    return f"{attempt.job}[{attempt.element}]" if attempt.element else str(attempt.job)
