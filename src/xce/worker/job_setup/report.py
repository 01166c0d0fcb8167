"""The job report, which is appended to the -o file when the job ends.

The layout is LSF's for output that is written live (LSB_STDOUT_DIRECT). Tools take a line that starts with `Sender` for
the job's end, and look for the status two lines above `Resource usage summary:`, within the file's last 30 lines.
"""

import os
import time
from typing import NamedTuple

from xce.model.job import Job, Outcome, Run, Usage

_RULE = "-" * 60
_SCRIPT_LINES = 50
_SCRIPT_BYTES = 8192
_MB = 2**20


class RunDetails(NamedTuple):
    """The details of a run that only the execution host knows."""

    name: bytes
    script: bytes | None
    cluster: str
    home: bytes
    directory: bytes
    stderr: bytes | None
    usage: Usage
    run_time: float
    peak_processes: int
    peak_threads: int


def job_report(job: Job, outcome: Outcome, details: RunDetails) -> bytes:
    """Format the whole report, so that one write keeps it together in a file that other jobs append to."""
    assert job.run
    done = outcome.exit_code == 0 and outcome.term is None
    command = job.spec.program.command if details.script is None else _script_excerpt(details.script)
    paragraphs = [
        _heading(job, job.run, "Done" if done else "Exited", details),
        _history(job, job.run, outcome, details),
        "Your job looked like:",
        f"{_RULE}\n# LSBATCH: User input\n{os.fsdecode(command).rstrip()}\n{_RULE}",
        _status(outcome, done),
        "Resource usage summary:",
        _usage(job, job.run, outcome, details),
        "The output (if any) is above this job summary.",
    ]
    if details.stderr is not None:
        paragraphs += ["\n\nPS:", f"Read file <{os.fsdecode(details.stderr)}> for stderr output of this job."]
    return os.fsencode("\n" + "\n\n".join(paragraphs) + "\n\n")


def _title(details: RunDetails) -> str:
    return " ".join(os.fsdecode(details.name).splitlines())


def _heading(job: Job, run: Run, state: str, details: RunDetails) -> str:
    return f"""\
{_RULE}
Sender: XCE <xce@{run.allocation.buckets[0].host}>
Subject: Job {job.label}: <{_title(details)}> in cluster <{details.cluster}> {state}"""


def _history(job: Job, run: Run, outcome: Outcome, details: RunDetails) -> str:
    request = job.spec.request
    first, *others = (f"<{n}*{host}>" if n > 1 else f"<{host}>" for host, n in run.allocation.tasks_by_host().items())
    user = f"user <{request.user}> in cluster <{details.cluster}>"
    title, submitted = _title(details), time.ctime(job.submitted)
    lines = [
        f"Job <{title}> was submitted from host <{job.spec.from_host}> by {user} at {submitted}",
        f"Job was executed on host(s) {first}, in queue <{request.queue}>, as {user} at {time.ctime(run.started)}",
        *(" " * 28 + other for other in others),
        f"<{os.fsdecode(details.home)}> was used as the home directory.",
        f"<{os.fsdecode(details.directory)}> was used as the working directory.",
        f"Started at {time.ctime(run.started)}",
        f"Terminated at {time.ctime(outcome.ended)}",
        f"Results reported at {time.ctime()}",
    ]
    return "\n".join(lines)


def _script_excerpt(script: bytes) -> bytes:
    shown = b"".join(script[:_SCRIPT_BYTES].partition(b"\0")[0].splitlines(keepends=True)[:_SCRIPT_LINES])
    return shown if len(shown) == len(script) else shown.rstrip() + b"\n(... more ...)"


def _status(outcome: Outcome, done: bool) -> str:
    code = 1 if outcome.exit_code is None else outcome.exit_code
    lines = [
        " ".join(outcome.detail.splitlines()),
        outcome.term and f"{outcome.term}: {outcome.term.meaning}.",
        "Successfully completed." if done else f"Exited with exit code {code}.",
    ]
    return "\n".join(filter(None, lines))


def _usage(job: Job, run: Run, outcome: Outcome, details: RunDetails) -> str:
    usage = details.usage
    requested = run.asked_mem or run.allocation.memory
    figures = {
        "CPU time": f"{usage.cpu_time:.2f} sec.",
        "Max Memory": usage.peak_mem and f"{max(1, round(usage.peak_mem / _MB))} MB",
        "Average Memory": usage.avg_mem and f"{usage.avg_mem / _MB:.2f} MB",
        "Total Requested Memory": requested and f"{requested / _MB:.2f} MB",
        "Delta Memory": requested and usage.peak_mem and f"{(requested - usage.peak_mem) / _MB:.2f} MB",
        "Max Swap": usage.peak_swap and f"{max(1, round(usage.peak_swap / _MB))} MB",
        "Max Processes": details.peak_processes,
        "Max Threads": details.peak_threads,
        "Run time": f"{details.run_time:.0f} sec.",
        "Turnaround time": f"{max(0, outcome.ended - job.submitted):.0f} sec.",
    }
    return "\n".join(f"    {name} :".ljust(49) + str(value or "-") for name, value in figures.items())
