"""Converts a job's settings to an esub's LSB_SUB_* parameters, and the esub's changes back to settings.

An option that sets one field declares its parameter on that field, in `xce.model.spec`. The others are here.
"""

import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from xce.commands import values
from xce.commands.esub.files import Value
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.options import JOB_OPTIONS, Settings
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model import attributes
from xce.model.errors import XceError
from xce.model.spec import ATTRIBUTES, JobSpec
from xce.resreq import ResreqError, canonical, effective, parse_size, with_size_unit
from xce.resreq.demand import primaries

Parameters = dict[str, Value]
Changes = Mapping[str, str | None]  # None: SUB_RESET

ADDITIONAL = "LSB_SUB_ADDITIONAL"
COMMAND_LINE = "LSB_SUB_COMMAND_LINE"
JOB_NAME = "LSB_SUB_JOB_NAME"

_Syntax = attributes.Value
_DECLARED = {each.option.esub: each for each in ATTRIBUTES.values() if each.option and each.option.esub}
# Paths that several options set: the setting, and the option whose checks it gets.
_PATHS = {
    "LSB_SUB_IN_FILE": ("stdin", "-i"),
    "LSB_SUB_OUT_FILE": ("stdout", "-o"),
    "LSB_SUB_ERR_FILE": ("stderr", "-e"),
    "LSB_SUB_LOGIN_SHELL": ("login_shell", "-L"),
}
# Options that have no effect in XCE, and that a site's policy may still ask for.
_IGNORED = {"LSB_SUB2_SLA": "-sla", "LSB_SUB2_LICENSE_PROJECT": "-Lp", "LSB_SUB_EXTSCHED_PARAM": "-ext"}
# -app and -U are ignored too, while the cluster has no profile or reservation.
_MAY_BE_IGNORED = _IGNORED | {name: each.option.name for name, each in _DECLARED.items() if each.option}
_NOTIFY = {"LSB_SUB_NOTIFY_BEGIN": "start", "LSB_SUB_NOTIFY_END": "end"}
_MIN_TASKS = ("LSB_SUB_NUM_PROCESSORS", "LSB_SUB_NUM_TASKS")
_MAX_TASKS = ("LSB_SUB_MAX_NUM_PROCESSORS", "LSB_SUB_MAX_NUM_TASKS")
_WARNING_ACTION, _WARNING_TIME = "LSB_SUB_JOB_WARNING_ACTION", "LSB_SUB_JOB_ACTION_WARNING_TIME"
_COMMAND_NAME, _MEM_USAGE = "LSB_SUB_COMMANDNAME", "LSB_SUB_MEM_USAGE"
_DERIVED = (_COMMAND_NAME, _MEM_USAGE)  # they follow the command and the requirement
_MAX_TIME = 2**37  # within the year 9999


def settings_of(spec: JobSpec) -> Settings:
    """The fields of a new job that do not have their default."""
    fields = ((each, spec.value_of(name)) for name, each in ATTRIBUTES.items())
    settings = {each.name: value for each, value in fields if value not in (each.default, "")}
    if spec.program.warning:
        settings["warning_signal"], settings["warning_time"] = spec.program.warning
    if spec.sweep:
        settings.pop("array_limit", None)
    return settings


def parameters_of(settings: Settings, unit: str) -> Parameters:
    """The parameters for some settings. One with its default value, as after bmod's -Wn, is SUB_RESET."""
    return dict(_parameters(settings, unit))


def _parameters(settings: Settings, unit: str) -> Iterator[tuple[str, Value]]:
    for name, attribute in _DECLARED.items():
        if attribute.option and attribute.name in settings:
            value = settings[attribute.name]
            is_reset = value is False or value == attribute.default
            yield name, None if is_reset else _parameter(attribute.option.value, value, unit)
    for name, (setting, _) in _PATHS.items():
        if setting in settings:
            yield name, _text(settings[setting]) if settings[setting] else None
    if "tasks" in settings:
        for names, count in zip((_MIN_TASKS, _MAX_TASKS), settings["tasks"] or (None, None), strict=True):
            yield from ((name, count) for name in names)
    if settings.keys() & {"name", "array", "array_limit"}:
        array, limit = settings.get("array"), settings.get("array_limit")
        yield JOB_NAME, settings.get("name", "") + f"[{array}]" * bool(array) + f"%{limit}" * bool(limit) or None
    if memory := settings.get("mem") or _reserved_memory(settings.get("requirements", ())):
        yield _MEM_USAGE, _in_unit(memory, unit)
    yield from ((name, True) for name, event in _NOTIFY.items() if event in settings.get("notify", ()))
    if "warning_signal" in settings:
        yield _WARNING_ACTION, settings["warning_signal"] and _signal_name(settings["warning_signal"])
    if "warning_time" in settings:
        yield _WARNING_TIME, settings["warning_time"]
    if settings.get("interactive"):
        yield "LSB_SUB_INTERACTIVE", True
    if settings.get("interactive") == "terminal":
        yield "LSB_SUB_PTY", True
    ignored = dict(written.partition(" ")[::2] for written in settings.get("ignored", ()))
    yield from ((name, ignored[option]) for name, option in _MAY_BE_IGNORED.items() if option in ignored)
    if "command" in settings:
        yield _COMMAND_NAME, next(iter(_text(settings["command"]).split(maxsplit=1)), "")
        yield COMMAND_LINE, _text(settings["command"])


