"""Formats names, durations, sizes, tables and users' text for display.

The formats that LSF fixes are in `xce.commands.lsf.output.text`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

SIZE_PREFIXES = "KMGTPEZ"

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def nearest(name: str, names: Iterable[str]) -> str | None:
    """Return the closest match for a mistyped `name`, or None if none is close."""
    from difflib import get_close_matches  # slow to import, and only a mistake needs it

    by_lower: dict[str, list[str]] = {}
    for candidate in names:
        by_lower.setdefault(candidate.lower(), []).append(candidate)
    word = name[:100].lower()
    close = get_close_matches(word, by_lower, n=1) or [c for c in by_lower if len(word) > 2 and word in c]
    # Case only decides between names that differ in nothing else, as -w and -W.
    return get_close_matches(name[:100], by_lower[close[0]], n=1, cutoff=0)[0] if close else None


def suggestion(name: str, names: Iterable[str]) -> str:
    """Return "; did you mean X?" for the closest match, or an empty string."""
    match = nearest(name, names)
    return f"; did you mean {match}?" if match else ""


def counted(count: int, noun: str) -> str:
    """Format a count with its noun: `1 job`, `2,000 jobs`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str]) -> str:
    """Join items as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def duration(seconds: float, *, exact: bool = False) -> str:
    """Format a duration in its two largest units, such as `1 h 20 min`. With `exact`, as for a limit, in all units."""
    if seconds < 10:
        return f"{round(max(0, seconds), 1):g} s"
    rest = round(seconds)
    units = [(name, length) for name, length in _TIME_UNITS if rest >= length]
    parts = []
    for name, length in units if exact else units[:2]:
        count, rest = divmod(rest, length)
        parts += [f"{count:,} {name}"] if count else []
    return " ".join(parts)


def size(amount: float, decimals: int = 2) -> str:
    """Format a number of bytes in binary units, such as `64 GB` or `1.5 MB`."""
    count = abs(round(amount))
    if not count:
        return "0 MB"
    power = min(max((count.bit_length() - 1) // 10, 1), len(SIZE_PREFIXES))
    if power > 1 and count < 10 * 1024**power and count % 1024 ** (power - 1) == 0 and 4 * count % 1024**power:
        power -= 1  # 4000 MB, as it was written, rather than 3.91 GB
    return f"{round(amount / 1024**power, decimals):.15g} {SIZE_PREFIXES[power - 1]}B"


def columns(rows: Sequence[Sequence[str]], right: Iterable[int] = (), indent: str = "  ") -> Iterator[str]:
    """Align rows in columns. Those numbered in `right` are right-aligned, and empty ones are omitted."""
    widths, flush_right = [max(map(len, column)) for column in zip(*rows, strict=True)], set(right)
    for row in rows:
        cells = [
            cell.rjust(width) if place in flush_right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        ]
        yield (indent + "  ".join(cells)).rstrip()


def to_bytes(text: str) -> bytes:
    """Encode text, restoring any non-UTF-8 bytes that `surrogateescape` preserved."""
    return text.encode(errors="surrogateescape")


def to_label(text: str) -> str:
    """Escape non-UTF-8 bytes, so that the text can be stored."""
    return to_bytes(text).decode(errors="backslashreplace")


def one_line(text: str | bytes | None) -> str:
    """Escape newlines and control characters, so that a user's text cannot add rows or control the terminal."""
    if not isinstance(text, str):
        text = (text or b"").decode(errors="backslashreplace")
    if text.isprintable():
        return text
    text = text.strip("\n").replace("\n", ";").replace("\t", " ")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def as_cell(cell: str) -> str:
    """Quote a CSV cell that a spreadsheet would run as a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
