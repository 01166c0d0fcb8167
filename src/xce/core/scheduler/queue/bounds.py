"""Lower bounds on what a request needs, and upper bounds on what a ledger offers.

A request whose needs exceed the ceiling in any place cannot be placed on that ledger, so a session need not try it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xce.core.scheduler.placement.allocators import Parallel, Serial
from xce.core.scheduler.queue.pickers import expected_length
from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, CompiledTerm
from xce.core.scheduler.request.filters import Amount, Filter, HostLimit
from xce.core.scheduler.resources.gpus import Gpus
from xce.core.scheduler.resources.hosts import BARS, Mask
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Cap, Ledger, ResourceLedgers
from xce.model.reasons import Code
from xce.model.spec import Request

# The expected run time, one amount for each of the profile's dimensions, then each pool's amount negated.
Needs = tuple[float, ...]

# How a dimension is measured. They are in the order in which a cause of waiting is blamed.
_TASKS, _POOL, _WIDTH, _FLOOR, _ON_ONE_HOST, _ON_ALL_HOSTS = range(6)


class Dimension(NamedTuple):
    measure: int
    account: int  # or the pool
    cause: str  # of waiting, for a job that needs more than is free


_ALL_TASKS, _TASKS_ON_ONE_HOST = Dimension(_TASKS, SLOTS, Code.SLOTS), Dimension(_WIDTH, SLOTS, Code.SLOTS)


@dataclass(frozen=True, slots=True, eq=False)
class Profile:
    """What requests that differ only in their amounts have in common."""

    dimensions: tuple[Dimension, ...]
    pools: tuple[int, ...]
    caps: tuple[Cap, ...]
    hosts: Mask | None  # that may serve, whatever their state; None: all
    width: int  # the free slots that a host must have, at the least
    filters: tuple[Filter, ...]
    slot_limits: tuple[HostLimit, ...]
    preempts: bool
    volatile: bool

    def ceiling(self, ledgers: ResourceLedgers, ledger: Ledger, seen: Ledger) -> list[float]:
        """The most of each need that `ledger` could serve. Filters and `select` read `seen`."""
        table, slots = ledgers.table, ledger.vector(SLOTS)
        usable = (slots >= self.width) & ~table.barred
        if self.hosts is not None:
            usable &= self.hosts
        for check in self.filters:
            usable &= check.passing(seen, table.size)
        for limit in self.slot_limits:
            usable &= limit.rooms(ledger, False) > 0
        hosts = usable.nonzero()[0]
        ceiling: list[float] = [math.inf]
        for measure, account, _ in self.dimensions:
            if measure == _POOL:
                ceiling.append(ledger.free[POOLS][account])
                continue
            free = (seen if measure == _FLOOR else ledger).vector(account)[hosts].tolist()
            if measure in (_TASKS, _ON_ALL_HOSTS):
                ceiling.append(sum(free) - sum(filter((0).__gt__, free)))  # an overdrawn host counts as having none
            else:
                ceiling.append(max(free, default=0))
        return ceiling + [math.inf] * len(self.pools)

    def place_of(self, pool: int) -> int:
        """Where a pool's amount stands in the needs. Pools come after the run time and the tasks."""
        return 2 + self.pools.index(pool)

    def negated_place_of(self, pool: int) -> int:
        return 1 + len(self.dimensions) + self.pools.index(pool)


class Profiles:
    """The profiles of one version of the configuration. Equal ones are one object."""

    def __init__(self, ledgers: ResourceLedgers, preempting: set[str]) -> None:
        self._ledgers, self._preempting = ledgers, preempting
        self._known: dict[tuple[object, ...], Profile] = {}

    def of(self, request: Request, demand: CompiledRequest) -> tuple[Profile | None, Needs]:
        """No profile if a session must look at the request even when it cannot start."""
        parts, options = demand.parts, demand.options
        has_plugin = any(type(part.allocator) not in (Serial, Parallel) for part in parts)
        if has_plugin or options[-1].delay or (demand.caps and len(options) > 1):
            return None, ()
        needs = self._needs(options[0])
        for option in options[1:]:
            needs = {each: min(amount, needs[each]) for each, amount in self._needs(option).items() if each in needs}
        dimensions = tuple(sorted(needs))
        pools = tuple([each.account for each in dimensions if each.measure == _POOL])
        hosts = self._hosts(parts)
        width = 1 << min(map(_width, parts)).bit_length() - 1  # rounded down, so that there are few profiles
        filters: tuple[Filter, ...] = ()
        limits: tuple[HostLimit, ...] = ()
        if len(parts) == 1:
            filters = tuple([check for check in parts[0].filters if check.code is not Code.SELECT])
            limits = tuple([s for s in parts[0].supplies if isinstance(s, HostLimit) and s.quota.resource == "slots"])
        caps, preempts = tuple(demand.caps), request.queue in self._preempting
        hosts_key, complaints = None if hosts is None else hosts.tobytes(), [check.complaint for check in filters]
        key = (dimensions, caps, hosts_key, width, preempts, demand.volatile, len(limits), *complaints)
        profile = self._known.get(key)
        if profile is None:
            profile = Profile(dimensions, pools, caps, hosts, width, filters, limits, preempts, demand.volatile)
            self._known[key] = profile
        length, amounts = expected_length(request), [needs[each] for each in dimensions]
        negated = [-amount for amount in amounts[1 : 1 + len(pools)]]
        return profile, (math.inf if length is None else length, *amounts, *negated)

    def _needs(self, option: CompiledAlternative) -> dict[Dimension, int]:
        needs = {_ALL_TASKS: option.min_tasks}

        def at_least(dimension: Dimension, amount: int) -> None:
            if amount > needs.get(dimension, 0):
                needs[dimension] = amount

        for part in option.parts:
            width = _width(part)
            at_least(_TASKS_ON_ONE_HOST, width)
            for need in part.pools:
                cause = f"{Code.LIMIT}:{need.quota.limit}" if need.quota else f"{Code.SHARED}:{need.resource}"
                needs[Dimension(_POOL, need.pool, cause)] = option.least_needs[POOLS, need.pool]
            for check in part.filters:
                if check.floor:
                    at_least(Dimension(_FLOOR, check.floor[0], Code.SELECT), check.floor[1])
            for supply in part.supplies[1:]:
                if isinstance(supply, Amount | Gpus):
                    account, cause = self._ledgers.accounts[supply.subject], f"{supply.code}:{supply.subject}"
                    at_least(Dimension(_ON_ONE_HOST, account, cause), supply.rate.total(width))
                    if part.ask.min_tasks > width:
                        at_least(Dimension(_ON_ALL_HOSTS, account, cause), supply.rate.total(part.ask.min_tasks))
        return needs

    def _hosts(self, parts: tuple[CompiledTerm, ...]) -> Mask | None:
        """The hosts that pass some part's fixed filters. Hosts' states are left out, since they change."""
        idle, size, masks = self._ledgers.idle, self._ledgers.table.size, []
        for part in parts:
            checks = [check for check in part.fixed if check.code not in BARS]
            if not checks:
                return None
            if len(checks) == len(part.fixed):
                masks.append(part.allowed)
            else:
                masks.append(np.logical_and.reduce([check.passing(idle, size) for check in checks]))
        return masks[0] if len(masks) == 1 else np.logical_or.reduce(masks)


def _width(part: CompiledTerm) -> int:
    """The tasks that each of its hosts must take, at the least."""
    return part.smallest if part.units is None else 1