def _parameter(syntax: _Syntax, value: Any, unit: str) -> Value:
    match syntax:
        case _Syntax.SIZE | _Syntax.MEM_LIMIT:
            return _in_unit(value, unit)
        case _Syntax.SIZE_KB:
            return _in_unit(value, "KB")
        case _Syntax.TIME:
            return int(value)
        case _Syntax.REQUIREMENT:
            return _requirement_text(value, unit)
    return " ".join(value) if isinstance(value, tuple) else _text(value) if isinstance(value, bytes) else value


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _in_unit(size: int, unit: str) -> int:
    return -(-size // parse_size(f"1{unit}"))


def _signal_name(number: int) -> str:
    return next((each.name.removeprefix("SIG") for each in signal.Signals if each == number), str(number))


def _requirement_text(requirements: tuple[str, ...], unit: str) -> str:
    """A job's -R options as one string, whose bare sizes count `unit` as those that the user wrote did."""
    try:
        text = requirements[0] if len(requirements) == 1 else canonical(effective(requirements))
    except ResreqError as error:
        raise XceError(str(error)) from None
    if unit == "MB":
        return text
    text = with_size_unit(text, "MB")
    bare = re.sub(rf"(?<=[0-9]){unit}\b", "", text)
    return bare if with_size_unit(bare, unit) == text else text


def _reserved_memory(requirements: tuple[str, ...]) -> int | None:
    with suppress(ResreqError):  # admission reports it
        options = primaries(effective(requirements))[0].rusage
        return next((use.phases[0].amount for option in options for use in option if use.resource == "mem"), None)
    return None


def add_changes(builder: SpecBuilder, changes: Changes, settings: Settings) -> list[str]:
    """Check an esub's changes as the user's options are checked, and add them to `builder`.

    `settings` are those that the esub saw. Returns the names that an esub cannot set. The name and the command are left
    to the caller, since bsub and bmod differ on them.
    """
    unknown = []
    for name, text in changes.items():
        try:
            if name not in (*_MIN_TASKS, *_MAX_TASKS, *_DERIVED) and not _add_change(builder, name, text, settings):
                unknown.append(name)
        except XceError as error:
            raise XceError(f"{name}={clip(text or '')}: {error}") from None
    if changes.keys() & {*_MIN_TASKS, *_MAX_TASKS}:
        builder.settings["tasks"] = _changed_tasks(changes, settings.get("tasks"))
    return unknown


def _add_change(builder: SpecBuilder, name: str, text: str | None, settings: Settings) -> bool:
    if (attribute := _DECLARED.get(name)) and (option := attribute.option):
        if text is None:
            builder.settings[attribute.name] = attribute.default
        elif option.value is _Syntax.FLAG:
            builder.settings[attribute.name] = _is_set(text)
        elif option.value in (_Syntax.DURATION, _Syntax.RUN_LIMIT):
            builder.settings[attribute.name] = _seconds(text)
        elif option.value is _Syntax.TIME:
            builder.settings[attribute.name] = float(values.integer(text, _MAX_TIME, 0)) or None
        else:
            builder.set_option(ParsedOption(option.name, text))
    elif name in _PATHS:
        setting, like = _PATHS[name]
        if text is None:
            builder.settings |= {field: ATTRIBUTES[field].default for field in JOB_OPTIONS[like].fields}
        else:
            parsed = builder.parse_option(ParsedOption(like, text))
            builder.settings |= {key: value for key, value in parsed.items() if key != f"overwrite_{setting}"}
    elif name in _NOTIFY:
        event, is_set = _NOTIFY[name], text is not None and _is_set(text)
        others = [each for each in (settings | builder.settings).get("notify", ()) if each != event]
        builder.settings["notify"] = (*others, *[event] * is_set)
        if event == "end":
            builder.settings["mail_report"] = is_set
    elif name == _WARNING_ACTION:
        builder.settings["warning_signal"] = text and values.signal_number(text)
    elif name == _WARNING_TIME:
        builder.settings["warning_time"] = text and _seconds(text)
    elif name in _IGNORED:
        builder.add_options([ParsedOption(_IGNORED[name], text)] if text else [])
    else:
        return False
    return True


def _is_set(text: str) -> bool:
    if text.upper() not in ("Y", "N"):
        raise XceError("Expected Y or SUB_RESET")
    return text.upper() == "Y"


def _seconds(text: str) -> int:
    return values.duration(text) if ":" in text else values.seconds(text)


def _changed_tasks(changes: Changes, before: tuple[int, int] | None) -> tuple[int, int] | None:
    """The new -n. Where only one end of the range is changed, the other moves as far as it must."""
    low, high = (next((changes[n] for n in names if n in changes), None) for names in (_MIN_TASKS, _MAX_TASKS))
    if low is None and high is None:
        return (before[0], before[0]) if before and changes.keys().isdisjoint(_MIN_TASKS) else None
    try:
        least, most = values.tasks(",".join(filter(None, (low, high))))
    except XceError as error:
        raise XceError(f"{_MIN_TASKS[0] if low else _MAX_TASKS[0]}={clip(low or high or '')}: {error}") from None
    before = before or (1, 1)
    return least if low else min(before[0], most), most if high else max(before[1], least)
