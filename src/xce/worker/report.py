"""The job report in the -o file: a header before the job's output and a summary after it.

Tools look for `Sender: ` and `The output (if any) follows:` before the output, and for the status two lines above
`Resource usage summary:` within the file's last 30 lines.
"""

import os
import time

from xce.model.job import Job, Outcome, Run, Usage

_RULE = "-" * 60
_SCRIPT_LINES = 50
_SCRIPT_BYTES = 8192


def header(job: Job, run: Run, name: bytes, script: bytes | None, cluster: str, home: bytes, directory: bytes) -> bytes:
    request = job.spec.request
    hosts = " ".join(f"<{n}*{host}>" if n > 1 else f"<{host}>" for host, n in run.allocation.tasks_by_host().items())
    title = " ".join(os.fsdecode(name).splitlines())
    return os.fsencode(f"""\
Sender: XCE <xce@{run.allocation.buckets[0].host}>
Subject: Job {job.label}: <{title}> in cluster <{cluster}>

Job <{title}> was submitted from host <{job.spec.from_host}> by user <{request.user}> in cluster <{cluster}> \
at {time.ctime(job.submitted)}
Job was executed on host(s) {hosts}, in queue <{request.queue}>, as user <{request.user}> in cluster <{cluster}> \
at {time.ctime(run.started)}
<{os.fsdecode(home)}> was used as the home directory.
<{os.fsdecode(directory)}> was used as the working directory.

Your job looked like:

{_RULE}
# LSBATCH: User input
{os.fsdecode(job.spec.program.command if script is None else _opening(script)).rstrip()}
{_RULE}

The output (if any) follows:

""")


def _opening(script: bytes) -> bytes:
    shown = b"".join(script[:_SCRIPT_BYTES].partition(b"\0")[0].splitlines(keepends=True)[:_SCRIPT_LINES])
    return shown if len(shown) == len(script) else shown.rstrip() + b"\n(... more ...)"


def summary(
    job: Job, run: Run, outcome: Outcome, usage: Usage, run_time: float, most_processes: int, stderr: bytes | None
) -> bytes:
    done = outcome.exit_code == 0 and outcome.term is None
    lines = [
        "",
        _RULE,
        f"Job {job.label}: {'Done' if done else 'Exited'}",
        f"Started at {time.ctime(run.started)}",
        f"Terminated at {time.ctime(outcome.ended)}",
        "",
    ]
    if outcome.detail:
        lines.append(" ".join(outcome.detail.splitlines()))
    if outcome.term:
        lines.append(f"{outcome.term}: {outcome.term.meaning}.")
    code = 1 if outcome.exit_code is None else outcome.exit_code
    lines += [
        "Successfully completed." if done else f"Exited with exit code {code}.",
        "",
        "Resource usage summary:",
        "",
    ]
    requested = sum(hold.amount for b in run.allocation.buckets for hold in b.holds if hold.resource == "mem")
    figures = {
        "CPU time": f"{usage.cpu_time:.2f} sec.",
        "Max Memory": f"{max(1, round(usage.peak_mem / 2**20))} MB" if usage.peak_mem else "-",
        "Total Requested Memory": f"{requested / 2**20:.2f} MB" if requested else "-",
        "Delta Memory": f"{(requested - usage.peak_mem) / 2**20:.2f} MB" if requested and usage.peak_mem else "-",
        "Max Processes": most_processes or "-",
        "Run time": f"{run_time:.0f} sec.",
        "Turnaround time": f"{max(0, outcome.ended - job.submitted):.0f} sec.",
    }
    lines += [f"    {name} :".ljust(49) + str(value) for name, value in figures.items()]
    if stderr is not None:
        lines += ["", "PS:", "", f"Read file <{os.fsdecode(stderr)}> for stderr output of this job."]
    return os.fsencode("\n".join(lines) + "\n\n")


def size(amount: int) -> str:
    return f"{amount / 2**20:.1f}".removesuffix(".0") + " MB"


def duration(seconds: int) -> str:
    return f"{seconds // 60} min" if seconds and seconds % 60 == 0 else f"{seconds} s"
