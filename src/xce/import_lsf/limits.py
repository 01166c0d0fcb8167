"""Imports the Limit sections of lsb.resources."""

import re
from collections.abc import Iterator

from xce.config.values import Table
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import expand_list, list_items, number, size, valid_names, whole
from xce.resreq import Kind
from xce.resreq.errors import quote
from xce.resreq.names import ALIASES, COUNTS, SIZES

_DIMENSIONS = ("user", "queue", "host", "project", "application")
_AMOUNTS = {"SLOTS": "slots", "JOBS": "jobs", "MEM": "mem", "SWP": "swp", "SWAP": "swp", "TMP": "tmp"}
_NOT_FILTERS = (
    *("NAME", "DESCRIPTION", "INELIGIBLE", *_AMOUNTS, "RESOURCE", "LICENSE"),
    *("SLOTS_PER_PROCESSOR", "FWD_TASKS", "FWD_SLOTS", "JOBS_PER_SCHED_CYCLE"),
)
_FILTER = re.compile(r"(PER_)?(USER|QUEUE|HOST|PROJECT|APP|LIC_PROJECT)S?")
_PAIR = re.compile(r"\[\s*([^\s,\[\]]+)\s*,\s*([^\s,\[\]]+)\s*\]")


def read_limits(site: Site, records: list[Record]) -> None:
    """Import limits. One with a filter that XCE lacks is dropped whole, or it would apply to the wrong jobs."""
    for record in records:
        filters = _filters(record)
        scope = None if filters is None else _scope(site, record, filters)
        if filters is None or scope is None:
            continue
        name, amounts = record.take("NAME"), dict(_amounts(site, record))
        if not amounts:
            (name or record.heading).drop("nothing that XCE can limit is left in it")
            continue
        site.add_limit(name.text if name else "limit", amounts | scope)
        is_by_host = "hosts" in scope or "host" in scope.get("per", ())
        for resource in amounts if is_by_host else ():
            if {"shared", "flexlm"} & site.resources.get(resource, {}).keys():
                filters["host"].note_difference(f"{resource} is shared, so XCE limits it over all hosts together")


def _filters(record: Record) -> dict[str, Setting] | None:
    """The setting for each dimension, whether it is spelled in the singular or the plural. A blank one means all."""
    filters: dict[str, Setting] = {}
    for key, setting in record.settings.items():
        match = _FILTER.fullmatch(key)
        if key in _NOT_FILTERS or not setting.value or (setting.is_blank and not (match and match[1])):
            continue
        dimension = match[2].lower().replace("app", "application") if match else ""
        earlier = filters.get(dimension)
        if match is None:
            problem = "XCE does not know which jobs this selects"
        elif dimension not in _DIMENSIONS and (match[1] or setting.text != "all"):
            problem = "XCE has no licence projects"
        elif earlier and not (earlier.is_blank or setting.is_blank):
            problem = f"{earlier.key} is given too"
        else:
            setting.taken = True
            if earlier is None or earlier.is_blank:
                filters[dimension] = setting
            continue
        record.drop(f"{problem}, so the limit is left out", setting)
        return None
    return filters


def _scope(site: Site, record: Record, filters: dict[str, Setting]) -> Table | None:
    scope: Table = {}
    per = []
    for dimension in filter(filters.__contains__, _DIMENSIONS):
        setting = filters[dimension]
        if setting.key.upper().startswith("PER_"):
            per.append(dimension)
        if setting.is_blank:
            continue
        if dimension == "user":
            scope |= site.excluded_users(setting)
        elif dimension == "project":
            scope |= _excepted_projects(setting)
        if (names := _consumer_names(site, dimension, setting)) is None:
            continue
        if not names:
            record.drop(f"no {dimension} is left, so the limit is left out", setting)
            return None
        scope[f"{dimension}s"] = names
    return scope | ({"per": per} if per else {})


def _excepted_projects(setting: Setting) -> Table:
    written = list_items(setting.text)
    excepted = dict.fromkeys(word[1:] for word in written if word.startswith("~") and "all" in written)
    names = list(valid_names(setting, excepted))
    return {"except_projects": names} if names else {}


def _consumer_names(site: Site, dimension: str, setting: Setting) -> list[str] | None:
    """The users, hosts, projects, queues or profiles that a filter names. None: all but the excluded ones."""
    written = list_items(setting.text)
    if dimension == "user":
        return site.user_names(setting)
    if dimension == "host":
        return site.host_names(setting)
    if written == ["all"] or (dimension == "project" and "all" in written):
        return None
    if dimension == "project":
        return list(valid_names(setting, expand_list(written, lambda word: [word])))
    declared, missing = site.queues, "lsb.queues has no such queue"
    if dimension == "application":
        declared, missing = site.applications, "lsb.applications has no such profile"
    names = expand_list(written, lambda word: declared if word == "all" else [word])
    for name in names:
        if name not in declared:
            setting.note_difference(f"{quote(name)} is left out: {missing}")
    return [name for name in names if name in declared]


def _amounts(site: Site, record: Record) -> Iterator[tuple[str, float | str]]:
    for key, name in _AMOUNTS.items():
        if setting := record.take(key):
            with setting.reading() as text:
                yield name, _amount(site, name, text)
    known = site.known_resources()
    for key in ("RESOURCE", "LICENSE"):
        if setting := record.take(key):
            if _PAIR.sub("", setting.text).strip("() \t,"):
                setting.drop("expected amounts such as [licA, 4] [licB, 2]")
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
