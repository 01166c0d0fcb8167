"""Lower bounds on what a request needs, and upper bounds (ceilings) on what a ledger has free.

A request that needs more than the ceiling in any dimension cannot be placed on that ledger, so a session skips it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from xce.core.scheduler.placement.allocators import Parallel, Serial
from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, CompiledTerm, expected_length
from xce.core.scheduler.request.compiler import Compiler, PluginError
from xce.core.scheduler.request.filters import Amount, Filter, HostLimit
from xce.core.scheduler.resources.gpus import Gpus
from xce.core.scheduler.resources.hosts import UNUSABLE_STATES, Mask, resized
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Cap, Ledger, ResourceLedgers
from xce.model.errors import XceError
from xce.model.reasons import Code
from xce.model.spec import Request

# The expected run time, one amount for each of the profile's dimensions, then each pool's amount negated.
Needs = tuple[float, ...]

_MAX_EXAMPLES = 8
_HOST_STATES = {*UNUSABLE_STATES, Code.HOST_OUTDATED}

# How a dimension is measured. The first one in which a request falls short is its cause of waiting.
_TASKS, _POOL, _WIDTH, _FLOOR, _ON_ONE_HOST, _ON_ALL_HOSTS = range(6)


class Dimension(NamedTuple):
    """One amount that is compared between a request and a ledger."""

    measure: int
    account: int  # or the pool
    cause: str  # of waiting, for a job that needs more than is free


_ALL_TASKS, _TASKS_ON_ONE_HOST = Dimension(_TASKS, SLOTS, Code.SLOTS), Dimension(_WIDTH, SLOTS, Code.SLOTS)


@dataclass(slots=True, eq=False, weakref_slot=True)
class Profile:
    """What requests that differ only in their amounts have in common, so that they can share one ceiling."""

    dimensions: tuple[Dimension, ...]
    pools: tuple[int, ...]
    caps: tuple[Cap, ...]
    hosts: Mask | None  # that may serve, whatever their state; None: all
    width: int  # the free slots that a host must have, at the least
    filters: tuple[Filter, ...]
    slot_limits: tuple[HostLimit, ...]
    preempts: bool
    volatile: bool
    unknown_length: bool  # set only where there are advance reservations, which assume a length for such jobs
    hosts_version: int  # of the host table, for which `hosts`, `filters` and `slot_limits` hold
    first_hosts: tuple[int, Mask | None]  # that version and `hosts`, when the profile was made
    examples: list[Request] = field(default_factory=list)  # one request for each way in which `hosts` was chosen
    has_every_example: bool = True
    is_relative: bool = False  # whether a change to one host can make others serve, as with `type == local`

    def follow_hosts(self, ledgers: ResourceLedgers, compiler: Compiler) -> None:
        """Follow hosts that were added, changed or removed. This compiles a few requests, and not every class."""
        table = ledgers.table
        if self.hosts_version == table.version:
            return
        self.hosts_version, (first_version, first_hosts) = table.version, self.first_hosts
        try:
            each = [compiler.compile(request) for request in self.examples[: None if self.has_every_example else 1]]
        except (XceError, PluginError):
            self.hosts, self.filters, self.slot_limits = None, (), ()
            return
        self.filters, self.slot_limits = _filters_and_limits(each[0].terms)
        if first_hosts is None or (self.is_relative and not self.has_every_example):
            self.hosts = None
        elif self.has_every_example:
            self.hosts = _hosts([term for compiled in each for term in compiled.terms], ledgers)
        else:  # any host that has changed may serve
            self.hosts = resized(first_hosts, table.size) | (table.changed_in > first_version)

    def ceiling(self, ledgers: ResourceLedgers, ledger: Ledger, filter_ledger: Ledger) -> list[float]:
        """The most that `ledger` could give in each dimension. Filters and `select` read `filter_ledger`."""
        table, slots = ledgers.table, ledger.vector(SLOTS)
        usable = (slots >= self.width) & ~table.unusable
        if self.hosts is not None:
            usable &= self.hosts
        for check in self.filters:
            usable &= check.passing(filter_ledger, table.size)
        for limit in self.slot_limits:
            usable &= limit.rooms(ledger, False) > 0
        hosts = usable.nonzero()[0]
        ceiling: list[float] = [math.inf]
        for measure, account, _ in self.dimensions:
            if measure == _POOL:
                ceiling.append(ledger.free[POOLS][account])
                continue
            free = (filter_ledger if measure == _FLOOR else ledger).vector(account)[hosts].tolist()
            if measure in (_TASKS, _ON_ALL_HOSTS):
                ceiling.append(sum(free) - sum(filter((0).__gt__, free)))  # an overdrawn host counts as having none
            else:
                ceiling.append(max(free, default=0))
        return ceiling + [math.inf] * len(self.pools)

    def place_of(self, pool: int) -> int:
        """The index of a pool's amount in the needs. Pools come after the run time and the tasks."""
        return 2 + self.pools.index(pool)

    def negated_place_of(self, pool: int) -> int:
        return 1 + len(self.dimensions) + self.pools.index(pool)


