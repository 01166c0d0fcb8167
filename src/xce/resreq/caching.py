"""A caching parser for requirement strings."""

import re
from contextlib import suppress
from functools import lru_cache, partial

from msgspec.structs import replace

from xce.resreq.errors import ResreqError
from xce.resreq.names import MB, Known
from xce.resreq.parsing.grammar import MAX_LENGTH
from xce.resreq.parsing.parser import parse
from xce.resreq.tree import Phase, Primary, Requirement, Usage
from xce.resreq.units import read_quantity

# Splits a string without quotes, braces or `||` around its memory amount, if that is a small integer.
_MEMORY = re.compile(
    r"""([^'"{]*?rusage\[(?:[^\]'"(|]*?[,:] ?)?mem=)([0-9]{1,6}(?:[MG]B?)?)((?:[,:/][^\]'"|]*)?\][^'"{]*)"""
)


class CachingParser:
    """Parses one cluster's requirements. Strings that differ only in reserved memory share one parse."""

    def __init__(self, known: Known | None) -> None:
        self._parse = lru_cache(maxsize=1024)(partial(parse, known=known))

    def __call__(self, text: str) -> Requirement:
        if len(text) <= MAX_LENGTH // 100 and (match := _MEMORY.fullmatch(text)):
            with suppress(ResreqError):  # the text itself is then parsed, for the message
                template, megabytes = self._parse(f"{match[1]}1{match[3]}"), read_quantity(match[2])
                assert isinstance(template, Primary) and megabytes is not None
                usages = [
                    _with_amount(u, int(megabytes * MB)) if u.resource == "mem" else u for u in template.rusage[0]
                ]
                return replace(template, rusage=(tuple(usages),))
        return self._parse(text)


def _with_amount(usage: Usage, amount: int) -> Usage:
    [phase] = usage.phases
    return replace(usage, phases=(Phase(amount, phase.duration, phase.decay),))
