"""`xce shares`: who goes next under fair share, and why. The fields are its JSON keys."""

from collections.abc import Iterator, Sequence
from math import inf

from msgspec import Struct

from xce.config.schema import ShareLevel
from xce.core import Queries
from xce.core.scheduler.inspect import RUNNING_SLOT_CHARGE, Share
from xce.explain.text import page
from xce.util.text import columns, duration, listed

_NOT_IN_USE = "No queue picks by fair share, so past use decides nothing."


class Row(Struct, frozen=True):
    """One node of a fair share tree. Fractions are among the rows that have the same parent."""

    path: tuple[str, ...]  # names, from the top level down; a user in no group has "" for it
    shares: float
    entitled: float
    got: float
    used: float  # decayed slot-seconds
    running: int  # slots
    pending: int  # jobs
    standing: float | None  # use for each share, least first; None with no shares
    level: ShareLevel = "user"


class Shares(Struct, frozen=True):
    """The cluster's fair share tree and those of its queues, with a summary."""

    summary: str
    queues: list[str]  # those that pick by fair share
    half_life: float
    tree: list[Row]  # parents before children, and siblings in the order in which they are served
    queue_trees: dict[str, list[Row]] = {}  # of the queues that have shares of their own


def shares(queries: Queries) -> Shares:
    config, tree = queries.config, queries.inspector.share_tree
    queues = [name for name, queue in config.queues.items() if (queue.picker or config.picker) == "fairshare"]
    own = [name for name in queues if config.queues[name].shares]
    sentences = {
        queue: sentence for queue in (None, *own) if (sentence := _who_is_next(tree(queue, competing_in=queues)))
    }
    summary = " ".join(f"In queue {queue}: {sentence}" if queue else sentence for queue, sentence in sentences.items())
    return Shares(
        (summary or "No job is waiting for its turn.") if queues else _NOT_IN_USE,
        queues,
        config.half_life,
        _rows(tree()),
        {queue: _rows(tree(queue)) for queue in own},
    )


def _rows(nodes: list[Share]) -> list[Row]:
    return [
        Row(n.path, n.shares, n.entitled, n.got, n.used, n.running, n.pending, standing, n.level)
        for n in nodes
        for standing in [n.standing if n.standing < inf else None]
    ]


def _who_is_next(nodes: list[Share]) -> str:
    waiting: list[list[Share]] = []  # each leaf that has pending jobs, after the nodes above it
    above: list[Share] = []
    for node in nodes:
        above[len(node.path) - 1 :] = [node]
        if node.pending and node.is_leaf:
            waiting.append(above.copy())
    if len(waiting) < 2:
        return f"Only {_name(waiting[0][-1])} has jobs waiting for a turn." if waiting else ""
    first, second = waiting[:2]
    ours, theirs = next(pair for pair in zip(first, second, strict=False) if pair[0] is not pair[1])
    if ours.standing == theirs.standing:
        return f"{_name(first[-1])} and {_name(second[-1])} are level, so they take turns."
    return f"{_name(first[-1])} goes next: {_use_and_shares(ours)}, while {_use_and_shares(theirs)}."


def _use_and_shares(node: Share) -> str:
    running = f" and {node.running:,} running" if node.running else ""
    return f"{_name(node)} has {node.got:.0%} of the use{running} on {node.entitled:.0%} of the shares"


def _name(node: Share | Row) -> str:
    if node.level == "user":
        return node.path[-1]
    return f"{node.level} {node.path[-1]}" if node.path[-1] else "no group"


def shares_text(result: Shares) -> str:
    return page(_lines(result))


def _lines(result: Shares) -> Iterator[str]:
    yield result.summary
    tables = shown_trees(result)
    if not tables:
        return
    for title, shown in tables.items():
        rows = [(title, "SHARES", "ENTITLED", "GOT", "SLOT-HOURS", "RUNNING", "PENDING", "STANDING")]
        for depth, row in shown:
            figures = (f"{row.shares:g}", f"{row.entitled:.0%}", f"{row.got:.0%}", f"{row.used / 3600:,.1f}")
            standing = "last" if row.standing is None else f"{row.standing / 3600:,.2f}"
            rows.append(("  " * depth + _name(row), *figures, f"{row.running:,}", f"{row.pending:,}", standing))
        yield ""
        yield from columns(rows, right=range(1, len(rows[0])), indent="")
    yield ""
    yield "STANDING is slot-hours for each share, and at each level the lowest goes first."
    charge = duration(RUNNING_SLOT_CHARGE)
    yield f"Use halves every {duration(result.half_life)}; a running slot counts {charge} in advance."
    if result.queues:
        yield f"Fair share orders the queue{'s' * (len(result.queues) > 1)} {listed(result.queues)}."


def shown_trees(result: Shares) -> dict[str, list[tuple[int, Row]]]:
    """The rows to print, with their indentation, by title. The cluster's tree has none, and is shown if in use."""
    is_used = not result.queue_trees or len(result.queues) > len(result.queue_trees)
    trees = {"": result.tree if is_used else [], **{f"Queue {name}": rows for name, rows in result.queue_trees.items()}}
    return {title: list(_indented(rows)) for title, rows in trees.items() if rows}


def _indented(rows: Sequence[Row]) -> Iterator[tuple[int, Row]]:
    """Leaves out the level of groups wherever it holds only users without a group."""
    grouped = {row.path[:-1] for row in rows if row.path[-1]}
    parents = {row.path[:-1] for row in rows}
    hidden = {row.path for row in rows if row.path[:-1] not in grouped and row.path in parents}
    for row in rows:
        if row.path not in hidden:
            yield sum(row.path[:length] not in hidden for length in range(1, len(row.path))), row
