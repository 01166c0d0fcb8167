"""Numbers as shapes: charts, the map of hosts and the tree of a trace."""

import time
from collections.abc import Sequence
from math import ceil, floor, log10
from typing import Any, NamedTuple

MAP_CELLS = 600
SHADES = 4  # besides idle

_WIDTH, _HEIGHT = 1000, 100
_MOST_TICKS = 6
_TICK_STEPS = (300, 900, 3600, 2 * 3600, 6 * 3600, 2 * 86400, 7 * 86400)


class Chart(NamedTuple):
    line: str  # an SVG path
    top: float
    mean: float
    ticks: list[tuple[float, str]]  # how far across, in percent
    columns: list[tuple[float, float, str]]  # x, width and what to say of it


def chart(parts: Sequence[tuple[float, float, float]], capacity: float = 0) -> Chart:
    """Each part has its start, its end and its mean."""
    first, span = parts[0][0], parts[-1][1] - parts[0][0]
    peak = max(value for _, _, value in parts)
    top = capacity if capacity >= round(peak) and capacity else _round_up(peak)
    points, columns = list[str](), []
    for start, end, value in parts:
        left, right = (round((moment - first) / span * _WIDTH, 1) for moment in (start, end))
        y = round(_HEIGHT * (1 - value / top), 1)
        points += [f"{(left + right) / 2 if points else 0:g},{y:g}"]
        said = time.strftime("%b %-d %H:%M", time.localtime(start)) + f": {round(value, 1):,.10g}"
        columns.append((left, round(right - left, 1), said))
    mean = sum((end - start) * value for start, end, value in parts) / span
    return Chart(f"M{' '.join(points)}H{_WIDTH}", top, mean, _ticks(first, span), columns)


def _ticks(first: float, span: float) -> list[tuple[float, str]]:
    """At round local times, and clear of the edges."""
    step, offset = next(step for step in _TICK_STEPS if span / step < _MOST_TICKS), time.localtime(first).tm_gmtoff
    moments = range(ceil((first + offset) / step) * step - offset, int(first + span), step)
    form = "%H:%M" if step < 86400 else "%b %-d"
    ticks = [(round(100 * (each - first) / span, 1), time.strftime(form, time.localtime(each))) for each in moments]
    return [tick for tick in ticks if 2 < tick[0] < 89]


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    if value <= 2:
        return 2
    unit = 10.0 ** floor(log10(value))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= value)


class Cell(NamedTuple):
    look: str  # a shade of use, or the worst state of its hosts
    use: str
    title: str
    host: str  # if it stands for one
    offset: int  # of its first host


class HostMap(NamedTuple):
    cells: list[Cell]
    hosts_in_cell: int


def host_map(hosts: Sequence[tuple[str, str, int, int]]) -> HostMap:
    """Each host has its name, state, used slots and slots. In a large cluster, neighbours share a cell."""
    size = max(1, ceil(len(hosts) / MAP_CELLS))
    size = size if size <= 5 else 5 * ceil(size / 5)
    return HostMap([_cell(hosts[start : start + size], start) for start in range(0, len(hosts), size)], size)


def _cell(hosts: Sequence[tuple[str, str, int, int]], offset: int) -> Cell:
    names, states, used, slots = zip(*hosts, strict=True)
    share = sum(used) / (sum(slots) or 1)
    troubles = {state: count for state in ("unavailable", "quarantined", "closed") if (count := states.count(state))}
    shade = SHADES if share >= 1 else ceil(share * (SHADES - 1))
    name = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
    notes = "".join(f", {count} {state}" if len(names) > 1 else f", {state}" for state, count in troubles.items())
    look, use = next(iter(troubles), f"use{shade}"), f"{sum(used):,} of {sum(slots):,} slots"
    return Cell(look, use, f"{name}: {use} in use{notes}", names[0] if len(names) == 1 else "", offset)


def tree(entries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A trace's entries, with those between a `begin` and its `end` as its `children`."""
    open_lists: list[list[dict[str, Any]]] = [[]]
    for entry in entries:
        if entry["kind"] == "end":
            open_lists.pop()
            continue
        node = {**entry, "children": []}
        open_lists[-1].append(node)
        if entry["kind"] == "begin":
            open_lists.append(node["children"])
    return open_lists[0]
