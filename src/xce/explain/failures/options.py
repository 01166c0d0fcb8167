"""Reads the values of `xce rerun --mem` and `--time`."""

import re
from math import ceil

from xce.config.times import parse_duration
from xce.model.errors import XceError
from xce.resreq import parse_size
from xce.resreq.names import MB


def parse_mem(text: str | None) -> int | None:
    """Bytes. A bare number is MB."""
    if text is None:
        return None
    try:
        amount = parse_size(text)
    except ValueError as error:
        raise XceError(f"--mem: {error}") from None
    if amount < MB:
        raise XceError("--mem must be at least 1M")
    return amount


def parse_time(text: str | None) -> int | None:
    """Seconds. A bare number is refused, since it means minutes to bsub and seconds to other xce commands."""
    if text is None:
        return None
    if re.fullmatch(r"[0-9.]{1,20}", text.strip()):
        raise XceError(f"--time needs a unit, as in {text}m or {text}h")
    try:
        seconds = ceil(parse_duration(re.sub(r"^([0-9]+):([0-9]+)$", r"\1h\2m", text)))
    except ValueError as error:
        raise XceError(f"--time: {error}") from None
    if not seconds:
        raise XceError("--time must be more than 0")
    return seconds
