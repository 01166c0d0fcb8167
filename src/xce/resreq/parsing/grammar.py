"""The Lark grammar of requirements, and its syntax error messages.

Every section but select is a generic list of settings, which `sections` and `rusage` validate. Parsers are built on
first use, because importing Lark takes longer than most commands.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from xce.resreq.errors import ResreqError, either, quote

if TYPE_CHECKING:
    from lark import Lark


# A Lark Tree, or a Token: a str with a `start_pos`. The grammar decides which one appears where.
Parsed = Any

_ZEROS = str.maketrans("123456789", "0" * 9)
_LONGEST_TEMPLATE = 1000  # characters


class UnexpectedInput(Exception):
    """A syntax error. `found` is empty at the end of the text, and `expected` holds the names of terminals."""

    def __init__(self, position: int, found: str, expected: set[str]) -> None:
        super().__init__(found)
        self.position = position
        self.found = found
        self.expected = expected

    def wanted(self, phrases: Mapping[str, str]) -> list[str]:
        return list(dict.fromkeys(phrase for terminal, phrase in phrases.items() if terminal in self.expected))


class Grammar:
    """A lazily built LALR parser. With `any_digits`, texts that differ only in their digits share one parse."""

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
        """Parse a text. Trees share nodes, so the caller must not modify them."""
        if self._any_digits and len(text) <= _LONGEST_TEMPLATE:
            with suppress(UnexpectedInput, RecursionError):  # the text itself is then parsed, for the message
                return _with_digits(self._template(text.translate(_ZEROS), start), text)
        return self._parse(text, start)

    def _parse(self, text: str, start: str) -> Parsed:
        from lark import UnexpectedCharacters, UnexpectedToken

        try:
            return self._parser.parse(text, start)
        except UnexpectedCharacters as error:
            raise UnexpectedInput(error.pos_in_stream or 0, error.char, _accepted(error)) from None
        except UnexpectedToken as error:
            position = len(text.rstrip()) if error.token.type == "$END" else error.token.start_pos
            raise UnexpectedInput(position, str(error.token), _accepted(error)) from None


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
    # After a stray closing bracket, Lark accepts no terminal at all.
    return set(error.interactive_parser.accepts()) or {"$END"}


def first_token(node: Parsed) -> Parsed:
    while not isinstance(node, str):
        node = next(child for child in node.children if child is not None)
    return node


MAX_LENGTH = 100_000
MAX_DEPTH = 64
SECTIONS = ("select", "order", "rusage", "span", "same", "cu", "affinity")

_GRAMMAR = Grammar(
    r"""
    ?requirement: primary | alternative
    alternative: branch (OR branch)*
    branch: compound sections [_AT WORD]
    compound: term (PLUS term)*
    term: (COUNT | BRACE) requirement _UNBRACE
    primary: [any] sections
    sections: (_JOIN? section)*
    section: SELECT [any] _CLOSE | SECTION settings _CLOSE

    ?any: all (OR all)*
    ?all: equality (AND equality)*
    ?equality: relation (EQUALITY relation)*
    ?relation: sum (RELATION sum)*
    ?sum: product ((PLUS | MINUS) product)*
    ?product: operand ((STAR | SLASH) operand)*
    ?operand: WORD | STRING | _LEFT any _RIGHT
        | (NOT | MINUS) operand -> unary
        | _DEFINED WORD _RIGHT -> defined

    settings: (setting | SEPARATOR | OR)*
    setting: value [STAR ITEM] [_IS value] [SLASH ITEM]
    value: (ITEM | STRING) [list] | list
    list: LIST settings _RIGHT

    SELECT.3: /select\s*\[/i
    SECTION.2: /[A-Za-z_]{1,40}\s*\[/
    _JOIN.2: /(&&|,)(?=\s*[A-Za-z_]{1,40}\s*\[)/
    COUNT.2: /[0-9]{1,18}\s*\*\s*\{/
    _DEFINED.2: /defined\s*\(/
    WORD.1: /[A-Za-z0-9_.]+/
    ITEM: /[A-Za-z0-9_.!#-]+/
    STRING: /'[^'\n]*'|"[^"\n]*"/
    EQUALITY.1: /==|!=|=/
    RELATION: /[<>]=?/
    SEPARATOR: /[:,]/
    OR: "||"
    AND: "&&"
    NOT: "!"
    PLUS: "+"
    MINUS: "-"
    STAR: "*"
    SLASH: "/"
    BRACE: "{"
    LIST: /[(]/
    _UNBRACE: "}"
    _LEFT: "("
    _RIGHT: ")"
    _CLOSE: "]"
    _IS: "="
    _AT: "@"
    %ignore /\s+/
    """,
    "requirement",
    "settings",
    any_digits=True,
)

_PHRASES = {
    "WORD": "a word",
    "ITEM": "a setting or value",
    "AND": "an operator",
    "_IS": '"="',
    "SEPARATOR": '":"',
    "SECTION": "a section",
    "PLUS": '"+"',
    "OR": '"||"',
    "COUNT": "a count as in 4*{..}",
    "BRACE": '"{"',
    "_RIGHT": '")"',
    "_CLOSE": '"]"',
    "_UNBRACE": '"}"',
    "$END": "the end",
}

_BRACKETS = re.compile(r"""'[^'\n]*'|"[^"\n]*"|(?<![A-Za-z_])([A-Za-z_]+)\s*\[|(\])""")


def read_tree(text: str, start: str = "requirement", section: str | None = None) -> Parsed:
    if len(text) > MAX_LENGTH:
        raise error(f"It may have {MAX_LENGTH:,} characters; this one has {len(text):,}.", text, MAX_LENGTH, "")
    try:
        return _GRAMMAR.parse(text, start)
    except UnexpectedInput as unexpected:
        raise _syntax_error(text, unexpected, section) from None


def error(message: str, text: str, position: int, section: str | None = None) -> ResreqError:
    """Build an error with LSF's heading. Clients recognise these headings, and stop retrying when they see one."""
    section = _section_at(text, position) if section is None else section
    headings = {"": "Bad resource requirement.", "select": "Error in select section:", "gpu": "Error in -gpu."}
    return ResreqError(f"{headings.get(section, f'Error in {section} section.')} {message}", text, position)


def _section_at(text: str, position: int) -> str:
    section = ""
    for match in _BRACKETS.finditer(text, 0, position):
        if match.lastindex:
            section = (match[1] or "").lower()
    return section if section in SECTIONS else ""


def _syntax_error(text: str, failure: UnexpectedInput, section: str | None) -> ResreqError:
    found, expected = failure.found, failure.expected
    if found in ("&", "|"):
        message = f"Error with <{found}>: '{found}' cannot be used in the resource requirement section."
        return ResreqError(f'{message} Write "{found * 2}".', text, failure.position)
    if found in ("'", '"'):
        return error("This quote is never closed.", text, failure.position, section)

    seen = "end of section" if found == "]" else quote(found) if found else "the end"
    if "NOT" in expected and "SECTION" not in expected:
        message = f'Expected number, string, name, or "(" but found {seen}.'
        return error(message, text, failure.position, "select")
    if "AND" in expected:
        failure.expected -= {"PLUS", "OR"}
    message = f"Expected {either(failure.wanted(_PHRASES))} but found {seen}."
    if found == "||" and text[: failure.position].rstrip().endswith("]"):
        message += " Alternatives go in braces: {A} || {B}."
    elif found == ":" and "AND" in expected:
        message += ' Join conditions with "&&".'
    return error(message, text, failure.position, section)
