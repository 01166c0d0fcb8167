"""bgadd, bgmod, bgdel and bjgroup: manage and list job groups."""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from xce.commands import values
from xce.commands.command import FAILURE, PAUSE, RECORDS_IN_STEP, Command, CommandContext, collect, stream
from xce.commands.effects import Effect, Err, Out, Steps
from xce.commands.lsf.output import text
from xce.commands.parsing import Option, clip
from xce.commands.selectors import RECENT, clean_period, users
from xce.config.values import MAX_WHOLE, Invalid, name
from xce.model.errors import XceError
from xce.model.job import Job, State
from xce.model.job_groups import checked_path, group_path, parent_path
from xce.model.selection import Selection
from xce.protocol.cluster import JobGroupStatus
from xce.util.text import one_line, to_label

_NONE_FOUND = "No job group found"  # scripts compare the whole of stderr with this
_DELETED_IN_STEP = 400
_COLUMNS = {
    State.PEND: "PEND", State.PSUSP: "PEND", State.RUN: "RUN", State.SSUSP: "SSUSP", State.USUSP: "USUSP",
    State.DONE: "FINISH", State.EXIT: "FINISH",
}  # fmt: skip
_JOBS_HEADER = "GROUP_NAME         NJOBS   PEND    RUN  SSUSP  USUSP FINISH  SLA   JLIMIT  OWNER"
_SLOTS_HEADER = "GROUP_NAME        NSLOTS   PEND    RUN  SSUSP  USUSP    RSV  SLA  OWNER"
_COUNTS = "{:<17} {:>6} {:>6} {:>6} {:>6} {:>6} {:>6}   ()"


def _path(context: CommandContext) -> str:
    if len(context.operands) != 1:
        raise XceError("Give one job group, such as /project/tests")
    return checked_path(to_label(context.operands[0]))


def _limit(context: CommandContext) -> int | None:
    given = context.values.get("-L")
    if given is not None and not (given.isascii() and given.isdigit() and len(given) < len(str(MAX_WHOLE))):
        raise XceError(f"-L {clip(given)}: A job group's limit is a whole number from 0 to {MAX_WHOLE - 1:,}")
    return None if given is None else int(given)


def _bgadd(context: CommandContext) -> Steps:
    path = _path(context)
    context.cluster.add_job_group(context.call.user, path, _limit(context))
    yield Out(f"Job group <{path}> is added.\n")
    return 0


def _bgmod(context: CommandContext) -> Steps:
    path, cluster, user = _path(context), context.cluster, context.call.user
    if len(context.values.keys() & {"-L", "-Ln", "-u"}) != 1:
        raise XceError("Give one of -L, -Ln and -u")
    if context.has("-u"):
        try:
            owner = name(values.label(context.values["-u"]))
        except Invalid:
            raise XceError(f"{clip(context.values['-u'])}: Bad user name") from None
        cluster.set_job_group_owner(user, path, owner)
    else:
        cluster.set_job_group_limit(user, path, _limit(context))
    yield Out(f"Job group {path} is modified.\n")
    return 0


def _bgdel(context: CommandContext) -> Steps:
    cluster, user = context.cluster, context.call.user
    if context.operands == ["0"]:
        owners = users(cluster.config, context.values.get("-u", user))
        groups = yield from collect(cluster.job_groups())
        return (yield from _delete_empty(context, groups, lambda group: owners is None or group.owner in owners))
    path = _path(context)
    if context.has("-u"):
        raise XceError("-u goes with 0, which stands for all empty job groups")
    if context.has("-c") and (groups := (yield from collect(cluster.job_groups(path)))):
        return (yield from _delete_empty(context, groups, lambda _: True))
    cluster.delete_job_group(user, path)
    yield Out(f"Job group {path} is deleted.\n")
    return 0


