"""Why a single host cannot take a bucket: the first test that it fails."""

from collections.abc import Iterator

import numpy as np

from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.request.filters import Amount
from xce.core.scheduler.resources.hosts import Counts, HostTable
from xce.core.scheduler.resources.ledger import Ledger
from xce.model.reasons import Code, Reason


def typical_bucket(term: CompiledTerm) -> int | Counts:
    """The bucket by which to judge hosts when no plan fits. With ptile by host, each host has its own."""
    span, tasks = term.ask.sections.span, term.ask.min_tasks
    if term.tiles is not None:
        return np.minimum(term.tiles, tasks)
    if span and span.kind == "ptile" and span.size:
        return min(span.size, tasks)
    return term.smallest


def has_only_first_host(term: CompiledTerm) -> bool:
    """Whether every plan has one host, which is then also charged the amounts that are per job."""
    return term.has_per_job_usage and term.smallest == term.ask.max_tasks


def why_not(
    term: CompiledTerm, ledger: Ledger, filter_ledger: Ledger, host: int, tasks: int, is_first_host: bool
) -> str | None:
    """Why a host cannot take a bucket of this many tasks, or None if it can."""
    for check in (*term.fixed, *term.filters):
        if not check.test(filter_ledger, host):
            return check.message
    for supply in term.supplies:
        if supply.room(ledger, host, is_first_host) < tasks:
            return f"needs {supply.wanted(tasks, is_first_host)}; free: {supply.free(ledger, host)[1]}"
    return None


def host_reasons(term: CompiledTerm, table: HostTable, ledger: Ledger, filter_ledger: Ledger) -> Iterator[Reason]:
    """The hosts that cannot take a typical bucket, counted by cause."""
    left = table.present.copy()
    for check in (*term.fixed, *term.filters):
        failing = left & ~check.passing(filter_ledger, table.size)
        if failing.any():
            left &= ~failing
            yield Reason(check.code, check.message, int(failing.sum()), check.subject, term.where)
    sizes, is_first_host = np.broadcast_to(typical_bucket(term), table.size), has_only_first_host(term)
    for supply in term.supplies:
        failing = left & (supply.rooms(ledger, is_first_host) < sizes)
        if failing.any():
            left &= ~failing
            hosts = np.flatnonzero(failing)
            if isinstance(supply, Amount):
                closest = int(hosts[np.maximum(ledger.vector(supply.account)[hosts], 0).argmax()])
            else:
                closest = max(hosts.tolist(), key=lambda host: supply.free(ledger, host)[0])
            amount, free = supply.free(ledger, closest)
            most = f"the most free is {free}, on {table.names[closest]}" if amount else "none is free"
            # Of slots, a user thinks of the whole job's, unless the layout says how many each host must have.
            tasks = term.ask.min_tasks if supply.code is Code.SLOTS and not term.ask.sections.span else sizes[closest]
            text = f"needs {supply.wanted(int(tasks), is_first_host)}; {most}"
            yield Reason(supply.code, text, len(hosts), supply.subject, term.where)
