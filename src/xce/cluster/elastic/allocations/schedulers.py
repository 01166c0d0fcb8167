"""The command lines of Slurm and LSF that submit, list and cancel allocations, and the readers of their output."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from xce.config.schema import Template
from xce.model.errors import XceError
from xce.util.text import one_line

_SLURM_ENDED = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
)  # fmt: skip


class OuterJob(NamedTuple):
    """A job of the other cluster."""

    id: str
    name: str
    state: str  # in that scheduler's words, with its reason
    has_ended: bool
    elapsed: int | None = None  # seconds that it has run
    left: int | None = None  # seconds that it may still run, at least


class OuterScheduler(Protocol):
    """The scheduler of the other cluster."""

    title: str
    submit_program: str
    job_id: re.Pattern[str]  # finds it in what `submit` prints
    no_jobs: re.Pattern[str] | None  # what `list_jobs` prints as an error if there are none
    unwanted_variables: re.Pattern[str]  # inherited ones that would change what these commands do

    def submit(self, template: Template, name: str, log: str) -> list[str]:
        """The command that submits the script on its standard input."""

    def list_jobs(self, prefix: str) -> list[str]:
        """The command that lists at least the user's jobs whose names start with `prefix`, and recently ended ones."""

    def read_job(self, line: str) -> OuterJob: ...

    def cancel(self, ids: Sequence[str]) -> list[str]: ...


class Slurm:
    title, submit_program = "Slurm", "sbatch"
    job_id = re.compile(r"(?m)^(\d+)(?:;.*)?$")
    no_jobs: re.Pattern[str] | None = None
    unwanted_variables = re.compile(r"SQUEUE_|SCANCEL_|SBATCH_(WAIT|ARRAY_INX)$|SLURM_(?!CONF|CLUSTERS$|JWT$)")

    def submit(self, template: Template, name: str, log: str) -> list[str]:
        host, given = template.host, {word.partition("=")[0] for word in template.arguments}
        words = ["sbatch", "--nodes=1", "--ntasks=1", f"--cpus-per-task={host.slots}", f"--time={_minutes(template)}"]
        if not given & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
            words.append(f"--mem={_megabytes(template)}M")
        if host.gpus and not any(option.startswith(("--gres", "--gpus", "-G")) for option in given - {"--gres-flags"}):
            words.append(f"--gres=gpu:{len(host.gpus)}")
        if template.queue:
            words.append(f"--partition={template.queue}")
        return [*words, *template.arguments, "--parsable", "--no-requeue", f"--job-name={name}", f"--output={log}"]

    def list_jobs(self, prefix: str) -> list[str]:
        return ["squeue", "--noheader", "--all", "--states=all", f"--user={os.geteuid()}", "--format=%i|%T|%L|%r|%j"]

    def read_job(self, line: str) -> OuterJob:
        id, state, left, reason, name = _fields(line, 5, "squeue")
        said = state if reason in ("None", "") else f"{state}, {reason}"
        return OuterJob(id, name, said, state in _SLURM_ENDED, left=_clock_seconds(left))

    def cancel(self, ids: Sequence[str]) -> list[str]:
        return ["scancel", *ids]


class Lsf:
    title, submit_program = "LSF", "bsub"
    job_id = re.compile(r"Job <(\d+)> is submitted")
    no_jobs: re.Pattern[str] | None = re.compile(r"(?m)^(Job <.*> is not found|No (\w+ )?job found)")
    unwanted_variables = re.compile(r"LSB_(JOBID|JOBINDEX|BJOBS_FORMAT)$")

    def submit(self, template: Template, name: str, log: str) -> list[str]:
        host = template.host
        defaults: Mapping[str, object] = {
            "-n": host.slots,
            "-W": _minutes(template),
            "-R": f"span[hosts=1] rusage[mem={_megabytes(template)}MB/host]",
            "-gpu": host.gpus and f"num={len(host.gpus)}",
            "-q": template.queue,
        }
        chosen = [(option, str(value)) for option, value in defaults.items() if value]
        words = [word for pair in chosen if pair[0] not in template.arguments for word in pair]
        return ["bsub", *words, *template.arguments, "-rn", "-J", name, "-o", log]

    def list_jobs(self, prefix: str) -> list[str]:
        fields = "jobid stat run_time time_left exit_reason job_name delimiter='|'"
        return ["bjobs", "-a", "-noheader", "-J", f"{prefix}*", "-o", fields]

    def read_job(self, line: str) -> OuterJob:
        id, state, run_time, time_left, reason, name = _fields(line, 6, "bjobs")
        seconds = re.match(r"(\d+) second", run_time)  # or hh:mm:ss, if lsf.conf says so
        left = re.fullmatch(r"(\d+):(\d+) L", time_left)  # in whole minutes. It follows the host's CPU factor
        return OuterJob(
            id,
            name,
            state if reason in ("-", "") else f"{state}, {reason}",
            state in ("DONE", "EXIT", "ZOMBI"),
            int(seconds[1]) if seconds else _clock_seconds(run_time),
            (int(left[1]) * 60 + int(left[2])) * 60 if left else None,
        )

    def cancel(self, ids: Sequence[str]) -> list[str]:
        return ["bkill", *ids]


SCHEDULERS: dict[str, OuterScheduler] = {"slurm": Slurm(), "lsf": Lsf()}


def _minutes(template: Template) -> int:
    assert template.lifetime
    return math.ceil(template.lifetime / 60)


def _megabytes(template: Template) -> int:
    return math.ceil(template.host.mem / 2**20)


def _fields(line: str, count: int, program: str) -> list[str]:
    fields = [field.strip() for field in line.split("|", count - 1)]
    if len(fields) < count:
        raise XceError(f'{program} printed a line that XCE cannot read: "{one_line(line[:200])}"')
    return fields


def _clock_seconds(text: str) -> int | None:
    """Read [[DAYS-]HOURS:]MINUTES:SECONDS. Slurm prints INVALID past the limit, and UNLIMITED without one."""
    if found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text):
        return sum(int(number or 0) * unit for number, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
    return 0 if text == "INVALID" else None
