"""LSF's lsb.acct: a JOB_FINISH record for each job, with blanks between fields and quotes around text."""

import csv
import re
import time
from collections.abc import Iterable, Iterator
from math import ceil

from xce.model.spec import DEFAULT_PROJECT
from xce.sim.readers import values
from xce.sim.readers.values import BadLine
from xce.sim.workload import NO_SIZE, NO_TIME, NOT_STARTED, Arrival, Workload

_ENDED, _JOB, _TASKS, _SUBMIT, _START, _USER, _QUEUE, _REQUIREMENT, _ASKED_HOSTS = 2, 3, 6, 7, 10, 11, 12, 13, 22
# These follow two lists of hosts, and are counted from the job's status.
_PROJECT, _EXIT_STATUS, _INDEX, _PEAK_KB = 24, 25, 29, 30
_EXITED = "32"
_RECORD = re.compile(r'\s*"[A-Z][A-Z_0-9]+"\s+"[0-9][0-9.]*"\s')
_EFFECTIVE = re.compile(r"[0-9*{ ]*select\s*\[")


def is_record(line: str) -> bool:
    return bool(_RECORD.match(line))


def read(lines: Iterable[str], workload: Workload) -> Iterator[Arrival]:
    workload.dated = True
    first = True
    for number, record in _records(lines):
        try:
            fields = next(csv.reader([record.strip().replace("\t", " ")], delimiter=" ", skipinitialspace=True))
            arrival = _arrival(fields, workload)
        except IndexError:
            raise BadLine(number, "the JOB_FINISH record is cut short") from None
        except (ValueError, csv.Error) as error:
            raise BadLine(number, f"in a JOB_FINISH record, {error}") from None
        if arrival:
            if first:
                workload.utc_offset, first = time.localtime(arrival.submit).tm_gmtoff, False
            yield arrival


def _records(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each JOB_FINISH record with its line number. A command may hold line breaks."""
    start = 0
    parts: list[str] = []
    for number, line in enumerate(lines, 1):
        if is_record(line):
            if parts:
                yield start, "".join(parts)
            start, parts = number, [line] if line.lstrip().startswith('"JOB_FINISH"') else []
        elif parts and not line.startswith("#"):
            parts.append(line)
    if parts:
        yield start, "".join(parts)


def _arrival(fields: list[str], workload: Workload) -> Arrival | None:
    ended, job, tasks, submit, start = (values.whole(fields[at]) for at in (_ENDED, _JOB, _TASKS, _SUBMIT, _START))
    used_hosts = _ASKED_HOSTS + 1 + values.whole(fields[_ASKED_HOSTS])
    rest = fields[used_hosts + 1 + values.whole(fields[used_hosts]) :]
    status = values.whole(rest[_EXIT_STATUS])
    if start <= 0 or ended <= start or tasks <= 0:
        workload.dropped[NOT_STARTED if start <= 0 else NO_TIME if ended <= start else NO_SIZE] += 1
        return None
    index, peak = (values.whole(rest[at]) if at < len(rest) else 0 for at in (_INDEX, _PEAK_KB))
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
        exit_code=(status >> 8 & 255 or 128 + status % 128) if rest[0] == _EXITED else 0,
        requirement=fields[_REQUIREMENT].strip(),
        peak_mem=max(0, peak) * 1024,
    )


def _run_limit(rest: list[str]) -> int | None:
    """Lists of varying length precede it, but it stands three fields before the effective requirement."""
    for place in range(_PEAK_KB + 4, len(rest)):
        if _EFFECTIVE.match(rest[place]) and rest[place - 3].isdecimal():
            return ceil(values.number(rest[place - 3])) or None
    return None
