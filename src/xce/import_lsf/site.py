"""The configuration as it takes shape, and readers for the kinds of value that several files share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import filter as matching

from xce.config import values as v
from xce.config.hosts import MAX_HOSTS, expand_names
from xce.config.loading import own_resource
from xce.config.schema import MAX_SLOTS, Config, Resource
from xce.config.times import parse_windows
from xce.config.values import Table
from xce.import_lsf.settings import Record, Setting, words
from xce.model.errors import XceError
from xce.resreq.errors import quote
from xce.resreq.names import ALIASES, BUILT_IN, Known
from xce.resreq.units import read_quantity
from xce.util.nss import is_only_a_group

YES = ("Y", "YES")
NO = ("N", "NO")

_PREFERENCE = re.compile(r"(?<=.)(?:!|\+[0-9]*)$")


@dataclass
class Site:
    unit: str = "M"  # of a bare size
    limit_unit: str | None = None  # of a bare MEMLIMIT; None: unknown
    hosts_are_listed: bool = False  # if not, a host comes into being where it is first named
    cluster: Table = field(default_factory=dict)
    resources: dict[str, Table] = field(default_factory=dict)
    hosts: dict[str, Table] = field(default_factory=dict)
    host_groups: dict[str, list[str]] = field(default_factory=dict)
    groups: dict[str, Table] = field(default_factory=dict)
    users: dict[str, Table] = field(default_factory=dict)
    queues: dict[str, Table] = field(default_factory=dict)
    limits: dict[str, Table] = field(default_factory=dict)
    everyone: set[str] = field(default_factory=lambda: {"all"})  # with the user groups that hold all users
    shares_of_everyone: dict[str, dict[str, float]] = field(default_factory=dict)  # USER_SHARES of those groups
    lsf_groups: set[str] = field(default_factory=set)  # every name that lsb.users declares
    unix_groups: set[str] = field(default_factory=set)  # those of `groups` that stand for a UNIX group of their name
    _spellings: dict[str, str] = field(default_factory=dict)

    def declare(self, name: str, resource: Table, *, again: bool = False) -> None:
        """With `again`, a resource of the same name and type may exist."""
        if name in BUILT_IN or name in ALIASES:
            raise ValueError("XCE has its own resource of this name")
        own_resource(name, resource)
        existing = self.resources.setdefault(name, resource)
        if existing is not resource and not (again and existing["type"] == resource["type"]):
            raise ValueError("a resource of this name is declared already")

    def known_resources(self) -> Known:
        own = {name: Resource(**given) for name, given in self.resources.items() if name not in BUILT_IN}
        return Config({}, {}, "", resources=own).known_resources()

    def add_host(self, name: str) -> Table:
        if len(self.hosts) == MAX_HOSTS:
            raise XceError(f"A cluster may have {MAX_HOSTS:,} hosts")
        self._spellings[name.lower()] = name
        if not name.replace(".", "").isdigit():
            self._spellings.setdefault(name.lower().partition(".")[0], name)
        return self.hosts.setdefault(name, {})

    def host_called(self, word: str) -> str | None:
        """LSF resolves names, so a site may spell one host in either case, and with or without its domain."""
        short = word.lower().partition(".")[0]
        name = self._spellings.get(word.lower()) or self._spellings.get(short)
        return name if name and (word.lower() in self._spellings or "." not in name) else None

    def hosts_called(self, word: str) -> list[str]:
        if word in self.host_groups:
            return self.host_groups[word]
        if word in ("all", "others"):
            return list(self.hosts)
        if word in ("none", "allremote"):
            return []
        if "*" in word:
            return [name for pattern in _patterns(word) for name in matching(self.hosts, pattern)]
        names = host_range(word)
        for name in () if self.hosts_are_listed else names:
            if not self.host_called(name):
                self.add_host(name)
        return [name for name in map(self.host_called, names) if name in self.hosts]

    def host_list(self, setting: Setting, text: str | None = None) -> list[str]:
        """The hosts in a list with groups, ranges, `*` and `~`."""

        def called(word: str) -> list[str]:
            if _PREFERENCE.search(word):
                setting.differs("XCE has no preferences among a list's hosts")
                word = _PREFERENCE.sub("", word)
            try:
                hosts = self.hosts_called(word)
            except v.Invalid:
                hosts = []
            if not hosts and word not in self.host_groups:
                setting.differs(f"{quote(word)} is left out: it names no batch host of this cluster")
            return hosts

        return members(items(setting.text if text is None else text), called)

    def host_names(self, setting: Setting) -> list[str] | None:
        """A list of hosts for the result, with groups kept by name where nothing is excluded. None: all hosts."""
        hosts, written = self.host_list(setting), [_PREFERENCE.sub("", word) for word in items(setting.text)]
        if any(word.startswith("~") for word in written):
            return compressed(hosts)
        if {"all", "others"} & set(written):
            return None
        groups = [word for word in dict.fromkeys(written) if word in self.host_groups]
        grouped = {host for group in groups for host in self.host_groups[group]}
        return groups + compressed(host for host in hosts if host not in grouped)

    def user_or_group(self, word: str, *, is_group: bool = False) -> str:
        """The name in the result. A UNIX group is told by a final slash or by asking this machine, and is declared."""
        name = word.removesuffix("/")
        is_known = name in self.groups or name in self.lsf_groups or name in self.everyone
        if not is_known and is_name(name) and (is_group or name != word or is_only_a_group(name)):
            self.groups[name] = {"unix_groups": [name]}
            self.unix_groups.add(name)
        return name

    def users_called(self, word: str) -> list[str]:
        """UNIX groups stay as names, since their members change."""
        name = self.user_or_group(word)
        group = self.groups.get(name)
        return [name] if group is None else [*group.get("members", ()), *group.get("unix_groups", ())]

    def names_unix_group(self, written: Iterable[str]) -> bool:
        return any(self.unix_groups.intersection(self.users_called(word.removeprefix("~"))) for word in written)

    def user_names(self, setting: Setting) -> list[str] | None:
        """A list of users and groups for the result. None: all users but those of `exceptions`."""
        written = items(setting.text)
        if self.everyone & set(written):
            return None
        has_exceptions = any(word.startswith("~") for word in written)
        names = members(written, self.users_called if has_exceptions else lambda word: [self.user_or_group(word)])
        return list(valid_names(setting, names))

    def exceptions(self, setting: Setting) -> Table:
        """The key for `all ~user ~group`, and for exceptions that involve a UNIX group."""
        written = items(setting.text)
        is_needed = self.everyone & set(written) or self.names_unix_group(written)
        excepted = [self.user_or_group(word[1:]) for word in written if word.startswith("~") and is_needed]
        names = list(valid_names(setting, dict.fromkeys(excepted)))
        return {"except_users": names} if names else {}

    def add_limit(self, name: str, limit: Table) -> None:
        base, number = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")[:200] or "limit", 1
        while (name := base if number == 1 else f"{base}_{number}") in self.limits:
            number = max(number + 1, len(self.limits) if number > 20 else 0)
        self.limits[name] = limit

    def slot_limit(self, setting: Setting | None, name: str, **scope: list[str]) -> None:
        if setting:
            with setting.reading() as text:
                self.add_limit(name, {"slots": whole(text), **scope})


def new_name(record: Record, key: str, *taken: Iterable[str]) -> str | None:
    """The name that a record declares. Without a usable one, the record is lost."""
    setting = record.take(key)
    if setting is None:
        record.lose(f"it has no {key}")
    elif not is_name(setting.text):
        record.lose("a name has letters, digits, dots, dashes and underscores", setting)
    elif any(setting.text in names for names in taken):
        record.lose("this name is declared already", setting)
    else:
        return setting.text
    return None


def is_name(word: str) -> bool:
    try:
        return bool(v.name(word))
    except v.Invalid:
        return False


def valid_names(setting: Setting, names: Iterable[str]) -> Iterator[str]:
    for name in names:
        if is_name(name):
            yield name
        else:
            setting.differs(f"{quote(name)} is left out: it is not a name that XCE can use")


def items(text: str) -> list[str]:
    return [
        item
        for word in words(re.sub(r"~\s+", "~", text))
        for item in ([word] if "[" in word else word.split(","))
        if item
    ]


def members(written: Iterable[str], called: Callable[[str], Iterable[str]]) -> list[str]:
    chosen: dict[str, None] = {}
    excluded: set[str] = set()
    for word in written:
        if word.startswith("~"):
            excluded.update(called(word[1:]))
        else:
            chosen.update(dict.fromkeys(called(word)))
    return [name for name in chosen if name not in excluded]


def host_range(word: str) -> list[str]:
    return expand_names(word.replace(":", "-") if "[" in word else word)


def _patterns(word: str) -> list[str]:
    """`*` may stand beside a range, as in rack[1-4]*."""
    stand_in = "_ANY_"
    return [name.replace(stand_in, "*") for name in host_range(word.replace("*", stand_in))]


def compressed(names: Iterable[str]) -> list[str]:
    """n08, n09, n10 and n12 as `n[08-10,12]`."""
    families: dict[tuple[str, str], list[list[str]]] = {}
    for name in names:
        match = re.fullmatch(r"([^.]*?)([0-9]{1,9})(\D*(?:\..*)?)", name)
        stem, digits, tail = match.groups() if match else (name, "", "")
        runs = families.setdefault((stem, tail) if match else (name, "]"), [])
        if runs and digits == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1] = digits
        else:
            runs.append([digits, digits])
    patterns = []
    for (stem, tail), runs in families.items():
        numbers = ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
        patterns.append(stem + (f"[{numbers}]" if numbers and not numbers.isdigit() else numbers) + tail.strip("]"))
    return patterns


def whole(text: str, least: int = 0, most: int = MAX_SLOTS) -> int:
    return v.whole(least, most)(int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text)


def number(text: str) -> float:
    value = read_quantity(text) if text[-1:].isdigit() else None
    if value is None:
        raise ValueError(f"{quote(text)} is not a number")
    v.amount(float(value))
    return int(value) if value.denominator == 1 else float(value)


def size(text: str, unit: str) -> str:
    if text.endswith("%"):
        raise ValueError("XCE's limits are amounts, not percentages")
    written = text + unit if text[-1:].isdigit() else text
    v.size(written)
    return written


def windows(setting: Setting) -> list[str]:
    written = setting.text.split()
    spans = " ".join(word for word in written if not re.fullmatch(r"[A-Z]{3,5}", word))
    parse_windows([spans])
    if len(spans.split()) < len(written):
        setting.differs("the time zone is left out: XCE's windows are in the controller's local time")
    return [spans]


def is_yes(text: str) -> bool:
    if text.upper() not in (*YES, *NO):
        raise ValueError(f"expected Y or N, not {quote(text)}")
    return text.upper() in YES


def duration_text(seconds: float) -> str:
    whole_seconds = round(seconds)
    parts = {"h": whole_seconds // 3600, "m": whole_seconds // 60 % 60, "s": whole_seconds % 60}
    text = "".join(f"{count}{unit}" for unit, count in parts.items() if count) or "0s"
    v.duration(text)
    return text
