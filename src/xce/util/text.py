"""Names, numbers, columns and users' own text, as people read them. LSF's own ways are in
`xce.commands.lsf.output.text`.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

SIZE_PREFIXES = "KMGTPEZ"

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def nearest(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` most likely stands for, if any is close."""
    from difflib import get_close_matches  # slow to import, and only a mistake needs it

    by_lower: dict[str, list[str]] = {}
    for candidate in names:
        by_lower.setdefault(candidate.lower(), []).append(candidate)
    word = name[:100].lower()
    close = get_close_matches(word, by_lower, n=1) or [c for c in by_lower if len(word) > 2 and word in c]
    # Case only decides between names that differ in nothing else, as -w and -W.
    return get_close_matches(name[:100], by_lower[close[0]], n=1, cutoff=0)[0] if close else None


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of a sentence that suggests the likeliest of `names`, or nothing."""
    match = nearest(name, names)
    return f"; did you mean {match}?" if match else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Sequence[str]) -> str:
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
    """Rows in aligned columns, of which those numbered in `right` are flush right. An empty column takes no room."""
    widths, flush_right = [max(map(len, column)) for column in zip(*rows, strict=True)], set(right)
    for row in rows:
        cells = [
            cell.rjust(width) if place in flush_right else cell.ljust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            if width
        ]
        yield (indent + "  ".join(cells)).rstrip()


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def to_label(text: str) -> str:
    """Valid UTF-8, as everything that is stored as text must be."""
    return to_bytes(text).decode(errors="backslashreplace")


def one_line(text: str | bytes | None) -> str:
    """A user's text in a form that can neither add a row to a listing nor steer a terminal."""
    if not isinstance(text, str):
        text = (text or b"").decode(errors="backslashreplace")
    if text.isprintable():
        return text
    text = text.strip("\n").replace("\n", ";").replace("\t", " ")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def as_cell(cell: str) -> str:
    """For CSV, in a form that no spreadsheet takes for a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
