"""Adds a unit to the bare sizes of a requirement.

The parser reads a bare size as MB. On a cluster with another `unit_for_limits`, bsub writes that unit into the text
before it is stored, so a job keeps its meaning when the setting changes. As in LSF, `tmp` and `maxtmp` stay in MB.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from xce.resreq.errors import ResreqError
from xce.resreq.names import ALIASES, SIZES
from xce.resreq.parsing.grammar import Parsed, read_tree
from xce.resreq.parsing.parser import parse, parse_gpu
from xce.resreq.units import is_bare_number, read_quantity

_SIZE_NAMES = SIZES | {alias for alias, name in ALIASES.items() if name in SIZES} | {"gmem"}
_FOLLOW_UNIT = _SIZE_NAMES - {"tmp", "maxtmp"}
_MENTIONS_SIZE = re.compile("|".join(_FOLLOW_UNIT))


@lru_cache(maxsize=1024)
def with_size_unit(text: str, unit: str, *, is_gpu: bool = False) -> str:
    """A -R or -gpu string with `unit` after each bare size. An invalid one is returned unchanged."""
    if not _MENTIONS_SIZE.search(text):
        return text
    try:
        parse_gpu(text) if is_gpu else parse(text)  # it also bounds the depth
    except ResreqError:
        return text
    tree = read_tree(text, "settings" if is_gpu else "requirement")
    pieces: list[str] = []
    start = 0
    for token in sorted(_bare_sizes(tree), key=lambda token: token.end_pos):
        pieces += text[start : token.end_pos], unit if is_bare_number(token) else f"*1{unit}"
        start = token.end_pos
    return "".join(pieces) + text[start:]


def _bare_sizes(tree: Parsed) -> Iterator[Parsed]:
    for node in tree.iter_subtrees():
        if node.data == "setting":
            key, value = node.children[0], node.children[3]
            if value is not None and key.children[0] in _FOLLOW_UNIT:
                yield from value.scan_values(lambda token: token is not None and is_bare_number(token))
        elif node.data in ("equality", "relation", "sum") and any(node.scan_values(_FOLLOW_UNIT.__contains__)):
            operands = node.children[::2]
            dimensions = list(map(_dimension, operands))
            compares_text = node.data == "equality" and isinstance(operands[0], str) and not dimensions[0]
            if 1 in dimensions and not (compares_text and not is_bare_number(operands[0])):  # as in model==tmp
                for operand, dimension in zip(operands, dimensions, strict=True):
                    if dimension == 0:
                        yield from _first_factors(operand)


def _dimension(node: Parsed) -> int:
    """1 for a size such as `mem/ncpus`, and 0 for a plain number such as `mem/maxmem`."""
    if isinstance(node, str):
        return int(node in _SIZE_NAMES or (not is_bare_number(node) and read_quantity(node) is not None))
    if node.data == "unary" and node.children[0] == "-":
        return _dimension(node.children[1])
    if node.data == "sum":
        return max(map(_dimension, node.children[::2]))
    if node.data == "product":
        signs = (1, *(1 if operator == "*" else -1 for operator in node.children[1::2]))
        return sum(sign * _dimension(factor) for sign, factor in zip(signs, node.children[::2], strict=True))
    return 0


def _first_factors(node: Parsed) -> Iterator[Parsed]:
    """The tokens that turn a plain number into a size when each is multiplied by the unit."""
    if isinstance(node, str):
        yield node
    elif node.data == "unary" and node.children[0] == "-":
        yield from _first_factors(node.children[1])
    elif node.data == "product":
        yield from _first_factors(node.children[0])
    elif node.data == "sum":
        for operand in node.children[::2]:
            yield from _first_factors(operand)
