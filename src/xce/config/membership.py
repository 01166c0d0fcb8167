"""A shared cluster's membership, which is needed to load its configuration file."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from xce.config.hosts import LOCAL, HostNames, declared_members, expand_names, member_host
from xce.config.loading import read_cluster_config
from xce.config.schema import Config, Host
from xce.config.source import Source
from xce.config.values import Invalid
from xce.model.errors import ConfigError


class Membership(Struct, frozen=True):
    """The name, nodes and administrator of a shared cluster, which come from its journal and not from its file."""

    name: str  # the cluster's, unless the file gives another
    hosts: dict[str, Host]  # as they were probed
    revoked: frozenset[str]  # the file may still name these, so that revoking a host does not invalidate it
    admin: str  # who runs the leader
    controllers: tuple[str, ...] = ()

    def read_config(self, data: bytes, source: str) -> Config:
        config, revoked = read_cluster_config(data, source, self.hosts, self.name), self.revoked
        if config.report_script:
            raise ConfigError(f"{source}: in a shared cluster, set report_script in each host's node.toml")
        return replace(
            config,
            hosts={name: host for name, host in config.hosts.items() if name not in revoked},
            host_groups={
                group: tuple(name for name in names if name not in revoked)
                for group, names in config.host_groups.items()
            },
            controllers=self.controllers,
            admins=tuple(dict.fromkeys((*config.admins, self.admin))),
        )


class HostTables:
    """A valid file's `[hosts]` and `[host_groups]`, so that one member can change without reading the file again."""

    def __init__(self, data: bytes, config: Config, members: Iterable[str]) -> None:
        """`config` was read from `data`, and `members` are its hosts, with the revoked ones."""
        self._tables = tables = Source(data, "xce.toml").tables()
        self._declared = declared_members(tables.get("hosts", {}), config.resources)
        self._places = {name: place for place, name in enumerate(self._declared)}
        self._groups = HostNames({*self._declared, *members}, LOCAL, tables.get("host_groups", {})).groups

    @cached_property
    def mentioned(self) -> frozenset[str]:
        """Every name in the file's values that could be a host's. The file is valid without any other member."""
        return frozenset(_names_in(self._tables))

    def with_member(self, config: Config, probed: Host) -> Config:
        """The configuration as `Membership.read_config` would give it with this member. May raise `Invalid`."""
        name = probed.name
        host = member_host(probed, self._declared[name][1] if name in self._declared else None, config.resources)
        if name in config.hosts:
            return config.with_host(host)
        names, others = [*config.hosts], [*config.hosts.values()]
        place = bisect_left(names, self._sort_key(name), key=self._sort_key)
        names.insert(place, name)
        others.insert(place, host)
        hosts = dict(zip(names, others, strict=True))
        groups = {  # those that name a host that was revoked
            group: tuple([each for each in members if each in hosts])
            for group, members in self._groups.items()
            if len(members) > len(config.host_groups[group]) and name in members
        }
        return replace(config, hosts=hosts, host_groups=config.host_groups | groups)

    def _sort_key(self, name: str) -> tuple[int, str]:
        return self._places.get(name, len(self._places)), name


def _names_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _names_in(each)
    elif isinstance(value, str):
        with suppress(Invalid):
            yield from expand_names(value)
