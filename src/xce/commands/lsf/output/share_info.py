"""The fair share tree, as `bqueues -l` and `bqueues -r` print it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from xce.commands.lsf.output import text
from xce.model.spec import DEFAULT_PROJECT
from xce.protocol.cluster import ShareStatus
from xce.util.text import one_line

_HEADER = " USER/GROUP   SHARES  PRIORITY  STARTED  RESERVED  CPU_TIME  RUN_TIME   ADJUST"
_LAYOUT = "{:<13} {:>6.10g} {:>9.3f} {:>8} {:>9} {:>9.1f} {:>9.0f} {:>8.3f}"
_NO_GROUP = "others"
_UNNAMED = {"project": DEFAULT_PROJECT, "group": ""}  # where a job without -P, and a user without a group, is counted


def share_info(queue: str, tree: Iterable[ShareStatus], *, recursive: bool) -> Iterator[str]:
    """A table for the top level, or for each level. A level with only the default project, or no group, is skipped."""
    children: dict[tuple[str, ...], list[ShareStatus]] = defaultdict(list)
    for node in tree:
        children[node.path[:-1]].append(node)

    def level(parent: tuple[str, ...], title: str) -> Iterator[str]:
        nodes = children[parent]
        while len(nodes) == 1 and nodes[0].path[-1] == _UNNAMED.get(nodes[0].level) and children[nodes[0].path]:
            nodes = children[nodes[0].path]
        if not nodes:
            return
        yield f"\nSHARE_INFO_FOR: {title}/\n"
        rows = ((_name(node), node.shares, _priority(node), node.running, 0, 0, node.used, 0) for node in nodes)
        yield from text.table(_HEADER, _LAYOUT, rows)
        for node in nodes if recursive else ():
            yield from level(node.path, f"{title}/{_name(node)}")

    return level((), queue)


def format_assignments(shares: Mapping[str, float]) -> str:
    return " ".join(f"[{name}, {amount:.10g}]" for name, amount in shares.items())


def _name(node: ShareStatus) -> str:
    return "_".join(one_line(node.path[-1]).split()) or _NO_GROUP


def _priority(node: ShareStatus) -> float:
    """As in LSF, the highest goes first: 1 without any use, and 0 without shares."""
    return 1 / (1 + node.use_per_share / 3600)
