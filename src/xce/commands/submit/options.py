"""The table of every option of LSF 10.1's bsub. bsub, bmod, #BSUB lines, the help and the reference page read it.

An option that sets one field is declared on that field, in `xce.model.spec`. This module has the parsers for those
declarations' value types, the options that set several fields or only steer bsub, and the ignored options.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from xce.commands import values
from xce.commands.parsing import Option
from xce.model.attributes import Bsub, Value
from xce.model.errors import XceError
from xce.model.requeue import parse_requeue_codes
from xce.model.spec import ATTRIBUTES, DEFAULT_PROJECT, FIXED_FIELDS, MAX_TASKS
from xce.util.text import to_bytes

# Values by the name of their field in JobSpec, Request or Program. Other names, such as "wait", steer bsub.
Settings = dict[str, Any]
Parser = Callable[[str, float], Settings]  # takes the option's value and the current time

_COPY_OPERATOR = re.compile(r"(?<=\s)(><|<>|<<|<|>)(?=\s|$)")
_ANY_WORD = ".*"
_SIZE_UNIT = "(?i)[KMGT]i?B?"


@dataclass(frozen=True, slots=True)
class JobOption(Option):
    """An option of bsub, with the parser that turns its value into settings."""

    parse: Parser | None = None  # None: accepted and ignored
    fields: tuple[str, ...] = ()  # those that bmod's `n` form resets; empty: bmod does not take the option
    continues: str = ""  # a pattern for the unquoted words on a #BSUB line that still belong to its value


class _Syntax(NamedTuple):
    parse: Callable[[str], Any]
    takes_names: bool = False  # as in `Option`
    continues: str = ""  # as in `JobOption`


def _parse_queue(text: str) -> str:
    if not text.strip():
        raise XceError("Expected a queue's name")
    return values.label(" ".join(text.split()))


def _parse_exit_codes(text: str) -> str:
    parse_requeue_codes(text := values.ascii_punctuation(text))
    return " ".join(text.split())


def _parse_file_copy(text: str) -> tuple[tuple[bytes, str, bytes]]:
    parts = _COPY_OPERATOR.split(text)
    if len(parts) != 3 or not parts[0].strip():
        raise XceError("Expected 'LOCAL OPERATOR [REMOTE]', with spaces around one of > < << >< <>")
    local, operator, remote = map(str.strip, parts)
    return ((values.path(local), operator, values.path(remote or local)),)


def _parse_command(text: str) -> bytes:
    if "\0" in text:
        raise XceError("A command cannot hold a NUL character")
    return to_bytes(text)


_SYNTAX = {
    Value.FLAG: _Syntax(lambda _: True),
    Value.TEXT: _Syntax(values.label, continues=_ANY_WORD),
    Value.NAME: _Syntax(values.label, takes_names=True),
    Value.COUNT: _Syntax(lambda text: values.integer(text, 2**31 - 1)),
    Value.DURATION: _Syntax(values.duration),
    Value.SIZE: _Syntax(lambda text: values.size_limit(text, "MB"), continues=_SIZE_UNIT),
    Value.SIZE_KB: _Syntax(lambda text: values.size_limit(text, "KB"), continues=_SIZE_UNIT),
    Value.SIGNAL: _Syntax(values.signal_number),
    Value.PATH: _Syntax(values.path),
    Value.COMMAND: _Syntax(_parse_command, continues=_ANY_WORD),
    Value.DEPENDENCY: _Syntax(values.ascii_punctuation, continues=_ANY_WORD),
    Value.EXIT_CODES: _Syntax(_parse_exit_codes, continues=_ANY_WORD),
    Value.FILE_COPY: _Syntax(_parse_file_copy, continues=_ANY_WORD),
    Value.GPU: _Syntax(values.ascii_punctuation),
    Value.HOST_COUNT: _Syntax(lambda text: values.integer(text, MAX_TASKS)),
    Value.HOSTS: _Syntax(values.hosts, takes_names=True, continues=_ANY_WORD),
    Value.JOB_GROUP: _Syntax(values.job_group),
    Value.MEM_LIMIT: _Syntax(values.memory, continues=_SIZE_UNIT),
    Value.NOTIFY_EVENTS: _Syntax(values.notify_events, continues=_ANY_WORD),
    Value.PRIORITY: _Syntax(values.priority),
    Value.PROJECT: _Syntax(lambda text: values.label(text) or DEFAULT_PROJECT, takes_names=True),
    Value.QUEUE: _Syntax(_parse_queue, takes_names=True),
    Value.REQUIREMENT: _Syntax(lambda text: (values.ascii_punctuation(text),), takes_names=True, continues=_ANY_WORD),
    Value.RUN_LIMIT: _Syntax(values.duration, continues="(?i)h|hours?"),
    Value.TASKS: _Syntax(values.tasks, continues=",.*|[0-9]+"),
}


def _single(field: str, declared: Bsub) -> JobOption:
    """The option that sets one setting from one value."""
    name, _, placeholder = declared.usage.partition(" ")
    fields = () if field in FIXED_FIELDS else (field,)
    if declared.value is Value.TIME:
        return JobOption(
            name, placeholder, declared.help, False, lambda t, now: {field: values.next_time(t, now)}, fields
        )
    parse, takes_names, continues = _SYNTAX[declared.value]
    return JobOption(name, placeholder, declared.help, takes_names, lambda t, _: {field: parse(t)}, fields, continues)


def _flag(name: str, help: str, **settings: Any) -> JobOption:
    fields = tuple(field for field in settings if field in ATTRIBUTES and field not in FIXED_FIELDS)
    return JobOption(name, "", help, False, lambda *_: settings, fields)


def _output(name: str, stream: str, help: str, *, overwrite: bool) -> JobOption:
    fields = (stream, f"overwrite_{stream}")
    return JobOption(name, "FILE", help, False, lambda t, _: {stream: values.path(t), fields[1]: overwrite}, fields)


def _file(name: str, setting: str, help: str, fields: tuple[str, ...] = ()) -> JobOption:
    """An option that names a file which bsub reads."""
    return JobOption(name, "FILE", help, False, lambda text, _: {setting: text}, fields)


def _ignored(name: str, value: str, feature: str) -> JobOption:
    """`feature` is the LSF product or feature that XCE lacks."""
    return JobOption(name, value, f"ignored: XCE has no {feature}")


def _parse_name(text: str, _: float) -> Settings:
    return dict(zip(("name", "array", "array_limit"), values.job_name(text), strict=True))


def _parse_esubs(text: str, _: float) -> Settings:
    if "\0" in text:
        raise XceError("An esub's name or argument cannot hold a NUL character")
    return {"additional": values.label(text)}


def _parse_env(text: str, _: float) -> Settings:
    return {"env": values.environment_items(text)}


def _parse_login_shell(text: str, _: float) -> Settings:
    return {"login_shell": values.path(text), "login_environment": True}


def _parse_input(text: str, _: float) -> Settings:
    return {"stdin": values.path(text), "input_copy": None, "input_to_copy": None}


def _parse_copied_input(text: str, now: float) -> Settings:
    return _parse_input(text, now) | {"input_to_copy": text}


_DECLARED = {name: each.option for name, each in ATTRIBUTES.items() if each.option}

# The options that set several fields, or one field to a fixed value, or that steer bsub.
_OTHERS = (
    JobOption("-J", "NAME", "name the job; NAME[1-100:2]%5 makes an array", True, _parse_name, ("name",)),
    _file("-hostfile", "host_file", "run on exactly the hosts and slots in FILE", ("tasks", "hosts", "requirements")),
    _flag("-ul", "pass on this shell's soft limits (ulimit -S)", pass_limits=True),
    JobOption(
        "-a", "ESUBS", "also run the site's esub.NAME for each NAME or NAME(ARG,...)", False, _parse_esubs,
        ("additional",),
    ),
    _flag("-hl", "the memory limit covers all of the job's processes, as it always does"),
    _single("warning_signal", Bsub("-wa SIGNAL", Value.SIGNAL, "the signal that warns of the run limit")),
    _single("warning_time", Bsub("-wt [H:]M", Value.DURATION, "how long before the run limit to send -wa's signal")),
    _flag("-rn", "never run the job again", rerunnable=False),
    _output("-o", "stdout", "append output to FILE; %J is the id, %I the index", overwrite=False),
    _output("-oo", "stdout", "write output over FILE", overwrite=True),
    _output("-e", "stderr", "append errors to FILE; without it they join the output", overwrite=False),
    _output("-eo", "stderr", "write errors over FILE", overwrite=True),
    JobOption("-i", "FILE", "read input from FILE", False, _parse_input, ("stdin", "input_copy")),
    JobOption(
        "-is", "FILE", "as -i, from a copy made now if FILE has at most 64 KB", False, _parse_copied_input,
        ("stdin", "input_copy"),
    ),
    JobOption(
        "-env", "LIST", "variables to pass: all, none, NAME, ~NAME, NAME=value", False, _parse_env, (), _ANY_WORD
    ),
    JobOption(
        "-L", "SHELL", "start from a login shell's environment instead of this one", False, _parse_login_shell,
        ("login_shell", "login_environment"),
    ),
    _flag("-Zs", "run a copy of the script as it is now", spool=True),
    _file("-pack", "pack", "submit a job for each line of FILE"),
    _file("-json", "json_file", "read options and the command from a JSON file", ("json_file",)),
    _file("-yaml", "yaml_file", "read options and the command from a YAML file", ("yaml_file",)),
    _flag("-K", "wait for the job and exit with its code", wait=True),
    _flag("-I", "connect the job to this command's input and output", interactive="pipe"),
    _flag("-Ip", "as -I, with a terminal", interactive="terminal"),
    _flag("-Is", "as -Ip, for shells", interactive="terminal"),
    _flag("-IS", "as -I", interactive="pipe"),
    _flag("-ISp", "as -Ip", interactive="terminal"),
    _flag("-ISs", "as -Is", interactive="terminal"),
    _flag("-IX", "as -I: X11 is not forwarded", interactive="pipe"),
    _flag("-B", "notify when the job starts", notify=("start",)),
    _flag("-N", "notify when the job ends; the -o file gets no job report", notify=("end",), mail_report=True),
    _flag("-Ne", "notify if the job fails", notify=("failure",)),
)  # fmt: skip

_CSM = "IBM Cluster System Management (CSM)"

_IGNORED = (
    _ignored("-alloc_flags", "FLAGS", _CSM),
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
    _ignored("-XF", "", "X11 forwarding over SSH"),
)

_HONOURED = (*(_single(field, declared) for field, declared in _DECLARED.items()), *_OTHERS)

JOB_OPTIONS = {option.name: option for option in (*sorted(_HONOURED, key=lambda o: o.name.lower()), *_IGNORED)}

# The settings to which a repeated option adds. Any other repeat replaces the earlier value.
ACCUMULATING = frozenset({"requirements", "env", "notify", "file_copies"})
# The options whose bare sizes follow `unit_for_limits`, as in LSF. Their parsers take a bare size as MB.
UNIT_FOR_LIMITS = frozenset(each.name for each in _DECLARED.values() if each.value in (Value.SIZE, Value.MEM_LIMIT))
