"""blstat: the split of each licence's tokens, in the layout of LSF License Scheduler."""

from collections.abc import Iterator

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Err, Out, Steps
from xce.commands.parsing import Option, clip
from xce.model.errors import XceError
from xce.model.licences import LicenceStatus
from xce.util.text import suggestion


def _blstat(context: CommandContext) -> Steps:
    licences = {status.resource: status for status in context.cluster.licences()}
    if not licences:
        yield Err("No license feature found. No resource has a flexlm table.\n")
        return 0
    names = context.values["-t"].split() if context.has("-t") else list(licences)
    for name in names:
        if name not in licences:
            raise XceError(f"{clip(name)}: No such license feature{suggestion(name, licences)}")
    demand = context.cluster.shared_demand()
    for name in names:
        yield Out("".join(f"{line}\n" for line in _lines(licences[name], demand.get(name, 0))))
    return 0


def _lines(status: LicenceStatus, demand: float) -> Iterator[str]:
    """XCE has no licence projects, so every job counts under `default`."""
    in_use, reserved, free, others, wanted = (
        f"{amount:.15g}" for amount in (status.in_use, status.reserved, status.free, status.others, demand)
    )
    yield f"FEATURE: {status.resource}"
    yield f" SERVICE_DOMAIN: {' '.join(status.servers) or '-'}"
    if status.problem:
        yield f" STATUS: unavailable: {status.problem}. No job that needs {status.resource} starts."
    elif status.warning:
        yield f" STATUS: {status.warning}"
    yield f" TOTAL_INUSE: {in_use:<4} TOTAL_RESERVE: {reserved:<4} TOTAL_FREE: {free:<4} OTHERS: {others}"
    yield "  PROJECT                 SHARE   OWN  INUSE RESERVE FREE   DEMAND"
    yield f"  default                 100.0 % 0    {in_use:<5} {reserved:<7} {free:<6} {wanted}"


BLSTAT = Command(
    "blstat",
    "",
    "Show each licence's tokens: checked out by jobs, reserved, free, and held by others.",
    _blstat,
    (Option("-t", "NAMES", "only these licences", True),),
)
