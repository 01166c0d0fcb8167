"""Validates what a host reports about its hardware, load and site resources, so that it cannot break the scheduler."""

import logging
import math
from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from xce.config.schema import MAX_CPUS, MAX_GPUS, MAX_SLOTS, Config, Host
from xce.resreq.names import BUILT_IN

log = logging.getLogger("xce")

_MAX_SIZE = 2**56
MAX_AMOUNT = 1e12
_MAX_TEXT = 200
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MEASURED = frozenset({"mem", "swp", "tmp"})
_LOADS = frozenset({*BUILT_IN, "on_battery", "other_ut"})


def is_plausible(machine: Host) -> bool:
    """Say whether the reported hardware values are within the limits that the scheduler supports."""
    return (
        0 <= machine.slots <= MAX_SLOTS
        and all(0 <= size < _MAX_SIZE for size in (machine.mem, machine.swap, machine.tmp))
        and len(machine.gpus) <= MAX_GPUS
        and len(machine.cpus) <= MAX_CPUS
        and all(0 <= cpu.id < 8 * MAX_CPUS for cpu in machine.cpus)
        and 0 < machine.cpuf < MAX_AMOUNT
        and machine.measured <= _MEASURED
    )


def valid_load(load: Mapping[str, float]) -> dict[str, float]:
    """Return the built-in load indices that have usable values."""
    return {name: value for name, value in load.items() if name in _LOADS and abs(value) < _MAX_SIZE}


def read_site_values(values: Mapping[str, str], machine: Host, config: Config) -> tuple[dict[str, float], Host]:
    """Interpret a report script's values: what is free of each numeric resource, and the host with its resources.

    Where the configuration does not say how much of a resource a host has, it has the most that was ever free.
    """
    free: dict[str, float] = {}
    features: dict[str, bool | float | str] = {}
    for name, text in values.items():
        if name in config.resources and config.resources[name].elim:
            continue
        value = site_value(name, text, config)
        if value is None:
            _warn_once(machine.name, name[:_MAX_TEXT], name in config.resources)
        elif isinstance(value, float):
            free[name] = value
            most = machine.resources.get(name)
            if config.resources[name].shared is None and not (isinstance(most, float) and most >= value):
                features[name] = value
        elif machine.resources.get(name) != value:
            features[name] = value
    return free, replace(machine, resources={**machine.resources, **features}) if features else machine


def site_value(name: str, text: str, config: Config, least: float = 0) -> bool | float | str | None:
    """Convert a reported value to its resource's type. None if it does not fit, or the resource is not declared."""
    resource = config.resources.get(name)
    if resource is None:
        return None
    if resource.type == "string":
        return text[:_MAX_TEXT]
    if resource.type == "boolean":
        return _FLAGS.get(text.lower())
    try:
        amount = float(text)
    except ValueError:
        return None
    return amount if math.isfinite(amount) and least <= amount <= MAX_AMOUNT else None


@lru_cache(maxsize=10_000)
def _warn_once(host: str, name: str, is_declared: bool) -> None:
    fault = "its value does not fit its type" if is_declared else "it is not declared under [resources]"
    log.warning("Skipping the resource %a in the report of %s: %s", name, host, fault)
