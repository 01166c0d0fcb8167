"""Runs an import: passes each section of LSF's files to its reader, and reports the settings that none used."""

from pathlib import Path

import tomli_w
from msgspec import Struct

from xce.config import read_config
from xce.import_lsf import (
    advance_reservations,
    applications,
    conf,
    elims,
    hosts,
    job_groups,
    licences,
    limits,
    queues,
    resource_connector,
    resources,
    shares,
    users,
)
from xce.import_lsf.files import BATCH_FILES, CLUSTER_FILE, ConfFolder, Line
from xce.import_lsf.sections import Section, read_sections, read_table
from xce.import_lsf.settings import Note, Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import compress_hosts, is_name
from xce.model.errors import XceError
from xce.resreq.names import RISING

_REASONS = {
    key: reason
    for reason, keys in {
        "XCE has no load thresholds for a host; use select[] in a queue's requirement": " ".join(
            (*RISING, "it", "mem", "swp", "tmp")
        ).upper(),
        "XCE limits slots for each host, not for each processor": "PJOB_LIMIT JL/P SLOTS_PER_PROCESSOR",
        "XCE's queues and profiles limit only run time, CPU time, memory, stack, core files and tasks": "FILELIMIT "
        "DATALIMIT SWAPLIMIT PROCESSLIMIT THREADLIMIT HOSTLIMIT_PER_JOB",
        "XCE runs pre- and post-execution commands only on a job's first host": "HOST_PRE_EXEC HOST_POST_EXEC",
        "XCE reserves and backfills for the whole cluster: see backfill under [cluster]": "BACKFILL SLOT_RESERVE "
        "RESOURCE_RESERVE",
        "it is for lsrun's interactive tasks; a host's dispatch_windows are for batch jobs": "RUNWINDOW",
        "XCE's administrators are those of the whole cluster, or of a queue": "GROUP_ADMIN ADMIN",
        "XCE does not suspend jobs for load": "STOP_COND RESUME_COND",
        "only a number that each host's elim reports can be increasing in XCE; write order[-name]": "INCREASING",
        "jobs may reserve any numeric resource in XCE": "CONSUMABLE",
        "every queue takes both interactive and batch jobs": "INTERACTIVE",
        "XCE's fair share is over the whole cluster, not over some hosts": "HOSTS",
    }.items()
    for key in keys.split()
}


class Imported(Struct, frozen=True):
    """The result of an import."""

    toml: str
    notes: list[Note]  # by file and line
    missing: list[str]  # the files that were expected and not found
    ignored: list[str] = []  # the settings of lsf.conf that concern only LSF's own installation and daemons


def import_lsf(
    root: Path, cluster: str | None = None, lshosts: Path | None = None, brsvs: Path | None = None
) -> Imported:
    """Convert the LSF configuration under `root`. `lshosts` and `brsvs` are files with those commands' -w output."""
    notes: list[Note] = []
    folder = ConfFolder(root, cluster, notes)
    files = _Sections(folder)
    site = Site(cluster={"strict_lsf": True})
    ignored = conf.read_conf(site, folder)
    _read_name(site, folder, files.take("lsf.shared", "cluster"))
    params = Record(folder.setting(Line("lsb.params", 1, ""), "Begin Parameters"))
    for record in files.take("lsb.params", "parameters"):
        params.settings |= record.settings

    dynamic = resources.read_resources(site, files.take("lsf.shared", "resource"))
    declared = hosts.read_cluster_hosts(site, files.take(CLUSTER_FILE, "host"))
    if lshosts:
        hosts.read_lshosts(site, _lshosts_rows(folder, lshosts))
    hosts.read_models(site, files.take("lsf.shared", "hostmodel"))
    for row in files.take("lsf.shared", "hosttype"):
        row.accept("TYPENAME")
    hosts.read_batch_hosts(site, files.take("lsb.hosts", "host"), declared)
    hosts.read_host_groups(site, files.take("lsb.hosts", "hostgroup"))
    resources.read_resource_map(site, files.take(CLUSTER_FILE, "resourcemap"), dynamic)
    if path := folder.paths.get(licences.FILE):
        sections = [files.take(licences.FILE, name) for name in ("parameters", "servicedomain", "feature", "clusters")]
        licences.read_licences(site, path.parent, *sections)
    hosts.read_compute_units(site, files.take("lsb.hosts", "computeunit"), params.take("COMPUTE_UNIT_TYPES"))
    per_task = params.take("RESOURCE_RESERVE_PER_TASK", "RESOURCE_RESERVE_PER_SLOT")
    resources.read_reservation_usage(site, files.take("lsb.resources", "reservationusage"), per_task)

    users.read_user_groups(site, files.take("lsb.users", "usergroup"))
    users.read_user_limits(site, files.take("lsb.users", "user"))
    users.read_admins(site, files.take(CLUSTER_FILE, "clusteradmins") + files.take(CLUSTER_FILE, "clustermanager"))
    users.read_submission_limits(site, params)
    shares.read_partitions(site, files.take("lsb.hosts", "hostpartition"))
    queue_records = files.take("lsb.queues", "queue")
    queues.read_queues(site, queue_records, params)
    resource_connector.read_resource_connector(site, folder, queue_records)
    applications.read_applications(site, files.take(applications.FILE, "application"), params)
    limits.read_limits(site, files.take("lsb.resources", "limit"))
    advance_reservations.read_policies(site, files.take("lsb.resources", "resourcereservation"))
    if brsvs:
        advance_reservations.read_brsvs(site, folder, brsvs)
    job_groups.read_job_groups(site, folder, params)

    elims.read_elim_parameters(site, files.take(CLUSTER_FILE, "parameters"))
    _note_unsized(site, declared)
    files.note_unused()
    for name in folder.unread:
        folder.setting(Line(name, 1, ""), "File").drop("XCE has nothing like this file, so it is not read")
    toml = _toml(site)
    read_config(toml.encode(), "the imported configuration")
    missing = [name for name in ("lsf.conf", "lsf.shared", CLUSTER_FILE, *BATCH_FILES) if name not in folder.paths]
    return Imported(toml, sorted(dict.fromkeys(notes), key=lambda note: (note.file, note.line)), missing, ignored)


