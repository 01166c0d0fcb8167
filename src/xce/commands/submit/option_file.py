"""bsub -json and -yaml: options and a command from a file."""

import json
from collections.abc import Generator, Iterator
from typing import Any

from xce.commands.effects import Effect
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.options import JOB_OPTIONS
from xce.commands.submit.script import read_text_file
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model.errors import XceError
from xce.util.text import suggestion

MAX_BYTES = 2**16

_FORMATS = ("-json", "-yaml")
_NOT_IN_FILE = (*_FORMATS, "-jsdl", "-jsdl_strict", "-pack")
_FLAG_VALUES = {"": True, "null": True, "~": True, "true": True, "false": False}
_ALIASES = {
    "allocFlags": "-alloc_flags",
    "appName": "-app",
    "appSpecific": "-a",
    "autoResize": "-ar",
    "computeNodeMem": "-cn_mem",
    "coreLimit": "-C",
    "cpuTimeLimit": "-c",
    "errorAppendFile": "-e",
    "errorOverwriteFile": "-eo",
    "hold": "-H",
    "hostFile": "-hostfile",
    "inputFile": "-i",
    "jobName": "-J",
    "mailUser": "-u",
    "memLimit": "-M",
    "notifyJobDispatch": "-B",
    "notifyJobDone": "-N",
    "notifyJobExit": "-Ne",
    "numTasks": "-n",
    "outputAppendFile": "-o",
    "outputDir": "-outdir",
    "outputOverwriteFile": "-oo",
    "projectName": "-P",
    "queueName": "-q",
    "rerun": "-r",
    "resReq": "-R",
    "runtimeLimit": "-W",
    "specifiedStartTime": "-b",
    "userGroup": "-G",
}
_KEYS = {name[1:]: name for name in JOB_OPTIONS} | _ALIASES


def expand_option_file(
    typed: list[ParsedOption], words: list[str], now: float
) -> Generator[Effect, Any, tuple[list[ParsedOption], list[str]]]:
    """The command line's options and command words, with what its -json or -yaml file adds. The command line wins."""
    files = [option for option in typed if option.name in _FORMATS]
    if not files:
        return typed, words
    kind, path, _ = files[-1]
    if other := next((option.name for option in typed if option.name in _NOT_IN_FILE and option.name != kind), None):
        raise XceError(f"{kind} cannot be used with {other}")
    text = yield from read_text_file(path, MAX_BYTES)
    try:
        options, command = _read_document(_parse_json(text) if kind == "-json" else _parse_yaml(text))
        SpecBuilder(now).add_options(options)  # so that a bad value is reported with the file's name
    except RecursionError:
        raise XceError(f"{clip(path)}: The file is nested too deeply") from None
    except XceError as error:
        raise XceError(f"{clip(path)}: {error}") from None
    typed = [option for option in typed if option.name != kind]
    names = {option.name for option in typed}
    return [*(option for option in options if option.name not in names), *typed], words or command


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise XceError(f"Line {error.lineno}: Not valid JSON: {error.msg}") from None


def _parse_yaml(text: str) -> object:
    import yaml  # here, since few jobs need it and it slows the daemon's start

    try:
        # BaseLoader leaves every scalar as text. Other loaders read 1:30 as 90, and no as False.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = f"Line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise XceError(f"{line}Not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise XceError(f"Not valid YAML: {str(error).splitlines()[0]}") from None


def _read_document(document: object) -> tuple[list[ParsedOption], list[str]]:
    if not isinstance(document, dict):
        raise XceError("Expected categories of options, such as io and limit, and a command")
    options: list[ParsedOption] = []
    command: list[str] = []
    size = 0
    for key, value in _entries(document):
        if (size := size + len(key) + len(value)) > 2 * MAX_BYTES:  # YAML's references can repeat text
            raise XceError(f"The options may have {2 * MAX_BYTES:,} characters in all")
        if key == "command":
            if "\0" in value:
                raise XceError("A command cannot hold a NUL character")
            command += [value] if value or command else []
        elif option := _read_option(key, value):
            options.append(option)
    return options, command


def _entries(document: dict[str, object]) -> Iterator[tuple[str, str]]:
    """Each key and its value as text, in whichever category it stands. A list repeats its key."""
    for name, content in document.items():
        if content in (None, "") and name not in _KEYS:  # an empty category
            continue
        for key, values in content.items() if isinstance(content, dict) else [(name, content)]:
            for value in values if isinstance(values, list) and values else [values]:
                if isinstance(value, dict | list):
                    raise XceError(f"{clip(key)}: Expected text or a number")
                text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
                if any("\ud800" <= char < "\udc80" or "\udcff" < char <= "\udfff" for char in text):
                    raise XceError(f"{clip(key)!a}: The value has an escape that is no character")
                yield key, text


def _read_option(key: str, value: str) -> ParsedOption | None:
    """The option that a key and its value stand for, or None for a flag that is switched off."""
    name = _KEYS.get(key)
    if name is None:
        advice = suggestion(key, _KEYS) or "; write the option's name without its hyphen, such as W for -W"
        raise XceError(f"{clip(key)!a} is not a known option or alias{advice}")
    if name in _NOT_IN_FILE:
        raise XceError(f"{name} cannot be used in this file")
    if JOB_OPTIONS[name].value:
        return ParsedOption(name, value)
    if value.lower() not in _FLAG_VALUES:
        raise XceError(f"{key} takes no value; write null")
    return ParsedOption(name) if _FLAG_VALUES[value.lower()] else None
