"""Prepares the dashboard's figures: charts, the host map and the decision trace's tree."""

import time
from collections.abc import Sequence
from math import ceil, floor, log, log2
from typing import Any, NamedTuple

from markupsafe import Markup

from xce.util import charts
from xce.util.charts import Sample
from xce.util.text import duration, size
from xce.web.filters import number

MAP_CELLS = 600
SHADES = 4  # besides idle


class Chart(NamedTuple):
    """A time series on the overview page."""

    html: Markup
    mean: float


def chart(samples: Sequence[Sample], capacity: float = 0) -> Chart:
    """Draw samples that end now. The axis ends at `capacity`, if one is given and the peak is within it."""
    start, span = samples[0].start, samples[-1].end - samples[0].start
    peak = max(sample.value for sample in samples)
    step, times = charts.time_ticks(start, span, time.localtime(start).tm_gmtoff)
    layout = "%H:%M" if step < charts.DAY else "%b %-d"
    html = charts.time_series(
        samples,
        top=capacity if capacity and capacity >= round(peak) else charts.axis_top(peak),
        ticks=[(moment, time.strftime(layout, time.localtime(moment))) for moment in times],
        format_value=number,
        format_time=lambda moment: time.strftime("%b %-d %H:%M", time.localtime(moment)),
        end_label="now",
    )
    return Chart(Markup(html), sum((sample.end - sample.start) * sample.value for sample in samples) / span)


def memory_chart(samples: Sequence[Sample], reserved: int, limit: int | None) -> Markup:
    """Draw a job's memory use against its reservation and limit. Times are seconds since its start."""
    thresholds = [(look, value) for look, value in (("reserved", reserved), ("limit", limit)) if value]
    highest = max(1, *(sample.value for sample in samples), *(value for _, value in thresholds))
    unit, span = 1024 ** floor(log(highest, 1024)), samples[-1].end
    top = min(charts.axis_top(highest / unit), 2 ** ceil(log2(highest / unit))) * unit
    html = charts.time_series(
        samples,
        top=top,
        ticks=[(tick, duration(tick)) for tick in charts.time_ticks(0, span, 0, 5)[1] if tick < 0.8 * span],
        format_value=lambda amount: size(round(amount), 1) if amount else "0",
        format_time=lambda seconds: f"After {duration(seconds)}",
        end_label=duration(span),
        thresholds=thresholds,
    )
    return Markup(html)


class Cell(NamedTuple):
    """One square of the host map, for one host or several."""

    look: str  # a shade of use, or the worst state of its hosts
    use: str
    title: str
    host: str  # empty if the cell has several
    offset: int  # of its first host


class HostMap(NamedTuple):
    """A grid that shows the slot usage and state of every host."""

    cells: list[Cell]
    hosts_in_cell: int


def host_map(hosts: Sequence[tuple[str, str, int, int]]) -> HostMap:
    """Build the map from (name, state, used slots, slots). In a large cluster, adjacent hosts share a cell."""
    step = max(1, ceil(len(hosts) / MAP_CELLS))
    step = step if step <= 5 else 5 * ceil(step / 5)
    return HostMap([_cell(hosts[start : start + step], start) for start in range(0, len(hosts), step)], step)


def _cell(hosts: Sequence[tuple[str, str, int, int]], offset: int) -> Cell:
    names, states, used, slots = zip(*hosts, strict=True)
    share = sum(used) / (sum(slots) or 1)
    problems = {state: count for state in ("unavailable", "quarantined", "closed") if (count := states.count(state))}
    shade = SHADES if share >= 1 else ceil(share * (SHADES - 1))
    name = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
    notes = "".join(f", {count} {state}" if len(names) > 1 else f", {state}" for state, count in problems.items())
    look, use = next(iter(problems), f"use{shade}"), f"{sum(used):,} of {sum(slots):,} slots"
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
