"""badmin hist, hhist, qhist and mbdhist: the audit log."""

from collections.abc import Container

from xce.commands import values
from xce.commands.command import CommandContext, stream
from xce.commands.effects import Err, Steps
from xce.commands.lsf.output import text
from xce.commands.parsing import clip
from xce.model.audit import CONFIGURATION, DAEMON, HOST, JOURNAL, QUEUE, AuditEvent
from xce.model.errors import XceError
from xce.util.text import one_line


def hist(context: CommandContext, names: list[str]) -> Steps:
    return _list(context, None, set(names))


def hhist(context: CommandContext, names: list[str]) -> Steps:
    """A name need not be known: the host may have been removed since."""
    members = context.cluster.config.expand_hosts(tuple(names))
    return _list(context, [HOST], set() if "all" in names else {*names, *members})


def qhist(context: CommandContext, names: list[str]) -> Steps:
    return _list(context, [QUEUE], set() if "all" in names else set(names))


def mbdhist(context: CommandContext, names: list[str]) -> Steps:
    if names:
        raise XceError(f"{clip(names[0])}: Expected: badmin mbdhist [-t FROM,TO]")
    return _list(context, [CONFIGURATION, DAEMON, JOURNAL], set())


def _list(context: CommandContext, kinds: Container[str] | None, names: set[str]) -> Steps:
    start, end = values.interval(context.values.get("-t", ""), context.cluster.now)
    found = False

    def row(event: AuditEvent) -> str:
        """Empty for an event that is not wanted. It counts towards a chunk, so that a long log blocks no client."""
        nonlocal found
        if (kinds and event.kind not in kinds) or (names and event.name not in names) or not start <= event.time <= end:
            return ""
        found = True
        return _sentence(event, context.cluster.now)

    yield from stream(map(row, context.cluster.audit_log()))
    if not found:
        yield Err("No matching event found\n")
    return 0


def _sentence(event: AuditEvent, now: float) -> str:
    """LSF's line. The year is added to an event that it would otherwise be easy to misdate."""
    words = (
        f"{text.long_time(event.time, year=now - event.time > 180 * 86400)}:",
        f"{event.kind.capitalize()} <{event.name}> {event.action}",
        event.user and f"by {'administrator' if event.by_admin else 'user'} <{event.user}>",
        event.detail and f"({event.detail})",
        event.comment.removesuffix("."),
    )
    return one_line(" ".join(filter(None, words))) + ".\n"
