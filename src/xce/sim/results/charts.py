"""The report's charts, as SVG. Each mark has a title, which a browser shows under the pointer."""

from collections.abc import Callable, Sequence
from html import escape
from math import ceil, floor, log10

Label = Callable[[float], str]

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 210, 58, 12, 10, 26
_WIDE, _NARROW = 1000, 490


def round_ticks(most: float) -> list[float]:
    """From 0 to at least `most`, in about four round steps."""
    rough = max(most, 1) / 4
    power = 10.0 ** floor(log10(rough))
    step = max(1, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough))
    return [step * place for place in range(ceil(max(most, 1) / step) + 1)]


def over_time(
    name: str,
    values: Sequence[float],
    ticks: Sequence[float],
    label: Label,
    times: Sequence[str],
    marks: Sequence[tuple[float, str]],
) -> str:
    """An area with a step for each value. `times` names each step, and `marks` are (place from 0 to 1, text)."""
    width = (_WIDE - _LEFT - _RIGHT) / len(values)
    steps = "".join(f"V{_y(value, ticks):.1f}h{width:.3f}" for value in values)
    parts = [f'<path class="area" d="M{_LEFT} {_y(0, ticks)}{steps}V{_y(0, ticks)}z"/>']
    for place, (value, time) in enumerate(zip(values, times, strict=True)):
        box = f'x="{_LEFT + place * width:.1f}" y="{_TOP}" width="{width:.1f}" height="{_HEIGHT - _TOP - _BOTTOM}"'
        parts.append(f'<rect class="probe" {box}><title>{escape(time)}: {escape(label(value))}</title></rect>')
    for along, text in marks:
        anchor = "end" if along > 0.96 else "middle"
        parts.append(_text(_LEFT + along * (_WIDE - _LEFT - _RIGHT), _HEIGHT - 6, anchor, text))
    return _chart(name, _WIDE, _grid(_WIDE, ticks, label) + parts)


def columns(name: str, values: dict[str, float], label: Label) -> str:
    ticks = round_ticks(max(values.values()))
    room = (_NARROW - _LEFT - _RIGHT) / len(values)
    parts = _grid(_NARROW, ticks, label)
    for place, (text, value) in enumerate(values.items()):
        top = _y(value, ticks)
        left, height = _LEFT + (place + 0.12) * room, _y(0, ticks) - top
        box = f'x="{left:.1f}" y="{top:.1f}" width="{0.76 * room:.1f}" height="{height:.1f}"'
        parts.append(f'<rect class="bar" {box}><title>{escape(text)}: {escape(label(value))}</title></rect>')
        parts.append(_text(_LEFT + (place + 0.5) * room, _HEIGHT - 6, "middle", text))
    return _chart(name, _NARROW, parts)


def shares(name: str, values: dict[str, float]) -> str:
    """A bar for each of the first few values, which are parts of 1."""
    most = max(values.values())
    parts = []
    for place, (text, value) in enumerate(list(values.items())[:5]):
        top, length = 42 * place + 18, (_NARROW - 50) * value / most
        parts.append(_text(0, top - 5, "start", text))
        parts.append(f'<rect class="bar" x="0" y="{top}" width="{length:.1f}" height="16"/>')
        parts.append(_text(length + 6, top + 12, "start", f"{value:.0%}"))
    return _chart(name, _NARROW, parts)


def _y(value: float, ticks: Sequence[float]) -> float:
    return _HEIGHT - _BOTTOM - (_HEIGHT - _TOP - _BOTTOM) * min(1, value / ticks[-1])


def _grid(width: int, ticks: Sequence[float], label: Label) -> list[str]:
    return [
        f'<path class="grid" d="M{_LEFT} {_y(tick, ticks):.1f}H{width - _RIGHT}"/>'
        + _text(_LEFT - 8, _y(tick, ticks) + 4, "end", label(tick))
        for tick in ticks
    ]


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _chart(name: str, width: int, parts: list[str]) -> str:
    return f'<svg viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{escape(name)}">{"".join(parts)}</svg>'
