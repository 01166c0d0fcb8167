"""Imports the site's resources from lsf.shared, and the ResourceMap and ReservationUsage sections."""

import re

from xce.config import values as v
from xce.config.loading import built_in_scope
from xce.config.values import Table
from xce.import_lsf.elims import read_elim_location
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import NO, YES, is_yes, list_items, number
from xce.resreq.errors import quote
from xce.resreq.names import ALIASES, BUILT_IN

_TYPES = {"boolean": "boolean", "numeric": "number", "string": "string"}
_METHODS = {"per_task": "task", "per_slot": "task", "per_host": "host", "per_job": "job"}
_INSTANCE = re.compile(r"[\s()]*(?:([^\s@\[\]()]+)\s*@\s*)?\[((?:[^\[\]]|\[[^\[\]]*\])*)\][\s()]*")


def read_resources(site: Site, rows: list[Record]) -> dict[str, Record]:
    """Declare the resources of lsf.shared, and return the rows of the dynamic ones."""
    dynamic = {}
    for row in rows:
        name, kind, description = row.take("RESOURCENAME"), row.take("TYPE"), row.take("DESCRIPTION")
        if name is None:
            row.drop("it has no RESOURCENAME")
            continue
        row.accept("INCREASING", *NO)
        row.accept("CONSUMABLE", *YES)
        with row.reading_name(name) as text:
            given = {"type": _TYPES[v.one_of("type", _TYPES)(kind.text.lower() if kind else "boolean")]}
            site.declare_resource(text, given | ({"description": v.text(description.text)} if description else {}))
            if row.take("INTERVAL"):  # an elim sets its own pace
                site.resources[text]["elim"] = True
                dynamic[text] = row
    return dynamic


def _is_built_in(name: str) -> bool:
    return ALIASES.get(name, name) in BUILT_IN


def read_host_resources(site: Site, setting: Setting, held: Table) -> None:
    """Read a host's RESOURCES, such as `(linux !bigmem scratch=100)`, into `held`."""
    for word in list_items(re.sub(r"\s*=\s*", "=", setting.text)):
        name, _, value = word.removeprefix("!").partition("=")
        if word.startswith("!"):
            setting.note_difference(f"{name} is not exclusive in XCE: jobs that do not ask for it may run here too")
        try:
            if name not in site.resources and not value:
                site.declare_resource(name, {"type": "boolean"})
            held[name] = _value(site, name, value)
        except (ValueError, v.Invalid) as error:
            setting.note_difference(f"{quote(word)} is left out: {error}")


def _value(site: Site, name: str, text: str) -> bool | float | str:
    if name not in site.resources:
        raise ValueError("lsf.shared does not declare it")
    kind = site.resources[name]["type"]
    if kind == "boolean":
        return text != "0"
    if not text:
        raise ValueError("it needs a value")
    return number(text) if kind == "number" else v.text(text.strip("'\""))


def read_resource_map(site: Site, rows: list[Record], dynamic: dict[str, Record]) -> None:
    mapped: set[str] = set()
    for row in rows:
        name, location = row.take("RESOURCENAME"), row.take("LOCATION")
        if name is None or location is None:
            row.drop("it needs a RESOURCENAME and a LOCATION")
        elif name.text not in site.resources or name.text in mapped:
            reason = "XCE has its own resource of this name" if _is_built_in(name.text) else "it is not declared"
            row.drop("it is mapped already" if name.text in mapped else reason, name)
        else:
            mapped.add(name.text)
            with location.reading():
                _read_location(site, name.text, location)
    for unmapped in dynamic.keys() - mapped:  # LSF shares these among all hosts
        if site.resources[unmapped]["type"] == "number" and not _has_own_amounts(site, unmapped):
            _share(site, unmapped, 0)
    for index, row in dynamic.items():
        resource = site.resources[index]
        if resource["type"] == "number" and "shared" not in resource and (increasing := row.take("INCREASING")):
            with increasing.reading() as text:
                resource |= {"increasing": True} if is_yes(text) else {}


def _read_location(site: Site, name: str, location: Setting) -> None:
    if _INSTANCE.sub("", location.value):
        raise ValueError("expected instances such as 5@[all] or 2@[hostA hostB]")
    instances: list[tuple[str, list[str]]] = []
    locations: list[tuple[str, list[str]]] = []
    placed: set[str] = set()
    pooled = False
    for value, where in sorted(_INSTANCE.findall(location.value), key=lambda pair: pair[1].strip() == "others"):
        where = where.strip()
        hosts = list(site.hosts) if where in ("all", "default", "others") else site.host_list(location, where)
        hosts = [host for host in hosts if host not in placed]
        placed.update(hosts)
        pooled |= where == "all" or (where != "default" and len(hosts) > 1)
        instances.append((value, hosts))
        locations.append((where, hosts))
    if site.resources[name].get("elim") and not _has_own_amounts(site, name):
        read_elim_location(site, name, location, locations)
        return

    kind = site.resources[name]["type"]
    if kind != "boolean" and not all(value for value, _ in instances):
        location.note_difference("it has no value here, and no INTERVAL in lsf.shared, so no elim reports it")
    if kind == "number" and pooled:
        _share(site, name, v.real(sum(number(value) for value, _ in instances if value)))
        if len(instances) > 1 or placed != site.hosts.keys():
            location.note_difference(
                "XCE shares a resource among all hosts or none; this is one pool, of the summed amounts"
            )
        return
    values = [(_value(site, name, value), hosts) for value, hosts in instances if value or kind == "boolean"]
    for held, hosts in values:
        for host in hosts:
            site.hosts[host].setdefault("resources", {})[name] = held


def _has_own_amounts(site: Site, name: str) -> bool:
    return any(name in host.get("resources", ()) for host in site.hosts.values())


def _share(site: Site, name: str, amount: float) -> None:
    if _has_own_amounts(site, name):
        raise ValueError("hosts have amounts of their own, so it cannot be shared as well")
    site.resources[name]["shared"] = int(amount) if amount == int(amount) else amount


def read_reservation_usage(site: Site, rows: list[Record], per_task: Setting | None) -> None:
    if per_task:
        numbers = [name for name, resource in site.resources.items() if resource["type"] == "number"]
        with per_task.reading() as text:
            for name in ("mem", "swp", "tmp", *numbers) if is_yes(text) else ():
                site.resources.setdefault(name, {})["per"] = "task"
    for row in rows:
        row.accept("RESERVE", *NO)
        resource, method = row.take("RESOURCE"), row.take("METHOD")
        if resource is None or method is None:
            row.drop("it needs a RESOURCE and a METHOD")
            continue
        with method.reading() as text:
            name = ALIASES.get(resource.text, resource.text)
            scope = _METHODS[v.one_of("method", _METHODS)(text.lower())]
            if name in BUILT_IN:
                built_in_scope(name, {"per": scope})
            elif site.resources.get(name, {}).get("type") != "number":
                raise ValueError(f"{quote(name)} is not a numeric resource of this cluster")
            site.resources.setdefault(name, {})["per"] = scope
