"""Reads the [providers] and [templates] tables."""

from collections.abc import Mapping

from msgspec.structs import replace

from xce.config import values as v
from xce.config.hosts import check_name_pattern, read_template_host
from xce.config.keys import keys_of, table_reader
from xce.config.schema import ALLOCATION_TYPES, Host, HostHardware, Provider, Resource, Template
from xce.config.values import Invalid, Table, under

_QUEUE_TIMEOUT = 86400  # an allocation may wait long in the other cluster's queue


def read_providers(value: object) -> dict[str, Provider]:
    providers = {}
    for name, given in v.named(table_reader(Provider), value).items():
        with under(name):
            _require(given, "type")
            if given["type"] == "resource_connector":
                _require(given, "script_path")
            with under("host_names"):
                for pattern in given.get("host_names", ()):
                    check_name_pattern(pattern)
            providers[name] = Provider(name, **given)
    return providers


def read_templates(
    value: object, providers: Mapping[str, Provider], resources: Mapping[str, Resource]
) -> dict[str, Template]:
    """Read the templates, in the order in which they are tried."""
    templates, own = [], keys_of(Template)
    of_host = (keys_of(Host).keys() | keys_of(HostHardware).keys()) - {"closed", "owner"}
    for name, table in v.named(v.table, value).items():
        with under(name):
            for key in table:
                if key not in own and key not in of_host and key not in resources:
                    raise v.unknown("key", key, [*own, *sorted(of_host)], key)
            given = table_reader(Template)({key: item for key, item in table.items() if key in own})
            host = read_template_host({key: item for key, item in table.items() if key not in own}, resources)
            _require(table, "provider", "max_hosts", "slots", "mem")
            with under("provider"):
                v.one_of("provider", providers)(given["provider"])
            if not host.slots:
                raise Invalid("a host without slots could run no job", "slots")
            if providers[given["provider"]].type in ALLOCATION_TYPES:
                _require(given, "lifetime")
                given.setdefault("boot_timeout", _QUEUE_TIMEOUT)
            elif misplaced := [key for key in ("queue", "arguments", "setup") if key in given]:
                raise Invalid('this key is only for a provider of type "slurm" or "lsf"', misplaced[0])
            templates.append(Template(name, replace(host, name=name, template=name), **{"id": name, **given}))
    return {template.name: template for template in sorted(templates, key=lambda template: -template.priority)}


def _require(given: Table, *keys: str) -> None:
    if missing := [key for key in keys if key not in given]:
        raise Invalid(f"{missing[0]} is missing")
