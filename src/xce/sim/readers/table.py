"""Reads logs with a header line: Slurm's `sacct -P`, and CSV."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from math import ceil
from typing import TypeVar

from xce.config.hosts import expand_names
from xce.config.values import Invalid
from xce.model.spec import DEFAULT_PROJECT
from xce.resreq import parse_size
from xce.resreq.errors import quote
from xce.sim.readers import values
from xce.sim.readers.states import States
from xce.sim.readers.steps import Steps
from xce.sim.readers.values import BadLine, TimestampParser, skip_or_raise
from xce.sim.workload import (
    NO_LENGTH,
    NO_SIZE,
    NO_SUBMISSION,
    NO_TIME,
    NOT_FINISHED,
    NOT_STARTED,
    Arrival,
    Workload,
    spread,
)

T = TypeVar("T")

# Each column's accepted names, ignoring case, spaces and punctuation. The first non-empty match is used.
COLUMNS = {
    "id": ("id", "jobid", "job", "jobidraw"),
    "submit": ("submit", "submittime", "submitted", "submissiontime", "arrival", "arrivaltime"),
    "start": ("start", "starttime", "started"),
    "end": ("end", "endtime", "ended", "finish", "finishtime"),
    "run": ("run", "runtime", "elapsedraw", "elapsed", "duration"),
    "tasks": (
        "tasks",
        "slots",
        "procs",
        "processors",
        "cpus",
        "cores",
        "size",
        "alloccpus",
        "ncpus",
        "reqcpus",
        "ntasks",
    ),
    "limit": ("limit", "runlimit", "timelimit", "requestedtime", "walltime"),
    "limit_minutes": ("timelimitraw",),
    "user": ("user", "username", "uid", "userid"),
    "queue": ("queue", "partition"),
    "project": ("project", "account"),
    "mem": ("mem", "memory", "reqmem"),
    "gpus": ("gpus",),
    "hosts": ("hosts", "nodes", "nnodes", "allocnodes"),
    "host_names": ("nodelist",),
    "requirement": ("requirement", "resreq"),
    "resources": ("alloctres", "reqtres"),
    "state": ("state", "jobstate", "status", "stat", "outcome"),
    "exit": ("exitcode",),
    "name": ("jobname", "name"),
    "peak_mem": ("peakmem", "peakmemory", "maxmem", "maxrss"),
}
_DELIMITERS = "|,;\t"
_NOTHING = frozenset(
    {"", "-", "unknown", "none", "n/a", "#n/a", "na", "null", "nan", "unlimited", "partition_limit", "invalid"}
)
_TOTALS = ("total", "totals", "grand total", "sum")
_UNFINISHED = ("running", "suspended", "completing", "configuring", "run", "ususp", "ssusp")
_UNIT = re.compile(r"\s*[(\[](?:s|sec|secs|seconds)[)\]]$|[_ ](?:s|sec|secs|seconds)$", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")
_HOST_PATTERN = re.compile(r"(?:[^,\[]|\[[^][]*\])+")
_MB = 2**20


def is_header(line: str) -> bool:
    return _header(line) is not None


def _header(line: str) -> tuple[str, list[str]] | None:
    """The delimiter and the plain names of the columns, if this line has the columns that a replay needs."""
    if len(line) < 100_000 and not line.startswith("; "):
        for delimiter in (*_DELIMITERS, " "):
            cells = line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter), [])
            names = [re.sub(r"[\W_]", "", _UNIT.sub("", cell.strip())).lower() for cell in cells]
            has = {column for column, known in COLUMNS.items() if not set(known).isdisjoint(names)}
            if "submit" in has and ("run" in has or {"start", "end"} <= has) and (delimiter != " " or "jobid" in names):
                return delimiter, names
    return None


def read(lines: Iterator[str], sample: list[str], workload: Workload) -> Iterator[Arrival]:
    before, header = next((place, line) for place, line in enumerate(lines) if is_header(line))
    delimiter, names = _header(header) or ("", [])
    if delimiter == " ":
        raise BadLine(before + 1, "space-aligned columns are ambiguous; run sacct with -P")
    unquoted = delimiter == "|" and '"' not in header  # as sacct writes it
    split = partial(
        csv.reader,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=delimiter != "\t",
    )
    table = _Table(names, delimiter, delimiter == "|" or "JobID" in header, TimestampParser(sample), workload)
    with suppress(csv.Error):  # it is reported below, with its line
        table.preview(split(sample[before + 1 :]))
    rows, titles = split(lines), next(split([header]))
    latest = None  # held back, since the steps that follow it have its peak memory
    while True:
        lines_read, dated = rows.line_num, table.timestamps.dated
        try:
            if (cells := next(rows, None)) is None:
                break
            if cells != titles and (arrival := table.arrival(cells)):
                if latest:
                    yield latest
                latest = arrival
        except (ValueError, csv.Error) as error:
            table.timestamps.dated = dated  # a bad line does not decide how the others are read
            skip_or_raise(workload, BadLine(before + 2 + lines_read, str(error)), rows.line_num - lines_read)
    if latest:
        yield latest
    workload.notes += table.steps.notes() + table.states.notes()
    if table.has_totals:
        workload.notes.append("Rows of totals are left out")
    if table.timestamps.has_day_numbers:
        raise BadLine(before + 2, "the times look like a spreadsheet's day numbers; save them like 2024-03-01 14:30:00")
    workload.dated = bool(table.timestamps.dated)
    workload.utc_offset = table.timestamps.utc_offset or 0
    if not table.places["tasks"] and not table.places["resources"]:
        workload.notes.append("The log has no column of tasks, so each job has one")


class _Table:
    def __init__(
        self, names: list[str], delimiter: str, is_sacct: bool, timestamps: TimestampParser, workload: Workload
    ) -> None:
        self.places = {column: [names.index(n) for n in known if n in names] for column, known in COLUMNS.items()}
        self.timestamps = timestamps
        self.steps, self.states = Steps(), States()
        self.has_totals = False
        self._names = names
        self._delimiter = delimiter
        self._width = max(place for place, name in enumerate(names) if name) + 1
        self._is_sacct = is_sacct
        self._dropped = workload.dropped
        self._cells: list[str] = []
        self._count = 0
        self._latest: Arrival | None = None

    def preview(self, rows: Iterable[list[str]]) -> None:
        """Learn from the first rows how the log writes its ids."""
        for cells in rows if self._is_sacct else ():
            with suppress(ValueError):
                self._cells = self._fitted(cells)
                self.steps.preview(self._text("id"))

    def arrival(self, cells: list[str]) -> Arrival | None:
        if not "".join(cells).strip() or (cells[0].startswith("#") and len(cells) != len(self._names)):
            return None
        self._cells = self._fitted(cells)
        label = self._text("id")
        if self._is_sacct and self.steps.is_step(label, self._has_owner):
            if self._latest and self._latest.id == label.partition(".")[0]:
                self._latest.peak_mem = max(self._latest.peak_mem, self._peak_mem())
            return None
        if label.lower().rstrip(":") in _TOTALS:
            self.has_totals = True
            return None
        self._count += 1
        submit, start, end = (self._value(column, self.timestamps.read) for column in ("submit", "start", "end"))
        length = self._value("run", self._seconds)
        if length is None and start is not None and end is not None:
            length = end - start
        resources = dict(item.split("=", 1) for item in self._text("resources").split(",") if "=" in item)
        tasks = self._tasks(resources)
        state = self._text("state").lower()
        # sacct also gives a start to a job that was cancelled while it waited.
        is_instant = self._is_sacct and length == 0 and start is not None and not state.startswith("ca")
        if submit is None or submit < 0:
            why = NO_SUBMISSION
        elif state.startswith("pend") or (start is None and self.places["start"] and not length):
            why = NOT_STARTED
        elif state in _UNFINISHED or (self.places["end"] and end is None and (self._is_sacct or length is None)):
            why = NOT_FINISHED
        elif length is None or (length <= 0 and not is_instant) or tasks <= 0:
            why = NO_LENGTH if length is None else NO_TIME if length <= 0 and not is_instant else NO_SIZE
        else:
            exit_code = self._value("exit", _exit_code) or 0
            self._latest = Arrival(
                id=label.removesuffix(".0") or str(self._count),  # as pandas writes a column with a gap
                submit=submit,
                length=length,
                tasks=tasks,
                run_limit=self._limit(),
                user=self._text("user", names=True) or "unknown",
                queue=self._text("queue", names=True).partition(",")[0],
                started=start,
                project=self._text("project", names=True) or DEFAULT_PROJECT,
                exit_code=exit_code,
                requirement=self._text("requirement") or self._requirement(tasks, resources),
                ending=self.states.ending(state, exit_code),
                peak_mem=self._peak_mem(),
                name=self._text("name", names=True),
                hosts=spread(tasks, _host_names(self._text("host_names"))),
            )
            return self._latest
        self._dropped[why] += 1
        return None

    def _has_owner(self) -> bool | None:
        """Whether the row names a user or a partition, which sacct leaves out for a step. None: there is no column."""
        places = [place for place in self.places["user"] + self.places["queue"] if self._names[place] != "uid"]
        return any(self._cells[place].strip().lower() not in _NOTHING for place in places) if places else None

    def _fitted(self, cells: list[str]) -> list[str]:
        extra = len(cells) - len(self._names)
        if extra > 0 and self._delimiter == "|" and self.places["name"]:  # sacct does not escape a | in a job's name
            at = self.places["name"][0]
            return cells[: at + 1] + cells[at + 1 + extra :]
        needed = (
            self._width if self._is_sacct else 1 + max(chain(*(self.places[c] for c in ("submit", "run", "tasks"))))
        )
        if len(cells) < needed or any(cell.strip() for cell in cells[len(self._names) :]):
            raise ValueError(f"the header has {self._width} columns, and this line has {len(cells)}")
        return cells + [""] * -extra

    def _text(self, column: str, *, names: bool = False) -> str:
        for place in self.places[column]:
            if (text := self._cells[place].strip()) and (names or text.lower() not in _NOTHING):
                return text
        return ""

    def _value(self, column: str, read: Callable[[str], T]) -> T | None:
        text = self._text(column)
        try:
            if self._delimiter == ";" and _THOUSANDS.fullmatch(text):  # where a comma is the decimal mark
                raise ValueError(f"{quote(text)} can be read in two ways; write it without a thousands separator")
            return read(text) if text else None
        except ValueError as error:
            raise ValueError(f"{self._names[self.places[column][0]]}: {error}") from None

    def _seconds(self, text: str) -> float:
        return values.seconds(text, slurm=self._is_sacct)

    def _tasks(self, resources: dict[str, str]) -> int:
        tasks = self._value("tasks", _count)
        if tasks is None and "cpu" in resources:
            return _count(resources["cpu"])
        return (0 if self.places["tasks"] else 1) if tasks is None else tasks

    def _peak_mem(self) -> int:
        """The peak of a job or a step. sacct's MaxRSS is that of its largest task, and a bare one is in bytes."""
        if not (self._is_sacct and "maxrss" in self._names):
            return self._value("peak_mem", _peak) or 0
        peak = self._value("peak_mem", lambda text: int(text) if text.isdecimal() else _peak(text)) or 0
        tasks = self._cells[self._names.index("ntasks")].strip() if "ntasks" in self._names else ""
        return min(peak * (int(tasks) if tasks.isdecimal() else 1), values.MAX_BYTES)

    def _limit(self) -> int | None:
        limit = self._value("limit", self._seconds) or 60 * (self._value("limit_minutes", values.number) or 0)
        return ceil(limit) if limit > 0 else None

    def _requirement(self, tasks: int, resources: dict[str, str]) -> str:
        """Build a requirement that divides the job's memory and GPUs evenly among its tasks and hosts."""
        hosts = self._value("hosts", _count) or _count(resources.get("node", "0"))
        memory = self._value("mem", lambda text: _memory(text, tasks, hosts or 1))
        memory = memory or _memory(resources.get("mem", "0"), tasks, hosts or 1)
        gpus = self._value("gpus", values.whole) or _count(resources.get("gres/gpu", "0"))
        if gpus > 0 and hosts <= 0:
            hosts = 1
        amounts = [f"mem={max(1, memory // tasks // _MB)}/task"] * (memory > 0)
        amounts += [f"ngpus_physical={ceil(gpus / hosts)}/host"] if gpus > 0 else []
        span = "" if hosts <= 0 or tasks == 1 else "hosts=1" if hosts == 1 else f"ptile={ceil(tasks / hosts)}"
        return " ".join([f"rusage[{':'.join(amounts)}]"] * bool(amounts) + [f"span[{span}]"] * bool(span))


