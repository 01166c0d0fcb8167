"""Imports LSF License Scheduler's lsf.licensescheduler: each Feature becomes a resource that follows its servers."""

import re
import shlex
from pathlib import Path

from xce.config import values as v
from xce.config.values import Table
from xce.import_lsf.settings import Record, Setting, words
from xce.import_lsf.site import Site
from xce.import_lsf.values import whole
from xce.resreq.errors import quote

FILE = "lsf.licensescheduler"

_DAEMON_KEYS = ("PORT", "HOSTS", "ADMIN", "AUTH", "CLUSTER_MODE", "MERGE_BY_SERVICE_DOMAIN", "LIC_COLLECTOR")
_DISTRIBUTIONS = ("CLUSTER_DISTRIBUTION", "DISTRIBUTION")


def read_licences(
    site: Site,
    at: Path,
    parameters: list[Record],
    domains: list[Record],
    features: list[Record],
    clusters: list[Record],
) -> None:
    """`at` is the file's folder, from which a relative LMSTAT_PATH starts."""
    for row in clusters:
        row.accept("CLUSTERS")
    for record in (*parameters, *domains, *features):
        for key in (*_DAEMON_KEYS, "ENABLE_DYNAMIC_RUSAGE", "FAST_DISPATCH"):
            record.accept(key)
        record.accept("LM_TYPE", "FLEXLM")
    folder = next(filter(None, (record.take("LMSTAT_PATH") for record in parameters)), None)
    program = shlex.quote(str(at.resolve() / folder.text / "lmutil")) if folder else "lmutil"
    usual_interval = next(filter(None, map(_interval, parameters)), None)
    is_rlm = any(_is_rlm(record, False) for record in parameters)
    by_name = dict(filter(None, (_read_domain(record, usual_interval, is_rlm) for record in domains)))
    for record in features:
        name = record.take("NAME")
        if name is None:
            record.drop("it has no NAME")
            continue
        with record.reading_name(name) as text:
            served = [by_name[v.one_of("FlexLM service domain", by_name)(domain)] for domain in _domains_of(record)]
            if not served:
                raise ValueError("it names no service domain")
            servers = ":".join(dict.fromkeys(server for each, _ in served for server in each))
            feature = record.take("LM_LICENSE_NAME", "FLEX_NAME")
            flexlm: Table = {
                "command": f"{program} lmstat -a -c {shlex.quote(servers)}",
                "feature": v.word(feature.text if feature else text),
            }
            if interval := min(filter(None, (seconds for _, seconds in served)), default=None):
                flexlm["interval"] = f"{interval}s"
            _declare(site, text, flexlm)


def _declare(site: Site, name: str, flexlm: Table) -> None:
    if "flexlm" in site.resources.get(name, ()):
        raise ValueError("an earlier Feature has this name")
    if any(name in host.get("resources", ()) for host in site.hosts.values()):
        raise ValueError("hosts have amounts of their own, so it cannot be a licence as well")
    site.declare_resource(name, {"type": "number"}, again=True)
    site.resources[name]["flexlm"] = flexlm
    for key in ("elim", "elim_hosts", "increasing"):  # lsf.shared may declare it as dynamic, but the server is asked
        site.resources[name].pop(key, None)


def _interval(record: Record) -> int | None:
    if setting := record.take("LM_STAT_INTERVAL"):
        with setting.reading() as text:
            return v.whole(1, 86400)(whole(text))
    return None


def _is_rlm(record: Record, otherwise: bool) -> bool:
    setting = record.take("LM_TYPE")
    return setting.text.upper() != "FLEXLM" if setting else otherwise


def _read_domain(record: Record, interval: int | None, is_rlm: bool) -> tuple[str, tuple[list[str], int | None]] | None:
    """A ServiceDomain's name, with its servers as `lmstat -c` takes them and its interval."""
    name, servers = record.take("NAME"), record.take("LIC_SERVERS")
    if name is None or servers is None:
        record.drop("it needs a NAME and LIC_SERVERS")
        return None
    if _is_rlm(record, is_rlm):
        record.drop("XCE polls only FlexLM servers", name)
        return None
    with servers.reading():
        # Servers in one pair of parentheses are redundant ones.
        groups = [",".join(group.split()) for group in re.findall(r"\(([^()]*)\)", servers.value)] or words(
            servers.text
        )
        if not all(re.fullmatch(r"[0-9]*@[\w.-]+", server) for group in groups for server in group.split(",")):
            raise ValueError(f"expected servers such as ((1700@hostA)(1700@hostB)), not {quote(servers.value)}")
        return name.text, (groups, _interval(record) or interval)
    return None


def _domains_of(record: Record) -> list[str]:
    if listed := record.take("SERVICE_DOMAINS"):
        return listed.text.split()
    return [name for key in _DISTRIBUTIONS if (setting := record.take(key)) for name in _read_distribution(setting)]


def _read_distribution(setting: Setting) -> list[str]:
    """The service domains of `DOMAIN(CONSUMER SHARES ...) ...`."""
    parts = words(setting.value)
    consumers = {word for part in parts if part.startswith("(") for word in re.findall(r"\b[^\W\d][\w.-]*", part)}
    if len(consumers) > 1:
        setting.note_difference("XCE does not divide tokens among projects or clusters; a limit can cap a project's")
    return [part for part in parts if not part.startswith("(")]
