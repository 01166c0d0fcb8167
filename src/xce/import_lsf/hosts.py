"""Imports hosts and host groups from lsf.cluster.NAME, lsb.hosts, and the output of lshosts."""

from collections.abc import Iterator

from xce.config import values as v
from xce.config.values import Table
from xce.import_lsf.resources import read_host_resources
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import (
    NO,
    YES,
    compress_hosts,
    host_range,
    list_items,
    new_name,
    number,
    size,
    whole,
    windows,
)

_DETECTED = "!"


def read_cluster_hosts(site: Site, rows: list[Record]) -> dict[str, Setting]:
    """Add the hosts of lsf.cluster.NAME, and return the setting that declares each."""
    declared = {}
    for row in rows:
        name, server = row.take("HOSTNAME", "HOST_NAME"), row.take("SERVER")
        if name is None:
            row.drop("it has no HOSTNAME")
        elif server and server.text.upper() in ("0", *NO):
            row.drop("a client runs no jobs, and XCE need not know of it", name)
        else:
            with row.reading_name(name) as text:
                names = [host for host in host_range(text) if host not in site.hosts]
                if not names:
                    raise ValueError("this host is declared already")
                given = _description(site, row)
                for host in names:
                    site.add_host(host).update(given, resources=dict(given["resources"]))
                    declared[host] = name
    site.hosts_are_listed = bool(site.hosts)
    return declared


def _description(site: Site, row: Record) -> Table:
    given: Table = {"resources": {}}
    for key in ("type", "model"):
        if (setting := row.take(key.upper())) and setting.text != _DETECTED:
            with setting.reading() as text:
                given[key] = v.text(text)
    if resources := row.take("RESOURCES"):
        read_host_resources(site, resources, given["resources"])
    return given


def read_models(site: Site, rows: list[Record]) -> None:
    models: dict[str, list[Table]] = {}
    for host in site.hosts.values():
        models.setdefault(host.get("model", ""), []).append(host)
    for row in rows:
        row.accept("ARCHITECTURE")
        name, factor = row.take("MODELNAME"), row.take("CPUFACTOR")
        if name and factor and name.text in models:
            with factor.reading() as text:
                for host in models[name.text]:
                    host.setdefault("cpuf", v.positive(v.real)(number(text)))


def read_lshosts(site: Site, rows: list[Record]) -> None:
    """Add the hardware that LSF measured, and its dynamic hosts. Neither is in its configuration files."""
    readers = {
        "TYPE": ("type", v.text),
        "MODEL": ("model", v.text),
        "CPUF": ("cpuf", lambda text: v.positive(v.real)(number(text))),
        "NCPUS": ("slots", whole),
        "MAXMEM": ("mem", lambda text: size(text, "M")),
        "MAXSWP": ("swap", lambda text: size(text, "M")),
    }
    for row in rows:
        name, server = row.take("HOST_NAME"), row.take("SERVER")
        if name is None or (server and server.text.upper() in NO):
            continue
        with name.reading() as text:
            known = site.resolve_host(text)
            host = site.hosts[known] if known else site.add_host(v.name(text))
            for column, (key, read) in readers.items():
                if (setting := row.take(column)) and not setting.text.startswith("UNKNOWN"):
                    with setting.reading() as value:
                        host[key] = read(value)
            if not known and (resources := row.take("RESOURCES")):
                read_host_resources(site, resources, host.setdefault("resources", {}))
    site.hosts_are_listed = bool(site.hosts)


