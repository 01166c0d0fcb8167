"""Why a single host cannot take a bucket: the first test that it fails."""

from collections.abc import Iterator

import numpy as np

from xce.core.scheduler.request.compiled import CompiledTerm
from xce.core.scheduler.request.filters import Amount
from xce.core.scheduler.resources.hosts import Counts, HostTable
from xce.core.scheduler.resources.ledger import Ledger
from xce.model.reasons import Code, Reason


def typical_bucket(part: CompiledTerm) -> int | Counts:
    """The bucket by which to judge hosts when no plan fits. With ptile by host, each host has its own."""
    span, tasks = part.ask.sections.span, part.ask.min_tasks
    if part.tiles is not None:
        return np.minimum(part.tiles, tasks)
    if span and span.kind == "ptile" and span.size:
        return min(span.size, tasks)
    return part.smallest


def always_leads(part: CompiledTerm) -> bool:
    """Whether the one host of every plan must bear the amounts that are charged once."""
    return part.has_lead and part.smallest == part.ask.max_tasks


def why_not(part: CompiledTerm, ledger: Ledger, seen: Ledger, host: int, tasks: int, lead: bool) -> str | None:
    for check in (*part.fixed, *part.filters):
        if not check.test(seen, host):
            return check.complaint
    for supply in part.supplies:
        if supply.room(ledger, host, lead) < tasks:
            return f"needs {supply.wanted(tasks, lead)}; free: {supply.free(ledger, host)[1]}"
    return None


def host_reasons(part: CompiledTerm, table: HostTable, ledger: Ledger, seen: Ledger) -> Iterator[Reason]:
    """The hosts that cannot take a typical bucket, counted by cause."""
    left = np.ones(table.size, np.bool_)
    for check in (*part.fixed, *part.filters):
        failing = left & ~check.passing(seen, table.size)
        if failing.any():
            left &= ~failing
            yield Reason(check.code, check.complaint, int(failing.sum()), check.subject, part.where)
    sizes, lead = np.broadcast_to(typical_bucket(part), table.size), always_leads(part)
    for supply in part.supplies:
        failing = left & (supply.rooms(ledger, lead) < sizes)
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
            tasks = part.ask.min_tasks if supply.code is Code.SLOTS and not part.ask.sections.span else sizes[closest]
            text = f"needs {supply.wanted(int(tasks), lead)}; {most}"
            yield Reason(supply.code, text, len(hosts), supply.subject, part.where)
