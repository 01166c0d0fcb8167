"""The Limit sections of lsb.resources."""

import re
from collections.abc import Iterator

from xce.migrate.settings import Record, Setting
from xce.migrate.site import Site, items, members, number, size, valid_names, whole
from xce.model.configfile.values import Table
from xce.resreq import Kind
from xce.resreq.errors import quote
from xce.resreq.names import ALIASES, COUNTS, SIZES

_DIMENSIONS = ("user", "queue", "host", "project")
_FOREIGN_CONSUMERS = ("APPS", "PER_APP", "LIC_PROJECTS", "PER_LIC_PROJECT")
_PAIR = re.compile(r"\[\s*([^\s,\[\]]+)\s*,\s*([^\s,\[\]]+)\s*\]")


def read_limits(site: Site, records: list[Record]) -> None:
    for record in records:
        # Without one of its conditions, a limit would fall on jobs that it was never meant for.
        if foreign := record.take(*_FOREIGN_CONSUMERS):
            record.lose("XCE has no application profiles or licence projects, so the limit is left out", foreign)
            continue
        name, scope = record.take("NAME"), _scope(site, record)
        if scope is None:
            continue
        if amounts := dict(_amounts(site, record)):
            site.add_limit(name.text if name else "limit", amounts | scope)
        else:
            (name or record.place).lose("nothing that XCE can limit is left in it")


def _scope(site: Site, record: Record) -> Table | None:
    scope: Table = {}
    per = []
    for dimension in _DIMENSIONS:
        each, together = f"PER_{dimension.upper()}", f"{dimension.upper()}S"
        setting = record.take(each, together)
        # In a table, a blank under PER_ stands for each one.
        if (record.settings.get(each) is setting) if setting else (record.is_row and each in record.settings):
            per.append(dimension)
        if setting and dimension == "user":
            scope |= site.exceptions(setting)
        if setting is None or (names := _consumers(site, dimension, setting)) is None:
            continue
        if not names:
            record.lose(f"no {dimension} is left, so the limit is left out", setting)
            return None
        scope[f"{dimension}s"] = names
    return scope | ({"per": per} if per else {})


def _consumers(site: Site, dimension: str, setting: Setting) -> list[str] | None:
    """None: all of them."""
    written = items(setting.text)
    if dimension == "user":
        return site.user_names(setting)
    if dimension == "host":
        return site.host_names(setting)
    if written == ["all"]:
        return None
    if dimension == "project":
        if "all" not in written:
            return list(valid_names(setting, members(written, lambda word: [word])))
        setting.differs("XCE cannot except a project from all projects, so this covers every one")
        return None
    queues = members(written, lambda word: site.queues if word == "all" else [word])
    for name in queues:
        if name not in site.queues:
            setting.differs(f"{quote(name)} is left out: lsb.queues has no such queue")
    return [name for name in queues if name in site.queues]


def _amounts(site: Site, record: Record) -> Iterator[tuple[str, float | str]]:
    for name in ("slots", "jobs", "mem", "swp", "tmp"):
        if setting := record.take(name.upper()):
            with setting.reading() as text:
                yield name, _amount(site, name, text)
    known = site.known_resources()
    for key in ("RESOURCE", "LICENSE"):
        if setting := record.take(key):
            if _PAIR.sub("", setting.text).strip("() \t,"):
                setting.lose("expected amounts such as [licA, 4] [licB, 2]")
                continue
            for written, text in _PAIR.findall(setting.text):
                name = ALIASES.get(written, written)
                with setting.reading():
                    if known.get(name) not in (Kind.CONSUMABLE, Kind.SHARED):
                        raise ValueError(f"{quote(name)} is not a resource that jobs reserve")
                    yield name, _amount(site, name, text)


def _amount(site: Site, name: str, text: str) -> float | str:
    if name in SIZES:
        return size(text, site.unit)
    return whole(text) if name in COUNTS else number(text)
