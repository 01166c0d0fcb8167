"""Formats a rerun's result as text. It imports little, so that `xce rerun` starts quickly."""

from xce.explain.text import page
from xce.model.indices import Indices
from xce.model.selection import JobRef
from xce.protocol.views import Rerun
from xce.util.text import counted

_GROUPS_SHOWN = 10
_RUNS_SHOWN = 4


def abridged(indices: Indices) -> str:
    """`1-9,12`, or the first ranges and `,...`."""
    return str(Indices(indices.runs[:_RUNS_SHOWN])) + ",..." * (len(indices.runs) > _RUNS_SHOWN)


def rerun_text(rerun: Rerun) -> str:
    """What `xce rerun` prints."""
    lines = [rerun.summary]
    for group in rerun.groups[:_GROUPS_SHOWN]:
        indices = JobRef.parse(group.job).indices
        if indices:
            lines.append(f"  {rerun.id}[{abridged(indices)}] {f'with {group.text}' if group.text else 'unchanged'}")
        elif group.text:
            lines.append(f"  with {group.text}")
    if (more := len(rerun.groups) - _GROUPS_SHOWN) > 0:
        lines.append(f"  and {counted(more, 'more group')}")
    return page([*lines, *rerun.notes])
