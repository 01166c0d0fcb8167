"""Applies an esub's changes to the command and the environment of a new job, and says what a sweep may be given."""

import shlex

from msgspec.structs import replace

from xce.commands.esub.parameters import Changes
from xce.commands.submit.modification import parse_new_command
from xce.commands.submit.options import Settings
from xce.commands.submit.pipeline import Submission
from xce.commands.submit.script import Script
from xce.model.errors import XceError
from xce.model.spec import digest
from xce.util.text import to_bytes

# The settings that mean something for a sweep's items.
SWEEP_SETTINGS = frozenset({
    "queue", "project", "group", "priority", "hosts", "requirements", "run_limit", "mem_limit", "name", "description",
    "job_group", "dependency", "hold", "begin", "deadline", "application", "advance_reservation", "command",
    "arguments",
})  # fmt: skip


def changed_command(submission: Submission, text: str, *, strict: bool) -> Settings:
    """The settings for a new LSB_SUB_COMMAND_LINE, which is most often the old one behind a wrapper."""
    spec, program, command = submission.spec, submission.spec.program, to_bytes(text)
    if spec.sweep:
        if spec.sweep.programs:
            raise XceError("The command of a sweep over the hosts' programs cannot be changed")
        try:
            words = tuple(map(to_bytes, shlex.split(text)))
        except ValueError as error:
            raise XceError(str(error)) from None
        return {"command": parse_new_command(text, strict=strict)["command"], "arguments": words}
    if program.script and b"/" not in (program.script_path or b""):
        # No wrapper could run what the esub was shown: a summary of the script, or a name that is not on PATH.
        command = command.replace(program.command, _as_command(submission), 1)
    return parse_new_command(command.decode(errors="surrogateescape"), strict=strict)


def _as_command(submission: Submission) -> bytes:
    """Shell text that runs a job's script, by giving it to its interpreter with -c."""
    program = submission.spec.program
    assert program.script
    content = submission.contents[program.script]
    first_line = content.partition(b"\n")[0]
    interpreter = first_line[2:].split() if first_line.startswith(b"#!") else [b"bash"]
    is_from_stdin = program.command == Script(content, [], []).summary()
    words = [*interpreter, b"-c", content, *(() if is_from_stdin else (program.script_path or b"script",))]
    text = to_bytes(shlex.join(word.decode(errors="surrogateescape") for word in (*words, *program.arguments)))
    return text.replace(b"\0", b"")


def with_variables(submission: Submission, variables: Changes) -> Submission:
    """The submission with variables of its job's environment set or, for None, removed."""
    spec, contents = submission.spec, dict(submission.contents)
    entries = contents.pop(spec.program.environment or b"", b"").split(b"\0")
    environment = dict(entry.partition(b"=")[::2] for entry in entries if entry)
    for name, value in variables.items():
        if value is None:
            environment.pop(name.encode(), None)
        else:
            environment[name.encode()] = to_bytes(value)
    content = b"\0".join(map(b"=".join, sorted(environment.items())))
    spec = replace(spec, program=replace(spec.program, environment=digest(content)))
    return replace(submission, spec=spec, contents=contents | {digest(content): content})
