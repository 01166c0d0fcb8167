"""LSF's settings with their positions, and the notes on those that an import drops or changes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec import Struct

from xce.config.values import Invalid
from xce.resreq import ResreqError

_BLANKS = ("", "-", "()", "(-)", "-/-")
_TOKEN = re.compile(r"[()\[\]]|\s+|[^\s()\[\]]+")


class Note(Struct, frozen=True):
    """A report that a setting was dropped, or has another meaning in XCE."""

    file: str
    line: int
    setting: str
    value: str
    carried: bool  # true: it is in the result, but means less or something else there
    reason: str


@dataclass(eq=False)
class Setting:
    """One key and value of an LSF file. It is `taken` once a reader has used it or written a note on it."""

    file: str
    line: int
    key: str
    value: str
    notes: list[Note]  # the whole import's
    taken: bool = False

    @property
    def is_blank(self) -> bool:
        return "".join(self.value.split()) in _BLANKS

    @property
    def text(self) -> str:
        """The value without the parentheses or quotes around it."""
        value = self.value
        enclosed = re.fullmatch(r'"[^"]*"', value) or (value[:1] + value[-1:] == "()" and len(words(value)) == 1)
        return value[1:-1].strip() if enclosed else value

    def drop(self, reason: str) -> None:
        self._note(reason, carried=False)

    def note_difference(self, reason: str) -> None:
        self._note(reason, carried=True)

    def _note(self, reason: str, *, carried: bool) -> None:
        self.taken = True
        self.notes.append(Note(self.file, self.line, self.key, self.value, carried, reason))

    @contextmanager
    def reading(self) -> Iterator[str]:
        """Yield the text. If the block raises a value error, it ends and the setting is reported as dropped."""
        self.taken = True
        try:
            yield self.text
        except (ValueError, Invalid, ResreqError) as error:
            self.drop(str(error).splitlines()[0].rstrip("."))


@dataclass
class Record:
    """A section of `KEY = value` lines, or one row of a table. Settings not taken are reported as dropped."""

    heading: Setting  # its Begin line, or its row
    settings: dict[str, Setting] = field(default_factory=dict)  # by key in upper case
    is_row: bool = False

    def take(self, *keys: str) -> Setting | None:
        """Take the first of these settings that has a value."""
        for key in keys:
            if (setting := self.settings.get(key)) and not setting.is_blank:
                setting.taken = True
                return setting
        return None

    def accept(self, key: str, *values: str) -> None:
        """Take a setting if it asks for what XCE does anyway. Without values, it always does."""
        if (setting := self.settings.get(key)) and (not values or setting.text.upper() in values):
            setting.taken = True

    def drop(self, reason: str, cause: Setting | None = None) -> None:
        self._take_all()
        (cause or self.heading).drop(reason)

    @contextmanager
    def reading_name(self, name: Setting) -> Iterator[str]:
        """As `name.reading`, but if the name is dropped, that one note covers the whole record."""
        with name.reading() as text:
            try:
                yield text
            except Exception:
                self._take_all()
                raise

    def _take_all(self) -> None:
        for setting in self.settings.values():
            setting.taken = True


def words(text: str) -> list[str]:
    """Split at blanks, but not inside brackets. A list in parentheses is a word by itself."""
    found: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        if not depth and (token.isspace() or token == "("):
            found.append([])
        depth = max(0, depth + (token in "([") - (token in ")]"))
        if depth or not token.isspace():
            found[-1].append(token)
        if not depth and token == ")":
            found.append([])
    return ["".join(tokens) for tokens in found if tokens]
