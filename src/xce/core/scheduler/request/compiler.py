"""Compiles a request: merges its requirement with the site's, and binds names to host columns and ledger accounts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Flag, auto
from functools import cached_property, lru_cache, partial
from itertools import islice, product
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from xce.config.old_hosts import why_not_on_old_host
from xce.config.schema import Host, Queue
from xce.core.scheduler.placement.allocators import Allocator, Ask, Parallel, Serial
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.request.compiled import CompiledAlternative, CompiledRequest, CompiledTerm
from xce.core.scheduler.request.filters import Amount, Filter, HostLimit, PoolNeed, Rate, Supply, mask_filter
from xce.core.scheduler.request.select import compile_expression, conjuncts, names_in
from xce.core.scheduler.resources.affinity import Cores
from xce.core.scheduler.resources.gpus import Gpus
from xce.core.scheduler.resources.hosts import UNUSABLE_STATES, Counts, Floats, Mask, number_groups
from xce.core.scheduler.resources.ledger import POOLS, SLOTS, Cap, Ledger, LedgerKey, Quota, ResourceLedgers
from xce.core.scheduler.resources.limits import Limits
from xce.model.errors import XceError
from xce.model.reasons import Code
from xce.model.spec import COMPILED_FIELDS, Request
from xce.resreq import ResreqError, branches, canonical, expression_text, format_amount, with_size_unit
from xce.resreq import terms as split_terms
from xce.resreq.caching import CachingParser
from xce.resreq.merging import merged
from xce.resreq.names import GPUS, MB, Kind, is_rising, scale
from xce.resreq.tree import Alternative, Compound, Expression, Name, Number, Operation, Primary, Scope, Span, Usage

MAX_OPTIONS = 256
_MAX_AMOUNT = 2**62
_FEW_BUCKETS = 4
_SLOT = Amount(Code.SLOTS, "slots", SLOTS, Rate(per_task=1))


class Ignore(Flag):
    """Conditions to leave out when asking whether a request could ever run."""

    NOTHING = 0
    ACCEPT_INTERVAL = auto()
    HOST_STATE = auto()  # load, and hosts that are closed


class _Shape(NamedTuple):
    request: Request  # only its COMPILED_FIELDS are set, so the result depends on nothing outside the key
    quotas: tuple[Quota, ...]
    ignore: Ignore


_compiled_fields = attrgetter(*COMPILED_FIELDS)


class PluginError(Exception):
    """A plugin raised or broke its contract. It fails one job's attempt."""


