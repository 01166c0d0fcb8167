"""Parses bsub's options, command, script and environment variables into a Submission."""

import re
import shlex
from collections.abc import Generator
from typing import Any

from msgspec.structs import replace

from xce.commands import values
from xce.commands.effects import Call, Effect, NotExecutable, Read, ReadFiles
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.command_words import ends_in_background, join_arguments, quote_program
from xce.commands.submit.host_file import apply_host_file
from xce.commands.submit.input_copy import copy_input
from xce.commands.submit.pipeline import Submission, build_spec
from xce.commands.submit.script import Script, has_directives, is_text, needs_converting, read_script
from xce.commands.submit.spec_builder import SpecBuilder
from xce.commands.submit.user_limits import read_user_limits
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.job_groups import default_group
from xce.model.spec import DEFAULT_PROJECT, MAX_SCRIPT_BYTES, digest
from xce.protocol.cluster import Cluster
from xce.resreq import ResreqError, effective
from xce.util.text import to_bytes

MAX_PACK_SCRIPT_BYTES = 256 * 2**20
MAX_PACK_INPUT_BYTES = 256 * 2**20
FIRST_READ = 2**16  # enough for nearly every script, and little of a binary

_CACHED_ENVIRONMENTS = 64
_NO_SCRIPT = re.compile(r"[\n;|&<>$`]|^/(?:usr/)?s?bin/")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".lsf", ".bsub", ".job")
_DEFAULT_VARIABLES = {
    "LSB_DEFAULTQUEUE": "-q",
    "LSB_DEFAULTPROJECT": "-P",
    "LSB_DEFAULT_JOBGROUP": "-g",
    "LSB_DEFAULT_USERGROUP": "-G",
    "LSB_DEFAULT_RESREQ": "-R",
    "LSB_JOB_CWD": "-cwd",
}


