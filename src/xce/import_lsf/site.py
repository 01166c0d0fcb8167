"""The XCE configuration that an import builds up."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import filter as matching

from xce.config import values as v
from xce.config.hosts import MAX_HOSTS
from xce.config.loading import own_resource
from xce.config.schema import Config
from xce.config.values import Table
from xce.import_lsf.settings import Setting
from xce.import_lsf.values import (
    compress_hosts,
    expand_list,
    host_patterns,
    host_range,
    is_name,
    list_items,
    valid_names,
    whole,
)
from xce.model.errors import XceError
from xce.resreq.errors import quote
from xce.resreq.names import ALIASES, BUILT_IN, Known
from xce.util.nss import is_only_a_group

_PREFERENCE = re.compile(r"(?<=.)(?:!|\+[0-9]*)$")


@dataclass
class Site:
    """The tables of the resulting xce.toml, and lookups of the hosts, users and groups that LSF's files name."""

    unit: str = "M"  # of a bare size
    limit_unit: str | None = None  # of a bare MEMLIMIT; None: unknown
    hosts_are_listed: bool = False  # if not, a host is added when it is first named
    cluster: Table = field(default_factory=dict)
    resources: dict[str, Table] = field(default_factory=dict)
    hosts: dict[str, Table] = field(default_factory=dict)
    host_groups: dict[str, list[str]] = field(default_factory=dict)
    groups: dict[str, Table] = field(default_factory=dict)
    users: dict[str, Table] = field(default_factory=dict)
    queues: dict[str, Table] = field(default_factory=dict)
    applications: dict[str, Table] = field(default_factory=dict)
    limits: dict[str, Table] = field(default_factory=dict)
    advance_reservations: dict[str, Table] = field(default_factory=dict)
    advance_reservation_policies: dict[str, Table] = field(default_factory=dict)
    job_groups: dict[str, Table] = field(default_factory=dict)
    providers: dict[str, Table] = field(default_factory=dict)
    templates: dict[str, Table] = field(default_factory=dict)
    connector_settings: dict[str, Setting] = field(default_factory=dict)  # those of lsf.conf, which is read first
    everyone: set[str] = field(default_factory=lambda: {"all"})  # `all`, and the user groups that hold all users
    shares_of_everyone: dict[str, dict[str, float]] = field(default_factory=dict)  # USER_SHARES of those groups
    lsf_groups: set[str] = field(default_factory=set)  # every name that lsb.users declares
    unix_groups: set[str] = field(default_factory=set)  # those of `groups` that stand for a UNIX group of their name
    _host_aliases: dict[str, str] = field(default_factory=dict)

    def declare_resource(self, name: str, resource: Table, *, again: bool = False) -> None:
        """Add one of the site's resources. With `again`, a resource of the same name and type may exist."""
        if name in BUILT_IN or name in ALIASES:
            raise ValueError("XCE has its own resource of this name")
        own_resource(name, resource)
        existing = self.resources.setdefault(name, resource)
        if existing is not resource and not (again and existing["type"] == resource["type"]):
            raise ValueError("a resource of this name is declared already")

    def known_resources(self) -> Known:
        own = {name: own_resource(name, given) for name, given in self.resources.items() if name not in BUILT_IN}
        return Config({}, {}, "", resources=own).known_resources()

    def add_host(self, name: str) -> Table:
        if len(self.hosts) == MAX_HOSTS:
            raise XceError(f"A cluster may have {MAX_HOSTS:,} hosts")
        self._host_aliases[name.lower()] = name
        if not name.replace(".", "").isdigit():
            self._host_aliases.setdefault(name.lower().partition(".")[0], name)
        return self.hosts.setdefault(name, {})

    def resolve_host(self, word: str) -> str | None:
        """Find a declared host. LSF resolves names, so they may differ in case, and have a domain or not."""
        short = word.lower().partition(".")[0]
        name = self._host_aliases.get(word.lower()) or self._host_aliases.get(short)
        return name if name and (word.lower() in self._host_aliases or "." not in name) else None

    def resolve_hosts(self, word: str) -> list[str]:
        """Expand a host, host group, range, wildcard or keyword to hosts."""
        if word in self.host_groups:
            return self.host_groups[word]
        if word in ("all", "others"):
            return list(self.hosts)
        if word in ("none", "allremote"):
            return []
        if "*" in word:
            return [name for pattern in host_patterns(word) for name in matching(self.hosts, pattern)]
        names = host_range(word)
        for name in () if self.hosts_are_listed else names:
            if not self.resolve_host(name):
                self.add_host(name)
        return [name for name in map(self.resolve_host, names) if name in self.hosts]

    def host_list(self, setting: Setting, text: str | None = None) -> list[str]:
        """The hosts in a list with groups, ranges, `*` and `~`."""

        def resolve(word: str) -> list[str]:
            if _PREFERENCE.search(word):
                setting.note_difference("XCE has no preferences among a list's hosts")
                word = _PREFERENCE.sub("", word)
            try:
                hosts = self.resolve_hosts(word)
            except v.Invalid:
                hosts = []
            if not hosts and word not in self.host_groups:
                setting.note_difference(f"{quote(word)} is left out: it names no batch host of this cluster")
            return hosts

        return expand_list(list_items(setting.text if text is None else text), resolve)

    def host_names(self, setting: Setting) -> list[str] | None:
        """A list of hosts for the result, with groups kept by name where nothing is excluded. None: all hosts."""
        hosts, written = self.host_list(setting), [_PREFERENCE.sub("", word) for word in list_items(setting.text)]
        if any(word.startswith("~") for word in written):
            return compress_hosts(hosts)
        if {"all", "others"} & set(written):
            return None
        groups = [word for word in dict.fromkeys(written) if word in self.host_groups]
        grouped = {host for group in groups for host in self.host_groups[group]}
        return groups + compress_hosts(host for host in hosts if host not in grouped)

    def user_or_group(self, word: str, *, is_group: bool = False) -> str:
        """Return a user's or group's name. Declare it if it is a UNIX group, by a final slash or a local lookup."""
        name = word.removesuffix("/")
        is_known = name in self.groups or name in self.lsf_groups or name in self.everyone
        if not is_known and is_name(name) and (is_group or name != word or is_only_a_group(name)):
            self.groups[name] = {"unix_groups": [name]}
            self.unix_groups.add(name)
        return name

    def resolve_users(self, word: str) -> list[str]:
        """Expand a user or group to users. UNIX groups stay as names, since their members change."""
        name = self.user_or_group(word)
        group = self.groups.get(name)
        return [name] if group is None else [*group.get("members", ()), *group.get("unix_groups", ())]

    def names_unix_group(self, written: Iterable[str]) -> bool:
        return any(self.unix_groups.intersection(self.resolve_users(word.removeprefix("~"))) for word in written)

    def user_names(self, setting: Setting) -> list[str] | None:
        """A list of users and groups for the result. None: all users but those of `excluded_users`."""
        written = list_items(setting.text)
        if self.everyone & set(written):
            return None
        has_exceptions = any(word.startswith("~") for word in written)
        names = expand_list(written, self.resolve_users if has_exceptions else lambda word: [self.user_or_group(word)])
        return list(valid_names(setting, names))

    def excluded_users(self, setting: Setting) -> Table:
        """The `except_users` key for `all ~user ~group`, and for exclusions that involve a UNIX group."""
        written = list_items(setting.text)
        is_needed = self.everyone & set(written) or self.names_unix_group(written)
        excepted = [self.user_or_group(word[1:]) for word in written if word.startswith("~") and is_needed]
        names = list(valid_names(setting, dict.fromkeys(excepted)))
        return {"except_users": names} if names else {}

    def add_limit(self, name: str, limit: Table) -> None:
        """Add a limit, with its name made valid and unique."""
        base, number = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")[:200] or "limit", 1
        while (name := base if number == 1 else f"{base}_{number}") in self.limits:
            number = max(number + 1, len(self.limits) if number > 20 else 0)
        self.limits[name] = limit

    def slot_limit(self, setting: Setting | None, name: str, **scope: list[str]) -> None:
        if setting:
            with setting.reading() as text:
                self.add_limit(name, {"slots": whole(text), **scope})
