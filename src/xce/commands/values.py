"""Parsers for the values of command options. Each error says what was expected."""

import re
import signal
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from xce.commands.parsing import DASHES, clip
from xce.model.errors import XceError
from xce.model.indices import Indices
from xce.model.spec import MAX_PRIORITY, MAX_TASKS
from xce.resreq import parse_size
from xce.resreq.units import is_bare_number
from xce.util.text import suggestion, to_bytes, to_label

MAX_LABEL = 4094
MAX_PATH = 4094
MAX_MINUTES = 100 * 366 * 24 * 60

DOUBLE_QUOTES = "\u201c\u201d\u201e\u2033\u00ab\u00bb\udc93\udc94\udc84"
SINGLE_QUOTES = "\u2018\u2019\u201a\u2032\udc91\udc92"
_PLAIN = str.maketrans(
    dict.fromkeys(DOUBLE_QUOTES, '"') | dict.fromkeys(SINGLE_QUOTES, "'") | dict.fromkeys(DASHES, "-") | {"\xa0": " "}
)
_DURATION = re.compile(r"(?:([0-9]{1,9}):)?([0-9]{1,12}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:/\S+)?")
_ARRAY = re.compile(r"([^\[\]]*)\[([^\[\]]*)\](?:%([0-9]{1,9}))?")
_ENV_ITEM = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")
_ENV_NAME = re.compile(r"~?[A-Za-z_][A-Za-z0-9_]*")
_ENV_REFERENCE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")


def ascii_punctuation(text: str) -> str:
    """Replace the curly quotes, long dashes and no-break spaces of word processors with their ASCII forms."""
    return to_label(text.translate(_PLAIN))


def label(text: str) -> str:
    if len(text) > MAX_LABEL:
        raise XceError(f"A name may have {MAX_LABEL:,} characters; this one has {len(text):,}")
    return to_label(text)


def path(text: str) -> bytes:
    data = to_bytes(text)
    if not data or b"\0" in data or len(data) > MAX_PATH:
        raise XceError(f"Expected a path of 1 to {MAX_PATH:,} bytes")
    return data


def integer(text: str, maximum: int, minimum: int = 1) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,18}\s*", text) or not minimum <= int(text) <= maximum:
        raise XceError(f"Expected a whole number from {minimum} to {maximum:,}")
    return int(text)


def priority(text: str) -> int:
    return integer(text, MAX_PRIORITY)


def tasks(text: str) -> tuple[int, int]:
    minimum, comma, maximum = text.partition(",")
    span = integer(minimum, MAX_TASKS), integer(maximum if comma else minimum, MAX_TASKS)
    if span[0] > span[1]:
        raise XceError("The minimum number of tasks is above the maximum")
    return span


def duration(text: str) -> int:
    """Seconds, from `[hours:]minutes`. A trailing `/host` is ignored: XCE does not scale limits by CPU speed."""
    match = _DURATION.fullmatch(text.strip())
    if not match:
        raise XceError("Expected [hours:]minutes, such as 90 or 1:30")
    minutes = int(match[1] or 0) * 60 + float(match[2])
    return _time_limit(minutes * 60)


def seconds(text: str) -> int:
    """A time limit that is given as a number of seconds."""
    if not re.fullmatch(r"[0-9]{1,400}", text):
        raise XceError("Expected a whole number of seconds")
    return _time_limit(int(text))


def _time_limit(length: float) -> int:
    if length > MAX_MINUTES * 60:
        raise XceError("A time limit may be 100 years at most")
    return round(length)


def with_unit(text: str, unit: str) -> str:
    """A size with `unit` added if it is a bare number."""
    number = text.strip().removesuffix("!")
    return number + unit if is_bare_number(number) else text


def requirement(text: str) -> str:
    """A resource requirement, without the quotes around all of it that LSF accepts and dvsim sends."""
    text = ascii_punctuation(text)
    quoted = re.fullmatch(r"""\s*(['"])(.*)\1\s*""", text, re.DOTALL)
    return quoted[2] if quoted else text


def memory(text: str, name: str = "MEMLIMIT") -> int:
    try:
        amount = parse_size(text.replace(" ", "").removesuffix("!"))
    except ValueError:
        amount = 0
    if not 0 < amount < 2**63:
        raise XceError(f"{name} value <{clip(text)}> is not valid. Expected a size such as 4GB")
    return amount


def size_limit(text: str, unit: str) -> int:
    """Bytes, where a bare number counts `unit`. It may be 0, as in `-C 0`."""
    try:
        amount = parse_size(with_unit(text.replace(" ", ""), unit))
    except ValueError:
        amount = -1
    if not 0 <= amount < 2**63:
        raise XceError("Expected a size such as 64MB")
    return amount