def read_batch_hosts(site: Site, rows: list[Record], declared: dict[str, Setting]) -> None:
    """Apply to each host its most specific row of lsb.hosts. If there are rows and none matches, drop the host."""
    chosen: dict[str, int] = {}
    for _, index, hosts in sorted(_row_matches(site, rows)):
        chosen.update(dict.fromkeys(hosts, index))
    by_row: dict[int, list[str]] = {}
    for host in list(site.hosts) if chosen else ():
        if host in chosen:
            by_row.setdefault(chosen[host], []).append(host)
        else:
            del site.hosts[host]
            if host in declared:
                declared[host].drop("lsb.hosts does not make it a batch host")
    for index, row in enumerate(rows):
        hosts = by_row.get(index, [])
        row.accept("AFFINITY", *YES)
        if (slots := row.take("MXJ")) and slots.text != _DETECTED:
            with slots.reading() as text:
                count = whole(text)
                for host in hosts:
                    site.hosts[host]["slots"] = count
        if setting := row.take("DISPATCH_WINDOW"):
            with setting.reading():
                spans = windows(setting)
                for host in hosts:
                    site.hosts[host]["dispatch_windows"] = spans
        if (each := row.take("JL/U")) and hosts:
            site.slot_limit(each, f"{hosts[0]}_per_user", hosts=compress_hosts(hosts), per=["user", "host"])
        declared.update((host, row.settings["HOST_NAME"]) for host in hosts if host not in declared)


def _row_matches(site: Site, rows: list[Record]) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each row's specificity (default, type, model, then name), its index, and its hosts."""
    kinds: dict[tuple[int, str], list[str]] = {}
    for host, given in site.hosts.items():
        for specificity, key in enumerate(("type", "model"), 1):
            kinds.setdefault((specificity, given.get(key, "")), []).append(host)
    defaults = []
    for index, row in enumerate(rows):
        name = row.take("HOST_NAME")
        if name is None:
            row.drop("it has no HOST_NAME")
        elif name.text == "default":
            defaults.append(index)
        elif kind := next((kind for kind in ((2, name.text), (1, name.text)) if kind in kinds), None):
            yield kind[0], index, kinds[kind]
        else:
            with name.reading():
                hosts = [host for word in list_items(name.text) for host in site.resolve_hosts(word)]
                if not hosts:
                    raise ValueError("it names no host, type or model of this cluster, so its row is left out")
                yield 3, index, hosts
    for index in defaults:
        if not site.hosts:
            rows[index].drop("no file lists the hosts that it stands for", rows[index].settings["HOST_NAME"])
        yield 0, index, list(site.hosts)


def read_host_groups(site: Site, rows: list[Record]) -> None:
    for row in rows:
        _add_group(site, row, "GROUP_NAME", "GROUP_MEMBER")


def read_compute_units(site: Site, rows: list[Record], types: Setting | None) -> None:
    """Import compute units. Each type becomes a string resource, and each unit a host group as well."""
    written = list_items(types.text) if types else []
    default = next((word for word in written if word.endswith("!")), written[0] if written else "").rstrip("!")
    for row in rows:
        name, kind = _add_group(site, row, "NAME", "MEMBER"), row.take("TYPE")
        if name and not kind:
            row.settings["NAME"].note_difference("it has no TYPE, so it is only a host group")
        elif name and kind:
            with kind.reading() as text:
                site.declare_resource(text, {"type": "string"}, again=True)
                for host in site.host_groups[name]:
                    site.hosts[host].setdefault("resources", {})[text] = name
                if text == default:
                    site.cluster["compute_unit"] = text


def _add_group(site: Site, row: Record, name_key: str, members_key: str) -> str | None:
    row.accept("CONDENSE", *NO)
    name, listed = new_name(row, name_key, site.hosts, site.host_groups, ("all", "others")), row.take(members_key)
    if name is None:
        return None
    if listed and listed.text == _DETECTED:
        listed.drop("XCE does not run egroup, so the group is empty; list its hosts under [host_groups]")
        listed = None
    hosts = site.host_list(listed) if listed else []
    if name in site.hosts:
        row.drop("the group has the name of one of its hosts", row.settings[name_key])
        return None
    site.host_groups[name] = hosts
    return name


def host_tables(site: Site) -> dict[str, Table]:
    """Return the [hosts] tables. Identical hosts share one."""
    alike: dict[str, tuple[Table, list[str]]] = {}
    for name, host in site.hosts.items():
        given = {key: value for key, value in sorted(host.items()) if value != {}}
        alike.setdefault(repr(given), (given, []))[1].append(name)
    return {pattern: given for given, names in alike.values() for pattern in compress_hosts(names)}
