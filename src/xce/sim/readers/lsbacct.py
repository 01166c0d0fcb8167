"""Reads LSF's lsb.acct, which has a JOB_FINISH record of space-separated fields for each job."""

import csv
import re
import time
from collections.abc import Iterable, Iterator
from math import ceil

from xce.model.job import State
from xce.model.lsb_acct import EXIT_INFO, EXITED
from xce.model.spec import DEFAULT_PROJECT
from xce.sim.readers import values
from xce.sim.readers.values import BadLine, skip_or_raise
from xce.sim.workload import NO_SIZE, NO_TIME, NOT_STARTED, Arrival, Workload, spread

_ENDED, _JOB, _TASKS, _SUBMIT, _START, _USER, _QUEUE, _REQUIREMENT, _ASKED_HOSTS = 2, 3, 6, 7, 10, 11, 12, 13, 22
# These follow two lists of hosts, and are counted from the job's status.
_NAME, _COMMAND, _PROJECT, _EXIT_STATUS, _INDEX, _PEAK_KB, _EXIT_INFO = 2, 3, 24, 25, 29, 30, 38
_APPLICATION, _JOB_GROUP = 43, 46
_TERMS = {str(number): term.value for term, numbers in EXIT_INFO.items() for number in numbers}
_RECORD = re.compile(r'\s*"[A-Z][A-Z_0-9]+"\s+"[0-9][0-9.]*"\s')
_REPEATED = re.compile(r"([0-9]{1,9})\*(.+)")
_EFFECTIVE = re.compile(r"[0-9*{ ]*(select|order|rusage|span|same|cu|affinity)\s*\[")


def is_record(line: str) -> bool:
    return bool(_RECORD.match(line))


def read(lines: Iterable[str], workload: Workload) -> Iterator[Arrival]:
    workload.dated = True
    first = True
    for number, parts in _records(lines, workload):
        try:
            record = "".join(parts).strip().replace("\t", " ")
            arrival = _arrival(next(csv.reader([record], delimiter=" ", skipinitialspace=True)), workload)
        except IndexError:
            skip_or_raise(workload, BadLine(number, "the JOB_FINISH record is truncated"), len(parts))
            continue
        except (ValueError, csv.Error) as error:
            cause = error if isinstance(error, ValueError) else "a quote is out of place, or a field is too long"
            skip_or_raise(workload, BadLine(number, f"in a JOB_FINISH record, {cause}"), len(parts))
            continue
        if arrival:
            if first:
                workload.utc_offset, first = time.localtime(arrival.submit).tm_gmtoff, False
            yield arrival


def _records(lines: Iterable[str], workload: Workload) -> Iterator[tuple[int, list[str]]]:
    """The lines of each JOB_FINISH record, with the number of the first. Text in quotes may hold line breaks."""
    start, is_quoted = 0, False
    parts: list[str] = []
    for number, line in enumerate(lines, 1):
        if is_record(line):
            if parts:  # its last quote was never closed
                yield start, parts
            start, is_quoted, parts = number, False, [line] if line.lstrip().startswith('"JOB_FINISH"') else []
        elif not is_quoted:
            if start and line.strip() and not line.lstrip().startswith(("#", ";", "//")):
                skip_or_raise(workload, BadLine(number, "this is neither a record nor a comment that starts with #"))
            continue
        elif parts:
            parts.append(line)
        is_quoted ^= line.count('"') % 2 == 1
        if parts and not is_quoted:
            yield start, parts
            parts = []
    if parts:
        yield start, parts


def _arrival(fields: list[str], workload: Workload) -> Arrival | None:
    ended, job, tasks, submit, start = (values.whole(fields[at]) for at in (_ENDED, _JOB, _TASKS, _SUBMIT, _START))
    used_hosts = _ASKED_HOSTS + 1 + values.whole(fields[_ASKED_HOSTS])
    after_hosts = used_hosts + 1 + values.whole(fields[used_hosts])
    rest = fields[after_hosts:]
    status = values.whole(rest[_EXIT_STATUS])
    if start <= 0 or ended < start or tasks <= 0:
        workload.dropped[NOT_STARTED if start <= 0 else NO_TIME if ended < start else NO_SIZE] += 1
        return None
    index, peak = (values.whole(rest[at]) if at < len(rest) else 0 for at in (_INDEX, _PEAK_KB))
    application, job_group = (rest[at] if at < len(rest) else "" for at in (_APPLICATION, _JOB_GROUP))
    has_exited = values.whole(rest[0]) & EXITED
    return Arrival(
        id=f"{job}[{index}]" if index > 0 else str(job),
        submit=submit,
        length=ended - start,
        tasks=tasks,
        run_limit=_run_limit(rest),
        user=fields[_USER],
        queue=fields[_QUEUE],
        started=start,
        project=rest[_PROJECT] or DEFAULT_PROJECT,
        exit_code=(status >> 8 & 255 or 128 + status % 128) if has_exited and status else 0,
        requirement=fields[_REQUIREMENT].strip(),
        peak_mem=max(0, peak) * 1024,
        ending=_ending(rest, status) if has_exited else "",
        name=rest[_NAME],
        command=rest[_COMMAND],
        application=application,
        job_group=job_group,
        hosts=_hosts(fields[used_hosts + 1 : after_hosts], tasks),
    )


def _hosts(names: list[str], tasks: int) -> dict[str, int] | None:
    """A job's tasks on each host. A host is named once for each task, or as `4*n1`."""
    found: dict[str, int] = {}
    for name in names:
        match = _REPEATED.fullmatch(name)
        host, count = (match[2], int(match[1])) if match else (name, 1)
        found[host] = found.get(host, 0) + count
    return found if sum(found.values()) == tasks else spread(tasks, list(found))


def _ending(rest: list[str], status: int) -> str:
    term = _TERMS.get(rest[_EXIT_INFO], "") if len(rest) > _EXIT_INFO else ""
    return term or ("" if status >> 8 & 255 else State.EXIT.value)


def _run_limit(rest: list[str]) -> int | None:
    """Find the run limit. Its position varies, but it is always three fields before the effective requirement."""
    for place in range(_PEAK_KB + 4, len(rest)):
        if _EFFECTIVE.match(rest[place]) and rest[place - 3].isdecimal():
            return ceil(values.number(rest[place - 3])) or None
    return None
