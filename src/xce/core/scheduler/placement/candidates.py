"""Candidate hosts for one requirement term, filtered and ranked lazily."""

from __future__ import annotations

import numpy as np

from xce.core.scheduler.placement.allocators import Ask
from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.resources.hosts import Counts, Floats, Mask
from xce.core.scheduler.resources.ledger import POOLS, Ledger

_FEW = 6  # this many of the best hosts are found one by one; sorting pays only beyond
_EXCLUDED = -np.inf


class CandidateHosts:
    """The hosts that one term may use, in rank order. Allocators see it as an `Offer`."""

    __slots__ = (
        "_best",
        "_lists",
        "_rooms",
        "filter_ledger",
        "is_first_host",
        "ledger",
        "max_hosts",
        "max_tasks",
        "min_tasks",
        "scope",
        "scores",
        "term",
    )  # fmt: skip

    def __init__(
        self,
        term: CompiledTerm,
        ledger: Ledger,
        filter_ledger: Ledger,
        scores: Floats,
        min_tasks: int,
        max_tasks: int,
        scope: Mask | None = None,
        is_first_host: bool = False,
    ) -> None:
        self.term, self.ledger, self.filter_ledger, self.scores, self.scope, self.is_first_host = (
            term,
            ledger,
            filter_ledger,
            scores,
            scope,
            is_first_host,
        )
        self.min_tasks, self.max_tasks, self.max_hosts = min_tasks, max_tasks, max_tasks
        self._rooms: Counts | None = None
        self._best: dict[int, int | None] = {}
        self._lists: dict[int, tuple[list[int], Floats | None]] = {}

    def within(self, hosts: Mask, tasks: int | None = None) -> CandidateHosts:
        """The same candidates narrowed to some hosts, and perhaps to an exact number of tasks."""
        scope = hosts if self.scope is None else hosts & self.scope
        least, most = (self.min_tasks, self.max_tasks) if tasks is None else (tasks, tasks)
        narrow = CandidateHosts(self.term, self.ledger, self.filter_ledger, self.scores, least, most, scope)
        narrow.max_hosts = self.max_hosts
        narrow._rooms = self.rooms * hosts
        return narrow

    def for_first_host(self) -> CandidateHosts:
        return CandidateHosts(
            self.term, self.ledger, self.filter_ledger, self.scores, self.min_tasks, self.max_tasks, self.scope, True
        )

    def fit_to_pools(self) -> None:
        """Narrow the ranges to what cluster-wide amounts allow, so that no plan exceeds them."""
        free = self.ledger.free[POOLS]
        for need in self.term.pools:
            rate = need.rate
            self.max_tasks = min(self.max_tasks, rate.room(free[need.pool], is_first_host=True))
            if rate.per_host:
                self.max_hosts = min(self.max_hosts, (free[need.pool] - rate.total(self.min_tasks, 0)) // rate.per_host)
        for limit in self.term.summed:
            assert limit.quota.hosts is not None
            inside = np.sort(self.rooms[limit.quota.hosts])[::-1]
            left = max(0, free[limit.quota.pool])
            if limit.rate.per_host:
                inside = inside[: left // limit.rate.per_host]
            outside = int(self.rooms[~limit.quota.hosts].sum())
            self.max_tasks = min(
                self.max_tasks, outside + min(int(inside.sum()), limit.rate.room(left, is_first_host=False))
            )

    @property
    def ask(self) -> Ask:
        return self.term.ask

    @property
    def tile(self) -> int | None:
        span, tiles = self.term.ask.sections.span, self.term.tiles
        if tiles is not None:
            return int(tiles[self.rooms.argmax()])  # the hosts of one scope agree on it
        return span.size if span and span.kind == "ptile" else None

    @property
    def rooms(self) -> Counts:
        if self._rooms is None:
            self._rooms = self.term.rooms(self.ledger, self.filter_ledger, self.is_first_host)
            if self.scope is not None:
                self._rooms *= self.scope
        return self._rooms

    def has_host_for(self, tasks: int) -> bool:
        return self.best(tasks) is not None

    def hosts_with(self, tasks: int) -> int:
        return int(np.count_nonzero(self.rooms >= tasks))

    def capacities(self) -> list[int]:
        rooms = self.rooms
        capacities: list[int] = np.sort(rooms[rooms > 0])[::-1][: min(self.max_hosts, self.max_tasks)].tolist()
        return capacities

    def best(self, tasks: int) -> int | None:
        """The best host with room for a bucket."""
        if tasks in self._best:
            return self._best[tasks]
        if self._rooms is None and self.scope is None:
            # The best of the hosts that could ever serve usually can now, and then no other is checked.
            penalty = self.term.penalty
            guess = int((self.scores if penalty is None else self.scores + penalty).argmax())
            if self.term.room(self.ledger, self.filter_ledger, guess, self.is_first_host) >= tasks:
                self._best[tasks] = guess
                return guess
        hosts = np.flatnonzero(self.rooms >= tasks)
        found = self._best[tasks] = int(hosts[self.scores[hosts].argmax()]) if len(hosts) else None
        return found

    def nth(self, tasks: int, place: int) -> int | None:
        """The host at this rank, from 0, among those with room for a bucket."""
        if place == 0:
            return self.best(tasks)
        if tasks not in self._lists:
            self._lists[tasks] = ([], np.where(self.rooms >= tasks, self.scores, _EXCLUDED))
        ranked, unranked = self._lists[tasks]
        while place >= len(ranked) and unranked is not None:
            if len(ranked) < _FEW and unranked[host := int(unranked.argmax())] > _EXCLUDED:
                ranked.append(host)
                unranked[host] = _EXCLUDED
            else:
                rest = np.flatnonzero(unranked > _EXCLUDED)
                ranked += rest[np.argsort(-unranked[rest], kind="stable")].tolist()
                self._lists[tasks] = ranked, unranked = ranked, None
        return ranked[place] if place < len(ranked) else None
