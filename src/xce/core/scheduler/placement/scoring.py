"""Ranks hosts: by the request's `order[]`, or else by a weighted score. Ties go to the lower host id."""

from array import array
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

from xce.config.schema import Host
from xce.core.scheduler.request.select import EVERY_HOST, compile_resource
from xce.core.scheduler.resources.hosts import Floats, Mask
from xce.core.scheduler.resources.ledger import SLOTS, ResourceLedgers
from xce.model.job import Choice
from xce.resreq.names import Kind, is_rising
from xce.resreq.tree import OrderKey

SCORE = "score"
_CHANGING = (Kind.CONSUMABLE, Kind.SHARED, Kind.LOAD)


@dataclass(frozen=True, slots=True)
class Score:
    """A host's score as the sum of its weighted terms."""

    perf: float = 0.0
    load: float = 0.0
    mem: float = 0.0
    spread: float = 0.0
    cpu_after: float = 0.0  # the share of the host's CPU in use with one more task on it
    perf_source: str = ""

    @property
    def total(self) -> float:
        return self.perf + self.load + self.mem + self.spread

    def __str__(self) -> str:
        return (
            f"{self.total:.3f} = perf {self.perf:.2f} load {self.load:.2f} mem {self.mem:.2f} "
            f"spread {self.spread:.2f} ({self.perf_source}, cpu after {self.cpu_after:.2f})"
        )


def describe_choice(choice: Choice) -> str:
    if choice.ranked_by == SCORE:
        perf, load, mem, spread, cpu_after, cpuf = choice.values
        return f"score {Score(perf, load, mem, spread, cpu_after, f'cpuf {cpuf:g}')}"
    keys = [key.lstrip("-") for key in choice.ranked_by.split(":")]
    values = ", ".join(f"{key} {value:g}" for key, value in zip(keys, choice.values, strict=True))
    return f"order[{choice.ranked_by}] with {values}"


def _fixed_terms(host: Host) -> tuple[float, int, int]:
    return host.cpuf, host.slots or 1, host.mem