def _count(text: str) -> int:
    """sacct writes 1024 as 1K."""
    return round(values.number(text[:-1]) * 1024) if text.endswith("K") else values.whole(text)


def _memory(text: str, tasks: int, hosts: int) -> int:
    """Parse a job's total memory. Older Slurm versions append `c` for per CPU, or `n` for per node."""
    times = {"c": tasks, "n": hosts}.get(text[-1:], 1)
    return 0 if text.startswith("-") else parse_size(text.rstrip("cn?")) * times


def _peak(text: str) -> int:
    """Parse a size. A bare one is in MB, and a negative one is unknown."""
    size = parse_size(text) if text[-1].isalpha() else round(values.number(text) * _MB)
    return min(max(0, size), values.MAX_BYTES)


def _host_names(text: str) -> list[str]:
    """Expand Slurm's `n[01-03,07],gpu1`. A list that cannot be read names no host, since only advice uses it."""
    try:
        return list(dict.fromkeys(chain.from_iterable(map(expand_names, _HOST_PATTERN.findall(text)))))
    except Invalid:
        return []


def _exit_code(text: str) -> int:
    code, _, signal = text.removesuffix(".0").partition(":")
    if not (code.isdecimal() and (signal or "0").isdecimal()):
        raise ValueError(f"{quote(text)} is not an exit code")
    return (int(code) or (int(signal or 0) and 128 + int(signal))) % 256