class _Sections:
    """The sections of all files. Those that no reader takes are reported as dropped."""

    def __init__(self, folder: ConfFolder) -> None:
        self._sections: dict[str, list[Section]] = {
            name: read_sections(folder, folder.lines(path)) for name, path in folder.paths.items() if name != "lsf.conf"
        }

    def take(self, file: str, name: str) -> list[Record]:
        found = [section for section in self._sections.get(file, ()) if section.name == name]
        for section in found:
            section.heading.taken = True
        return [record for section in found for record in section.records]

    def note_unused(self) -> None:
        for section in (section for sections in self._sections.values() for section in sections):
            if section.records and not section.heading.taken:
                section.heading.value = next((first.value for first in section.records[0].settings.values()), "")
                section.heading.drop("XCE has nothing like this section, so all of it is left out")
                continue
            for record in section.records:
                for key, setting in record.settings.items():
                    if not (setting.taken or setting.is_blank):
                        setting.drop(_REASONS.get(key, "XCE has no equivalent"))


def _read_name(site: Site, folder: ConfFolder, rows: list[Record]) -> None:
    name = folder.cluster
    for row in rows:
        if setting := row.take("CLUSTERNAME"):
            name = name or setting.text
            if setting.text != name:
                row.drop("XCE does not join clusters", setting)
    if name and is_name(name):
        site.cluster["name"] = name
    elif name:
        place = folder.setting(Line("lsf.shared", 1, ""), "ClusterName", name)
        place.drop("a name has letters, digits, dots, dashes and underscores")


def _lshosts_rows(folder: ConfFolder, path: Path) -> list[Record]:
    lines = list(folder.lines(path))
    header = next((place for place, line in enumerate(lines) if line.text.startswith("HOST_NAME")), None)
    if header is None or "ncpus" not in lines[header].text.lower().split():
        raise XceError(f"{path} is not the output of lshosts -w: it has no header with HOST_NAME and ncpus")
    return list(read_table(folder, lines[header:]))


def _note_unsized(site: Site, declared: dict[str, Setting]) -> None:
    for name, setting in declared.items():
        if unknown := [key for key in ("slots", "mem") if name in site.hosts and key not in site.hosts[name]]:
            setting.note_difference(
                f"the files do not give its {' or '.join(unknown)}; use --lshosts, or set them by hand"
            )


def _toml(site: Site) -> str:
    document = {
        "cluster": site.cluster,
        "resources": site.resources,
        "hosts": hosts.host_tables(site),
        "host_groups": {name: compress_hosts(members) for name, members in site.host_groups.items()},
        "groups": site.groups,
        "users": site.users,
        "queues": site.queues,
        "applications": site.applications,
        "limits": site.limits,
        "job_groups": site.job_groups,
        "advance_reservations": site.advance_reservations,
        "advance_reservation_policies": site.advance_reservation_policies,
        "providers": site.providers,
        "templates": site.templates,
    }
    return tomli_w.dumps({name: table for name, table in document.items() if table})
