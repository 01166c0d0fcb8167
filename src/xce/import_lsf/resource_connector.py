"""Imports the resource connector: hostProviders.json, each plugin's templates file, and the queues' RC_HOSTS."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from xce.config import values as v
from xce.config.schema import MAX_GPUS, MAX_SLOTS, MAX_TEMPLATE_HOSTS
from xce.config.values import Table
from xce.import_lsf.files import ConfFolder
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import duration_text, whole
from xce.resreq.errors import quote

CONF_KEYS = (
    "LSB_RC_EXTERNAL_HOST_IDLE_TIME",
    "LSB_RC_QUERY_INTERVAL",
    "LSB_RC_EXTERNAL_HOST_FLAG",
    "LSF_VERSION",
    "LSF_TOP",
)

_LSF_IDLE_MINUTES, _LSF_INTERVAL = 60, 30
_TOPOLOGY = ("ncores", "nprocs", "nthreads")  # attributes that are probed
_JOIN = "its machines must run 'xce join TOKEN' in place of LSF's daemons: see the manual's page on elastic hosts"


def read_resource_connector(site: Site, folder: ConfFolder, queues: list[Record]) -> None:
    """No script is run: the templates come from the files that getAvailableTemplates.sh would read."""
    path = folder.conf / "resource_connector" / "hostProviders.json"
    if not path.exists():
        for key, setting in site.connector_settings.items():
            if key.startswith("LSB_RC_"):
                setting.drop("there is no resource_connector/hostProviders.json")
        return
    idle_minutes = _number(site, "LSB_RC_EXTERNAL_HOST_IDLE_TIME", _LSF_IDLE_MINUTES)
    interval = _number(site, "LSB_RC_QUERY_INTERVAL", _LSF_INTERVAL)
    for setting, given in _entries(folder, path, "providers", "name"):
        with setting.reading() as name:
            conf_path, script_path = Path(v.text(given.get("confPath"))), Path(v.text(given.get("scriptPath")))
            top, version = (site.connector_settings.get(key) for key in ("LSF_TOP", "LSF_VERSION"))
            installed = Path(top.text) if top and top.text.startswith("/") else folder.conf.resolve().parent
            site.providers[v.name(name)] = {
                "type": "resource_connector",
                "script_path": str(installed / (version.text if version else "10.1") / script_path),
                "conf_path": str(installed / "conf" / conf_path),
                "interval": duration_text(interval),
            }
            if given.get("scriptOptions"):
                site.providers[name]["environment"] = {"SCRIPT_OPTIONS": v.text(given["scriptOptions"])}
            files = sorted((folder.conf / conf_path / "conf").glob("*_templates.json"))
            files = [file for file in files if not file.name.startswith("example")]
            setting.note_difference(_JOIN if files else f"it has no {conf_path}/conf/*_templates.json; add templates")
            for place, template in (
                entry for file in files for entry in _entries(folder, file, "templates", "templateId")
            ):
                _read_template(site, name, place, template, idle_minutes)
    if (policies := path.with_name("policy_config.json")).exists():
        for line in islice(folder.output_lines(policies), 1):
            folder.setting(line, "File").drop("its limits are not read; set max_hosts for each provider and template")
    for record in queues:
        _read_queue(site, record)


def _number(site: Site, key: str, default: int) -> int:
    if setting := site.connector_settings.get(key):
        with setting.reading() as text:
            return whole(text, 1, 10**6)
    return default


def _entries(folder: ConfFolder, path: Path, key: str, name_key: str) -> Iterator[tuple[Setting, Table]]:
    """The objects of a JSON file's list, each with its name as a setting on the line where that first stands."""
    lines, entries = list(folder.output_lines(path)), []
    if not lines:
        return
    with folder.setting(lines[0], "File").reading():
        try:
            document = json.loads("\n".join(line.text for line in lines))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
        if not isinstance(listed := v.table(document).get(key), list):
            raise ValueError(f'it has no list "{key}"')
        entries = list(map(v.table, listed))
    places = {
        word: line for line in reversed(lines) for word in re.findall(rf'"{name_key}"\s*:\s*"([^"]*)"', line.text)
    }
    for entry in entries:
        name = str(entry.get(name_key, ""))
        yield folder.setting(places.get(name, lines[0]), name_key, name), entry