class Compiler:
    """Compiles and caches requests. It is replaced when the configuration or a host's state changes."""

    def __init__(
        self, ledgers: ResourceLedgers, limits: Limits, ranking: Ranking, allocators: Sequence[Allocator]
    ) -> None:
        self._ledgers, self._table, self._config = ledgers, ledgers.table, ledgers.table.config
        self._limits, self._ranking, self._allocators = limits, ranking, allocators
        self._by_shape = lru_cache(maxsize=4096)(self._find)
        self._in_use: WeakValueDictionary[tuple[object, ...], CompiledRequest] = WeakValueDictionary()
        self._by_request = lru_cache(maxsize=4096)(self._look_up)
        self._penalty = partial(_penalty, ledgers, ranking)
        self._parser = CachingParser(self._table.known)
        self._every_host: Mask = self._table.present.copy()  # shared by all terms that have no fixed filter
        self._every_host.flags.writeable = False

    def compile(self, request: Request, ignore: Ignore | None = None) -> CompiledRequest:
        """Compile a request. Raises XceError if it names something that the cluster lacks, or PluginError."""
        return self._by_request(request) if ignore is None else self._look_up(request, ignore)

    def min_tasks(self, request: Request) -> int:
        """The fewest tasks that a job could start with. Most requests need no compiling for that."""
        if self.derives_tasks(request):
            with suppress(XceError, PluginError):
                return self.compile(request).min_tasks
        return request.tasks[0] if request.tasks else 1

    def derives_tasks(self, request: Request) -> bool:
        """Whether a request's number of tasks may depend on more than its -n."""
        text = "".join(request.requirements)
        if self._site_sets_tasks:
            text += "".join(self._config.site_requirements(request))
        return bool(request.host_count) or _sets_tasks(text)

    @cached_property
    def _site_sets_tasks(self) -> bool:
        queues, profiles = self._config.queues.values(), self._config.applications.values()
        return _sets_tasks("".join([each.requirement for each in queues] + [each.requirement for each in profiles]))

    @cached_property
    def _host_state_filters(self) -> list[Filter]:
        """The filters that exclude closed, unavailable and other unusable hosts. All requests share them."""
        masks = ((code, message, getattr(self._table, name)) for code, (message, name) in UNUSABLE_STATES.items())
        return [mask_filter(code, message, ~unusable) for code, message, unusable in masks if unusable.any()]

    @cached_property
    def _upgraded(self) -> Mask | None:
        """The hosts that are not outdated, or None if all are so."""
        outdated = self._table.derived("is outdated", np.bool_, lambda: attrgetter("is_outdated"))
        return ~outdated if outdated.any() else None

    def _look_up(self, request: Request, ignore: Ignore | None = None) -> CompiledRequest:
        return self._by_shape(*_compiled_fields(request), self._limits.quotas(request), ignore)

    def _find(self, *fields: Any) -> CompiledRequest:
        """The compiled request that a pending job still refers to, even if the cache has dropped it, or a new one."""
        key, ignore = fields[:-1], fields[-1]
        compiled = self._in_use.get(key)
        if compiled is None or (ignore and self._depends_on_host_state(compiled)):
            request = Request("", **dict(zip(COMPILED_FIELDS, key[:-1], strict=True)))
            compiled = self._compile(_Shape(request, key[-1], ignore or Ignore.NOTHING))
            if not ignore:
                self._in_use[key] = compiled
        return compiled

    def _depends_on_host_state(self, compiled: CompiledRequest) -> bool:
        filters = (check for term in compiled.terms for check in term.filters)
        return (
            bool(self._host_state_filters)
            or compiled.volatile
            or any(check.code is Code.ACCEPT_INTERVAL for check in filters)
        )

    def _compile(self, shape: _Shape) -> CompiledRequest:
        queue = self._config.queues.get(shape.request.queue)
        if queue is None:
            raise XceError(f"Queue {shape.request.queue} no longer exists")
        if shape.request.application and shape.request.application not in self._config.applications:
            raise XceError(f"Application profile {shape.request.application} no longer exists")
        _, profile = self._config.site_requirements(shape.request)
        try:
            requirement = merged(
                shape.request.requirements, shape.request.gpu, queue.requirement, self._parser, profile
            )
            alternatives: list[CompiledAlternative] = []
            delay, is_alternative = 0, isinstance(requirement, Alternative)
            for number, branch in enumerate(branches(requirement), 1):
                delay += branch.delay
                alternatives += self._alternatives(
                    shape, queue, branch.requirement, f"branch {number}" * is_alternative, delay
                )
        except ResreqError as error:
            raise XceError(str(error)) from None
        terms = tuple(term for alternative in alternatives for term in alternative.terms)
        is_plain = alternatives[0].groups is None and not (delay or shape.request.exclusive)
        is_simple = len(terms) == 1 and is_plain and self._table.size
        is_whole = len(alternatives) == 1 and not is_alternative and self._config.unit_for_limits == "MB"
        return CompiledRequest(
            tuple(alternatives),
            terms,
            shape.quotas,
            shape.request.exclusive,
            min(alternative.min_tasks for alternative in alternatives),
            alternatives[0].text if is_whole else canonical(requirement),
            is_alternative,
            uses_pools=any(term.pools for term in terms),
            caps=_caps(terms, shape.quotas),
            summed_pools=_summed_pools(shape.quotas),
            volatile=any(map(_is_volatile, terms)),
            hosts_version=self._table.version,
            first_plan=_first_plan(terms[0]) if is_simple else (),
        )

    def _alternatives(
        self, shape: _Shape, queue: Queue, requirement: Primary | Compound, where: str, delay: int
    ) -> Iterator[CompiledAlternative]:
        asks = [Ask(*each) for each in split_terms(requirement, shape.request.tasks, shape.request.host_count)]
        choices = list(islice(product(*(ask.sections.rusage or ((),) for ask in asks)), MAX_OPTIONS + 1))
        if len(choices) > MAX_OPTIONS:
            raise XceError(f"A requirement may have {MAX_OPTIONS} combinations of rusage options")
        same = requirement.same if isinstance(requirement, Compound) else ()
        for number, choice in enumerate(choices, 1):
            here = _join(where, f"rusage option {number}" * (len(choices) > 1))
            terms = tuple(
                self._term(shape, queue, ask, usages, _join(here, f"term {nth}" * (len(asks) > 1)), first=nth == 1)
                for nth, (ask, usages) in enumerate(zip(asks, choice, strict=True), 1)
            )
            chosen = requirement
            if isinstance(requirement, Primary) and len(choices) > 1:
                chosen = replace(requirement, rusage=choice)
            groups = self._table.groups(same) if same else None
            tasks = sum(ask.min_tasks for ask in asks)
            text = canonical(chosen)
            if self._config.unit_for_limits != "MB":  # users would read a bare size in that unit
                text = with_size_unit(text, "MB")
            yield CompiledAlternative(terms, text, here, delay, groups, tasks, _least_needs(terms))

    def _term(
        self, shape: _Shape, queue: Queue, ask: Ask, usages: tuple[Usage, ...], where: str, first: bool
    ) -> CompiledTerm:
        table, ledgers, sections = self._table, self._ledgers, ask.sections
        fixed, filters = self._filters(shape, queue, sections)
        if shape.request.mem_reservation:
            fixed += self._room_to_grow(ask, usages)
            usages = tuple(self._lowered(usage, ask, shape.request.mem_reservation) for usage in usages)
        allowed = self._every_host
        for check in fixed:
            allowed = allowed & check.passing(ledgers.idle, table.size)
        term = CompiledTerm(ask, where, self._allocator_for(ask), fixed, allowed, filters, (), self._penalty)
        self._add_supplies(term, usages, shape.quotas, first)
        self._add_layout(term)
        term.avoided = table.mask(shape.request.avoided_hosts) if shape.request.avoided_hosts else None
        return term

    def _lowered(self, usage: Usage, ask: Ask, reservation: int) -> Usage:
        if usage.resource != "mem":
            return usage
        scope = usage.scope or self._config.default_scope("mem")
        amount = lowered_amount(usage.amount, scope, ask.min_tasks, reservation)
        return replace(usage, phases=(replace(usage.phases[0], amount=amount),))

    def _room_to_grow(self, ask: Ask, usages: tuple[Usage, ...]) -> tuple[Filter, ...]:
        """The filter that keeps a right-sized job off the hosts that could never hold what it asked for."""
        span, asked = ask.sections.span, 0
        tasks = ask.min_tasks if span and (span.kind, span.size) == ("hosts", 1) else 1
        for usage in usages:
            if usage.resource == "mem":
                asked = usage.amount * (tasks if (usage.scope or self._config.default_scope("mem")) == "task" else 1)
        is_large = self._ledgers.idle.vector(self._ledgers.accounts["mem"]) >= asked
        message = f"too small for the {format_amount('mem', asked)} of memory that the job asked for"
        return () if is_large[self._table.present].all() else (mask_filter(Code.SELECT, message, is_large),)

    def _allocator_for(self, ask: Ask) -> Allocator | None:
        for allocator in self._allocators:
            try:
                if not hasattr(allocator, "accepts") or allocator.accepts(ask):
                    return allocator
            except Exception as error:
                raise PluginError(f"allocator {type(allocator).__name__} failed: {error!r}") from error
        return None

    def _filters(self, shape: _Shape, queue: Queue, sections: Primary) -> tuple[tuple[Filter, ...], tuple[Filter, ...]]:
        """A term's filters: those whose answer never changes, and those whose answer does."""
        table, ideal = self._table, Ignore.HOST_STATE in shape.ignore
        fixed: list[Filter] = []
        filters: list[Filter] = []
        if shape.request.hosts:
            fixed.append(
                mask_filter(Code.HOST_NOT_ASKED, "not among the hosts asked for", table.mask(shape.request.hosts))
            )
        if (reserved := table.reserved_hosts.get(shape.request.advance_reservation)) is not None:
            message = f"not in advance reservation {shape.request.advance_reservation}"
            fixed.append(mask_filter(Code.HOST_NOT_RESERVED, message, reserved))
        if shape.request.excluded_hosts:
            message = "excluded, because the job exited there with an EXCLUDE() code of its -Q"
            fixed.append(mask_filter(Code.HOST_EXCLUDED, message, ~table.mask(shape.request.excluded_hosts)))
        if self._upgraded is not None and (message := why_not_on_old_host(self._config, shape.request)):
            fixed.append(mask_filter(Code.HOST_OUTDATED, message, self._upgraded))
        if (in_queue := self._hosts_of(queue)) is not None:
            fixed.append(mask_filter(Code.HOST_NOT_IN_QUEUE, f"not in queue {queue.name}", in_queue))
        for condition in conjuncts(sections.select):
            kinds = {table.known[name] for name in names_in(condition)}
            if not (ideal and (Kind.LOAD in kinds or names_in(condition) & table.has_value.keys())):
                changes = kinds & {Kind.LOAD, Kind.CONSUMABLE, Kind.SHARED}
                (filters if changes else fixed).append(self._select(condition, shape.request.origin))
        if sections.cu:
            unit = self._unit_resource(sections)
            fixed.append(mask_filter(Code.COMPUTE_UNIT, f"in no {unit}", table.column(unit) != ""))
        fixed += () if ideal else self._host_state_filters
        if queue.accept_interval and Ignore.ACCEPT_INTERVAL not in shape.ignore:
            in_accept_interval = table.in_accept_interval[queue.name]
            message = f"started a job of queue {queue.name} within the last {queue.accept_interval:g} s"
            filters.append(Filter(Code.ACCEPT_INTERVAL, message, lambda ledger, at: ~in_accept_interval[at]))
        if shape.request.exclusive or (sections.cu and sections.cu.exclusive):
            every_slot = self._ledgers.idle.vector(SLOTS)
            message = "in use, and the job wants hosts to itself"
            filters.append(
                Filter(Code.EXCLUSIVE, message, lambda ledger, at: ledger.vector(SLOTS)[at] >= every_slot[at])
            )
        filters += [
            _job_count_filter(quota) for quota in shape.quotas if quota.resource == "jobs" and not _is_global(quota)
        ]
        return tuple(fixed), tuple(filters)

    def _hosts_of(self, queue: Queue) -> Mask | None:
        """The hosts that a queue may use, or None for all. For an elastic host, only its template counts."""
        named = self._table.mask(queue.hosts) if queue.hosts else None
        if not self._config.templates:
            return named
        permanent = self._table.derived("is permanent", np.bool_, lambda: lambda host: not host.template)
        names = queue.templates
        elastic = self._table.derived(("templates", names), np.bool_, lambda: lambda host: host.template in names)
        usable: Mask = elastic | (permanent if named is None else permanent & named)
        return usable

    def _select(self, condition: Expression, origin: str) -> Filter:
        floor = None
        match condition:
            case Operation(">" | ">=" as sign, (Name(name), Number(value))) if not is_rising(name, self._table.known):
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
        self, term: CompiledTerm, usages: tuple[Usage, ...], quotas: tuple[Quota, ...], first: bool
    ) -> None:
        ledgers = self._ledgers
        rates = {"slots": _SLOT.rate}
        supplies: list[Supply] = [_SLOT]
        pools = []
        for usage in usages:
            name, scope = usage.resource, usage.scope or self._config.default_scope(usage.resource)
            if not usage.amount:
                continue
            if usage.amount * term.ask.max_tasks > _MAX_AMOUNT:
                raise XceError(f"The amount of {name} is too large")
            rate = rates[name] = _rate(usage.amount, scope)
            if name in ledgers.pools:
                term.shared_usage += ((usage, scope),)
                pools.append(PoolNeed(ledgers.pools[name], name, rate))
                continue
            term.host_usage += ((usage, scope),)
            account = ledgers.account(name)
            assert account is not None
            if name == GPUS:
                term.gpus = Gpus(self._table, usage, rate)
                supplies.append(term.gpus)
            elif not is_rising(name, self._table.known):
                supplies.append(Amount(Code.RESOURCE, name, account, rate))
            term.has_per_job_usage |= scope == "job"
        if term.ask.sections.affinity:
            term.cores = Cores(self._table, term.ask.sections.affinity)
            supplies.append(term.cores)
        for quota in quotas:
            if quota.resource == "jobs" and _is_global(quota) and first:
                pools.append(PoolNeed(quota.pool, "jobs", Rate(once=1), quota))
            elif quota.resource in rates and _is_global(quota):
                pools.append(PoolNeed(quota.pool, quota.resource, rates[quota.resource], quota))
            elif quota.resource in rates:
                supplies.append(limit := HostLimit(quota, rates[quota.resource]))
                term.summed += (limit,) if quota.account == POOLS else ()
        term.supplies, term.pools = tuple(supplies), tuple(pools)

    def _add_layout(self, term: CompiledTerm) -> None:
        table, ask = self._table, term.ask
        sections, span = ask.sections, ask.sections.span
        if sections.same:
            term.groups = table.groups(sections.same)
        if sections.cu:
            term.units = table.groups((self._unit_resource(sections),))
        if span is None:
            return
        if span.size and span.kind in ("ptile", "stripe") and not span.tiles:
            term.fewest_hosts = -(-ask.min_tasks // span.size)
        elif span.size and span.kind == "hosts":
            term.fewest_hosts = min(span.size, ask.min_tasks)
        if span.kind == "ptile" and (span.size is None or span.tiles):
            term.tiles = self._tiles(span)
            term.groups = number_groups([term.tiles] if term.groups is None else [term.tiles, term.groups])
        elif span.kind == "hosts" and span.size == 1:
            term.smallest = ask.min_tasks
        elif span.kind == "block" and span.size:
            term.smallest = span.size
        elif span.kind == "ptile" and span.size and ask.min_tasks == ask.max_tasks:
            term.smallest = ask.min_tasks % span.size or span.size

    def _tiles(self, span: Span) -> Counts:
        named = dict(span.tiles)

        def tile(host: Host) -> int:
            return named.get(host.model) or named.get(host.type) or span.size or host.slots or 1

        return self._table.derived(span, np.int64, lambda: tile)


def lowered_amount(amount: int, scope: Scope, min_tasks: int, reservation: int) -> int:
    """The amount of an `rusage[mem]`, in whole MB, with which the smallest run has at least `reservation`."""
    return min(amount, -(-reservation // (MB * (min_tasks if scope == "task" else 1))) * MB)


def _sets_tasks(text: str) -> bool:
    """Whether a requirement may be a compound or an alternative, or have span[block=]."""
    return "{" in text or "block" in text.lower()


def _penalty(ledgers: ResourceLedgers, ranking: Ranking, term: CompiledTerm) -> Floats | None:
    could_serve = term.allowed.copy()
    for supply in term.supplies:
        could_serve &= supply.has_room(ledgers.idle, term.smallest, False)
    if not term.ask.sections.order:  # the default score already ranks vacant rows last
        could_serve |= ~ledgers.table.present
    return None if could_serve.all() else ranking.penalty(could_serve)


def _least_needs(terms: Sequence[CompiledTerm]) -> dict[LedgerKey, int]:
    needs: dict[LedgerKey, int] = {}
    for term in terms:
        for need in term.pools:
            needs[POOLS, need.pool] = needs.get((POOLS, need.pool), 0) + term.least_of(need)
    return needs


def _caps(terms: Sequence[CompiledTerm], quotas: Sequence[Quota]) -> dict[Cap, str]:
    needs = [need for term in terms for need in term.pools]
    if not needs and not quotas:
        return {}
    limits = [need.quota for need in needs if need.quota] + [quota for quota in quotas if quota.resource == "jobs"]
    limits += [supply.quota for term in terms for supply in term.supplies if isinstance(supply, HostLimit)]
    licences = {(POOLS, need.pool): need.resource for need in needs if not need.quota}
    return licences | {(quota.account, quota.pool): f"room under {quota.label}" for quota in limits}


@lru_cache(maxsize=256)
def _summed_pools(quotas: tuple[Quota, ...]) -> frozenset[int]:
    return frozenset(quota.pool for quota in quotas if quota.account == POOLS and quota.hosts is not None)


def _is_volatile(term: CompiledTerm) -> bool:
    return bool(
        term.units is not None
        or type(term.allocator) not in (Serial, Parallel)
        or any(check.code is Code.SELECT and not check.floor for check in term.filters)
    )


def _first_plan(term: CompiledTerm) -> tuple[int, ...]:
    """The built-in allocators' first plan, if it has few buckets and does not depend on the hosts. Else empty."""
    span, tasks = term.ask.sections.span, term.ask.max_tasks
    is_grouped = term.groups is not None or term.units is not None
    if type(term.allocator) not in (Serial, Parallel) or is_grouped or term.summed or term.cores:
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
    """The filter for a limit on jobs per host. It is no supply, since a job counts once for all its terms."""

    def test(ledger: Ledger, at: int | slice) -> object:
        free = ledger.free[POOLS][quota.pool] if quota.account == POOLS else ledger.vector(quota.account)[at]
        return free > 0 if quota.hosts is None else (free > 0) | ~quota.hosts[at]

    return Filter(Code.HOST_LIMIT, f"{quota.label} allows no more jobs (at most {quota.allowed})", test, quota.limit)


def _join(*places: str) -> str:
    return ", ".join(filter(None, places))