def _delete_empty(
    context: CommandContext, groups: list[JobGroupStatus], is_chosen: Callable[[JobGroupStatus], bool]
) -> Steps:
    """Delete the chosen groups that have no job, and no subgroup that stays."""

    def delete() -> Iterator[str]:
        kept: set[str] = set()
        for group in reversed(groups):
            if group.path not in kept and is_chosen(group):
                with suppress(XceError):
                    context.cluster.delete_job_group(context.call.user, group.path)
                    yield f"Job group {group.path} is deleted.\n"
                    continue
            kept.add(parent_path(group.path))

    if not (yield from stream(delete(), size=_DELETED_IN_STEP)):
        raise XceError("No empty job group found that you may delete")
    return 0


def _bjgroup(context: CommandContext) -> Steps:
    path = _path(context) if context.operands and context.operands != ["/"] else ""
    found = yield from collect(context.cluster.job_groups(path))
    groups = found[:1] if path and not context.has("-s") else found
    if not groups:
        yield Err(_NONE_FOUND + "\n")
        return FAILURE
    if context.has("-s"):
        groups.sort(key=lambda group: group.path.split("/"))
    in_slots = context.has("-N")
    counts = yield from _count(context, found, _slots if in_slots else lambda job: job.count)
    administrator = next(iter(context.cluster.config.admins), "-")

    def row(group: JobGroupStatus) -> list[object]:
        count = counts[group.path]
        cells = [count.total(), *(count[column] for column in ("PEND", "RUN", "SSUSP", "USUSP", "FINISH"))]
        limit = [] if in_slots else [f"{group.started}/{'-' if group.limit is None else group.limit}"]
        return [one_line(group.path), *cells, *limit, group.owner or administrator]

    header, layout = (_SLOTS_HEADER, _COUNTS + "  {}") if in_slots else (_JOBS_HEADER, _COUNTS + " {:>8}  {}")
    yield from stream(text.table(header, layout, map(row, groups)))
    return 0


def _slots(job: Job) -> int:
    if job.outcome:
        return 0
    return job.run.allocation.tasks if job.run else job.count * (job.spec.request.tasks or (1,))[0]


def _count(
    context: CommandContext, groups: list[JobGroupStatus], weigh: Callable[[Job], int]
) -> Generator[Effect, Any, dict[str, Counter[str]]]:
    """Each group's jobs by column, with those of its subgroups. Finished jobs count for the clean period."""
    cluster, path_of = context.cluster, cache(group_path)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    recent = Selection(ended_after=cluster.now - (clean_period(cluster.config) or RECENT))
    for number, job in enumerate(cluster.select(recent), 1):
        if job.spec.job_group:
            counts[path_of(job.spec.job_group)][_COLUMNS[job.state]] += weigh(job)
        if number % RECORDS_IN_STEP == 0:
            yield PAUSE
    for number, group in enumerate(reversed(groups), 1):
        counts[parent_path(group.path)].update(counts[group.path])
        if number % RECORDS_IN_STEP == 0:
            yield PAUSE
    return counts


_LIMIT = Option("-L", "N", "at most N running and suspended jobs, with those of its subgroups; 0 starts none")

JOB_GROUPS = (
    Command("bgadd", "/GROUP", "Create a job group, and its missing parents.", _bgadd, (_LIMIT,)),
    Command(
        "bgmod",
        "/GROUP",
        "Change a job group. For its owner, the owners of its parents, and administrators.",
        _bgmod,
        (_LIMIT, Option("-Ln", "", "remove the limit"), Option("-u", "USER", "give the group to this user", True)),
    ),
    Command(
        "bgdel",
        "/GROUP | 0",
        "Delete a job group that has no unfinished job, with its subgroups. 0 stands for all of your empty groups.",
        _bgdel,
        (
            Option("-c", "", "delete whichever of the group and its subgroups are empty"),
            Option("-u", "USER", "with 0: the groups of this user or user group, or of all", True),
        ),
    ),
    Command(
        "bjgroup",
        "[/GROUP]",
        "List job groups, with their jobs and limits.",
        _bjgroup,
        (
            Option("-s", "", "sort by hierarchy, and list /GROUP's subgroups too"),
            Option("-N", "", "count slots, not jobs"),
        ),
    ),
)
