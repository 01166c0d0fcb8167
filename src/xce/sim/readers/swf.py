"""Reads the Parallel Workloads Archive's Standard Workload Format, which has a line of 18 numbers for each job."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import ceil

from xce.model.job import State, Term
from xce.sim.readers import values
from xce.sim.readers.values import MAX_SECONDS, BadLine, skip_or_raise
from xce.sim.workload import NO_SIZE, NO_SUBMISSION, NO_TIME, Arrival, Workload

_NEEDED = 12  # fields, up to the user
_WAIT, _USED_KB, _ASKED_KB, _STATUS, _PROGRAM, _QUEUE = 2, 6, 9, 10, 13, 14
# Jobs count as similar whatever the numbers in their names, so a program's number is spelled in letters.
_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_STATUSES = {0: State.EXIT, 4: State.EXIT, 5: Term.OWNER}  # failed, its last part failed, cancelled
_ENDINGS = {f"{status}{point}": ending.value for status, ending in _STATUSES.items() for point in ("", ".0")}
_USED = {0: "job", 1: "submit time", 3: "run time", 4: "allocated processors", 7: "processors", 8: "requested time"}
_SECONDS = re.compile(r"[0-9]{1,10}(?:\.[0-9]*)?")
_SEPARATORS = re.compile(r"\s*[,;]\s*|\s+")
_SETTING = re.compile(r"[;#\s]+(MaxProcs|UnixStartTime|TimeZone|Queue)\s*:\s*(-?[0-9]{1,11})\b(?:\s+([\w.-]+))?", re.I)


def is_record(line: str) -> bool:
    fields = _SEPARATORS.split(line.strip(), _NEEDED)[:_NEEDED]
    return len(fields) == _NEEDED and all(re.fullmatch(r"-?[0-9][0-9.]*", field) for field in fields[:5])


def read(lines: Iterable[str], workload: Workload) -> Iterator[Arrival]:
    dropped, workload.has_outcomes = workload.dropped, False
    queues = {"-1": ""}
    begun = False
    for number, line in enumerate(lines, 1):
        fields = line.split()
        try:
            job, submit, run = int(fields[0]), int(fields[1]), int(fields[3])
            allocated, size, limit, user = int(fields[4]), int(fields[7]), int(fields[8]), fields[11]
        except (ValueError, IndexError):
            if not fields or fields[0][0] in ";#":
                _take_setting(line, workload, queues)
                continue
            if not begun and _is_title(fields):
                continue
            fields = _SEPARATORS.split(line.strip()) if len(fields) < _NEEDED or "," in fields[0] else fields
            try:
                job, submit, run, allocated, size, limit = _numbers(number, fields)
            except BadLine as error:
                skip_or_raise(workload, error)
                continue
            user = fields[11]
        begun = True
        if size <= 0:
            size = allocated
        if limit <= 0:
            limit = run
        if size <= 0 or run <= 0 or submit < 0:
            dropped[NO_SIZE if size <= 0 else NO_TIME if run <= 0 else NO_SUBMISSION] += 1
        elif submit > MAX_SECONDS or run > MAX_SECONDS or limit > MAX_SECONDS or size > MAX_SECONDS:
            skip_or_raise(workload, BadLine(number, "a number is too large"))
        else:
            queue = fields[_QUEUE] if len(fields) > _QUEUE else ""
            arrival = Arrival(str(job), submit, run, size, limit, user, queues.get(queue, queue))
            if _SECONDS.fullmatch(fields[_WAIT]):
                arrival.started = submit + float(fields[_WAIT])
            if fields[_STATUS] in _ENDINGS:
                arrival.ending, workload.has_outcomes = _ENDINGS[fields[_STATUS]], True
            if len(fields) > _PROGRAM and fields[_PROGRAM] != "-1":
                arrival.name = _job_name(fields[_PROGRAM])
            if fields[_ASKED_KB] != "-1" and (asked := _kilobytes(fields[_ASKED_KB])):
                arrival.requirement = f"rusage[mem={ceil(asked / 1024)}/task]"
            if fields[_USED_KB] != "-1" and (used := _kilobytes(fields[_USED_KB])):
                arrival.peak_mem, workload.has_outcomes = min(round(used * 1024 * size), values.MAX_BYTES), True
            yield arrival


@lru_cache(maxsize=4096)
def _job_name(program: str) -> str:
    program = program.removesuffix(".0")
    return f"program-{program.translate(_LETTERS)}" if program.isdecimal() else ""


def _kilobytes(text: str) -> float:
    """The memory of one processor, or 0 if the field has no amount."""
    try:
        return max(0, values.number(text))
    except ValueError:
        return 0


def _is_title(fields: list[str]) -> bool:
    return fields[0][0] not in "-0123456789" or (len(fields) < _NEEDED and any(map(str.isalpha, fields)))


def _numbers(line: int, fields: list[str]) -> list[int]:
    if len(fields) < _NEEDED:
        raise BadLine(line, f"a job has 18 fields, and this line has {len(fields)}")
    found = []
    for place, name in _USED.items():
        try:
            found.append(int(values.number(fields[place])))
        except ValueError as error:
            raise BadLine(line, f"field {place + 1} ({name}): {error}") from None
    return found


def _take_setting(line: str, workload: Workload, queues: dict[str, str]) -> None:
    if match := _SETTING.match(line):
        key, value = match[1].lower(), int(match[2])
        if key == "maxprocs":
            workload.procs = workload.procs or (value if value > 0 else None)
        elif key == "queue":
            queues.setdefault(match[2], match[3] or match[2])
        else:
            workload.utc_offset += value
