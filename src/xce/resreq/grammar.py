"""The grammar of requirements, and the words for a text that does not follow it.

Every section but select is a list of settings of one shape; `sections` and `rusage` say which ones mean something.
"""

import re

from xce.resreq.errors import ResreqError, either, quote
from xce.resreq.syntax import Grammar, Parsed, Unexpected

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
    except Unexpected as unexpected:
        raise _syntax_error(text, unexpected, section) from None


def error(message: str, text: str, position: int, section: str | None = None) -> ResreqError:
    """Head the message as LSF does: its clients know these words, and stop retrying when they see them."""
    section = _section_at(text, position) if section is None else section
    headings = {"": "Bad resource requirement.", "select": "Error in select section:", "gpu": "Error in -gpu."}
    return ResreqError(f"{headings.get(section, f'Error in {section} section.')} {message}", text, position)


def _section_at(text: str, position: int) -> str:
    section = ""
    for match in _BRACKETS.finditer(text, 0, position):
        if match.lastindex:
            section = (match[1] or "").lower()
    return section if section in SECTIONS else ""


def _syntax_error(text: str, fault: Unexpected, section: str | None) -> ResreqError:
    found, expected = fault.found, fault.expected
    if found in ("&", "|"):
        message = f"Error with <{found}>: '{found}' cannot be used in the resource requirement section."
        return ResreqError(f'{message} Write "{found * 2}".', text, fault.position)
    if found in ("'", '"'):
        return error("This quote is never closed.", text, fault.position, section)

    seen = "end of section" if found == "]" else quote(found) if found else "the end"
    if "NOT" in expected and "SECTION" not in expected:
        message = f'Expected number, string, name, or "(" but found {seen}.'
        return error(message, text, fault.position, "select")
    if "AND" in expected:
        fault.expected -= {"PLUS", "OR"}
    message = f"Expected {either(fault.wanted(_PHRASES))} but found {seen}."
    if found == "||" and text[: fault.position].rstrip().endswith("]"):
        message += " Alternatives go in braces: {A} || {B}."
    elif found == ":" and "AND" in expected:
        message += ' Join conditions with "&&".'
    return error(message, text, fault.position, section)
