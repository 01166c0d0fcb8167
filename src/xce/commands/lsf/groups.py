"""bugroup and bmgroup: list user groups and host groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from xce.commands.command import FAILURE, Command, CommandContext, stream
from xce.commands.effects import Err, Steps
from xce.commands.lsf.output import text
from xce.commands.lsf.output.share_info import format_assignments
from xce.commands.parsing import Option, clip
from xce.model.errors import XceError
from xce.util.text import one_line, suggestion

Groups = Mapping[str, Sequence[str]]

_NAME_WIDTH = 12


def _bugroup(context: CommandContext) -> Steps:
    config = context.cluster.config

    def shares(name: str) -> str:
        group = config.groups[name]
        return format_assignments(group.member_shares or {u: config.user_shares.get(u, 1) for u in group.members})

    return _list(context, "user", {name: group.members for name, group in config.groups.items()}, shares)


def _bmgroup(context: CommandContext) -> Steps:
    return _list(context, "host", context.cluster.config.host_groups)


def _list(context: CommandContext, kind: str, groups: Groups, shares: Callable[[str], str] | None = None) -> Steps:
    if not groups and not context.operands:
        raise XceError(f"No {kind} group defined in the system")
    names, title = dict.fromkeys(context.operands or groups), f"{kind.upper()}S"
    known = {name: groups[name] for name in names if name in groups}
    if context.has("-l"):
        yield from stream(
            f"GROUP_NAME:  {name}\n{title + ':':<13}{_members(members)}\n"
            + (f"SHARES:      {one_line(shares(name))}\n\n" if shares and members else "\n")
            for name, members in known.items()
        )
    elif known:
        cut = _NAME_WIDTH if context.cluster.config.strict_lsf and not context.has("-w") else None
        rows = ((name[:cut], _members(members)) for name, members in known.items())
        yield from stream(text.table(f"GROUP_NAME    {title}", f"{{:<{_NAME_WIDTH}}} {{}}", rows))
    if missing := [name for name in names if name not in groups]:
        advice = suggestion(missing[0], groups) if len(missing) == 1 else ""
        yield Err("".join(f"{clip(name)}: No such user/host group{advice}\n" for name in missing))
    return FAILURE if missing else 0


def _members(names: Iterable[str]) -> str:
    return one_line(" ".join(names)) or "-"


_OPTIONS = (
    Option("-r", "", "accepted: subgroups are always expanded"),
    Option("-w", "", "do not truncate names"),
    Option("-l", "", "a paragraph for each group"),
)

GROUPS = (
    Command("bugroup", "[USER_GROUP]...", "List user groups and their members.", _bugroup, _OPTIONS),
    Command("bmgroup", "[HOST_GROUP]...", "List host groups and their hosts.", _bmgroup, _OPTIONS),
)
