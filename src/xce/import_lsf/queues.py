"""Imports lsb.queues, and the defaults that lsb.params gives to queues."""

import re
from math import log10

from xce.config import values as v
from xce.config.times import HOUR
from xce.config.values import Table
from xce.import_lsf.job_settings import copy, job_control, read_job_settings, with_units
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.shares import read_queue_shares
from xce.import_lsf.site import Site
from xce.import_lsf.values import YES, duration_text, is_yes, list_items, new_name, number, whole, windows
from xce.resreq import canonical, effective
from xce.resreq.errors import quote
from xce.resreq.names import RISING, is_rising

_LSF_PRIORITY = 1
_LSF_CLEAN_PERIOD = 3600  # where lsb.params does not set it
_LSF_SLEEP = 60  # MBD_SLEEP_TIME
_FALLING = ("it", "mem", "swp", "tmp")
_CONTROL = re.compile(r"(?:^|(?<=\]))\s*(SUSPEND|RESUME|TERMINATE)\s*\[", re.IGNORECASE)
_PREEMPTION = re.compile(r"\s*(PREEMPTIVE|PREEMPTABLE)\s*(?:\[([^\[\]]*)\])?\s*", re.IGNORECASE)


def read_queues(site: Site, records: list[Record], params: Record) -> None:
    sleep = _read_cluster_params(site, params)
    defaults = _inheritable(params, sleep)
    named: dict[str, Record] = {}
    for record in records:
        if name := new_name(record, "QUEUE_NAME", site.queues):
            named[name] = record
            site.queues[name] = queue = {"priority": _LSF_PRIORITY, "exclusive": False}
            read_job_settings(site, record, queue, lone_limit="max")
            for read in (_read_basics, _read_access, _read_requirement, _read_controls, _read_windows):
                read(site, record, queue)
            queue |= {key: value for key, value in (defaults | _inheritable(record, sleep)).items() if value != "0s"}
            site.slot_limit(record.take("QJOB_LIMIT"), f"queue_{name}", queues=[name])
            site.slot_limit(record.take("UJOB_LIMIT"), f"queue_{name}_per_user", queues=[name], per=["user"])
            site.slot_limit(record.take("HJOB_LIMIT"), f"queue_{name}_per_host", queues=[name], per=["host"])
    for name, record in named.items():
        if setting := record.take("PREEMPTION"):
            with setting.reading():
                _read_preemption(site, name, setting)
    read_queue_shares(site, named)
    if len(named) > 1 and defaults.get("accept_interval", "0s") != "0s":
        params.settings["JOB_ACCEPT_INTERVAL"].note_difference("XCE keeps this interval for each queue by itself")
    _choose_default(site, params.take("DEFAULT_QUEUE"))


def _read_cluster_params(site: Site, params: Record) -> int:
    """Import the cluster-wide parameters. Return MBD_SLEEP_TIME, the unit of LSF's intervals."""
    params.accept("ABS_RUNLIMIT", *YES)
    copy(params.take("JOB_TERMINATE_INTERVAL"), site.cluster, "kill_grace", lambda text: duration_text(whole(text)))
    site.cluster["clean_period"] = duration_text(_LSF_CLEAN_PERIOD)
    copy(params.take("CLEAN_PERIOD"), site.cluster, "clean_period", lambda text: duration_text(whole(text, 1, 2**31)))
    # Past use decays to a tenth in HIST_HOURS.
    copy(params.take("HIST_HOURS"), site.cluster, "half_life", lambda t: duration_text(whole(t, 1) * HOUR * log10(2)))
    sleep = {"seconds": _LSF_SLEEP}
    copy(params.take("MBD_SLEEP_TIME"), sleep, "seconds", whole)
    return sleep["seconds"]


def _inheritable(record: Record, sleep: int) -> Table:
    given: Table = {}
    copy(record.take("JOB_ACCEPT_INTERVAL"), given, "accept_interval", lambda text: duration_text(whole(text) * sleep))
    copy(record.take("MAX_JOB_REQUEUE"), given, "max_requeues", whole)
    return given


def _read_basics(site: Site, record: Record, queue: Table) -> None:
    copy(record.take("PRIORITY"), queue, "priority", lambda text: whole(text, most=v.MAX_WHOLE))
    copy(record.take("NEW_JOB_SCHED_DELAY"), queue, "scheduling_delay", lambda text: duration_text(whole(text)))
    copy(record.take("EXCLUSIVE"), queue, "exclusive", lambda text: text.upper().startswith("CU") or is_yes(text))
    if setting := record.take("ADMINISTRATORS"):
        if admins := site.user_names(setting):
            queue |= {"admins": admins}
        else:
            setting.drop("expected the names of users or groups")
    record.accept("INTERACTIVE", *YES)
    record.accept("BACKFILL", *YES)
    record.accept("NICE", "0")


