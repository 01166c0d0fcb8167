"""LALR grammars that are built on first use, since importing Lark costs more than most commands take."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lark import Lark

# A Lark Tree, or a Token: a str that knows its `start_pos`. Which of them stands where is the grammar's business.
Parsed = Any

_ZEROS = str.maketrans("123456789", "0" * 9)
_LONGEST_TEMPLATE = 1000  # characters


class Unexpected(Exception):
    """`found` is empty at the end of the text. `expected` holds the names of terminals."""

    def __init__(self, position: int, found: str, expected: set[str]) -> None:
        super().__init__(found)
        self.position = position
        self.found = found
        self.expected = expected

    def wanted(self, phrases: Mapping[str, str]) -> list[str]:
        return list(dict.fromkeys(phrase for terminal, phrase in phrases.items() if terminal in self.expected))


class Grammar:
    """With `any_digits`, the rules tell no digit from another, so texts that differ only in them are parsed once."""

    def __init__(self, rules: str, *starts: str, any_digits: bool = False) -> None:
        self._any_digits = any_digits
        self._template = lru_cache(maxsize=1024)(self._parse)
        self._rules = rules
        self._starts = list(starts)

    @cached_property
    def _parser(self) -> Lark:
        from lark import Lark

        return Lark(self._rules, parser="lalr", start=self._starts)

    def parse(self, text: str, start: str) -> Parsed:
        """Trees share their branches, so do not change one."""
        if self._any_digits and len(text) <= _LONGEST_TEMPLATE:
            with suppress(Unexpected, RecursionError):  # the text itself is then parsed, for the message
                return _with_digits(self._template(text.translate(_ZEROS), start), text)
        return self._parse(text, start)

    def _parse(self, text: str, start: str) -> Parsed:
        from lark import UnexpectedCharacters, UnexpectedToken

        try:
            return self._parser.parse(text, start)
        except UnexpectedCharacters as error:
            raise Unexpected(error.pos_in_stream or 0, error.char, _accepted(error)) from None
        except UnexpectedToken as error:
            position = len(text.rstrip()) if error.token.type == "$END" else error.token.start_pos
            raise Unexpected(position, str(error.token), _accepted(error)) from None


def _with_digits(node: Parsed, text: str) -> Parsed:
    """A template's tree with the digits of `text`."""
    if not isinstance(node, str):
        return node and type(node)(node.data, [_with_digits(child, text) for child in node.children])
    token: Parsed = node
    if "0" not in token:
        return token
    start, end = token.start_pos, token.end_pos
    return type(token)(token.type, text[start:end], start, end_pos=end)


def _accepted(error: Any) -> set[str]:
    # A stray closer can finish the whole text, and Lark then accepts nothing at all.
    return set(error.interactive_parser.accepts()) or {"$END"}


def first_token(node: Parsed) -> Parsed:
    while not isinstance(node, str):
        node = next(child for child in node.children if child is not None)
    return node
