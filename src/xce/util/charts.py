"""Draws the charts of the dashboard and of the simulator's report, as HTML and SVG without scripts.

All text is escaped here. Each page's style sheet sets the colours and heights. Each mark has a title, which a browser
shows under the pointer.
"""

from collections.abc import Callable, Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

Formatter = Callable[[float], str]

DAY = 86400

_TICK_STEPS = (
    1,
    5,
    15,
    60,
    300,
    900,
    1800,
    3600,
    7200,
    21600,
    43200,
    *(DAY * n for n in (1, 2, 7, 14, 30, 60, 180, 365)),
)
_PLOT_WIDTH, _PLOT_HEIGHT = 1000, 100  # of a time series, which the style sheet stretches
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 490, 210, 58, 12, 10, 26  # of a bar chart, and its margins
_MAX_SHARES = 5


class Sample(NamedTuple):
    """A quantity's mean over one interval of time."""

    start: float
    end: float
    value: float


def axis_top(peak: float) -> float:
    """Round a peak up to a number whose half is round too."""
    if peak <= 2:
        return 2
    unit = 10.0 ** floor(log10(peak))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= peak)


def time_ticks(start: float, span: float, utc_offset: float, max_ticks: int = 6) -> tuple[float, list[float]]:
    """Return a round step, and the times in the period that are multiples of it in local time."""
    step = next((step for step in _TICK_STEPS if span / step < max_ticks), span / max_ticks)
    first = start + -(start + utc_offset) % min(step, DAY)
    return step, [first + step * count for count in range(ceil((start + span - first) / step))]


def time_series(
    samples: Sequence[Sample],
    top: float,
    ticks: Sequence[tuple[float, str]],
    format_value: Formatter,
    format_time: Formatter,
    end_label: str = "",
    thresholds: Sequence[tuple[str, float]] = (),
) -> str:
    """Draw an area chart of consecutive samples, from 0 to `top`.

    Each tick is a time and its label. Each threshold is the class and the value of a horizontal line.
    """
    start, span = samples[0].start, samples[-1].end - samples[0].start
    points, hover_areas = list[str](), ""
    for sample in samples:
        left, right = (round((moment - start) / span * _PLOT_WIDTH, 1) for moment in (sample.start, sample.end))
        points.append(f"{(left + right) / 2 if points else 0:g},{_PLOT_HEIGHT * (1 - sample.value / top):.1f}")
        title = escape(f"{format_time(sample.start)}: {format_value(sample.value)}")
        hover_areas += f'<rect x="{left}" width="{right - left:.1f}" height="100"><title>{title}</title></rect>'
    line = f"M{' '.join(points)}H{_PLOT_WIDTH}"
    rules = "".join(
        f'<path class="{escape(look)}" d="M0 {_PLOT_HEIGHT * (1 - value / top):.1f}H{_PLOT_WIDTH}"/>'
        for look, value in thresholds
    )
    scale = "".join(f"<span>{escape(format_value(value))}</span>" for value in (top, top / 2, 0))
    labels = "".join(
        f'<text x="{percent}%" y="16" text-anchor="middle">{escape(label)}</text>'
        for moment, label in ticks
        if 2 < (percent := round(100 * (moment - start) / span, 1)) < (89 if end_label else 96)  # clear of the edges
    )
    return (
        f'<div class="scale" aria-hidden="true">{scale}</div>'
        '<svg class="plot" viewBox="0 0 1000 100" preserveAspectRatio="none" aria-hidden="true">'
        '<path class="grid" d="M0 0H1000M0 50H1000M0 100H1000"/>'
        f'<path class="area" d="{line}V100H0Z"/><path class="line" d="{line}"/>{rules}{hover_areas}</svg>'
        f'<svg class="ticks" aria-hidden="true">{labels}'
        f'<text x="100%" y="16" text-anchor="end">{escape(end_label)}</text></svg>'
    )


def histogram(name: str, values: dict[str, float], format_value: Formatter) -> str:
    """Draw a column for each labelled value."""
    top, room = axis_top(max(values.values())), (_WIDTH - _LEFT - _RIGHT) / len(values)

    def y(value: float) -> float:
        return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * value / top

    parts = []
    for tick in (0, top / 2, top):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, "end", format_value(tick)))
    for index, (label, value) in enumerate(values.items()):
        left = _LEFT + (index + 0.12) * room
        box = f'x="{left:.1f}" y="{y(value):.1f}" width="{0.76 * room:.1f}" height="{y(0) - y(value):.1f}"'
        parts.append(f'<rect class="bar" {box}><title>{escape(f"{label}: {format_value(value)}")}</title></rect>')
        parts.append(_text(_LEFT + (index + 0.5) * room, _HEIGHT - 6, "middle", label))
    return _svg(name, parts)


def share_bars(name: str, shares: dict[str, float]) -> str:
    """Draw a horizontal bar for each of the first few shares, which are fractions of 1."""
    largest = max(shares.values())
    parts = []
    for index, (label, share) in enumerate(list(shares.items())[:_MAX_SHARES]):
        top, length = 42 * index + 18, (_WIDTH - 50) * share / largest
        parts.append(_text(0, top - 5, "start", label))
        parts.append(f'<rect class="bar" x="0" y="{top}" width="{length:.1f}" height="16"/>')
        parts.append(_text(length + 6, top + 12, "start", f"{share:.0%}"))
    return _svg(name, parts)


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(name: str, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(name)}">{"".join(parts)}</svg>'