class Profiles:
    """The profiles of one version of the configuration. Equal ones are one object."""

    def __init__(self, ledgers: ResourceLedgers, preempting: set[str], *, by_length: bool) -> None:
        self._ledgers, self._preempting, self._by_length = ledgers, preempting, by_length
        self._known: WeakValueDictionary[tuple[object, ...], Profile] = WeakValueDictionary()

    def of(self, request: Request, compiled: CompiledRequest) -> tuple[Profile | None, Needs]:
        """A request's profile and needs. The profile is None if a session must never skip the request."""
        terms, alternatives = compiled.terms, compiled.alternatives
        has_plugin = any(type(term.allocator) not in (Serial, Parallel) for term in terms)
        if has_plugin or alternatives[-1].delay or (compiled.caps and len(alternatives) > 1):
            return None, ()
        needs = self._needs(alternatives[0])
        for alternative in alternatives[1:]:
            needs = {
                each: min(amount, needs[each]) for each, amount in self._needs(alternative).items() if each in needs
            }
        dimensions = tuple(sorted(needs))
        pools = tuple([each.account for each in dimensions if each.measure == _POOL])
        width = 1 << min(map(_width, terms)).bit_length() - 1  # rounded down, so that there are few profiles
        filters, limits = _filters_and_limits(terms)
        caps, preempts = tuple(compiled.caps), request.queue in self._preempting
        length, amounts = longest_run(request), [needs[each] for each in dimensions]
        traits = (preempts, compiled.volatile, self._by_length and length == math.inf)
        key = (dimensions, caps, width, traits, len(limits), *[check.message for check in filters])
        # A profile is found by how its requests choose hosts, which outlasts a change of hosts, or else by those hosts.
        choice = _choice_of_hosts(request, terms)
        profile = self._known.get((key, choice))
        if profile is None:
            hosts, version = _hosts(terms, self._ledgers), compiled.hosts_version
            by_hosts = (key, None) if hosts is None else (key, version, hosts.tobytes())
            profile = self._known.get(by_hosts) or Profile(
                dimensions, pools, caps, hosts, width, filters, limits, *traits, version, (version, hosts)
            )
            self._known[by_hosts] = profile
            if len(profile.examples) < _MAX_EXAMPLES:
                self._known[key, choice] = profile
                profile.examples.append(request)
            else:
                profile.has_every_example = False
            if request.mem_reservation:  # its filters depend on the hosts
                profile.has_every_example = False
            profile.is_relative |= _is_relative(terms)
            profile.hosts_version = version if profile.hosts_version == version else -1
        negated = [-amount for amount in amounts[1 : 1 + len(pools)]]
        return profile, (length, *amounts, *negated)

    def _needs(self, alternative: CompiledAlternative) -> dict[Dimension, int]:
        needs = {_ALL_TASKS: alternative.min_tasks}

        def at_least(dimension: Dimension, amount: int) -> None:
            if amount > needs.get(dimension, 0):
                needs[dimension] = amount

        for term in alternative.terms:
            width = _width(term)
            at_least(_TASKS_ON_ONE_HOST, width)
            for need in term.pools:
                cause = f"{Code.LIMIT}:{need.quota.limit}" if need.quota else f"{Code.SHARED}:{need.resource}"
                needs[Dimension(_POOL, need.pool, cause)] = alternative.least_needs[POOLS, need.pool]
            for check in term.filters:
                if check.floor:
                    at_least(Dimension(_FLOOR, check.floor[0], Code.SELECT), check.floor[1])
            for supply in term.supplies[1:]:
                if isinstance(supply, Amount | Gpus):
                    account, cause = self._ledgers.accounts[supply.subject], f"{supply.code}:{supply.subject}"
                    at_least(Dimension(_ON_ONE_HOST, account, cause), supply.rate.total(width))
                    if term.ask.min_tasks > width:
                        at_least(Dimension(_ON_ALL_HOSTS, account, cause), supply.rate.total(term.ask.min_tasks))
        return needs


def _fixed_filters(term: CompiledTerm) -> list[Filter]:
    """Those that do not test hosts' states, which change."""
    return [check for check in term.fixed if check.code not in _HOST_STATES]


def _hosts(terms: Sequence[CompiledTerm], ledgers: ResourceLedgers) -> Mask | None:
    """The hosts that pass some term's fixed filters, or None if a term has none."""
    masks = []
    for term in terms:
        if not (checks := _fixed_filters(term)):
            return None
        if len(checks) == len(term.fixed):
            masks.append(term.allowed)
        else:
            masks.append(np.logical_and.reduce([check.passing(ledgers.idle, len(term.allowed)) for check in checks]))
    return masks[0] if len(masks) == 1 else np.logical_or.reduce(masks)


def _choice_of_hosts(request: Request, terms: Sequence[CompiledTerm]) -> tuple[object, ...] | None:
    """A value that is equal only for requests whose fixed filters pass the same hosts, whatever hosts there are."""
    messages = tuple([tuple([check.message for check in _fixed_filters(term)]) for term in terms])
    if not all(messages):
        return None
    origin = request.origin if _is_relative(terms) else ""
    return messages, request.hosts, request.excluded_hosts, origin, bool(request.mem_reservation)


def _is_relative(terms: Sequence[CompiledTerm]) -> bool:
    return any("local" in check.message or "mg" in check.subject.split() for term in terms for check in term.fixed)


def _filters_and_limits(terms: Sequence[CompiledTerm]) -> tuple[tuple[Filter, ...], tuple[HostLimit, ...]]:
    if len(terms) > 1:
        return (), ()
    filters = tuple([check for check in terms[0].filters if check.code is not Code.SELECT])
    return filters, tuple([s for s in terms[0].supplies if isinstance(s, HostLimit) and s.quota.resource == "slots"])


def longest_run(request: Request) -> float:
    length = expected_length(request)
    return math.inf if length is None else length


def _width(term: CompiledTerm) -> int:
    """The fewest tasks that any of the term's hosts must take."""
    return term.smallest if term.units is None else 1
