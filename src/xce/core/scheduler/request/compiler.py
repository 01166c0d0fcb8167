"""Turns a request into a demand: merges its requirement with the queue's, and binds names to columns and accounts."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Flag, auto
from functools import cached_property, lru_cache, partial
from itertools import islice, product
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from xce.config.schema import Queue
from xce.core.scheduler.placement.allocators import Allocator, Ask, Parallel, Serial
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, CompiledTerm
from xce.core.scheduler.request.filters import Amount, Filter, HostLimit, PoolNeed, Rate, Supply, mask_filter
from xce.core.scheduler.request.select import compile_expression, conjuncts, names_in
from xce.core.scheduler.resources.affinity import Cores
from xce.core.scheduler.resources.gpus import Gpus
from xce.core.scheduler.resources.hosts import BARS, Counts, Floats, Mask, number_groups
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Cap, Ledger, Place, Quota, ResourceLedgers
from xce.core.scheduler.resources.limits import Limits
from xce.model.errors import XceError
from xce.model.reasons import Code
from xce.model.spec import Request
from xce.resreq import ResreqError, branches, canonical, expression_text, terms, with_size_unit
from xce.resreq.caching import CachingParser
from xce.resreq.merging import merged
from xce.resreq.names import GPUS, RISING, Kind, scale
from xce.resreq.tree import Alternative, Compound, Expression, Name, Number, Operation, Primary, Scope, Span, Usage

MAX_OPTIONS = 256
_MAX_AMOUNT = 2**62
_FEW_BUCKETS = 4
_SLOT = Amount(Code.SLOTS, "slots", SLOTS, Rate(per_task=1))
_SETS_TASKS = re.compile(r"\{|block", re.IGNORECASE)  # a compound, an alternative or span[block=]


class Ignore(Flag):
    """What a question about a request leaves out."""

    NOTHING = 0
    ACCEPT_INTERVAL = auto()
    CIRCUMSTANCES = auto()  # load, and hosts that are closed


class _Shape(NamedTuple):
    queue: str
    requirements: tuple[str, ...]
    gpu: str | None
    tasks: tuple[int, int] | None
    hosts: tuple[str, ...]
    host_count: int | None
    exclusive: bool
    origin: str
    avoided_hosts: tuple[str, ...]
    excluded_hosts: tuple[str, ...]
    quotas: tuple[Quota, ...]
    ignore: Ignore


class PluginError(Exception):
    """A plugin raised or broke its contract. It fails one job's attempt."""


