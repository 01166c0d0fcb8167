"""Builds a JobSpec from bsub's options, command words, script and environment variables."""

import re
import shlex
from collections.abc import Generator
from typing import Any

from msgspec.structs import replace

from xce.commands import values
from xce.commands.effects import Call, Effect, NotExecutable, Read
from xce.commands.parsing import ParsedOption, clip
from xce.commands.submit.command_words import ends_in_background, join_arguments, quote_program
from xce.commands.submit.host_file import apply_host_file
from xce.commands.submit.input_copy import copy_input
from xce.commands.submit.script import Script, has_directives, is_text, needs_converting, read_script
from xce.commands.submit.spec_builder import SpecBuilder
from xce.commands.submit.user_limits import read_user_limits
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.spec import DEFAULT_PROJECT, MAX_SCRIPT_BYTES, JobSpec, Program, Request, digest
from xce.protocol.cluster import Cluster
from xce.resreq import ResreqError, effective
from xce.util.text import to_bytes, to_label

MAX_COMMAND_BYTES = 2**17 - 1  # the kernel's limit for the one argument of `sh -c`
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


class JobBuilder:
    """Submits the jobs of one run of bsub. The jobs of a pack share its scripts and environments."""

    def __init__(self, call: Call, cluster: Cluster, *, strict_words: bool) -> None:
        self._call = call
        self._cluster = cluster
        self._strict_words = strict_words
        self._scripts: dict[tuple[str, bool], Script | None] = {}
        self._script_bytes = 0
        self._input_bytes = 0
        self._environments: dict[tuple[str, ...], tuple[bytes, bytes]] = {}
        self._user_limits: tuple[tuple[str, int], ...] = ()

    def script_named(self, path: str, given: list[ParsedOption]) -> Generator[Effect, Any, Script | None]:
        """The script to spool, if `path` names one that has directives or could not run as a command."""
        spool = any(option.name == "-Zs" for option in given)
        if (path, spool) not in self._scripts:
            if self._script_bytes > MAX_PACK_SCRIPT_BYTES:
                raise XceError(f"The scripts of a pack may have {MAX_PACK_SCRIPT_BYTES // 2**20} MB in all")
            script = yield from _read_script_file(path, spool, self._cluster.config.strict_lsf)
            self._scripts[path, spool] = script
            self._script_bytes += len(script.content) if script else 0
        return self._scripts[path, spool]

    def draft(self, given: list[ParsedOption], script: Script | None) -> Generator[Effect, Any, SpecBuilder]:
        """The command line's options, then the script's, then the defaults from the environment."""
        config, home = self._cluster.config, self._call.environment.get("HOME", "")
        draft = SpecBuilder(self._cluster.now, home, unit=config.unit_for_limits, strict=config.strict_lsf)
        if script:
            draft.notes += script.notes
        draft.take([*(script.options if script else ()), *given])
        yield from apply_host_file(draft, config)
        self._input_bytes += yield from copy_input(draft)
        if self._input_bytes > MAX_PACK_INPUT_BYTES and draft.settings.get("input_copy"):
            raise XceError(f"The -is files of a pack may have {MAX_PACK_INPUT_BYTES // 2**20} MB in all")
        if draft.settings.pop("pass_limits", False):
            self._user_limits = self._user_limits or (yield from read_user_limits())
            draft.settings["user_limits"] = self._user_limits
        self._take_default_variables(draft)
        return draft

    def _take_default_variables(self, draft: SpecBuilder) -> None:
        for variable, option in _DEFAULT_VARIABLES.items():
            value = self._call.environment.get(variable, "").strip()
            if not value or draft.has(option) or (option == "-R" and draft.has("-hostfile")):
                continue
            if option == "-g":
                project = draft.settings.get("project", DEFAULT_PROJECT)
                value = value.replace("%u", self._call.user).replace("%p", project)
            try:
                draft.take([ParsedOption(option, value)])
            except XceError as error:
                raise XceError(f"{variable}: {error}") from None

    def check_requirement(self, draft: SpecBuilder) -> None:
        """For BSUB_CHK_RESREQ, which submits nothing. The queue is not checked: wr names one that does not exist."""
        known = self._cluster.config.known_resources()
        try:
            effective(draft.settings.get("requirements", ()), draft.settings.get("gpu"), known=known)
        except ResreqError as error:
            raise XceError(str(error)) from None

    def submit(
        self, draft: SpecBuilder, words: list[str], script: Script | None, key: str | None
    ) -> Generator[Effect, Any, Job]:
        """`words` are the command, or the script's name and arguments."""
        if script and words and not script.shown():
            raise XceError(f"{clip(words[0])}: No command is specified in the script file")
        name, environment = self._environment(tuple(draft.settings.get("env", ["all"])))
        contents = {name: environment}
        if script:
            contents[script.digest] = script.content
        arguments = join_arguments(words[1:], strict=self._strict_words)
        text = None
        if len(words) > 1:
            text = f"{shlex.quote(words[0]) if script else (yield from self._program_text(words[0]))} {arguments}"
        spec = job_spec(self._call, draft, words, script, script.digest if script else None, name, text)
        if script and words:
            in_place = not (script.is_converted or draft.settings.get("spool"))
            needs_shell = arguments != shlex.join(words[1:])
            program = replace(
                spec.program,
                script_path=to_bytes(words[0]) if in_place else None,
                argument_text=to_bytes(arguments) if needs_shell else None,
                wait_for_background=needs_shell and (draft.strict or ends_in_background(to_bytes(arguments))),
            )
            spec = replace(spec, program=program)
        return self._cluster.submit(spec, contents, key)

    def _environment(self, items: tuple[str, ...]) -> tuple[bytes, bytes]:
        if items not in self._environments:
            if len(self._environments) == _CACHED_ENVIRONMENTS:
                self._environments.clear()
            content = values.environment(items, self._call.environment)
            self._environments[items] = digest(content), content
        return self._environments[items]

    def _program_text(self, word: str) -> Generator[Effect, Any, str]:
        """The first of several words. One with spaces is shell text, unless it names a file that could be run."""
        if self._strict_words:
            return word
        if " " not in word:
            return quote_program(word)
        folders = [] if "/" in word else self._call.environment.get("PATH", "").split(":")
        for path in [f"{folder or '.'}/{word}" for folder in folders] or [word]:
            if len(path) <= values.MAX_PATH and isinstance((yield Read(path, 1)), bytes):
                return shlex.quote(word)
        return word


