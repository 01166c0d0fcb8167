"""Parsers for the kinds of value that several of LSF's files share: names, lists, host ranges, numbers and times."""

import re
from collections.abc import Callable, Iterable, Iterator

from xce.config import values as v
from xce.config.hosts import expand_names
from xce.config.schema import MAX_SLOTS
from xce.config.times import parse_windows
from xce.import_lsf.settings import Record, Setting, words
from xce.resreq.errors import quote
from xce.resreq.units import read_quantity

YES = ("Y", "YES")
NO = ("N", "NO")


def new_name(record: Record, key: str, *taken: Iterable[str]) -> str | None:
    """The name that a record declares. Without a usable one, the record is dropped."""
    setting = record.take(key)
    if setting is None:
        record.drop(f"it has no {key}")
    elif not is_name(setting.text):
        record.drop("a name has letters, digits, dots, dashes and underscores", setting)
    elif any(setting.text in names for names in taken):
        record.drop("this name is declared already", setting)
    else:
        return setting.text
    return None


def is_name(word: str) -> bool:
    try:
        return bool(v.name(word))
    except v.Invalid:
        return False


def valid_names(setting: Setting, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if is_name(name):
            yield name
        else:
            setting.note_difference(f"{quote(name)} is left out: it is not a name that XCE can use")


def list_items(text: str) -> list[str]:
    """Split a list at blanks and commas, but not inside a host range."""
    return [
        item
        for word in words(re.sub(r"~\s+", "~", text))
        for item in ([word] if "[" in word else word.split(","))
        if item
    ]


def expand_list(written: Iterable[str], resolve: Callable[[str], Iterable[str]]) -> list[str]:
    """Expand each item of a list with `resolve`, and leave out those that `~` excludes."""
    chosen: dict[str, None] = {}
    excluded: set[str] = set()
    for word in written:
        if word.startswith("~"):
            excluded.update(resolve(word[1:]))
        else:
            chosen.update(dict.fromkeys(resolve(word)))
    return [name for name in chosen if name not in excluded]


def host_range(word: str) -> list[str]:
    return expand_names(word.replace(":", "-") if "[" in word else word)


def host_patterns(word: str) -> list[str]:
    """Expand the range in a wildcard pattern such as rack[1-4]*."""
    placeholder = "_ANY_"
    return [name.replace(placeholder, "*") for name in host_range(word.replace("*", placeholder))]


def compress_hosts(names: Iterable[str]) -> list[str]:
    """Write hosts as ranges: n08, n09, n10 and n12 become `n[08-10,12]`."""
    families: dict[tuple[str, str], list[list[str]]] = {}
    for name in names:
        match = re.fullmatch(r"([^.]*?)([0-9]{1,9})(\D*(?:\..*)?)", name)
        stem, digits, tail = match.groups() if match else (name, "", "")
        runs = families.setdefault((stem, tail) if match else (name, "]"), [])
        if runs and digits == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1] = digits
        else:
            runs.append([digits, digits])
    patterns = []
    for (stem, tail), runs in families.items():
        numbers = ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
        patterns.append(stem + (f"[{numbers}]" if numbers and not numbers.isdigit() else numbers) + tail.strip("]"))
    return patterns


def whole(text: str, least: int = 0, most: int = MAX_SLOTS) -> int:
    return v.whole(least, most)(int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text)


def number(text: str) -> float:
    value = read_quantity(text) if text[-1:].isdigit() else None
    if value is None:
        raise ValueError(f"{quote(text)} is not a number")
    v.amount(float(value))
    return int(value) if value.denominator == 1 else float(value)


def size(text: str, unit: str) -> str:
    if text.endswith("%"):
        raise ValueError("XCE's limits are amounts, not percentages")
    written = text + unit if text[-1:].isdigit() else text
    v.size(written)
    return written


def windows(setting: Setting) -> list[str]:
    written = setting.text.split()
    spans = " ".join(word for word in written if not re.fullmatch(r"[A-Z]{3,5}", word))
    parse_windows([spans])
    if len(spans.split()) < len(written):
        setting.note_difference("the time zone is left out: XCE's windows are in the controller's local time")
    return [spans]


def is_yes(text: str) -> bool:
    if text.upper() not in (*YES, *NO):
        raise ValueError(f"expected Y or N, not {quote(text)}")
    return text.upper() in YES


def duration_text(seconds: float) -> str:
    whole_seconds = round(seconds)
    parts = {"h": whole_seconds // 3600, "m": whole_seconds // 60 % 60, "s": whole_seconds % 60}
    text = "".join(f"{count}{unit}" for unit, count in parts.items() if count) or "0s"
    v.duration(text)
    return text
