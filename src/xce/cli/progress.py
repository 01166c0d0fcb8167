"""Shows the progress of a long command on stderr."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from xce.util.text import duration, one_line

LINE_EVERY = 30  # seconds between two lines, where stderr is not a terminal

_BAR = 20
_REDRAW_EVERY = 0.1
_ESTIMATE_AFTER = 3  # seconds


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the fraction done.

    A terminal gets a bar, which is erased at the end. A file or a pipe gets a line every `LINE_EVERY` seconds.
    """
    label, is_terminal = one_line(label), sys.stderr.isatty()
    began = shown = monotonic()
    furthest = 0.0

    def draw(text: str) -> None:
        print(f"\r{text[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    def show(part: float) -> None:
        nonlocal furthest, shown
        now, furthest = monotonic(), min(1, max(furthest, part))
        if now - shown < (_REDRAW_EVERY if is_terminal else LINE_EVERY):
            return
        shown, left = now, ""
        if now - began >= _ESTIMATE_AFTER and 0.02 < furthest < 0.99:
            left = f", about {duration(round((now - began) * (1 - furthest) / furthest) or 1)} left"
        if is_terminal:
            draw(f"{label} [{'#' * round(furthest * _BAR):{_BAR}}] {furthest:4.0%}{left}")
        else:
            print(f"{label}: {furthest:.0%}{left}", file=sys.stderr, flush=True)

    if is_terminal:
        draw(label)
    try:
        yield show
    finally:
        if is_terminal:
            draw("")
