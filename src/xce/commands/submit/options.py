"""The option table: every option of LSF 10.1's bsub. bsub, bmod, #BSUB lines and the help all read it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xce.commands import values
from xce.commands.parsing import Option
from xce.model.errors import XceError
from xce.model.requeue import parse_requeue_codes
from xce.model.spec import MAX_TASKS
from xce.util.text import to_bytes

# Settings go by the name of their field in JobSpec, Request or Program. `submission` turns the few others into fields.
Settings = dict[str, Any]
Reader = Callable[[str, float], Settings]  # from the option's value and the time now

ACCUMULATING = frozenset({"requirements", "env", "notify", "file_copies"})

_COPY_OPERATOR = re.compile(r"(?<=\s)(><|<>|<<|<|>)(?=\s|$)")


@dataclass(frozen=True, slots=True)
class JobOption(Option):
    read: Reader | None = None  # None: accepted and ignored
    fields: tuple[str, ...] = ()  # those that bmod's `n` form resets; empty: bmod does not take the option
    continues: str = ""  # a pattern for the unquoted words on a #BSUB line that still belong to its value


def _value(
    name: str, value: str, field: str, read: Callable[[str], Any], help: str, *, names: bool = False, more: str = ""
) -> JobOption:
    return JobOption(name, value, help, names, lambda text, _: {field: read(text)}, (field,), more)


def _flag(name: str, help: str, *, modifiable: bool = True, **settings: Any) -> JobOption:
    return JobOption(name, "", help, False, lambda *_: settings, tuple(settings) if modifiable else ())


def _time(name: str, field: str, help: str) -> JobOption:
    return JobOption(name, "TIME", help, False, lambda text, now: {field: values.next_time(text, now)}, (field,))


def _output(name: str, stream: str, help: str, *, overwrite: bool) -> JobOption:
    fields = (stream, f"overwrite_{stream}")
    return JobOption(name, "FILE", help, False, lambda t, _: {stream: values.path(t), fields[1]: overwrite}, fields)


def _size_limit(name: str, field: str, unit: str, help: str) -> JobOption:
    return _value(name, "SIZE", field, lambda text: values.size_limit(text, unit), help, more="(?i)[KMGT]i?B?")


def _interactive(name: str, kind: str, help: str) -> JobOption:
    return _flag(name, help, modifiable=False, interactive=kind)


def _ignored(name: str, value: str, what: str) -> JobOption:
    """`what` is the product or whole feature that XCE lacks."""
    return JobOption(name, value, f"ignored: XCE has no {what}")


def _read_name(text: str, _: float) -> Settings:
    return dict(zip(("name", "array", "array_limit"), values.job_name(text), strict=True))


def _read_queue(text: str) -> str:
    if not text.strip():
        raise XceError("Expected a queue's name")
    return values.label(" ".join(text.split()))


def _read_project(text: str) -> str:
    return values.label(text) or "default"


def _read_requeue_codes(text: str) -> str:
    parse_requeue_codes(text := _plain(text))
    return " ".join(text.split())


def _read_env(text: str, _: float) -> Settings:
    return {"env": values.environment_items(text)}


def _read_login_shell(text: str, _: float) -> Settings:
    return {"login_shell": values.path(text), "login_environment": True}


def _read_input(text: str, _: float) -> Settings:
    return {"stdin": values.path(text), "input_copy": None, "input_to_copy": None}


def _read_copied_input(text: str, now: float) -> Settings:
    return _read_input(text, now) | {"input_to_copy": text}


def _read_file_copy(text: str) -> tuple[tuple[bytes, str, bytes]]:
    parts = _COPY_OPERATOR.split(text)
    if len(parts) != 3 or not parts[0].strip():
        raise XceError("Expected 'LOCAL OPERATOR [REMOTE]', with spaces around one of > < << >< <>")
    local, operator, remote = map(str.strip, parts)
    return ((values.path(local), operator, values.path(remote or local)),)


def _read_count(text: str) -> int:
    return values.integer(text, 2**31 - 1)


def _read_command(text: str) -> bytes:
    if "\0" in text:
        raise XceError("A command cannot hold a NUL character")
    return to_bytes(text)


_plain = values.ascii_punctuation
_ANY = ".*"
_MINUTES = "[H:]M"

_HONOURED = (
    JobOption("-J", "NAME", "name the job; NAME[1-100:2]%5 makes an array", True, _read_name, ("name",)),
    _value("-Jd", "TEXT", "description", values.label, "describe the job", more=_ANY),
    _value("-q", "QUEUE", "queue", _read_queue, "the queue; of several, the first that accepts the job", names=True),
    _value("-P", "PROJECT", "project", _read_project, "the project", names=True),
    _value("-G", "GROUP", "group", values.label, "the user group, for fair share and limits", names=True),
    _value("-g", "/GROUP", "job_group", values.job_group, "the job group"),
    _value("-sp", "1-100", "priority", values.priority, "priority within the queue; 50 by default"),
    _value("-n", "MIN[,MAX]", "tasks", values.tasks, "the number of tasks", more=",.*|[0-9]+"),
    _value("-nnodes", "N", "host_count", lambda text: values.integer(text, MAX_TASKS), "the number of hosts"),
    _value(
        "-R", "REQUIREMENT", "requirements", lambda text: (_plain(text),), "resources; several -R merge",
        names=True, more=_ANY,
    ),
    _value("-gpu", "SPEC", "gpu", _plain, "GPUs, such as num=2:gmem=16G; - for one"),
    _value("-m", "HOSTS", "hosts", values.hosts, "run only on these hosts or host groups", names=True, more=_ANY),
    JobOption(
        "-hostfile", "FILE", "run on exactly the hosts and slots in FILE", False, lambda text, _: {"host_file": text},
        ("tasks", "hosts", "requirements"),
    ),
    _flag("-x", "have each host to itself", exclusive=True),
    _value("-W", _MINUTES, "run_limit", values.duration, "end the job after it has run this long", more="(?i)h|hours?"),
    _value("-We", _MINUTES, "run_estimate", values.duration, "the expected run time, for backfill"),
    _value("-c", _MINUTES, "cpu_limit", values.duration, "end the job after this much CPU time"),
    _value("-M", "SIZE", "mem_limit", values.memory, "end the job above this much memory", more="(?i)[KMGT]i?B?"),
    _size_limit("-v", "swap_limit", "MB", "end the job above this much memory and swap, added to any -M"),
    _value("-p", "N", "process_limit", _read_count, "end the job above this many processes"),
    _value("-T", "N", "thread_limit", _read_count, "end the job above this many threads"),
    _size_limit("-C", "core_limit", "MB", "each process's core file size limit"),
    _size_limit("-S", "stack_limit", "MB", "each process's stack size limit"),
    _size_limit("-D", "data_limit", "KB", "each process's data size limit; a bare size is KB"),
    _size_limit("-F", "file_limit", "KB", "each process's file size limit; a bare size is KB"),
    _flag("-ul", "pass on this shell's soft limits (ulimit -S)", modifiable=False, pass_limits=True),
    _flag("-hl", "the memory limit covers all of the job's processes, as it always does"),
    _value("-wa", "SIGNAL", "warning_signal", values.signal_number, "the signal that warns of the run limit"),
    _value("-wt", _MINUTES, "warning_time", values.duration, "how long before the run limit to send it"),
    _value("-w", "CONDITION", "dependency", _plain, "wait for other jobs: done(7) && ended(prep)", more=_ANY),
    _flag("-ti", "end the job if its dependency can never be met", end_if_orphaned=True),
    _time("-b", "begin", "start no earlier than [[[year:]month:]day:]hour:minute"),
    _time("-t", "deadline", "end the job at this time"),
    _value("-s", "SIGNAL", "window_signal", values.signal_number, "signal, not suspend, when the run window closes"),
    _value("-ptl", _MINUTES, "pending_limit", values.duration, "a pending time limit, which is only shown"),
    _value("-eptl", _MINUTES, "eligible_pending_limit", values.duration, "as -ptl, for eligible pending time"),
    _flag("-H", "hold the job until bresume", modifiable=False, hold=True),
    _flag("-r", "run the job again if its host fails", rerunnable=True),
    _value(
        "-Q", "CODES", "requeue_exit_values", _read_requeue_codes,
        "run the job again after these exit codes: all ~1 EXCLUDE(9)", more=_ANY,
    ),
    _flag("-rn", "never run the job again", rerunnable=False),
    _output("-o", "stdout", "append output to FILE; %J is the id, %I the index", overwrite=False),
    _output("-oo", "stdout", "write output over FILE", overwrite=True),
    _output("-e", "stderr", "append errors to FILE; without it they join the output", overwrite=False),
    _output("-eo", "stderr", "write errors over FILE", overwrite=True),
    JobOption("-i", "FILE", "read input from FILE", False, _read_input, ("stdin", "input_copy")),
    JobOption(
        "-is", "FILE", "as -i, from a copy made now if FILE has at most 64 KB", False, _read_copied_input,
        ("stdin", "input_copy"),
    ),
    _value(
        "-f", "COPY", "file_copies", _read_file_copy,
        "copy a file before (LOCAL > REMOTE) or after (LOCAL < REMOTE) the job", more=_ANY,
    ),
    _value("-cwd", "DIR", "cwd", values.path, "run in DIR"),
    _value("-outdir", "DIR", "outdir", values.path, "the job's output directory"),
    JobOption("-env", "LIST", "variables to pass: all, none, NAME, ~NAME, NAME=value", False, _read_env, (), _ANY),
    JobOption(
        "-L", "SHELL", "start from a login shell's environment instead of this one", False, _read_login_shell,
        ("login_shell", "login_environment"),
    ),
    _value("-E", "COMMAND", "pre_exec", _read_command, "run COMMAND before the job", more=_ANY),
    _value("-Ep", "COMMAND", "post_exec", _read_command, "run COMMAND after the job", more=_ANY),
    _flag("-Zs", "run a copy of the script as it is now", modifiable=False, spool=True),
    JobOption("-pack", "FILE", "submit a job for each line of FILE", False, lambda text, _: {"pack": text}),
    _value("-json", "FILE", "json_file", str, "read options and the command from a JSON file"),
    _value("-yaml", "FILE", "yaml_file", str, "read options and the command from a YAML file"),
    _flag("-K", "wait for the job and exit with its code", modifiable=False, wait=True),
    _interactive("-I", "pipe", "connect the job to this command's input and output"),
    _interactive("-Ip", "terminal", "as -I, with a terminal"),
    _interactive("-Is", "terminal", "as -Ip, for shells"),
    _interactive("-IS", "pipe", "as -I"),
    _interactive("-ISp", "terminal", "as -Ip"),
    _interactive("-ISs", "terminal", "as -Is"),
    _interactive("-IX", "pipe", "as -I: X11 is not forwarded"),
    _flag("-tty", "show an interactive job's output even with -o or -e", modifiable=False, echo_output=True),
    _flag("-B", "notify when the job starts", notify=("start",)),
    _flag("-N", "notify when the job ends; the -o file gets no job report", notify=("end",), mail_report=True),
    _flag("-Ne", "notify if the job fails", notify=("failure",)),
    _value("-notify", "STATES", "notify", values.notify_events, "notify on start, done or exit", more=_ANY),
    _value("-u", "ADDRESS", "notify_address", values.label, "whom to notify", names=True),
)  # fmt: skip

_CSM = "IBM Cluster System Management (CSM)"

_IGNORED = (
    _ignored("-a", "ESUB", "esub scripts"),
    _ignored("-alloc_flags", "FLAGS", _CSM),
    _ignored("-app", "PROFILE", "application profiles"),
    _ignored("-ar", "", "resizable jobs"),
    _ignored("-clusters", "NAMES", "LSF MultiCluster"),
    _ignored("-cn_cu", "SPEC", _CSM),
    _ignored("-cn_mem", "SIZE", _CSM),
    _ignored("-core_isolation", "N", _CSM),
    _ignored("-csm", "y|n", _CSM),
    _ignored("-data", "FILES", "LSF Data Manager"),
    _ignored("-datachk", "", "LSF Data Manager"),
    _ignored("-datagrp", "GROUP", "LSF Data Manager"),
    _ignored("-ext", "OPTIONS", "external scheduler adapters"),
    _ignored("-extsched", "OPTIONS", "external scheduler adapters"),
    _ignored("-freq", "HZ", "energy-aware scheduling"),
    _ignored("-jobaff", "SPEC", "affinity scheduling between jobs"),
    _ignored("-jsdl", "FILE", "JSDL (XML job descriptions)"),
    _ignored("-jsdl_strict", "FILE", "JSDL (XML job descriptions)"),
    _ignored("-jsm", "y|n|d", "IBM Job Step Manager"),
    _ignored("-k", "DIR", "checkpoint, restart or migration"),
    _ignored("-ln_mem", "SIZE", _CSM),
    _ignored("-ln_slots", "N", _CSM),
    _ignored("-Lp", "PROJECT", "LSF License Scheduler"),
    _ignored("-mig", "MINUTES", "checkpoint, restart or migration"),
    _ignored("-network", "SPEC", "IBM Parallel Environment"),
    _ignored("-rcacct", "NAME", "LSF resource connector"),
    _ignored("-rnc", "COMMAND", "resizable jobs"),
    _ignored("-sla", "CLASS", "service classes"),
    _ignored("-smt", "N", _CSM),
    _ignored("-stage", "SPEC", "IBM burst buffers"),
    _ignored("-step_cgroup", "y|n", _CSM),
    _ignored("-U", "RESERVATION", "advance reservations"),
    _ignored("-XF", "", "X11 forwarding over SSH"),
)

JOB_OPTIONS = {option.name: option for option in (*_HONOURED, *_IGNORED)}
