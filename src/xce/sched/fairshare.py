"""Past use, and the picker that serves whoever is furthest behind their share: by project, then group, then user."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from heapq import heapify, heappop, heapreplace

from msgspec import Struct

from xce.model.changes import PastUse
from xce.model.config import Config
from xce.model.spec import Request
from xce.sched.lines import Line
from xce.sched.pickers import merge

Path = tuple[str, ...]  # project, group and user, or the start of that

# A running slot counts as this many slot-seconds at once, so that equals take turns within one session.
ADVANCE = 600.0


@dataclass(slots=True, eq=False)
class Account:
    path: tuple[str, str, str]
    time: float
    used: float = 0.0  # decayed slot-seconds, as of `time`
    running: int = 0


class Share(Struct, frozen=True):
    """One node of the tree. Fractions are among its siblings."""

    path: Path
    shares: float
    entitled: float
    got: float
    used: float  # decayed slot-seconds
    running: int
    pending: int
    standing: float  # use for each share; the lowest among siblings goes first


class FairShare:
    def __init__(self, config: Config, past: Iterable[PastUse] = ()) -> None:
        accounts = (Account((use.project, use.group, use.user), use.time, use.amount) for use in past)
        self._accounts = {account.path: account for account in accounts}
        self._changed: dict[Account, None] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config, self._rate = config, math.log(2) / config.half_life
        self._first_group = {user: name for name, group in reversed(config.groups.items()) for user in group.members}
        self.account = lru_cache(maxsize=4096)(self._account)

    def path(self, request: Request) -> tuple[str, str, str]:
        return (request.project, request.group or self._first_group.get(request.user, ""), request.user)

    def _account(self, request: Request) -> Account:
        path = self.path(request)
        return self._accounts.get(path) or self._accounts.setdefault(path, Account(path, 0.0))

    def run(self, account: Account, slots: int, now: float | None) -> None:
        """Slots start or, if negative, stop. `now` is None for those that were running when the use was stored."""
        if now is not None:
            if now != account.time:
                account.used, account.time = self._used(account, now), now
            self._changed[account] = None
        account.running += slots

    def drain(self) -> list[PastUse]:
        changed, self._changed = self._changed, {}
        return [PastUse(*account.path, account.used, account.time) for account in changed]

    def everything(self) -> list[PastUse]:
        return [PastUse(*path, account.used, account.time) for path, account in self._accounts.items()]

    def _used(self, account: Account, now: float) -> float:
        if now <= account.time:
            return account.used
        lost = -math.expm1(self._rate * (account.time - now))
        return account.used * (1 - lost) + account.running * lost / self._rate

    def _shares(self, path: Path) -> float:
        config, name = self._config, path[-1]
        if len(path) == 3:
            return config.user_shares.get(name, 1.0)
        holder = config.projects.get(name) if len(path) == 1 else config.groups.get(name)
        return holder.shares if holder else 1.0

    def _totals(self, now: float) -> dict[Path, float]:
        totals: dict[Path, float] = {}
        for path, account in self._accounts.items():
            use = self._used(account, now) + account.running * ADVANCE
            for node in (path[:1], path[:2], path):
                totals[node] = totals.get(node, 0.0) + use
        return totals

    def _standing(self, path: Path, totals: dict[Path, float]) -> float:
        shares = self._shares(path)
        return totals.get(path, 0.0) / shares if shares > 0 else math.inf

    def order(self, lines: list[Line], now: float) -> Iterator[Line]:
        return self._serve((), lines, self._totals(now))

    def describe(self, line: Line, now: float) -> str:
        path, totals = self.path(line.request), self._totals(now)
        levels = zip(("project", "group", "user"), (path[:1], path[:2], path), strict=True)
        parts = [f"{level} {node[-1]} {self._standing(node, totals) / 3600:.2f}" for level, node in levels if node[-1]]
        return "slot-hours used for each share, least first: " + ", ".join(parts)

    def _serve(self, node: Path, lines: list[Line], totals: dict[Path, float]) -> Iterator[Line]:
        if len(node) == 3:
            yield from merge(lines, Line.current_order)
            return
        children: dict[Path, list[Line]] = {}
        for line in lines:
            children.setdefault(self.path(line.request)[: len(node) + 1], []).append(line)
        turns = [
            (self._standing(child, totals), arrival, child, self._serve(child, its_lines, totals))
            for arrival, (child, its_lines) in enumerate(children.items())
        ]
        heapify(turns)
        while turns:
            standing, arrival, child, offers = turns[0]
            if (current := self._standing(child, totals)) != standing:
                heapreplace(turns, (current, arrival, child, offers))
            elif (offered := next(offers, None)) is None:
                heappop(turns)
            else:
                running = self._running(offered)
                yield offered
                totals[child] = totals.get(child, 0.0) + (self._running(offered) - running) * ADVANCE

    def _running(self, line: Line) -> int:
        account = self._accounts.get(self.path(line.request))
        return account.running if account else 0

    def tree(self, lines: Iterable[Line], now: float) -> list[Share]:
        """Every node, parents before children, and siblings in the order in which they would be served."""
        totals = self._totals(now)
        figures: dict[Path, list[float]] = {}  # used, running, pending
        rows = [(path, (self._used(a, now), a.running, 0)) for path, a in self._accounts.items()]
        rows += [(self.path(line.request), (0, 0, sum(entry[3].count for entry in line.entries))) for line in lines]
        for path, values in rows:
            for node in (path[:1], path[:2], path):
                figures[node] = [sum(pair) for pair in zip(figures.get(node, (0, 0, 0)), values, strict=True)]
        families: dict[Path, list[Path]] = {}
        for child in figures:
            families.setdefault(child[:-1], []).append(child)

        def below(parent: Path) -> Iterator[Share]:
            family = families.get(parent, [])
            shares, used = sum(map(self._shares, family)) or 1, sum(figures[node][0] for node in family) or 1
            for node in sorted(family, key=lambda node: (self._standing(node, totals), node)):
                own, (use, running, pending) = self._shares(node), figures[node]
                standing = self._standing(node, totals)
                yield Share(node, own, own / shares, use / used, use, int(running), int(pending), standing)
                yield from below(node)

        return list(below(()))
