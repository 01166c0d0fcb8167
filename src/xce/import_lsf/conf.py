"""Imports lsf.conf: the unit of sizes, and a note on each other setting that users or their jobs would notice."""

import re

from xce.import_lsf.files import ConfFolder, Line
from xce.import_lsf.hooks import read_hooks
from xce.import_lsf.resource_connector import CONF_KEYS
from xce.import_lsf.sections import read_assignments
from xce.import_lsf.settings import Record
from xce.import_lsf.site import Site
from xce.import_lsf.values import NO, YES
from xce.model.errors import XceError

_UNITS = {prefix + suffix: prefix for prefix in "KMGTPE" for suffix in ("", "B")}
_EXPORT = re.compile(r"export\s+")

# These concern only LSF's own installation and daemons, so they get no note.
_INSTALLATION = {
    "folders": "LSF_TOP LSF_CONFDIR LSF_ENVDIR LSF_BINDIR LSF_LIBDIR LSF_INCLUDEDIR LSF_MANDIR LSF_MISC "
    "LSF_INDEP LSF_MACHDEP LSB_CONFDIR LSB_SHAREDIR LSB_LOCALDIR XLSF_APPDIR XLSF_UIDDIR",
    "version and licence": "LSF_VERSION LSF_LICENSE_FILE LSF_ENTITLEMENT_FILE",
    "ports": "LSF_LIM_PORT LSF_RES_PORT LSB_MBD_PORT LSB_SBD_PORT LSB_QUERY_PORT",
    "management hosts": "LSF_MASTER_LIST LSF_SERVER_HOSTS",
    "EGO": "LSF_ENABLE_EGO LSF_EGO_DAEMON_CONTROL LSF_EGO_ENVDIR EGO_WORKDIR EGO_CONFDIR",
    "logs": "LSF_LOGDIR LSF_LOG_MASK LSB_CMD_LOGDIR LSB_CMD_LOG_MASK LSF_CMD_LOGDIR LSF_CMD_LOG_MASK LSB_DEBUG "
    "LSF_LIM_DEBUG LSF_RES_DEBUG LSB_DEBUG_CMD LSB_DEBUG_MBD LSB_DEBUG_SBD LSB_DEBUG_SCH LSF_DEBUG_CMD LSF_DEBUG_LIM "
    "LSF_DEBUG_RES LSB_TIME_CMD LSB_TIME_MBD LSB_TIME_SBD LSB_TIME_SCH LSF_TIME_CMD LSF_TIME_LIM LSF_TIME_RES",
    "connections": "LSF_AUTH LSF_AUTH_DAEMONS LSF_RSH LSB_API_CONNTIMEOUT LSB_API_RECVTIMEOUT LSF_API_CONNTIMEOUT "
    "LSF_API_RECVTIMEOUT LSF_HOST_CACHE_NTTL LSF_HOST_CACHE_PTTL LSF_DYNAMIC_HOST_WAIT_TIME LSB_MAX_PROBE_SBD",
    "tuning": "LSB_QUERY_ENH LSF_DAEMONS_CPUS LSB_MAX_JOB_DISPATCH_PER_SESSION LSF_PIM_SLEEPTIME LSF_PIM_INFODIR "
    "LSF_PIM_LINUX_ENHANCE",
}
_INSTALLATION_KEYS = frozenset(" ".join(_INSTALLATION.values()).split())

_XCE_BEHAVIOUR = {
    "LSB_JOB_MEMLIMIT": YES,
    "LSB_BSUB_PARSE_SCRIPT": YES,
    "LSB_STDOUT_DIRECT": YES,
    "LSB_SHORT_HOSTLIST": ("1",),
}
_REASONS = {
    key: reason
    for reason, keys in {
        "XCE reads this from the environment; export it in the users' login profile": "LSB_BJOBS_FORMAT "
        "LSB_BHOSTS_FORMAT LSB_BQUEUES_FORMAT LSF_LSHOSTS_FORMAT LSF_LSLOAD_FORMAT LSB_BJOBS_CONSISTENT_EXIT_CODE "
        "LSB_DISPLAY_YEAR LSB_HMS_TIME_FORMAT LSB_SHORT_HOSTLIST LSB_JOBID_DISP_LENGTH LSB_BHIST_HOURS "
        "LSB_EXIT_IF_CWD_NOTEXIST LSB_PACK_SKIP_ERROR",
        "XCE sends no mail itself: see notify_command under [cluster]": "LSB_MAILTO LSB_MAILPROG LSB_MAILSERVER",
        "XCE's memory limit is on the whole job, not on each process": "LSB_JOB_MEMLIMIT LSB_MEMLIMIT_ENFORCE",
    }.items()
    for key in keys.split()
}


def read_conf(site: Site, folder: ConfFolder) -> list[str]:
    """Returns the names of the settings that concern only LSF's own installation and daemons."""
    if "lsf.conf" not in folder.paths:
        return []
    lines = (line._replace(text=_without_export(line.text)) for line in folder.lines(folder.paths["lsf.conf"]))
    record = read_assignments(folder, folder.setting(Line("lsf.conf", 1, ""), "LSF_UNIT_FOR_LIMITS"), lines)
    _read_units(site, record)
    read_hooks(site, record, folder.paths["lsf.conf"].parent)
    site.connector_settings = {key: setting for key in CONF_KEYS if (setting := record.take(key))}
    for key, values in _XCE_BEHAVIOUR.items():
        record.accept(key, *values)
    for key, setting in record.settings.items():
        if not (setting.taken or setting.is_blank or key in _INSTALLATION_KEYS):
            setting.drop(_REASONS.get(key, "the import does not know it; check whether your jobs depend on it"))
    return [key for key in record.settings if key in _INSTALLATION_KEYS]


def _without_export(text: str) -> str:
    """Strip a leading `export`, since lsf.conf is also sourced by shells."""
    return text[match.end() :] if (match := _EXPORT.match(text)) else text


def _read_units(site: Site, record: Record) -> None:
    setting, tmp_unit = record.take("LSF_UNIT_FOR_LIMITS"), record.take("LSF_ENABLE_TMP_UNIT")
    if setting is None:
        site.limit_unit = "K"
        record.heading.note_difference(
            "it is not set, so LSF reads a bare bsub -M, -v, -C or -S as KB; XCE reads it as MB"
        )
    elif setting.text.upper() not in _UNITS:
        raise XceError(f"{setting.file}:{setting.line}: {setting.key} must be KB, MB, GB, TB, PB or EB")
    else:
        site.unit = site.limit_unit = _UNITS[setting.text.upper()]
        site.cluster["unit_for_limits"] = f"{site.unit}B"
        if tmp_unit and tmp_unit.text.upper() not in NO and site.unit != "M":
            tmp_unit.drop(
                f"XCE reads a bare tmp in a requirement as MB: write {site.unit}B after it in queues and scripts"
            )
