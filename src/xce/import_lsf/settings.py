"""LSF's settings with their places, and the account of those that were not carried over whole."""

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
    file: str
    line: int
    setting: str
    value: str
    carried: bool  # true: it is in the result, but means less or something else there
    reason: str


@dataclass(eq=False)
class Setting:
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
        """Without the parentheses or quotes around it."""
        value = self.value
        enclosed = re.fullmatch(r'"[^"]*"', value) or (value[:1] + value[-1:] == "()" and len(words(value)) == 1)
        return value[1:-1].strip() if enclosed else value

    def lose(self, reason: str) -> None:
        self._note(reason, carried=False)

    def differs(self, reason: str) -> None:
        self._note(reason, carried=True)

    def _note(self, reason: str, *, carried: bool) -> None:
        self.taken = True
        self.notes.append(Note(self.file, self.line, self.key, self.value, carried, reason))

    @contextmanager
    def reading(self) -> Iterator[str]:
        """Gives the text. If the block cannot use it, the block ends and the setting is listed as lost."""
        self.taken = True
        try:
            yield self.text
        except (ValueError, Invalid, ResreqError) as error:
            self.lose(str(error).splitlines()[0].rstrip("."))


@dataclass
class Record:
    """A section of `KEY = value` lines, or one row of a table. Whatever nobody takes from it is listed as lost."""

    place: Setting
    settings: dict[str, Setting] = field(default_factory=dict)  # by key in upper case
    is_row: bool = False

    def take(self, *keys: str) -> Setting | None:
        """The first of these that has a value."""
        for key in keys:
            if (setting := self.settings.get(key)) and not setting.is_blank:
                setting.taken = True
                return setting
        return None

    def accept(self, key: str, *values: str) -> None:
        """Take a setting if it asks for what XCE does anyway. Without values, it always does."""
        if (setting := self.settings.get(key)) and (not values or setting.text.upper() in values):
            setting.taken = True

    def lose(self, reason: str, blame: Setting | None = None) -> None:
        self._take_all()
        (blame or self.place).lose(reason)

    @contextmanager
    def hanging_on(self, name: Setting) -> Iterator[str]:
        """As `name.reading`, but if the name is lost, that one note stands for the whole record."""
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
