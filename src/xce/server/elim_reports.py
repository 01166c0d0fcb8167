"""Decides which machine's elims report each dynamic resource, and interprets what they report."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from xce.config.schema import Config
from xce.protocol.elims import ElimReport, ElimSettings
from xce.server.host_reports import MAX_AMOUNT, site_value

_MAX_TEXT = 500
_MAX_PROBLEMS = 20  # of one machine


class Readings(NamedTuple):
    """What a machine's elims say of some resources."""

    amounts: dict[str, float]
    features: dict[str, bool | float | str]  # the booleans and strings
    missing: dict[str, str]  # why each other one has no value


def per_host_resources(config: Config, host: str) -> list[str]:
    """The dynamic resources of which this host has its own value."""
    return [
        name
        for name, resource in config.resources.items()
        if resource.elim and resource.shared is None
        if not resource.elim_hosts or host in resource.elim_hosts or _is_in_group(config, host, resource.elim_hosts)
    ]


def _is_in_group(config: Config, host: str, names: tuple[str, ...]) -> bool:
    return any(host in members for group, members in config.host_groups.items() if group in names)


def shared_resources(config: Config) -> list[str]:
    return [name for name, resource in config.resources.items() if resource.elim and resource.shared is not None]


def elim_settings(config: Config, names: Iterable[str], is_master: bool, environment: dict[str, str]) -> ElimSettings:
    if resources := tuple(sorted(names)):
        folder = config.server_dir or ""
        return ElimSettings(folder, resources, is_master, config.elim_restarts, config.elim_block_time, environment)
    return ElimSettings()


def read_elim_values(report: ElimReport, names: Iterable[str], config: Config) -> Readings:
    readings = Readings({}, {}, {})
    for name in names:
        text = report.values.get(name)
        if text is None:
            readings.missing[name] = report.missing.get(name, "no elim has reported it")[:_MAX_TEXT]
        elif (value := site_value(name, text, config, least=-MAX_AMOUNT)) is None:
            kind = config.resources[name].type
            readings.missing[name] = f"an elim in {config.server_dir} reported {text[:50]!a}, which is not a {kind}"
        elif isinstance(value, float):
            readings.amounts[name] = value
        else:
            readings.features[name] = value
    return readings


def problems_of(report: ElimReport, missing: Mapping[str, str]) -> list[str]:
    """A machine's faults for `xce doctor`: its failing elims, and the resources that lack a value for other causes."""
    others = (f"{name} has no value: {why}" for name, why in missing.items() if why not in report.problems)
    return [problem[:_MAX_TEXT] for problem in (*report.problems, *others)][:_MAX_PROBLEMS]
