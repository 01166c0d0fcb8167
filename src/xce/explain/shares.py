"""Who is ahead under fair share, and why. The fields are the JSON keys of `xce shares`."""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from xce.control import Controller
from xce.explain.words import page
from xce.sched.fairshare import ADVANCE, Share
from xce.text import columns, duration, listed

_NOT_IN_USE = "No queue picks by fair share, so past use decides nothing."
_LEVELS = ("project", "group", "user")


class Row(Struct, frozen=True):
    """Fractions are among the rows that have the same parent."""

    path: tuple[str, ...]  # project, group and user, or the start of that; a user in no group has "" for it
    shares: float
    entitled: float
    got: float
    used: float  # decayed slot-seconds
    running: int  # slots
    pending: int  # jobs
    standing: float | None  # use for each share, least first; None with no shares


class Shares(Struct, frozen=True):
    summary: str
    queues: list[str]  # those that pick by fair share
    half_life: float
    tree: list[Row]  # parents before children, and siblings in the order in which they are served


def shares(controller: Controller) -> Shares:
    config, scheduler = controller.config, controller.scheduler
    queues = [name for name, queue in config.queues.items() if (queue.picker or config.picker) == "fairshare"]
    nodes = scheduler.fair_share.tree(scheduler.backlog.lines.values(), controller.now)
    tree = [
        Row(n.path, n.shares, n.entitled, n.got, n.used, n.running, n.pending, n.standing if n.standing < inf else None)
        for n in nodes
    ]
    competing = (line for line in scheduler.backlog.lines.values() if line.tier and line.request.queue in queues)
    summary = _who_is_next(scheduler.fair_share.tree(competing, controller.now)) if queues else _NOT_IN_USE
    return Shares(summary, queues, config.half_life, tree)


def _who_is_next(nodes: list[Share]) -> str:
    waiting = [node for node in nodes if node.pending and len(node.path) == len(_LEVELS)]
    if len(waiting) < 2:
        return (
            f"Only {waiting[0].path[-1]} has jobs waiting for a turn." if waiting else "No job is waiting for its turn."
        )
    first, second = (node.path for node in waiting[:2])
    depth = next(depth for depth in range(1, len(_LEVELS) + 1) if first[:depth] != second[:depth])
    ours, theirs = (next(node for node in nodes if node.path == path[:depth]) for path in (first, second))
    if ours.standing == theirs.standing:
        return f"{first[-1]} and {second[-1]} are level, so they take turns."
    return f"{first[-1]} goes next: {_record(ours)}, while {_record(theirs)}."


def _record(node: Share) -> str:
    running = f" and {node.running:,} running" if node.running else ""
    return f"{_name(node.path)} has {node.got:.0%} of the use{running} on {node.entitled:.0%} of the shares"


def _name(path: tuple[str, ...]) -> str:
    if len(path) == len(_LEVELS):
        return path[-1]
    return f"{_LEVELS[len(path) - 1]} {path[-1]}" if path[-1] else "no group"


def shares_text(told: Shares) -> str:
    return page(_lines(told))


def _lines(told: Shares) -> Iterator[str]:
    yield told.summary
    if not told.tree:
        return
    rows = [("", "SHARES", "ENTITLED", "GOT", "SLOT-HOURS", "RUNNING", "PENDING", "STANDING")]
    grouped = {row.path[0] for row in told.tree if len(row.path) > 1 and row.path[1]}
    for row in told.tree:
        depth = len(row.path) - 1 - (len(row.path) > 1 and row.path[0] not in grouped)
        if len(row.path) != 2 or row.path[0] in grouped:
            figures = (f"{row.shares:g}", f"{row.entitled:.0%}", f"{row.got:.0%}", f"{row.used / 3600:,.1f}")
            standing = "last" if row.standing is None else f"{row.standing / 3600:,.2f}"
            rows.append(("  " * depth + _name(row.path), *figures, f"{row.running:,}", f"{row.pending:,}", standing))
    yield ""
    yield from columns(rows, right=range(1, len(rows[0])), indent="")
    yield ""
    yield "STANDING is slot-hours for each share, and at each level the lowest goes first."
    yield f"Use halves every {duration(told.half_life)}; a running slot counts {duration(ADVANCE)} in advance."
    if told.queues:
        yield f"Fair share orders the queue{'s' * (len(told.queues) > 1)} {listed(told.queues)}."
