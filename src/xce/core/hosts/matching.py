"""The hosts that a requirement selects, for the commands that list hosts."""

import numpy as np
from msgspec.structs import replace

from xce.core.scheduler.request.select import EVERY_HOST, compile_expression, names_in
from xce.core.scheduler.state import SchedulerState
from xce.model.errors import XceError
from xce.resreq import Expression, Kind, Name, Operation, Primary, ResreqError, Text, Unary, effective


def matching_hosts(scheduler_state: SchedulerState, requirement: str, origin: str, order: str) -> list[str]:
    table, ledgers = scheduler_state.table, scheduler_state.ledgers
    try:
        wanted = effective((requirement,), None, f"order[{order}]" if order else "", known=table.known)
    except ResreqError as error:
        raise XceError(str(error)) from None
    if not isinstance(wanted, Primary):
        raise XceError("Hosts are chosen by one select[] and order[], not by a compound or alternative requirement")
    if not table.size:
        return []
    passing = np.ones(table.size, np.bool_)
    if wanted.select is not None:
        # The scheduler looks only at hosts that answer, so to it every status is ok.
        if_up, if_down = (
            compile_expression(_with_status(wanted.select, status), ledgers, origin)(ledgers.live, EVERY_HOST)
            for status in ("ok", "unavail")
        )
        needs_report = any(table.known[name] in (Kind.LOAD, Kind.CONSUMABLE) for name in names_in(wanted.select))
        passing = np.where(table.unavailable, np.logical_and(if_down, not needs_report), if_up)
    hosts = np.array(table.in_config_order())
    hosts = hosts[np.flatnonzero(passing[hosts])]
    if wanted.order:
        hosts = hosts[np.lexsort((-scheduler_state.ranking.scores(wanted.order)[hosts], table.unavailable[hosts]))]
    return [table.names[host] for host in hosts]


def _with_status(expression: Expression, status: str) -> Expression:
    match expression:
        case Name("status"):
            return Text(status)
        case Unary(_, operand):
            return replace(expression, operand=_with_status(operand, status))
        case Operation(_, operands):
            return replace(expression, operands=tuple(_with_status(operand, status) for operand in operands))
    return expression