class Ranking:
    """Keeps a column of scores, highest best, for each sort order, in step with the live ledger.

    The default score does not depend on the request, so all request classes share one column, and a change to one host
    updates one entry.
    """

    def __init__(self, ledgers: ResourceLedgers) -> None:
        self._ledgers = ledgers
        table = ledgers.table
        self._weights = table.config.weights
        # What never changes of each host. Alike hosts share one tuple, which then stays in the processor's cache.
        kinds = [*map(_fixed_terms, table.hosts)]
        self._fixed = [*map({kind: kind for kind in kinds}.__getitem__, kinds)]
        self.score_of = array("d", [0]) * table.size  # the default score, as of `refresh`
        self.rises = 0  # how often one of those has risen, or the hosts have changed
        self._choices = [Choice(SCORE, ())] * table.size  # the terms of each score
        self._penalties: WeakValueDictionary[bytes, Floats] = WeakValueDictionary()
        self.stale = set(range(table.size))  # hosts that have changed since the columns were read
        self._widest, self._fastest = self._maxima()
        self._bind_columns()

    def _maxima(self) -> tuple[int, float]:
        slots, cpuf = self._ledgers.idle.vector(SLOTS), self._ledgers.table.column("cpuf")
        return int(slots.max(initial=1)), float(cpuf.max(initial=0)) or 1

    def _bind_columns(self) -> None:
        ledgers = self._ledgers
        self._slots, self._mem = ledgers.live.free[SLOTS], ledgers.live.free[ledgers.accounts["mem"]]
        self._measured = ledgers.table.load["ut"].data
        self._scores: Floats = np.frombuffer(self.score_of)
        self._orders: dict[tuple[OrderKey, ...], Floats] = {}

    def reset_host(self, host: int) -> None:
        """Follow `HostTable.set_host`. All scores change if the widest or the fastest host does."""
        table = self._ledgers.table
        size, added = table.size, table.size - len(self._fixed)
        self.rises += 1
        if added:
            self.stale.difference_update(range(size, len(self._fixed)))
            self.score_of = self.score_of[:size] + array("d", [0]) * added
            self._fixed[size:], self._choices[size:] = [], []
            self._fixed += [_fixed_terms(table.hosts[-1])] if added > 0 else []
            self._choices += [Choice(SCORE, ())] * added
        if host < size:
            self._fixed[host] = _fixed_terms(table.hosts[host])
            self.stale.add(host)
        if (maxima := self._maxima()) != (self._widest, self._fastest):
            self._widest, self._fastest = maxima
            self.stale.update(range(size))
        self._bind_columns()

    def scores(self, order: tuple[OrderKey, ...], avoided: Mask | None = None) -> Floats:
        """Each host's score under a sort order. `avoided` hosts rank below all others."""
        if avoided is not None:
            scores = self.scores(order)
            return scores - avoided * (np.ptp(scores) + 1) if len(scores) else scores
        if self.stale:
            self.refresh()
        if not order:
            return self._scores
        if order not in self._orders:
            self._orders[order] = self._scores_by(order)
        return self._orders[order]

    def penalty(self, hosts: Mask) -> Floats:
        """A column that, added to scores, excludes all hosts but these. Adding is several times faster than masking."""
        key = hosts.tobytes()
        found = self._penalties.get(key)
        if found is None:
            found = self._penalties[key] = np.where(hosts, 0.0, -np.inf)
        return found

    def score(self, host: int) -> Score:
        perf, load, mem, spread, cpu_after, cpuf = self.choice((), host).values
        return Score(perf, load, mem, spread, cpu_after, f"cpuf {cpuf:g}")

    def choice(self, order: tuple[OrderKey, ...], host: int) -> Choice:
        """The values that a host was ranked by, for the job's record."""
        if not order:
            if self.stale:
                self.refresh()
            return self._choices[host]
        values = [float(compile_resource(key.name, self._ledgers)(self._ledgers.live, host)) for key in order]
        return Choice(":".join("-" * key.reverse + key.name for key in order), tuple(values))

    def refresh(self) -> None:
        """Bring the scores of the `stale` hosts up to date."""
        weights, stale = self._weights, self.stale
        for host in stale:
            cpuf, slots, all_mem = self._fixed[host]
            free, free_mem, measured = self._slots[host], self._mem[host], self._measured[host]
            busy = 1.0 - free / slots
            cpu_after = (busy if busy > measured else measured) + 1 / slots
            perf = weights.perf * cpuf / self._fastest
            load = weights.load * (1.0 - cpu_after) if cpu_after < 1.0 else 0.0
            mem = weights.mem * free_mem / all_mem if free_mem > 0 else 0.0
            spread = weights.spread * free / self._widest
            self._choices[host] = Choice(SCORE, (perf, load, mem, spread, cpu_after, cpuf))
            # Full hosts rank last, so that the best host is nearly always one that can be used.
            score = perf + load + mem + spread - (0.0 if free > 0 else 1e9)
            if score > self.score_of[host]:
                self.rises += 1
            self.score_of[host] = score
        stale.clear()
        if self._orders:
            known = self._ledgers.table.known
            for order in [order for order in self._orders if any(known[key.name] in _CHANGING for key in order)]:
                del self._orders[order]

    def _scores_by(self, order: tuple[OrderKey, ...]) -> Floats:
        size, columns = self._ledgers.table.size, []
        for key in order:
            values = np.broadcast_to(compile_resource(key.name, self._ledgers)(self._ledgers.live, EVERY_HOST), size)
            columns.append(-values if is_rising(key.name, self._ledgers.table.known) != key.reverse else +values)
        if len(columns) == 1:
            return np.asarray(columns[0], np.float64)
        scores = np.empty(size)
        scores[np.lexsort([-column for column in reversed(columns)])] = np.arange(size, 0, -1)
        return scores