class BsubParser:
    """The parser for one run of bsub. It caches scripts and environments, which the jobs of a pack share."""

    def __init__(self, call: Call, cluster: Cluster, *, strict_words: bool, has_esubs: bool) -> None:
        self._call = call
        self._cluster = cluster
        self._strict_words = strict_words
        self._has_esubs = has_esubs
        self._scripts: dict[tuple[str, bool], Script | None] = {}
        self._script_bytes = 0
        self._read_ahead: dict[str, bytes | str] = {}
        self._input_bytes = 0
        self._environments: dict[tuple[str, ...], tuple[bytes, bytes]] = {}
        self._user_limits: tuple[tuple[str, int], ...] = ()

    def read_ahead(self, paths: list[str]) -> Generator[Effect, Any, None]:
        """Read the start of the files that `find_script` will be asked about, which saves a round trip for each."""
        new = tuple(
            path for path in dict.fromkeys(paths) if (path, False) not in self._scripts and _may_be_script(path)
        )
        self._read_ahead = dict(zip(new, (yield ReadFiles(new, FIRST_READ)), strict=True)) if new else {}

    def find_script(self, path: str, options: list[ParsedOption]) -> Generator[Effect, Any, Script | None]:
        """The script to spool, if `path` names one that has directives or could not run as a command."""
        spool = any(option.name == "-Zs" for option in options)
        if (path, spool) not in self._scripts:
            if self._script_bytes > MAX_PACK_SCRIPT_BYTES:
                raise XceError(f"The scripts of a pack may have {MAX_PACK_SCRIPT_BYTES // 2**20} MB in all")
            start = self._read_ahead.get(path)
            script = yield from _read_script_file(path, start, spool, self._cluster.config.strict_lsf)
            self._scripts[path, spool] = script
            self._script_bytes += len(script.content) if script else 0
        return self._scripts[path, spool]

    def parse_options(self, options: list[ParsedOption], script: Script | None) -> Generator[Effect, Any, SpecBuilder]:
        """A job's settings. The command line wins over the script, and the script over the LSB_DEFAULT* variables."""
        config, home = self._cluster.config, self._call.environment.get("HOME", "")
        builder = SpecBuilder(self._cluster.now, home, unit=config.unit_for_limits, strict=config.strict_lsf)
        builder.has_esubs = self._has_esubs
        if script:
            builder.notes += script.notes
        builder.add_options([*(script.options if script else ()), *options])
        yield from apply_host_file(builder, config)
        self._input_bytes += yield from copy_input(builder)
        if self._input_bytes > MAX_PACK_INPUT_BYTES and builder.settings.get("input_copy"):
            raise XceError(f"The -is files of a pack may have {MAX_PACK_INPUT_BYTES // 2**20} MB in all")
        if builder.settings.pop("pass_limits", False):
            self._user_limits = self._user_limits or (yield from read_user_limits())
            builder.settings["user_limits"] = self._user_limits
        self._add_default_variables(builder)
        builder.ignore_unused_features(config)
        builder.ignore_unused_reservation(self._cluster)
        return builder

    def _add_default_variables(self, builder: SpecBuilder) -> None:
        for variable, option in _DEFAULT_VARIABLES.items():
            value = self._call.environment.get(variable, "").strip()
            if not value or builder.has(option) or (option == "-R" and builder.has("-hostfile")):
                continue
            if option == "-g":
                project = builder.settings.get("project", DEFAULT_PROJECT)
                value = default_group(value, self._call.user, project)
            try:
                builder.add_options([ParsedOption(option, value)])
            except XceError as error:
                raise XceError(f"{variable}: {error}") from None

    def check_requirement(self, builder: SpecBuilder) -> None:
        """Check -R and -gpu, for BSUB_CHK_RESREQ. The queue is not checked, because wr names a nonexistent one."""
        known = self._cluster.config.known_resources()
        try:
            effective(builder.settings.get("requirements", ()), builder.settings.get("gpu"), known=known)
        except ResreqError as error:
            raise XceError(str(error)) from None

    def submission(
        self, builder: SpecBuilder, argv: list[str], script: Script | None, key: str | None
    ) -> Generator[Effect, Any, Submission]:
        """The job that runs `argv`: a command, or the name and arguments of `script`."""
        if script and argv and not script.summary():
            raise XceError(f"{clip(argv[0])}: No command is specified in the script file")
        name, environment = self._environment(tuple(builder.settings.get("env", ["all"])))
        contents = {name: environment}
        if script:
            contents[script.digest] = script.content
        arguments = join_arguments(argv[1:], strict=self._strict_words)
        text = None
        if len(argv) > 1:
            text = f"{shlex.quote(argv[0]) if script else (yield from self._program_text(argv[0]))} {arguments}"
        spec = build_spec(self._call, builder, argv, script, name, text)
        if script and argv:
            in_place = not (script.is_converted or builder.settings.get("spool"))
            needs_shell = arguments != shlex.join(argv[1:])
            program = replace(
                spec.program,
                script_path=to_bytes(argv[0]) if in_place else None,
                argument_text=to_bytes(arguments) if needs_shell else None,
                wait_for_background=needs_shell and (builder.strict or ends_in_background(to_bytes(arguments))),
            )
            spec = replace(spec, program=program)
        return Submission(spec, contents, key)

    def _environment(self, items: tuple[str, ...]) -> tuple[bytes, bytes]:
        if items not in self._environments:
            if len(self._environments) == _CACHED_ENVIRONMENTS:
                self._environments.clear()
            content = values.environment(items, self._call.environment)
            self._environments[items] = digest(content), content
        return self._environments[items]

    def _program_text(self, word: str) -> Generator[Effect, Any, str]:
        """Quote the first of several words. One with spaces stays shell text, unless it names a file."""
        if self._strict_words:
            return word
        if " " not in word:
            return quote_program(word)
        folders = [] if "/" in word else self._call.environment.get("PATH", "").split(":")
        for path in [f"{folder or '.'}/{word}" for folder in folders] or [word]:
            if len(path) <= values.MAX_PATH and isinstance((yield Read(path, 1)), bytes):
                return shlex.quote(word)
        return word


def submitted_message(builder: SpecBuilder, job: Job) -> str:
    default = "" if builder.settings.get("queue") else "default "
    return f"Job <{job.id}> is submitted to {default}queue <{job.spec.request.queue}>.\n"


def _may_be_script(path: str) -> bool:
    return 0 < len(path) <= values.MAX_PATH and not _NO_SCRIPT.search(path)


def _read_script_file(
    path: str, start: bytes | str | None, spool: bool, strict: bool
) -> Generator[Effect, Any, Script | None]:
    """`start` is the answer to the file's first read, if that has been made."""
    if not _may_be_script(path):
        return None
    data = (yield Read(path, FIRST_READ)) if start is None else start
    if isinstance(data, str) or not is_text(data):
        return None
    looks_like_script = data.removeprefix(b"\xef\xbb\xbf").startswith(b"#!") or path.endswith(_SCRIPT_SUFFIXES)
    # A bare name is looked up on PATH, so a data file with a command's name must not count as a script.
    cannot_run = (isinstance(data, NotExecutable) or needs_converting(data)) if "/" in path else looks_like_script
    is_empty = "/" in path and not data.strip()  # it is read as a script, and so rejected
    if not (cannot_run or spool or is_empty or has_directives(data)):
        return None
    if len(data) == FIRST_READ:
        data = yield Read(path, MAX_SCRIPT_BYTES + 1)
        if isinstance(data, str):
            raise XceError(f"{path}: {data}")
    return read_script(bytes(data), strict=strict)
