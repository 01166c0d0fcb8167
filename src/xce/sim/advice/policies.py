"""The policies that `xce sim advise` tries, each as the `[cluster]` keys that it changes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import get_args

from msgspec.structs import replace as replace_fields

from xce.config import parse_duration
from xce.config.schema import Backfill, Config, FairShareOrder
from xce.sim.advice.rule import Figures, shortens_waits
from xce.sim.replay import Setup
from xce.sim.virtual import VirtualCluster

Changes = dict[str, str]

KEYS = ("picker", "fairshare_order", "backfill", "right_size")

_AGES = ("15m", "30m", "1h", "2h", "4h", "8h", "12h", "24h")
_RETRIED = 6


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
    choices = zip(KEYS, (pickers, get_args(FairShareOrder), get_args(Backfill), modes), strict=True)
    for values in product(*([current[key], *others] for key, others in choices)):
        changes = {key: value for key, value in zip(KEYS, values, strict=True) if value != current[key]}
        if not any((queue.picker or values[0]) == "fairshare" for queue in queues):
            changes.pop("fairshare_order", None)
        if changes not in found and (changes.get("backfill") != "none" or len(changes) == 1):
            found.append(changes)
    return found


def with_shorter_starvation_age(config: Config, current: Figures, policies: Sequence[Figures]) -> list[Figures]:
    """The best few policies that gain but starve someone, each with a `starvation_age` of half the longest wait."""
    fitting = [age for age in _AGES if parse_duration(age) <= current["max_wait"] / 2]
    if parse_duration(age := (fitting or _AGES[:1])[-1]) >= config.starvation_age:
        return []
    gaining: list[Figures] = [
        {**policy, "changes": policy["changes"] | {"starvation_age": age}}
        for policy in policies
        if policy["verdict"] == "starves"
        and policy["settings"]["backfill"] == "easy"
        and shortens_waits(current, policy)
    ]
    return sorted(gaining, key=lambda policy: policy["mean_wait"])[:_RETRIED]


def with_changes(setup: Setup, changes: Changes) -> Setup:
    values = {key: parse_duration(value) if key == "starvation_age" else value for key, value in changes.items()}
    return replace(setup, config=replace_fields(setup.config, **values))


def as_toml(changes: Changes) -> str:
    return "[cluster]\n" + "".join(f'{key} = "{value}"\n' for key, value in changes.items())
