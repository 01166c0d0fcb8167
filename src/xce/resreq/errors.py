"""Requirement errors, and helpers that point at the position of an error in the user's text."""

from collections.abc import Iterable

from xce.util.text import nearest

_REACH = 60  # characters shown on each side of an error


class ResreqError(Exception):
    """An invalid requirement. The first line of `str()` is a whole message; the text and a caret may follow."""

    def __init__(self, message: str, text: str = "", position: int | None = None) -> None:
        super().__init__(message, text, position)
        self.message = message
        self.text = text
        self.position = position

    def __str__(self) -> str:
        return self.message if self.position is None else f"{self.message}\n{point_at(self.text, self.position)}"


class ParseError(Exception):
    """An error at a token. The caller that has the whole text turns it into an error for the user."""

    def __init__(self, at: object, message: str) -> None:
        super().__init__(message)
        self.position: int = at if isinstance(at, int) else getattr(at, "start_pos", 0)
        self.message = message


def point_at(text: str, position: int) -> str:
    """Two lines: the text around `position`, and a caret under it."""
    start, end = max(0, position - _REACH), position + _REACH
    before = ("..." if start else "") + text[start:position]
    after = text[position:end] + ("..." if end < len(text) else "")
    return f"  {_printable(before + after)}\n  {' ' * len(before)}^"


def quote(word: str) -> str:
    return f'"{_printable(word[:_REACH])}{"..." if len(word) > _REACH else ""}"'


def either(choices: Iterable[str]) -> str:
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last


def did_you_mean(name: str, names: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing."""
    match = nearest(name, names)
    return f" Did you mean {quote(match)}?" if match else ""


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)