def next_time(text: str, now: float) -> float:
    """The next time that fits `[[[year:]month:]day:]hour:minute`. The present minute counts."""
    expected = XceError("Expected a time as [[[year:]month:]day:]hour:minute")
    if not re.fullmatch(r"[0-9]{1,4}(?::[0-9]{1,2}){1,4}", text):
        raise expected
    *date, hour, minute = map(int, text.split(":"))
    today = datetime.fromtimestamp(now)
    try:
        if len(date) == 3:
            if date[0] < 1970:
                raise XceError("Expected a year of four digits, from 1970 on")
            return datetime(date[0], date[1], date[2], hour, minute).timestamp()
        for ahead in range(8 * 366):  # far enough to reach any 29 February
            day = today + timedelta(ahead)
            if [day.month, day.day][2 - len(date) :] == date:
                candidate = datetime(day.year, day.month, day.day, hour, minute).timestamp()
                if candidate > now - 60:
                    return candidate
    except (ValueError, OverflowError):
        pass
    raise expected


def interval(text: str, now: float) -> tuple[float, float]:
    """`START,END`, each as `YYYY/MM/DD[/HH:MM]`, `.` (now), `.-N` (N days ago) or left out."""
    start, comma, end = text.partition(",")
    if not comma and not start.startswith("."):
        end = start
    return _bound(start, now)[0] if start else 0, _bound(end, now)[1] if end else float("inf")


def _bound(text: str, now: float) -> tuple[float, float]:
    if match := re.fullmatch(r"\.(?:-([0-9]{1,5}))?", text):
        ago = now - int(match[1] or 0) * 86400
        return ago, ago
    for form, length in (("%Y/%m/%d/%H:%M", 60), ("%Y/%m/%d", 86400)):
        try:
            start = datetime.strptime(text.rstrip("/"), form).timestamp()
        except (ValueError, OverflowError):
            continue
        return start, start + length - 0.001
    raise XceError(f"{clip(text)}: Expected a time as YYYY/MM/DD, YYYY/MM/DD/HH:MM or .-DAYS")


def job_name(text: str) -> tuple[str, Indices | None, int | None]:
    """`name[1-100:2]%5` as its name, indices and the number of elements that may run at once."""
    match = _ARRAY.fullmatch(text)
    if not match:
        if re.search(r"\[\s*[0-9]", text):
            raise XceError("Bad job name. An array is written as NAME[1-100] or NAME[1-100]%5")
        return label(text), None, None
    try:
        indices = Indices.parse(ascii_punctuation(match[2]))
    except XceError as error:
        raise XceError(f"Bad job name. {error}") from None
    if match[3] and int(match[3]) == 0:
        raise XceError("Bad job name. The limit after % must be at least 1")
    return label(match[1]), indices, int(match[3]) if match[3] else None


def job_group(text: str) -> str:
    if not text.startswith("/"):
        raise XceError("A job group's name starts with /")
    return label(text.rstrip("/") or "/")


def hosts(text: str) -> tuple[str, ...]:
    """Host names without their preferences. `others` and `all` leave the job free to run anywhere."""
    names = [re.sub(r"(?:!|\+[0-9]*)$", "", name) for name in to_label(text).replace(",", " ").split()]
    if not names:
        raise XceError("Expected the names of hosts or host groups")
    return () if {"others", "all"} & set(names) else tuple(dict.fromkeys(names))


def signal_number(text: str) -> int:
    if re.fullmatch(r"[0-9]{1,2}", text) and int(text) in signal.valid_signals():
        return int(text)
    known = {name.removeprefix("SIG"): number.value for name, number in signal.Signals.__members__.items()}
    name = text.upper().removeprefix("SIG")
    if name not in known:
        raise XceError(f"{clip(text)}: Illegal signal value{suggestion(name, known)}")
    return known[name]


def notify_events(text: str) -> tuple[str, ...]:
    events = {"start": "start", "done": "end", "exit": "failure"}
    words = [word for word in text.split() if word != "suspend"]
    if not set(words) <= set(events):
        raise XceError("Expected some of start, done, exit and suspend")
    return tuple(events[word] for word in words)


def environment_items(text: str) -> tuple[str, ...]:
    """The items of one -env: `all`, `none`, `NAME`, `~NAME` or `NAME=value`."""
    items: list[str] = []
    for item in _ENV_ITEM.findall(text):
        if _ENV_NAME.fullmatch(item.partition("=")[0].strip()):
            items.append(item.strip())
        elif items and "=" in items[-1]:
            items[-1] += "," + item  # as in CUDA_VISIBLE_DEVICES=0,1
        else:
            raise XceError("Expected all, none, NAME, ~NAME or NAME=value, separated by commas")
    if not items or "\0" in text:
        raise XceError("Expected all, none, NAME, ~NAME or NAME=value")
    return tuple(items)


def environment(items: Iterable[str], inherited: Mapping[str, str]) -> bytes:
    """The entries that -env passes on, sorted so that equal environments share a digest."""
    items = list(items)
    passed = dict(inherited) if "all" in items else {}
    for item in items:
        name, assigned, value = item.partition("=")
        if assigned:
            if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
                value = value[1:-1]
            passed[name.strip()] = _ENV_REFERENCE.sub(lambda use: inherited.get(use[1] or use[2], use[0]), value)
        elif name.startswith("~"):
            passed.pop(name[1:], None)
        elif name in inherited:
            passed[name] = inherited[name]
    return to_bytes("\0".join([f"{name}={value}" for name, value in sorted(passed.items())]))