class Compiler:
    def __init__(
        self, ledgers: ResourceLedgers, limits: Limits, ranking: Ranking, allocators: Sequence[Allocator]
    ) -> None:
        self._ledgers, self._table, self._config = ledgers, ledgers.table, ledgers.table.config
        self._limits, self._ranking, self._allocators = limits, ranking, allocators
        self._demand = lru_cache(maxsize=4096)(self._find)
        self._in_use: WeakValueDictionary[tuple[object, ...], CompiledRequest] = WeakValueDictionary()
        self._demand_of = lru_cache(maxsize=4096)(self._look_up)
        self._handicap = partial(_handicap, ledgers, ranking)
        self._parser = CachingParser(self._table.known)
        self._every_host: Mask = np.ones(self._table.size, np.bool_)  # shared by all parts that have no fixed filter
        self._every_host.flags.writeable = False

    def demand(self, request: Request, ignore: Ignore | None = None) -> CompiledRequest:
        """Raises XceError if the request names something that the cluster lacks, or PluginError."""
        return self._demand_of(request) if ignore is None else self._look_up(request, ignore)

    def min_tasks(self, request: Request) -> int:
        """The fewest tasks that a job could start with. Most requests need no compiling for that."""
        queue = self._config.queues.get(request.queue)
        if queue and (request.host_count or _SETS_TASKS.search(queue.requirement + "".join(request.requirements))):
            with suppress(XceError, PluginError):
                return self.demand(request).min_tasks
        return request.tasks[0] if request.tasks else 1

    @cached_property
    def _bars(self) -> list[Filter]:
        """A compiler serves only until a host's state changes, so all its demands share these."""
        masks = ((code, complaint, getattr(self._table, name)) for code, (complaint, name) in BARS.items())
        return [mask_filter(code, complaint, ~barred) for code, complaint, barred in masks if barred.any()]

    def _look_up(self, request: Request, ignore: Ignore | None = None) -> CompiledRequest:
        return self._demand(
            request.queue,
            request.requirements,
            request.gpu,
            request.tasks,
            request.hosts,
            request.host_count,
            request.exclusive,
            request.origin,
            request.avoided_hosts,
            request.excluded_hosts,
            self._limits.quotas(request),
            ignore,
        )

    def _find(self, *fields: object) -> CompiledRequest:
        """The demand that a pending job still holds, however many there are, or else a new one."""
        key, ignore = fields[:-1], fields[-1]
        demand = self._in_use.get(key)
        if demand is None or (ignore and self._depends_on_circumstances(demand)):
            demand = self._compile(_Shape._make((*key, ignore or Ignore.NOTHING)))
            if not ignore:
                self._in_use[key] = demand
        return demand

    def _depends_on_circumstances(self, demand: CompiledRequest) -> bool:
        filters = (check for part in demand.parts for check in part.filters)
        return bool(self._bars) or demand.volatile or any(check.code is Code.ACCEPT_INTERVAL for check in filters)

    def _compile(self, shape: _Shape) -> CompiledRequest:
        queue = self._config.queues.get(shape.queue)
        if queue is None:
            raise XceError(f"Queue {shape.queue} no longer exists")
        try:
            requirement = merged(shape.requirements, shape.gpu, queue.requirement, self._parser)
            options: list[CompiledAlternative] = []
            delay, is_alternative = 0, isinstance(requirement, Alternative)
            for number, branch in enumerate(branches(requirement), 1):
                delay += branch.delay
                options += self._options(shape, queue, branch.requirement, f"branch {number}" * is_alternative, delay)
        except ResreqError as error:
            raise XceError(str(error)) from None
        parts = tuple(part for option in options for part in option.parts)
        is_simple = len(parts) == 1 and options[0].groups is None and not shape.exclusive and self._table.size
        is_whole = len(options) == 1 and not is_alternative and self._config.unit_for_limits == "MB"
        return CompiledRequest(
            tuple(options),
            parts,
            shape.quotas,
            shape.exclusive,
            min(option.min_tasks for option in options),
            options[0].text if is_whole else canonical(requirement),
            is_alternative,
            uses_pools=any(part.pools for part in parts),
            caps=_caps(parts, shape.quotas),
            summed_pools=_summed_pools(shape.quotas),
            volatile=any(map(_is_volatile, parts)),
            first_plan=_first_plan(parts[0]) if is_simple else (),
        )

    def _options(
        self, shape: _Shape, queue: Queue, requirement: Primary | Compound, where: str, delay: int
    ) -> Iterator[CompiledAlternative]:
        asks = [Ask(*term) for term in terms(requirement, shape.tasks, shape.host_count)]
        choices = list(islice(product(*(ask.sections.rusage or ((),) for ask in asks)), MAX_OPTIONS + 1))
        if len(choices) > MAX_OPTIONS:
            raise XceError(f"A requirement may have {MAX_OPTIONS} combinations of rusage options")
        same = requirement.same if isinstance(requirement, Compound) else ()
        for number, choice in enumerate(choices, 1):
            here = _join(where, f"rusage option {number}" * (len(choices) > 1))
            parts = tuple(
                self._part(shape, queue, ask, usages, _join(here, f"term {term}" * (len(asks) > 1)), first=term == 1)
                for term, (ask, usages) in enumerate(zip(asks, choice, strict=True), 1)
            )
            chosen = requirement
            if isinstance(requirement, Primary) and len(choices) > 1:
                chosen = replace(requirement, rusage=choice)
            groups = self._table.groups(same) if same else None
            tasks = sum(ask.min_tasks for ask in asks)
            text = canonical(chosen)
            if self._config.unit_for_limits != "MB":  # users would read a bare size in that unit
                text = with_size_unit(text, "MB")
            yield CompiledAlternative(parts, text, here, delay, groups, tasks, _least_needs(parts))

    def _part(
        self, shape: _Shape, queue: Queue, ask: Ask, usages: tuple[Usage, ...], where: str, first: bool
    ) -> CompiledTerm:
        table, ledgers, sections = self._table, self._ledgers, ask.sections
        fixed, filters = self._filters(shape, queue, sections)
        allowed = self._every_host
        for check in fixed:
            allowed = allowed & check.passing(ledgers.idle, table.size)
        part = CompiledTerm(ask, where, self._allocator_for(ask), fixed, allowed, filters, (), self._handicap)
        self._add_supplies(part, usages, shape.quotas, first)
        self._add_layout(part)
        part.avoided = table.mask(shape.avoided_hosts) if shape.avoided_hosts else None
        return part

    def _allocator_for(self, ask: Ask) -> Allocator | None:
        for allocator in self._allocators:
            try:
                if not hasattr(allocator, "accepts") or allocator.accepts(ask):
                    return allocator
            except Exception as error:
                raise PluginError(f"allocator {type(allocator).__name__} failed: {error!r}") from error
        return None

    def _filters(self, shape: _Shape, queue: Queue, sections: Primary) -> tuple[tuple[Filter, ...], tuple[Filter, ...]]:
        """Those that never change, and those that do."""
        table, ideal = self._table, Ignore.CIRCUMSTANCES in shape.ignore
        fixed: list[Filter] = []
        filters: list[Filter] = []
        if shape.hosts:
            fixed.append(mask_filter(Code.HOST_NOT_ASKED, "not among the hosts asked for", table.mask(shape.hosts)))
        if shape.excluded_hosts:
            complaint = "excluded, because the job exited there with an EXCLUDE() code of its -Q"
            fixed.append(mask_filter(Code.HOST_EXCLUDED, complaint, ~table.mask(shape.excluded_hosts)))
        if queue.hosts:
            fixed.append(mask_filter(Code.HOST_NOT_IN_QUEUE, f"not in queue {queue.name}", table.mask(queue.hosts)))
        for condition in conjuncts(sections.select):
            kinds = {table.known[name] for name in names_in(condition)}
            if not (ideal and Kind.LOAD in kinds):
                changes = kinds & {Kind.LOAD, Kind.CONSUMABLE, Kind.SHARED}
                (filters if changes else fixed).append(self._select(condition, shape.origin))
        if sections.cu:
            unit = self._unit_resource(sections)
            fixed.append(mask_filter(Code.COMPUTE_UNIT, f"in no {unit}", table.column(unit) != ""))
        fixed += () if ideal else self._bars
        if queue.accept_interval and Ignore.ACCEPT_INTERVAL not in shape.ignore:
            resting = table.resting[queue.name]
            complaint = f"started a job of queue {queue.name} within the last {queue.accept_interval:g} s"
            filters.append(Filter(Code.ACCEPT_INTERVAL, complaint, lambda ledger, at: ~resting[at]))
        if shape.exclusive or (sections.cu and sections.cu.exclusive):
            every_slot = self._ledgers.idle.vector(SLOTS)
            complaint = "in use, and the job wants hosts to itself"
            filters.append(
                Filter(Code.EXCLUSIVE, complaint, lambda ledger, at: ledger.vector(SLOTS)[at] >= every_slot[at])
            )
        filters += [
            _job_count_filter(quota) for quota in shape.quotas if quota.resource == "jobs" and not _is_global(quota)
        ]
        return tuple(fixed), tuple(filters)

    def _select(self, condition: Expression, origin: str) -> Filter:
        floor = None
        match condition:
            case Operation(">" | ">=" as sign, (Name(name), Number(value))) if name not in RISING:
                if name in self._ledgers.accounts and abs(value) * scale(name) < _MAX_AMOUNT:
                    amount = value * scale(name)
                    floor = (self._ledgers.accounts[name], math.floor(amount) + 1 if sign == ">" else math.ceil(amount))
        test = compile_expression(condition, self._ledgers, origin)
        subject = " ".join(sorted(names_in(condition)))
        return Filter(Code.SELECT, f"select[{expression_text(condition)}] is false", test, subject, floor)

    def _unit_resource(self, sections: Primary) -> str:
        assert sections.cu
        name = sections.cu.type or self._config.compute_unit
        if self._table.known.get(name) is not Kind.STRING:
            raise XceError(f"cu[] groups hosts by the string resource {name}, which this cluster does not declare")
        return name

    def _add_supplies(
        self, part: CompiledTerm, usages: tuple[Usage, ...], quotas: tuple[Quota, ...], first: bool
    ) -> None:
        ledgers = self._ledgers
        rates = {"slots": _SLOT.rate}
        supplies: list[Supply] = [_SLOT]
        pools = []
        for usage in usages:
            name, scope = usage.resource, usage.scope or self._config.default_scope(usage.resource)
            if not usage.amount:
                continue
            if usage.amount * part.ask.max_tasks > _MAX_AMOUNT:
                raise XceError(f"The amount of {name} is too large")
            rate = rates[name] = _rate(usage.amount, scope)
            if name in ledgers.pools:
                part.shared_usage += ((usage, scope),)
                pools.append(PoolNeed(ledgers.pools[name], name, rate))
                continue
            part.host_usage += ((usage, scope),)
            account = ledgers.account(name)
            assert account is not None
            if name == GPUS:
                part.gpus = Gpus(self._table, usage, rate)
                supplies.append(part.gpus)
            elif name not in RISING:
                supplies.append(Amount(Code.RESOURCE, name, account, rate))
            part.has_lead |= scope == "job"
        if part.ask.sections.affinity:
            part.cores = Cores(self._table, part.ask.sections.affinity)
            supplies.append(part.cores)
        for quota in quotas:
            if quota.resource == "jobs" and _is_global(quota) and first:
                pools.append(PoolNeed(quota.pool, "jobs", Rate(once=1), quota))
            elif quota.resource in rates and _is_global(quota):
                pools.append(PoolNeed(quota.pool, quota.resource, rates[quota.resource], quota))
            elif quota.resource in rates:
                supplies.append(limit := HostLimit(quota, rates[quota.resource]))
                part.summed += (limit,) if quota.account == POOLS else ()
        part.supplies, part.pools = tuple(supplies), tuple(pools)

    def _add_layout(self, part: CompiledTerm) -> None:
        table, ask = self._table, part.ask
        sections, span = ask.sections, ask.sections.span
        if sections.same:
            part.groups = table.groups(sections.same)
        if sections.cu:
            part.units = table.groups((self._unit_resource(sections),))
        if span is None:
            return
        if span.size and span.kind in ("ptile", "stripe") and not span.tiles:
            part.fewest_hosts = -(-ask.min_tasks // span.size)
        elif span.size and span.kind == "hosts":
            part.fewest_hosts = min(span.size, ask.min_tasks)
        if span.kind == "ptile" and (span.size is None or span.tiles):
            part.tiles = self._tiles(span)
            part.groups = number_groups([part.tiles] if part.groups is None else [part.tiles, part.groups])
        elif span.kind == "hosts" and span.size == 1:
            part.smallest = ask.min_tasks
        elif span.kind == "block" and span.size:
            part.smallest = span.size
        elif span.kind == "ptile" and span.size and ask.min_tasks == ask.max_tasks:
            part.smallest = ask.min_tasks % span.size or span.size

    def _tiles(self, span: Span) -> Counts:
        named = dict(span.tiles)
        tiles = [named.get(h.model) or named.get(h.type) or span.size or h.slots or 1 for h in self._table.hosts]
        return np.array(tiles, dtype=np.int64)


def _handicap(ledgers: ResourceLedgers, ranking: Ranking, part: CompiledTerm) -> Floats | None:
    could_serve = part.allowed.copy()
    for supply in part.supplies:
        could_serve &= supply.rooms(ledgers.idle, False) >= part.smallest
    return None if could_serve.all() else ranking.handicap(could_serve)


def _least_needs(parts: Sequence[CompiledTerm]) -> dict[Place, int]:
    needs: dict[Place, int] = {}
    for part in parts:
        for need in part.pools:
            needs[POOLS, need.pool] = needs.get((POOLS, need.pool), 0) + part.least_of(need)
    return needs


def _caps(parts: Sequence[CompiledTerm], quotas: Sequence[Quota]) -> dict[Cap, str]:
    needs = [need for part in parts for need in part.pools]
    if not needs and not quotas:
        return {}
    limits = [need.quota for need in needs if need.quota] + [quota for quota in quotas if quota.resource == "jobs"]
    limits += [supply.quota for part in parts for supply in part.supplies if isinstance(supply, HostLimit)]
    licences = {(POOLS, need.pool): need.resource for need in needs if not need.quota}
    return licences | {(quota.account, quota.pool): f"room under {quota.label}" for quota in limits}


@lru_cache(maxsize=256)
def _summed_pools(quotas: tuple[Quota, ...]) -> frozenset[int]:
    return frozenset(quota.pool for quota in quotas if quota.account == POOLS and quota.hosts is not None)


def _is_volatile(part: CompiledTerm) -> bool:
    return bool(
        part.units is not None
        or type(part.allocator) not in (Serial, Parallel)
        or any(check.code is Code.SELECT and not check.floor for check in part.filters)
    )


def _first_plan(part: CompiledTerm) -> tuple[int, ...]:
    """The built-in allocators' first choice, where it has few buckets and depends on no host. Else nothing."""
    span, tasks = part.ask.sections.span, part.ask.max_tasks
    is_grouped = part.groups is not None or part.units is not None
    if type(part.allocator) not in (Serial, Parallel) or is_grouped or part.summed or part.cores:
        return ()
    if span is None or (span.kind, span.size) == ("hosts", 1):
        return (tasks,)
    if span.kind == "ptile" and span.size and tasks <= span.size * _FEW_BUCKETS:
        return tuple(min(span.size, left) for left in range(tasks, 0, -span.size))
    return ()


def _rate(amount: int, scope: Scope) -> Rate:
    return Rate(amount * (scope == "task"), amount * (scope == "host"), amount * (scope == "job"))


def _is_global(quota: Quota) -> bool:
    return quota.account == POOLS and quota.hosts is None


def _job_count_filter(quota: Quota) -> Filter:
    """A job counts once however many of its terms share a host, so this is a filter and not a supply."""

    def test(ledger: Ledger, at: int | slice) -> object:
        free = ledger.free[POOLS][quota.pool] if quota.account == POOLS else ledger.vector(quota.account)[at]
        return free > 0 if quota.hosts is None else (free > 0) | ~quota.hosts[at]

    return Filter(Code.HOST_LIMIT, f"{quota.label} allows no more jobs (at most {quota.allowed})", test, quota.limit)


def _join(*places: str) -> str:
    return ", ".join(filter(None, places))
