"""Imports lsb.queues, and the defaults that lsb.params gives to queues."""

import re
from collections.abc import Callable
from math import log10

from xce.config import values as v
from xce.config.times import HOUR
from xce.config.values import Table
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.shares import read_queue_shares
from xce.import_lsf.site import Site
from xce.import_lsf.values import NO, YES, duration_text, is_yes, list_items, new_name, number, size, whole, windows
from xce.model.errors import XceError
from xce.model.requeue import parse_requeue_codes
from xce.resreq import canonical, effective, parse, unhonoured, with_size_unit
from xce.resreq.errors import quote
from xce.resreq.names import RISING

_LSF_PRIORITY = 1
_LSF_CLEAN_PERIOD = 3600  # where lsb.params does not set it
_LSF_SLEEP = 60  # MBD_SLEEP_TIME
_FALLING = ("it", "mem", "swp", "tmp")
_TIME = re.compile(r"(?:([0-9]{1,9}):)?([0-9]{1,9})(/\S+)?")
_PREEMPTION = re.compile(r"\s*(PREEMPTIVE|PREEMPTABLE)\s*(?:\[([^\[\]]*)\])?\s*", re.IGNORECASE)


def read_queues(site: Site, records: list[Record], params: Record) -> None:
    sleep = _read_cluster_params(site, params)
    defaults = _inheritable(params, sleep)
    named: dict[str, Record] = {}
    for record in records:
        if name := new_name(record, "QUEUE_NAME", site.queues):
            named[name] = record
            site.queues[name] = queue = {"priority": _LSF_PRIORITY, "exclusive": False}
            for read in (_read_basics, _read_access, _read_requirement, _read_job_limits, _read_windows):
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
    _copy(params.take("JOB_TERMINATE_INTERVAL"), site.cluster, "kill_grace", lambda text: duration_text(whole(text)))
    site.cluster["clean_period"] = duration_text(_LSF_CLEAN_PERIOD)
    _copy(params.take("CLEAN_PERIOD"), site.cluster, "clean_period", lambda text: duration_text(whole(text, 1, 2**31)))
    # Past use decays to a tenth in HIST_HOURS.
    _copy(params.take("HIST_HOURS"), site.cluster, "half_life", lambda t: duration_text(whole(t, 1) * HOUR * log10(2)))
    sleep = {"seconds": _LSF_SLEEP}
    _copy(params.take("MBD_SLEEP_TIME"), sleep, "seconds", whole)
    return sleep["seconds"]


def _inheritable(record: Record, sleep: int) -> Table:
    given: Table = {}
    _copy(record.take("JOB_ACCEPT_INTERVAL"), given, "accept_interval", lambda text: duration_text(whole(text) * sleep))
    _copy(record.take("MAX_JOB_REQUEUE"), given, "max_requeues", whole)
    return given


def _copy(setting: Setting | None, table: Table, key: str, read: Callable[[str], object]) -> None:
    if setting:
        with setting.reading() as text:
            table[key] = read(text)


def _read_basics(site: Site, record: Record, queue: Table) -> None:
    _copy(record.take("PRIORITY"), queue, "priority", lambda text: whole(text, most=v.MAX_WHOLE))
    _copy(record.take("DESCRIPTION"), queue, "description", lambda text: v.text(" ".join(text.split())))
    _copy(record.take("NEW_JOB_SCHED_DELAY"), queue, "scheduling_delay", lambda text: duration_text(whole(text)))
    _copy(record.take("EXCLUSIVE"), queue, "exclusive", lambda text: text.upper().startswith("CU") or is_yes(text))
    if codes := record.take("REQUEUE_EXIT_VALUES"):
        with codes.reading():
            queue |= _requeue_codes(codes)
    record.accept("INTERACTIVE", *YES)
    record.accept("RERUNNABLE", *NO)
    record.accept("BACKFILL", *YES)
    record.accept("NICE", "0")


def _requeue_codes(setting: Setting) -> Table:
    try:
        codes, excluding = parse_requeue_codes(setting.text.replace(",", " "))
    except XceError as error:
        raise ValueError(str(error)) from None
    if 0 in codes:
        setting.note_difference("a job that exits with 0 is never requeued")
    lists = {"requeue_exit_codes": codes - excluding - {0}, "exclusive_requeue_codes": excluding - {0}}
    return {key: sorted(listed) for key, listed in lists.items() if listed}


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
    if setting := record.take("RES_REQ"):
        with setting.reading() as text:
            text = _with_units(text, site.unit)
            for sentence in unhonoured(parse(text, known)):
                setting.note_difference(sentence.rstrip("."))
            queue["requirement"] = v.text(text)
            if re.search(r"\brusage\s*\[", text):
                setting.note_difference("its rusage is a default, and no longer the most that a job may ask for")
    for index in (*RISING, *_FALLING):
        if threshold := record.take(index.upper()):
            with threshold.reading() as text:
                start, _, stop = (part.strip() for part in text.partition("/"))
                if start in ("", "-"):
                    raise ValueError("XCE does not suspend jobs for load")
                condition = f"{index}{'<=' if index in RISING else '>='}{number(start)}"
                merged = effective([queue.get("requirement", "")], None, _with_units(condition, site.unit), known)
                queue["requirement"] = canonical(merged)
                if stop not in ("", "-"):
                    threshold.note_difference(
                        "jobs start only within the first threshold, but XCE does not suspend for load"
                    )


def _with_units(text: str, unit: str) -> str:
    return text if unit == "M" else with_size_unit(text, unit)


def _read_job_limits(site: Site, record: Record, queue: Table) -> None:
    if run := record.take("RUNLIMIT"):
        with run.reading() as text:
            _set_default_and_maximum(queue, "run_limit", [_run_time(run, word) for word in text.split()], v.duration)
    if memory := record.take("MEMLIMIT"):
        with memory.reading() as text:
            written = re.sub(r"\s+(?=[A-Za-z])", "", text.replace("!", "")).split()
            _set_default_and_maximum(
                queue, "mem_limit", [size(word, site.limit_unit or "M") for word in written], v.size
            )
            if site.limit_unit is None and any(word[-1].isdigit() for word in written):
                memory.note_difference("it is read as MB: there is no lsf.conf to give LSF_UNIT_FOR_LIMITS")
    if tasks := record.take("TASKLIMIT", "PROCLIMIT"):
        with tasks.reading() as text:
            *smaller, queue["max_tasks"] = (whole(word, 1) for word in text.split())
            if set(smaller) - {1}:
                tasks.note_difference("XCE's queues have no least or default number of tasks")


def _run_time(setting: Setting, word: str) -> str:
    match = _TIME.fullmatch(word)
    if not match:
        raise ValueError(f"expected [hours:]minutes, not {quote(word)}")
    if match[3]:
        setting.note_difference("XCE does not scale limits by a host's speed")
    return duration_text(int(match[1] or 0) * HOUR + int(match[2]) * 60)


def _set_default_and_maximum(queue: Table, limit: str, written: list[str], measure: Callable[[object], float]) -> None:
    if len(written) not in (1, 2) or not 0 < measure(written[0]) <= measure(written[-1]):
        raise ValueError("expected a maximum above zero, or a default and then a maximum")
    queue |= ({f"default_{limit}": written[0]} if len(written) == 2 else {}) | {f"max_{limit}": written[-1]}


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
