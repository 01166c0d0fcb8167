"""A shared cluster's membership, which is needed to load its configuration file."""

from msgspec import Struct
from msgspec.structs import replace

from xce.config.loading import read_cluster_config
from xce.config.schema import Config, Host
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