def _read_template(site: Site, provider: str, setting: Setting, given: Table, idle_minutes: int) -> None:
    with setting.reading():
        id = v.text(given.get("templateId"))
        name = re.sub(r"[^\w.-]+", "_", id).lstrip(".-")
        name = v.name(f"{provider}-{name}" if name in site.templates else name)
        attributes = {key: _value(each) for key, each in v.table(given.get("attributes")).items()}
        if missing := [key for key in ("ncpus", "mem") if key not in attributes]:
            raise ValueError(f"it has no attribute {missing[0]}")
        template: Table = {
            "provider": provider,
            "id": id,
            "max_hosts": min(_count("maxNumber", given.get("maxNumber", 0), 0, v.MAX_WHOLE), MAX_TEMPLATE_HOSTS),
            "slots": _count("ncpus", attributes.pop("ncpus"), 1, MAX_SLOTS),
            "mem": f"{_count('mem', attributes.pop('mem'), 1, 10**9)}M",
            "idle_time": duration_text(60 * idle_minutes),
        }
        template |= {key: v.text(attributes.pop(key)) for key in ("type", "model") if key in attributes}
        if gpus := max(_count(key, attributes.pop(key, "0"), 0, MAX_GPUS) for key in ("ngpus", "ngpus_physical")):
            template["gpus"] = gpus
        if "priority" in given:
            template["priority"] = v.priority(int(str(given["priority"])))
        own = {key: text for key, text in attributes.items() if _is_host_resource(site, key)}
        if own:
            template["resources"] = {key: _typed(site.resources[key]["type"], text) for key, text in own.items()}
        site.templates[name] = template
        if others := [key for key in attributes if key not in own and key not in _TOPOLOGY]:
            setting.note_difference(f"these attributes are no host resources in lsf.shared: {' '.join(others)}")


def _count(key: str, value: object, least: int, most: int) -> int:
    try:
        return whole(str(value).removesuffix(".0"), least, most)
    except (ValueError, v.Invalid) as error:
        raise ValueError(f"{key}: {error}") from None


def _value(attribute: Any) -> str:
    if not isinstance(attribute, list) or len(attribute) != 2:
        raise ValueError(f'expected an attribute such as ["Numeric", "2"], not {quote(json.dumps(attribute))}')
    return str(attribute[1])


def _is_host_resource(site: Site, name: str) -> bool:
    declared = site.resources.get(name, {})
    return "type" in declared and not declared.keys() & {"shared", "flexlm"}


def _typed(kind: str, text: str) -> bool | float | str:
    return v.amount(float(text)) if kind == "number" else text != "0" if kind == "boolean" else v.text(text)


def _read_queue(site: Site, record: Record) -> None:
    name = record.settings.get("QUEUE_NAME")
    queue = site.queues.get(name.text) if name else None
    setting = record.take("RC_HOSTS") if queue is not None else None
    if queue is None or setting is None or setting.text.lower() == "none":
        return
    wanted = setting.text.split()
    names = [
        name
        for name, template in site.templates.items()
        if setting.text.lower() == "all" or any(template.get("resources", {}).get(word) is True for word in wanted)
    ]
    if not names:
        setting.drop("no template has this resource")
        return
    queue["templates"] = names
    hosts = record.settings.get("HOSTS")
    if hosts and queue.get("active") is False:
        hosts.note_difference("XCE cannot keep a queue to elastic hosts alone; require their resource, and activate it")
    if account := record.take("RC_ACCOUNT"):
        with account.reading() as text:
            if {site.templates[name].setdefault("account", v.name(text)) for name in names} != {text}:
                account.note_difference("an account belongs to a template in XCE, and another queue has set it")
