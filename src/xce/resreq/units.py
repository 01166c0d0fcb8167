"""Parses and prints the numbers, sizes and durations in requirements."""

import re
from decimal import Decimal
from fractions import Fraction
from math import ceil

from xce.resreq.errors import quote
from xce.resreq.names import MB, SIZES, scale
from xce.util.text import SIZE_PREFIXES, size

MAX_AMOUNT = 2**53  # exact as a float: 8 PB of memory

_NUMBER = r"((?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:e[0-9])?)"
_QUANTITY = re.compile(rf"{_NUMBER}\s*(?:([KMGTPEZ])(?:i?B)?)?", re.IGNORECASE | re.ASCII)
_DURATION = re.compile(rf"{_NUMBER}([smh]?)", re.IGNORECASE | re.ASCII)


def read_quantity(text: str) -> Fraction | int | None:
    """A number, in MB if it has a size suffix."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        return None
    power = SIZE_PREFIXES.index((match[2] or "M").upper()) - 1
    if power >= 0 and match[1].isdigit():  # as most are, and fractions are slow
        return int(match[1]) << 10 * power
    return Fraction(match[1]) * Fraction(1024) ** power


def is_bare_number(text: str) -> bool:
    match = _QUANTITY.fullmatch(text)
    return bool(match and not match[2])


def read_minutes(text: str) -> int | None:
    """Seconds, from minutes or a number with s, m or h."""
    match = _DURATION.fullmatch(text)
    return ceil(Fraction(match[1]) * {"s": 1, "h": 3600}.get(match[2].lower(), 60)) if match else None


def parse_size(text: str) -> int:
    """The bytes in `16G`, `0.5gb` or `4000`. A bare number is MB."""
    megabytes = read_quantity(text.strip())
    if megabytes is None:
        raise ValueError(f"{quote(text)} is not a size; write a number of MB, or add K, M, G, T or P as in 16G")
    if megabytes * MB > MAX_AMOUNT:
        raise ValueError(f"{quote(text)} is too large; a size may be at most {format_amount('mem', MAX_AMOUNT)}")
    return ceil(megabytes * MB)


def format_amount(resource: str, units: int) -> str:
    """An amount for people to read: `64 GB`, `1.5`. Sizes are rounded to two decimals."""
    if resource not in SIZES:
        return "-" * (units < 0) + amount_text(abs(units), scale(resource))
    return size(units)


def amount_text(units: int, per_one: int) -> str:
    """The shortest decimal that reads back as `units`."""
    digits = 0
    while -(-(units * 10**digits // per_one) * per_one // 10**digits) != units:
        digits += 1
    whole, part = divmod(units * 10**digits // per_one, 10**digits)
    return f"{whole}.{part:0{digits}}" if digits else str(whole)


def number_text(value: float) -> str:
    return format(Decimal(repr(float(value))), "f").removesuffix(".0")


def minutes_text(seconds: int) -> str:
    return f"{seconds}s" if seconds % 60 else str(seconds // 60)
