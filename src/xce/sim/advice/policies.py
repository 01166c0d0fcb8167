"""The policies that `xce sim advise` tries, each as the `[cluster]` keys that it changes."""

from dataclasses import replace
from itertools import product
from typing import get_args

from msgspec.structs import replace as replace_fields

from xce.config.schema import Backfill, Config
from xce.sim.replay import Setup
from xce.sim.virtual import VirtualCluster

Changes = dict[str, str]

KEYS = ("picker", "backfill", "right_size")


def settings(config: Config) -> Changes:
    return {key: getattr(config, key).removeprefix("builtin_") for key in KEYS}


def candidates(config: Config, has_peaks: bool) -> list[Changes]:
    """The current policy, and then the others. `has_peaks` is whether the log has memory to right-size.

    No backfill is tried only with the current picker, since it costs a long replay and seldom helps. A queue's own keys
    stay, so a key that every queue sets is not varied.
    """
    current, queues = settings(config), config.queues.values()
    built_in = VirtualCluster(config).controller.built_in_pickers()
    pickers = built_in if any(queue.picker is None for queue in queues) else []
    modes = ["apply"] if has_peaks and any(queue.right_size is None for queue in queues) else []
    found: list[Changes] = []
    for values in product(
        [current["picker"], *pickers], [current["backfill"], *get_args(Backfill)], [current["right_size"], *modes]
    ):
        changes = {key: value for key, value in zip(KEYS, values, strict=True) if value != current[key]}
        if changes not in found and (changes.get("backfill") != "none" or len(changes) == 1):
            found.append(changes)
    return found


def with_changes(setup: Setup, changes: Changes) -> Setup:
    return replace(setup, config=replace_fields(setup.config, **changes))


def as_toml(changes: Changes) -> str:
    return "[cluster]\n" + "".join(f'{key} = "{value}"\n' for key, value in changes.items())
