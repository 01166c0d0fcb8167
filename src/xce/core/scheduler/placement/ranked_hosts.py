"""Finds the best hosts of a set, without a pass over all hosts for each job of a busy session."""

from bisect import insort
from weakref import WeakValueDictionary

import numpy as np

from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.resources.hosts import Floats, Mask
from xce.resreq.tree import OrderKey

SHORTLIST = 512  # hosts; a cluster with no more hosts needs none
SEARCHES_BEFORE_SHORTLIST = 16  # making one costs about as much as this many passes
SAMPLED = 16  # one host in so many

_Rank = tuple[float, int]  # a host's score and its negated id: the greatest is the best


class RankedHosts:
    """A set of hosts in rank order. `penalty` excludes the others.

    While default scores only fall, as they do when jobs start, it keeps a shortlist: every host that ranks at least as
    well as `_last`, each under the best rank that it may still have. A rise in any score discards the shortlist.
    """

    __slots__ = ("__weakref__", "_avoided", "_last", "_order", "_penalty", "_ranking", "_rises", "_searches", "_short")

    def __init__(
        self, ranking: Ranking, penalty: Floats | None, order: tuple[OrderKey, ...] = (), avoided: Mask | None = None
    ) -> None:
        self._ranking, self._penalty, self._order, self._avoided = ranking, penalty, order, avoided
        self._short: list[_Rank] = []  # rising
        self._last: _Rank = (0.0, 0)
        self._rises, self._searches = ranking.rises, 0  # the passes that were made since that many rises

    def at(self, place: int) -> int | None:
        """The host at this rank, from 0, or None if only `best_of` can tell. Ask for the ranks in turn."""
        ranking, short = self._ranking, self._short
        if len(ranking.score_of) == 1 and self._penalty is None:  # a private cluster has nothing to rank
            return None if place else 0
        if ranking.stale:
            ranking.refresh()
        if self._rises != ranking.rises:
            self._rises, self._searches = ranking.rises, 0
            short.clear()
        while place < len(short):
            listed, negated = short[~place]
            score = ranking.score_of[host := -negated]
            if score == listed:
                return host
            del short[~place]
            if (score, negated) >= self._last:
                insort(short, (score, negated))
        return None if place else self._search()

    def best_of(self, able: Mask) -> int | None:
        """The best host of the set that is also in this mask."""
        hosts = able.nonzero()[0]
        if not len(hosts):
            return None
        scores = self._ranking.scores(self._order, self._avoided)[hosts]
        if self._penalty is not None:
            scores += self._penalty[hosts]
        best = scores.argmax()
        return None if scores[best] == -np.inf else int(hosts[best])

    def _search(self) -> int | None:
        scores = self._ranking.scores(self._order, self._avoided)
        if self._penalty is not None:
            scores = scores + self._penalty
        if len(scores) > SHORTLIST and not self._order and self._avoided is None:
            self._searches += 1
            if self._searches > SEARCHES_BEFORE_SHORTLIST:
                self._make_shortlist(scores)
        host = int(scores.argmax())
        return None if self._penalty is not None and self._penalty[host] else host

    def _make_shortlist(self, scores: Floats) -> None:
        """List the hosts above a score that is estimated from a sample, since selecting exactly is slow with ties."""
        least = float(np.sort(scores[::SAMPLED])[-SHORTLIST // SAMPLED])
        hosts = (scores > least if least == -np.inf else scores >= least).nonzero()[0]
        best = hosts[(-scores[hosts]).argsort(kind="stable")[:SHORTLIST]][::-1]
        self._short += zip(scores[best].tolist(), (-best).tolist(), strict=True)
        self._last = self._short[0] if len(hosts) > SHORTLIST else (least, -len(scores))


class RankedHostSets:
    """Gives terms that rank the same hosts by their default scores one `RankedHosts`, for as long as any has it."""

    def __init__(self, ranking: Ranking) -> None:
        self._ranking = ranking
        self._by_penalty: WeakValueDictionary[int, RankedHosts] = WeakValueDictionary()

    def of(self, term: CompiledTerm) -> RankedHosts:
        penalty, order = term.penalty, term.ask.sections.order
        if order or term.avoided is not None:
            return RankedHosts(self._ranking, penalty, order, term.avoided)
        # Equal penalties are one object, which its `RankedHosts` keeps alive.
        return self._by_penalty.setdefault(id(penalty), RankedHosts(self._ranking, penalty))