def _read_access(site: Site, record: Record, queue: Table) -> None:
    """Import USERS and HOSTS. An empty list would mean all, so a queue left with one is closed or inactivated."""
    for key, read, switch, effect in (
        ("users", site.user_names, "open", "no user is left, so the queue is closed"),
        ("hosts", site.host_names, "active", "no host is left, so the queue is inactive"),
    ):
        setting = record.take(key.upper())
        if setting and key == "users":
            queue |= site.excluded_users(setting)
        if setting and (names := read(setting)) is not None:
            queue |= {key: names} if names else {switch: False}
            if not names:
                setting.drop(effect)


def _read_requirement(site: Site, record: Record, queue: Table) -> None:
    known = site.known_resources()
    if re.search(r"\brusage\s*\[", queue.get("requirement", "")):
        record.settings["RES_REQ"].note_difference(
            "its rusage is a default, and no longer the most that a job may ask for"
        )
    dynamic = [name for name, given in site.resources.items() if given.get("elim") and given["type"] == "number"]
    for index in (*RISING, *_FALLING, *dynamic):
        if threshold := record.take(index.upper()):
            with threshold.reading() as text:
                start, _, stop = (part.strip() for part in text.partition("/"))
                if start in ("", "-"):
                    raise ValueError("XCE does not suspend jobs for load")
                condition = f"{index}{'<=' if is_rising(index, known) else '>='}{number(start)}"
                merged = effective([queue.get("requirement", "")], None, with_units(condition, site.unit), known)
                queue["requirement"] = canonical(merged)
                if stop not in ("", "-"):
                    threshold.note_difference(
                        "jobs start only within the first threshold, but XCE does not suspend for load"
                    )


def _read_controls(site: Site, record: Record, queue: Table) -> None:
    if setting := record.take("JOB_CONTROLS"):
        before, *parts = _CONTROL.split(setting.text)
        if before or not all(part.endswith("]") for part in parts[1::2]):
            setting.drop("expected SUSPEND[...], RESUME[...] or TERMINATE[...]")
            parts = []
        for action, part in zip(parts[::2], parts[1::2], strict=True):
            try:
                queue[f"{action.lower()}_control"] = job_control(part[:-1])
            except (ValueError, v.Invalid) as error:
                setting.note_difference(f"{action} is left out: {error}")
    if setting := record.take("TERMINATE_WHEN"):
        written = dict.fromkeys(setting.text.lower().split())
        if causes := [word for word in written if word in ("preempt", "window")]:
            queue["terminate_when"] = causes
        if len(causes) < len(written):
            (setting.note_difference if causes else setting.drop)("XCE ends jobs only for PREEMPT and WINDOW")


def _read_windows(site: Site, record: Record, queue: Table) -> None:
    for key in ("run_window", "dispatch_window"):
        if setting := record.take(key.upper()):
            with setting.reading():
                queue[f"{key}s"] = windows(setting)


def _read_preemption(site: Site, name: str, setting: Setting) -> None:
    if _PREEMPTION.sub("", setting.text):
        raise ValueError("expected PREEMPTIVE or PREEMPTABLE, each perhaps with [queues]")
    for kind, listed in _PREEMPTION.findall(setting.text):
        if "+" in listed:
            setting.note_difference("XCE has no preferences among the queues that are preempted")
        for other in [word.partition("+")[0] for word in list_items(listed)] or site.queues:
            high, low = (name, other) if kind.upper() == "PREEMPTIVE" else (other, name)
            if other in site.queues and site.queues[high]["priority"] > site.queues[low]["priority"]:
                site.queues[high]["preempts"] = list(dict.fromkeys([*site.queues[high].get("preempts", ()), low]))
            elif listed.strip():
                setting.note_difference(
                    f"{quote(other)} is left out: a queue can be preempted only by one of higher priority"
                )


def _choose_default(site: Site, setting: Setting | None) -> None:
    written = list_items(setting.text) if setting else ["default"]
    found = [name for name in written if name in site.queues]
    if found:
        site.queues[found[0]]["default"] = True
    if setting and not found:
        setting.drop("lsb.queues has no such queue")
    elif setting and len(written) > 1:
        setting.note_difference(f"XCE has one default queue: {found[0]}")
