"""Extracts one job's output from a file that other jobs, and its own earlier runs, may also have written to.

The job reports in the file (`xce.worker.job_setup.report`) are the only record of which job wrote what. Lines of jobs
that ran at the same time cannot be separated.
"""

import calendar
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from xce.api.output import read_output
from xce.protocol.views import Job
from xce.web.connection import TimeoutConnection

SHOWN = 64 * 1024
SEARCHED = (SHOWN + 16 * 1024, 2**20, 16 * 2**20)  # bytes from the file's end, until the job's report is found

_HEADING = re.compile(rb"\n-{60}\nSender: XCE <[^\n]*>\nSubject: Job ([0-9]+(?:\[[0-9]+\])?): ")
_TIMES = re.compile(rb"\nStarted at (.{24})\nTerminated at .{24}\nResults reported at (.{24})\n")
_END = re.compile(rb"The output \(if any\) is above this job summary\.\n\n(?:\n\nPS:\n\nRead file <[^\n]*\n\n)?")
_ZONE_STEP = 900  # seconds; time zones differ by multiples of this


class Stream(NamedTuple):
    """The end of a job's stdout or stderr, as the job's page shows it."""

    name: str
    file: str | None
    text: bytes
    is_cut: bool  # more came before `text`
    report: bytes = b""  # of the job's latest run
    is_mixed: bool = False  # `text` may hold other jobs' lines


class _Report(NamedTuple):
    label: str
    begin: int  # offsets
    end: int
    started: float  # by the execution host's local time
    written: float


def job_output(connection: TimeoutConnection, job: Job) -> list[Stream]:
    for size in SEARCHED:
        try:
            streams = read_output(connection, job.label, size)
        except TimeoutError:
            raise connection.timed_out() from None
        data = streams.get("stdout", b"")
        is_cut = len(data) >= size
        if not job.stdout_file:  # the spool has a file for each job, and no reports
            stdout = _tail("stdout", None, data)
            break
        stdout = own_part(job, data, is_cut)
        is_complete = stdout.report and (not stdout.is_cut or len(stdout.text) >= SHOWN)
        if is_complete or not is_cut or not job.finished:
            break
    return [
        stdout,
        *([_tail("stderr", _file(job, job.stderr_file, ".err"), streams["stderr"])] if "stderr" in streams else []),
    ]


def _file(job: Job, name: str | None, suffix: str) -> str | None:
    """-o and -e may name a directory, in which the job has a file of its own."""
    if name and (name.endswith("/") or os.path.isdir(name)):
        return os.path.join(name, job.label.replace("[", ".").removesuffix("]") + suffix)
    return name


def _tail(name: str, file: str | None, data: bytes) -> Stream:
    return Stream(name, file, data[-SHOWN:], len(data) > SHOWN)


def own_part(job: Job, data: bytes, is_cut: bool) -> Stream:
    """Return the output of the job's latest run, without reports. `is_cut` says that `data` is only the file's end."""
    reports = list(_reports(data))
    own = next((each for each in reversed(reports) if _is_of_latest_run(each, job)), None)
    reports = [each for each in reports if not own or each.end <= own.begin]
    earlier = [each for each in reports if each.label == job.label or (own and each.written < own.started)]
    begin, end = earlier[-1].end if earlier else 0, own.begin if own else len(data)
    if is_cut and not earlier and (rest := _END.search(data, 0, reports[0].begin if reports else end)):
        begin = rest.end()  # the data begin in the middle of a report
    others = [each for each in reports if each.begin >= begin]
    edges = [begin, *(offset for each in others for offset in (each.begin, each.end)), end]
    text = b"".join(data[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
    is_overlapped = own and any(each.started <= own.written for each in _reports(data[own.end :]))
    file, index = _file(job, job.stdout_file, ".out") or "", job.label.partition("[")[2].removesuffix("]")
    is_of_whole_array = index not in file  # it has no %I, and elements that still run have left no report
    return Stream(
        "stdout",
        file,
        text[-SHOWN:],
        is_cut=len(text) > SHOWN or (is_cut and not earlier),
        report=data[own.begin : own.end].strip() if own else b"",
        is_mixed=bool(others or is_overlapped or is_of_whole_array),
    )


def _is_of_latest_run(report: _Report, job: Job) -> bool:
    if not job.finished or job.started is None or report.label != job.label:
        return False
    return (report.started - int(job.started)) % _ZONE_STEP == 0


def _reports(data: bytes) -> Iterator[_Report]:
    headings = list(_HEADING.finditer(data))
    for place, heading in enumerate(headings, 1):
        limit = headings[place].start() if place < len(headings) else len(data)
        times, end = _TIMES.search(data, heading.end(), limit), _END.search(data, heading.end(), limit)
        if times and end:
            with suppress(ValueError):  # then it only looks like a report
                started, written = (calendar.timegm(time.strptime(each.decode())) for each in times.groups())
                yield _Report(heading[1].decode(), heading.start(), end.end(), started, written)
