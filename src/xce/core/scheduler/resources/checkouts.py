"""Pairs a licence server's checkouts with the jobs that may have made them.

The server names only a user and a host, so several jobs may qualify. Each checkout goes whole to one job, and as many
as possible go within what their jobs reserved.
"""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct

from xce.config.schema import Host
from xce.model.job import Job
from xce.model.licences import Checkout
from xce.model.orders import AttemptId
from xce.resreq.names import FIXED_POINT

_LONGEST_CHAIN = 100  # of checkouts that are moved to make room for one


class KnownCheckout(Struct, eq=False, gc=False):
    """A checkout, with what is remembered of it from one poll to the next."""

    checkout: Checkout
    candidates: tuple[AttemptId, ...]  # its user's jobs on its host when it was first seen; no later job made it
    owner: AttemptId | None = None  # it stays after the job's end, until another job is paired

    @property
    def amount(self) -> int:
        return self.checkout.tokens * FIXED_POINT


class Claim(Struct, eq=False, gc=False):
    """One job's part in a pairing."""

    attempt: AttemptId
    room: int  # what it has reserved, less what is paired with it
    checkouts: list[KnownCheckout] = []

    def add(self, known: KnownCheckout) -> None:
        self.room -= known.amount
        self.checkouts.append(known)

    def remove(self, known: KnownCheckout) -> None:
        self.room += known.amount
        self.checkouts.remove(known)


def short_name(host: str) -> str:
    """A host's name in lower case, without its domain. An IP address stays whole."""
    return host if host[-1:].isdigit() and host.count(".") == 3 else host.partition(".")[0].lower()


def names_of(job: Job, hosts: Mapping[str, Host]) -> set[str]:
    """The names under which a job's programs may appear at a licence server."""
    assert job.run
    names = {bucket.host for bucket in job.run.allocation.buckets}
    return names | {hosts[name].hostname for name in names if name in hosts and hosts[name].hostname}


class JobsByHost:
    """Finds the jobs of a user on a host."""

    def __init__(self, jobs: Iterable[Job], hosts: Mapping[str, Host]) -> None:
        self._jobs: dict[tuple[str, str], list[tuple[AttemptId, str]]] = {}
        self._found: dict[tuple[str, str], tuple[AttemptId, ...]] = {}
        self._ruled_out: dict[str, set[AttemptId]] = {}
        for job in jobs:
            assert job.run
            attempt = AttemptId.of(job)
            for name in names_of(job, hosts):
                self._jobs.setdefault((job.spec.request.user, short_name(name)), []).append((attempt, name.lower()))
            for earlier in job.run.earlier_checkouts:
                self._ruled_out.setdefault(earlier, set()).add(attempt)

    def candidates(self, checkout: Checkout) -> tuple[AttemptId, ...]:
        """The jobs that may have made a checkout. Two full host names must be equal; a short one matches any domain."""
        key = user, host = checkout.user, checkout.host.lower()
        if key not in self._found:
            near = self._jobs.get((user, short_name(host)), ())
            alike = (attempt for attempt, name in near if name == host or "." not in name or "." not in host)
            self._found[key] = tuple(dict.fromkeys(alike))
        if later := self._ruled_out.get(checkout.id):
            return tuple(attempt for attempt in self._found[key] if attempt not in later)
        return self._found[key]


class Pairing:
    """One poll's pairing. `reserved` gives what a job has reserved, or None if it can own no checkout."""

    def __init__(self, reserved: Callable[[AttemptId], int | None]) -> None:
        self._reserved = reserved
        self._claims: dict[AttemptId, Claim | None] = {}
        self._by_candidates: dict[int, list[Claim]] = {}  # many checkouts share one tuple
        self._full: set[Claim] = set()  # no chain of moves was found that makes room in these

    def pair(self, checkouts: list[KnownCheckout], *, with_excess: bool = True) -> list[Claim]:
        """Set the checkouts' owners, and return the jobs that have any. Earlier pairs are kept where they fit."""
        unpaired = []
        for known in checkouts:
            if known.owner and (claim := self._claim(known.owner)) and claim.room >= known.amount:
                claim.add(known)
            elif known.candidates:
                unpaired.append(known)
        unpaired.sort(key=lambda known: -known.checkout.tokens)
        excess, failed = [], set()
        for known in unpaired:
            kind, tried = (id(known.candidates), known.checkout.tokens), set[Claim]()
            if kind in failed or not self._place(known, tried, _LONGEST_CHAIN):
                failed.add(kind)
                self._full |= tried
                excess.append(known)
        for known in sorted(excess, key=lambda known: known.owner is None) if with_excess else ():
            self._add_excess(known)
        claims = [claim for claim in self._claims.values() if claim and claim.checkouts]
        for claim in claims:
            for known in claim.checkouts:
                known.owner = claim.attempt
        return claims

    def _claim(self, attempt: AttemptId) -> Claim | None:
        if attempt not in self._claims:
            reserved = self._reserved(attempt)
            self._claims[attempt] = None if reserved is None else Claim(attempt, reserved)
        return self._claims[attempt]

    def _candidates(self, known: KnownCheckout) -> list[Claim]:
        claims = self._by_candidates.get(id(known.candidates))
        if claims is None:
            claims = self._by_candidates[id(known.candidates)] = list(filter(None, map(self._claim, known.candidates)))
        return claims

    def _place(self, known: KnownCheckout, tried: set[Claim], moves: int) -> bool:
        """Pair a checkout within a job's reservation, if need be by moving another checkout to another job."""
        amount, claims, best = known.amount, self._candidates(known), None
        for claim in claims:
            if claim.room >= amount and (best is None or claim.room < best.room):
                best = claim
                if claim.room == amount:
                    break
        if best:
            best.add(known)
            return True
        for claim in claims if moves else ():
            if claim in tried or claim in self._full:
                continue
            tried.add(claim)
            for other in list(claim.checkouts):
                is_alike = other.candidates is known.candidates and other.amount == amount
                if not is_alike and claim.room + other.amount >= amount:
                    claim.remove(other)
                    claim.add(known)
                    if self._place(other, tried, moves - 1):
                        return True
                    claim.remove(known)
                    claim.add(other)
        return False

    def _add_excess(self, known: KnownCheckout) -> None:
        """Pair a checkout that no reservation covers, unless it is left over from a job that has ended."""
        claims = self._candidates(known)
        last = self._claim(known.owner) if known.owner else None
        if claims and (last or not known.owner):
            best = max(claims, key=lambda claim: (max(claim.room, 0), claim is last, -len(claim.checkouts)))
            best.add(known)
