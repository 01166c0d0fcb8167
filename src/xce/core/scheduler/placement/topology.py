"""The `same` and `cu` sections: narrows the candidates to hosts that one placement may combine."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from xce.core.scheduler.placement.candidates import CandidateHosts
from xce.core.scheduler.request.compiled import HostTasks
from xce.core.scheduler.resources.hosts import Counts, Mask
from xce.core.scheduler.resources.ledger import SLOTS, Ledger
from xce.resreq.tree import ComputeUnit


def alike(candidates: CandidateHosts, groups: Counts) -> Iterator[Mask]:
    """Each group of hosts that has room for the term's tasks, in the order of their best hosts."""
    enough = np.bincount(groups, candidates.rooms) >= candidates.min_tasks
    hosts = np.flatnonzero(enough[groups] & (candidates.rooms > 0))
    ranked = hosts[np.argsort(-candidates.scores[hosts], kind="stable")]
    for group in dict.fromkeys(groups[ranked].tolist()):
        yield groups == group


class ComputeUnits:
    """The ways to divide a term's tasks among compute units.

    Tasks are counted in portions, since a ptile or a block cannot be split between two units.
    """

    def __init__(self, candidates: CandidateHosts, units: Counts, spec: ComputeUnit, idle: Ledger) -> None:
        self._candidates, self._units, self._spec = candidates, units, spec
        span, rooms = candidates.ask.sections.span, candidates.rooms
        self.usable: Mask = rooms > 0
        if spec.exclusive:
            in_use = np.bincount(units, candidates.filter_ledger.vector(SLOTS) < idle.vector(SLOTS)) > 0
            self.usable &= ~in_use[units]
            rooms = rooms * self.usable
        self._portion, self._most_units = 1, spec.max_units or len(units)
        self._odd_rooms = np.zeros(units.max() + 1, np.int64)  # each unit's roomiest host that is short of a tile
        if tile := candidates.tile:
            np.maximum.at(self._odd_rooms, units, rooms * (rooms < tile))
            self._portion, rooms = tile, (rooms >= tile).astype(np.int64)
        elif span and span.kind == "block" and span.size:
            self._portion, rooms = span.size, rooms // span.size
        elif span and span.kind == "stripe" and span.size:
            rooms = np.minimum(rooms, span.size)
        elif span and span.kind == "hosts":
            self._most_units = 1
        self._rooms: list[int] = np.bincount(units, rooms).astype(np.int64).tolist()
        self._least = -(-(spec.min_tasks or 1) // self._portion)

    def splits(self) -> Iterator[list[CandidateHosts]]:
        """For each way, the candidates of each unit used. The most tasks come first."""
        candidates = self._candidates
        roomiest = sorted(self._rooms, reverse=True)[: self._most_units]
        most = min(candidates.max_tasks, (sum(roomiest) + 1) * self._portion - 1)
        for tasks in range(most, candidates.min_tasks - 1, -1):
            tried = []
            for order in self._orders(tasks):
                shares = self._share(order, tasks)
                if shares and shares not in tried:
                    tried.append(shares)
                    yield [candidates.within(self._units == unit, count) for unit, count in shares.items()]

    def allow(self, host_tasks: HostTasks) -> bool:
        """Whether an assignment that was made without regard to units satisfies the `cu` section."""
        shares = Counter[int]()
        for host, tasks in host_tasks:
            shares[self._units[host]] += tasks
        if len(shares) > self._most_units:
            return False
        if self._spec.balance:
            portions = [share // self._portion for share in shares.values() if share >= self._portion] or [0]
            return max(portions) - min(portions) <= 1
        return len(shares) == 1 or min(shares.values()) >= (self._spec.min_tasks or 1)

    def _orders(self, tasks: int) -> Iterator[list[int]]:
        """The preferred order of units, the one most likely to work, and then other starting points."""
        rooms, prefer = self._rooms, self._spec.prefer
        usable = [unit for unit, room in enumerate(rooms) if room or self._odd_rooms[unit]]
        falling, rising = sorted(usable, key=lambda unit: -rooms[unit]), sorted(usable, key=rooms.__getitem__)
        alone = [unit for unit in rising if rooms[unit] * self._portion >= tasks]
        preferred = {"config": usable, "maxavail": falling, "minavail": rising, "bestfit": alone or falling}[prefer]
        yield preferred
        yield falling
        if self._share(falling, tasks) or tasks % self._portion:
            for start in range(1, len(usable)):
                yield usable[start:] + usable[:start]

    def _share(self, order: list[int], tasks: int) -> dict[int, int] | None:
        portions, rest = divmod(tasks, self._portion)
        if rest and not self._candidates.tile:
            return None
        counts = self._balance(order, portions) if self._spec.balance else self._fill(order, portions)
        if counts is None:
            return None
        shares = {unit: count * self._portion for unit, count in counts.items()}
        if rest:
            may_add = len(shares) < self._most_units and (not shares or rest >= (self._spec.min_tasks or 1))
            for unit in [*reversed(shares), *(order if may_add else ())]:
                if self._rooms[unit] > counts.get(unit, 0) or self._odd_rooms[unit] >= rest:
                    shares[unit] = shares.pop(unit, 0) + rest  # last, since only the last host may get fewer
                    return shares
            return None
        return shares

    def _fill(self, order: list[int], portions: int) -> dict[int, int] | None:
        rooms, least = self._rooms, min(self._least, portions)
        most_units = min(self._most_units, portions // max(1, least))
        chosen: list[int] = []
        room = 0
        for unit in order:
            if room >= portions:
                break
            if rooms[unit] >= least:
                chosen.append(unit)
                room += rooms[unit]
                if len(chosen) > most_units:
                    chosen.remove(smallest := min(reversed(chosen), key=rooms.__getitem__))
                    room -= rooms[smallest]
        if room < portions:
            return None
        counts, extra = {}, portions - least * len(chosen)
        for unit in chosen:
            counts[unit] = min(rooms[unit], least + extra)
            extra -= counts[unit] - least
        return counts

    def _balance(self, order: list[int], portions: int) -> dict[int, int] | None:
        """Even shares on as few units as will hold them."""
        for count in range(1, min(self._most_units, len(order), portions) + 1):
            share, larger = divmod(portions, count)
            roomy = [unit for unit in order if self._rooms[unit] > share][:larger]
            others = [unit for unit in order if self._rooms[unit] >= share and unit not in roomy][: count - larger]
            if len(roomy) + len(others) == count:
                return dict.fromkeys(roomy, share + 1) | dict.fromkeys(others, share)
        return None if portions else {}
