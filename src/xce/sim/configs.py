"""Loads the configuration for a simulation."""

import pwd
from pathlib import Path

from msgspec.structs import replace

from xce.config import read_config
from xce.config.schema import MAX_SLOTS, Config, Host
from xce.config.source import MAX_BYTES
from xce.model.errors import ConfigError
from xce.util.nss import group_members

POOL = "pool"
_MEMORY_PER_SLOT = 4 * 2**30


def load_config(path: Path | str | None, machine: Host | None = None, slots: int | None = None) -> Config:
    """Load a configuration file. Without a path, use the defaults: one queue, and `machine` as the only host."""
    config = read_config(b"" if path is None else config_bytes(path), str(path), machine, slots)
    if groups := config.unix_groups():  # a simulation's users are not known yet, so all that NSS lists are tried
        return config.with_unix_members(group_members(dict.fromkeys(groups, ()), [u.pw_name for u in pwd.getpwall()]))
    return config


def config_bytes(path: Path | str) -> bytes:
    try:
        with open(Path(path).expanduser(), "rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the configuration {path}: {error.strerror}") from None


def on_one_pool(config: Config, slots: int) -> Config:
    """Replace the hosts with one host of `slots` slots, and drop the settings that name particular hosts."""
    if not 1 <= slots <= MAX_SLOTS:
        raise ConfigError(f"The number of processors must be from 1 to {MAX_SLOTS:,}, not {slots}")
    return replace(
        config,
        hosts={POOL: Host(POOL, slots, slots * _MEMORY_PER_SLOT)},
        host_groups={},
        templates={},
        queues={name: replace(queue, hosts=(), templates=()) for name, queue in config.queues.items()},
        limits=tuple(limit for limit in config.limits if not limit.hosts),
    )


def with_unlimited_memory(config: Config) -> Config:
    return replace(config, hosts={name: replace(host, mem=2**62) for name, host in config.hosts.items()})
