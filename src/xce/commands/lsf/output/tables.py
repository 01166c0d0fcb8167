"""Helpers that the listings of hosts, queues, users and limits share."""

from collections.abc import Iterator

from xce.commands.command import CommandContext, stream
from xce.commands.effects import Steps
from xce.commands.parsing import Option
from xce.model.errors import XceError

WIDE = Option("-w", "", "do not truncate names")


def print_table(context: CommandContext, lines: Iterator[str]) -> Steps:
    if context.has("-noheader"):
        next(lines)
    yield from stream(lines)
    return 0


def reject_format_with(context: CommandContext, *layouts: str) -> None:
    if context.has("-o") and (other := next(filter(context.has, layouts), None)):
        raise XceError(f"-o does not go with {other}")


def admin_comment(comment: str) -> str:
    return f'\nADMIN ACTION COMMENT: "{comment}"\n' if comment else ""
