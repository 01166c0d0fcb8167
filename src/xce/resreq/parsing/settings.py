"""Parses the `key=value` lists of most sections, and the counts, durations and names in them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple, TypeVar

from xce.resreq.errors import ParseError, did_you_mean, either, quote
from xce.resreq.names import ALIASES, BUILT_IN, Kind, Known
from xce.resreq.parsing.grammar import Parsed, first_token
from xce.resreq.units import read_minutes

MAX_COUNT = 10_000_000
MAX_DURATION = 10 * 365 * 24 * 3600
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_MAX_NESTING = 2  # core(2,exclusive=(socket,injob))

Choice = TypeVar("Choice", bound=str)


class Value(NamedTuple):
    """A value of the form `word`, `word(items)` or `(items)`. Without a word, `word` is the opening parenthesis."""

    word: Parsed
    items: list[Setting] | None

    def plain(self) -> Parsed:
        if self.items is not None:
            raise ParseError(self.word, "Expected a single word here, without parentheses.")
        return self.word

    def words(self) -> list[Parsed]:
        """One word, or those in `(a b c)`."""
        if self.word == "(" and self.items:
            return [item.flag() for item in self.items]
        return [self.plain()]


class Setting(NamedTuple):
    """One list item of the form `head*times=value/per`, with the separator before it."""

    separator: Parsed | None
    head: Value
    times: Parsed | None
    value: Value | None
    per: Parsed | None

    @property
    def key(self) -> Parsed:
        return self.head.word

    def only(self, *parts: str) -> None:
        """Raise an error if the setting has any part other than `parts`."""
        present = {"items": self.head.items, "times": self.times, "value": self.value, "per": self.per}
        for part, sign in (("items", "(..)"), ("times", "*"), ("value", "="), ("per", "/")):
            if present[part] is not None and part not in parts:
                raise ParseError(self.key, f'{quote(self.key)} takes no "{sign}".')

    def flag(self) -> Parsed:
        self.only()
        return self.key

    def given(self, *parts: str) -> Value:
        self.only("value", *parts)
        if self.value is None:
            raise ParseError(self.key.end_pos, f'Expected "=" and a value after {quote(self.key)}.')
        return self.value

    def word(self, *parts: str) -> Parsed:
        return self.given(*parts).plain()


def read_settings(tree: Parsed, *, options: bool = False, nesting: int = 0) -> list[Setting]:
    """Parse a list of settings.

    Extra commas and colons are ignored. Blanks separate items only in parentheses, and `||` is allowed only with
    `options`.
    """
    settings: list[Setting] = []
    separator = None
    for child in tree.children:
        if child == "||" and not (options and settings and separator != "||"):
            raise ParseError(child, '"||" stands only between two lists of resources in rusage.')
        if isinstance(child, str):
            separator = separator if separator == "||" else child
            continue
        if settings and separator is None and not nesting:
            raise ParseError(first_token(child), f'Expected ":" or "," but found {quote(first_token(child))}.')
        head, _, times, value, _, per = child.children
        settings.append(Setting(separator, _value(head, nesting), times, value and _value(value, nesting), per))
        separator = None
    if separator == "||":
        raise ParseError(separator, 'Expected resources after "||".')
    return settings


def _value(tree: Parsed, nesting: int) -> Value:
    word, inner = first_token(tree), tree.children[-1]
    if inner is None:
        return Value(word, None)
    if nesting == _MAX_NESTING:
        raise ParseError(first_token(inner), "Parentheses nest too deeply here.")
    return Value(word, read_settings(inner.children[1], nesting=nesting + 1))


def by_key(settings: Iterable[Setting], keys: Collection[str]) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for setting in settings:
        key = choose(setting.key, keys)
        if key in found:
            raise ParseError(setting.key, f"{quote(key)} is given twice.")
        found[key] = setting
    return found


def choose(word: Parsed, choices: Collection[Choice]) -> Choice:
    for choice in choices:
        if unquote(word).lower() == choice:
            return choice
    raise ParseError(word, f"Expected {either(choices)} but found {quote(word)}.{did_you_mean(word, choices)}")


def unquote(word: Parsed) -> str:
    if word[0] not in "'\"":
        return str(word)
    if len(word) == 2:
        raise ParseError(word, "A string cannot be empty.")
    return str(word[1:-1])


def read_count(word: Parsed, digits: str | None = None, least: int = 1) -> int:
    digits = word if digits is None else digits
    if not re.fullmatch(r"[0-9]{1,18}", digits) or not least <= int(digits) <= MAX_COUNT:
        raise ParseError(word, f"Expected a whole number from {least} to {MAX_COUNT:,} but found {quote(digits)}.")
    return int(digits)


def read_duration(word: Parsed, least: int = 1) -> int:
    seconds = read_minutes(word)
    if seconds is None:
        raise ParseError(word, f"Expected minutes, or a number with s, m or h, but found {quote(word)}.")
    if not least <= seconds <= MAX_DURATION:
        raise ParseError(word, "A duration must lie between a second and ten years.")
    return seconds


def read_resource(word: Parsed, known: Known | None, name: str | None = None) -> tuple[str, Kind | None]:
    """Return a resource's canonical name and kind. The kind of a site's resource is None without `known`."""
    name = str(word) if name is None else name
    position = word.end_pos - len(name)
    if not NAME.fullmatch(name):
        raise ParseError(position, f"Expected a resource's name but found {quote(name)}.")
    name = ALIASES.get(name, name)
    if known is None:
        return name, BUILT_IN.get(name)
    if name not in known:
        hint = did_you_mean("mem" if name.lower() in ("memory", "ram") else name, known)
        raise ParseError(position, f"Unknown resource {quote(name)}.{hint}")
    return name, known[name]
