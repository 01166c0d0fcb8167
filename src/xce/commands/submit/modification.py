"""bmod's options, and the change that they make to a job's specification."""

import re
from collections.abc import Generator
from typing import Any

from xce.commands import values
from xce.commands.command import CommandContext
from xce.commands.effects import Effect
from xce.commands.parsing import Option
from xce.commands.submit.command_words import ends_in_background
from xce.commands.submit.host_file import apply_host_file
from xce.commands.submit.input_copy import copy_input
from xce.commands.submit.options import JOB_OPTIONS, Settings
from xce.commands.submit.pipeline import check_command_size
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model.errors import XceError
from xce.model.spec import ATTRIBUTES, JobSpec
from xce.resreq import with_memory
from xce.util.text import to_bytes

_DEFAULTS = {name: attribute.default for name, attribute in ATTRIBUTES.items()}
_SCRIPT_FIELDS = ("script", "arguments", "script_path", "argument_text")
_MODIFIABLE = [option for option in JOB_OPTIONS.values() if option.fields or option.parse is None]
_RESETS = {f"{o.name}n": o.fields for o in _MODIFIABLE if f"{o.name}n" not in JOB_OPTIONS and o.name != "-rn"}

BMOD_OPTIONS = (
    *_MODIFIABLE,
    Option("-Z", "COMMAND", "replace the command"),
    *(Option(name, "", "") for name in _RESETS),
)


def parse_changes(context: CommandContext, *, has_esubs: bool) -> Generator[Effect, Any, SpecBuilder]:
    """The settings that bmod's options, or the keywords of `Client.modify`, change."""
    call, config = context.call, context.cluster.config
    if not (context.options or call.keywords):
        raise XceError("No option says what to change")
    builder = SpecBuilder(context.cluster.now, call.environment.get("HOME", ""), has_esubs=has_esubs)
    if not call.from_api:  # the API's bare sizes are always MB
        builder.unit, builder.strict = config.unit_for_limits, config.strict_lsf
    builder.add_keywords({name: value for name, value in call.keywords.items() if name != "name"})
    if "name" in call.keywords:
        builder.settings |= parse_new_name(str(call.keywords["name"]))
    for option in context.options:
        if option.name in _RESETS:
            builder.settings |= {field: _DEFAULTS.get(field) for field in _RESETS[option.name]}
        elif option.name == "-Z":
            builder.settings |= parse_new_command(option.value, strict=builder.strict)
        elif option.name == "-J":
            builder.settings |= parse_new_name(option.value)
        else:
            builder.add_options([option])
    if builder.settings.keys() >= {"requirements", "mem"}:  # now, so that an esub sees the result and may change it
        builder.settings["requirements"] = with_memory(builder.settings["requirements"], builder.settings.pop("mem"))
    builder.ignore_unused_features(config)
    builder.ignore_unused_reservation(context.cluster)
    if not call.from_api:  # the API cannot be asked to read a file
        yield from apply_host_file(builder, config)
        yield from copy_input(builder)
    return builder


def apply_changes(builder: SpecBuilder, spec: JobSpec) -> JobSpec:
    """The modified spec. The controller then checks who may make these changes, and whether after the start."""
    changed = builder.apply(spec)
    if changed.array != spec.array:
        raise XceError("An array's indices cannot be changed")
    if changed.array_limit and not (changed.array or changed.sweep):
        raise XceError("Only an array has a limit on running elements")
    return changed


def parse_new_command(text: str, *, strict: bool) -> Settings:
    if not text.strip():
        raise XceError("-Z: No command is specified")
    command = to_bytes(text)
    check_command_size(command)
    no_script = {field: _DEFAULTS[field] for field in _SCRIPT_FIELDS}
    return no_script | {"command": command, "wait_for_background": strict or ends_in_background(command)}


def parse_new_name(text: str) -> Settings:
    """Only the parts that are written change: `new`, `%5` or `new[1-9]%5`."""
    if re.fullmatch(r"%[0-9]+", text):
        return {"array_limit": values.integer(text[1:], 10**9)}
    parts = zip(("name", "array", "array_limit"), values.job_name(text), strict=True)
    return {field: value for field, value in parts if value is not None}