def job_spec(
    call: Call,
    draft: SpecBuilder,
    words: list[str],
    script: Script | None,
    script_digest: bytes | None,
    environment: bytes,
    text: str | None = None,
) -> JobSpec:
    """`words` are the command, or the script's name and arguments. `environment` is a digest.

    One word is shell text. Several are passed on literally, unless `text` gives the shell text for them.
    """
    if text is None:
        text = words[0] if len(words) == 1 else shlex.join(words)
    command = script.shown() if script and not words else to_bytes(text)
    if not command.strip():
        raise XceError("No command is specified")
    if len(command) > MAX_COMMAND_BYTES:
        raise XceError(f"A command may have {MAX_COMMAND_BYTES:,} bytes; put a longer one in a script")
    program = Program(
        command,
        submit_dir=to_bytes(call.cwd),
        environment=environment,
        script=script_digest,
        arguments=tuple(map(to_bytes, words[1:])) if script else (),
        umask=call.umask,
        # LSF runs a script as a child of the shell that waits, so it does not wait for a script's background commands.
        wait_for_background=not script and (draft.strict or ends_in_background(command)),
    )
    return draft.apply(JobSpec(Request(call.user), program, from_host=to_label(call.host)))


def submitted_message(draft: SpecBuilder, job: Job) -> str:
    default = "" if draft.settings.get("queue") else "default "
    return f"Job <{job.id}> is submitted to {default}queue <{job.spec.request.queue}>.\n"


def _read_script_file(path: str, spool: bool, strict: bool) -> Generator[Effect, Any, Script | None]:
    if not path or len(path) > values.MAX_PATH or _NO_SCRIPT.search(path):
        return None
    data = yield Read(path, FIRST_READ)
    if isinstance(data, str) or not is_text(data):
        return None
    looks_like_script = data.removeprefix(b"\xef\xbb\xbf").startswith(b"#!") or path.endswith(_SCRIPT_SUFFIXES)
    # A bare name is sought on PATH, so a data file that shares a command's name must not be taken for a script.
    cannot_run = (isinstance(data, NotExecutable) or needs_converting(data)) if "/" in path else looks_like_script
    is_empty = "/" in path and not data.strip()  # it is read as a script, and so refused
    if not (cannot_run or spool or is_empty or has_directives(data)):
        return None
    if len(data) == FIRST_READ:
        data = yield Read(path, MAX_SCRIPT_BYTES + 1)
        if isinstance(data, str):
            raise XceError(f"{path}: {data}")
    return read_script(bytes(data), strict=strict)
