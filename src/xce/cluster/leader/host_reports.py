"""What the leader makes of a host's word on itself. A faulty host must not be able to upset the scheduler."""

import logging
import math
from collections.abc import Mapping
from functools import lru_cache

from msgspec.structs import replace

from xce.cluster.transport.messages import Heartbeat
from xce.config.schema import MAX_CPUS, MAX_GPUS, MAX_SLOTS, Config, Host
from xce.resreq.names import BUILT_IN

log = logging.getLogger("xce")

_MAX_SIZE = 2**56
_MAX_AMOUNT = 1e12
_MAX_TEXT = 200
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_MEASURED = frozenset({"mem", "swp", "tmp"})
_LOADS = frozenset({*BUILT_IN, "on_battery", "other_ut"})


def is_plausible(machine: Host) -> bool:
    return (
        0 <= machine.slots <= MAX_SLOTS
        and all(0 <= size < _MAX_SIZE for size in (machine.mem, machine.swap, machine.tmp))
        and len(machine.gpus) <= MAX_GPUS
        and len(machine.cpus) <= MAX_CPUS
        and all(0 <= cpu.id < 8 * MAX_CPUS for cpu in machine.cpus)
        and 0 < machine.cpuf < _MAX_AMOUNT
        and machine.measured <= _MEASURED
    )


def read_beat(beat: Heartbeat, machine: Host, config: Config) -> tuple[dict[str, float], Host]:
    """The load, with what is free of each counted resource, and the machine with the features that its script names.

    Where the configuration does not say how much of a resource a host has, it has the most that was ever free.
    """
    load = {name: value for name, value in beat.load.items() if name in _LOADS and abs(value) < _MAX_SIZE}
    features: dict[str, bool | float | str] = {}
    for name, word in beat.site.items():
        value = _site_value(name, word, config)
        if value is None:
            _complain(machine.name, name[:_MAX_TEXT], name in config.resources)
        elif isinstance(value, float):
            load[name] = value
            most = machine.resources.get(name)
            if config.resources[name].shared is None and not (isinstance(most, float) and most >= value):
                features[name] = value
        elif machine.resources.get(name) != value:
            features[name] = value
    return load, _with(machine, features)


def _with(machine: Host, features: Mapping[str, bool | float | str]) -> Host:
    return replace(machine, resources={**machine.resources, **features}) if features else machine


def _site_value(name: str, word: str, config: Config) -> bool | float | str | None:
    resource = config.resources.get(name)
    if resource is None:
        return None
    if resource.type == "string":
        return word[:_MAX_TEXT]
    if resource.type == "boolean":
        return _FLAGS.get(word.lower())
    try:
        amount = float(word)
    except ValueError:
        return None
    return amount if math.isfinite(amount) and 0 <= amount <= _MAX_AMOUNT else None


@lru_cache(maxsize=10_000)
def _complain(host: str, name: str, is_declared: bool) -> None:
    """Once, not at every heartbeat."""
    fault = "its value does not fit its type" if is_declared else "it is not declared under [resources]"
    log.warning("Skipping the resource %a in the report of %s: %s", name, host, fault)
