"""bsub: submit a job."""

import re
import shlex
from collections.abc import Generator
from typing import Any

from xce.lsf import values
from xce.lsf.command import Asked, Command
from xce.lsf.effects import Attach, Call, Effect, Err, NotExecutable, Out, Read, Steps, Wait
from xce.lsf.options import JOB_OPTIONS
from xce.lsf.script import Script, has_directives, is_text, needs_converting, read_script
from xce.lsf.submission import Draft
from xce.lsf.words import clip
from xce.model.cluster import Cluster
from xce.model.errors import XceError
from xce.model.job import FINISHED, WAITING, Job, State
from xce.model.selection import JobRef
from xce.model.spec import MAX_SCRIPT_BYTES, JobSpec, Program, Request, digest
from xce.text import one_line, to_bytes, to_label

MAX_COMMAND_BYTES = 2**17 - 1  # the kernel's limit for the one argument of `sh -c`
FIRST_READ = 2**16  # enough for nearly every script, and little of a binary

_JOB_FILES = ("-pack", "-json", "-yaml", "-jsdl", "-jsdl_strict")
_NO_SCRIPT = re.compile(r"[\n;|&<>$`]|^/(?:usr/)?s?bin/")
_SHELL_OPERATORS = frozenset({">", ">>", "2>", "2>&1", "<", "|", "&&", "||"})
_JOB_VARIABLE = re.compile(r"\$\{?LSB?_")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".lsf", ".bsub", ".job")


def _bsub(asked: Asked) -> Steps:
    call, cluster, words = asked.call, asked.cluster, asked.operands
    Draft(cluster.now).take(asked.given)  # a wrong option must not wait for a script to be typed
    script = yield from (_script_from_file(asked) if words else _script_from_stdin(asked))
    draft = Draft(cluster.now, call.environment.get("HOME", ""), notes=list(script.notes) if script else [])
    draft.take([*(script.options if script else ()), *asked.given])
    if for_shell := next(filter(_is_meant_for_a_shell, words[1:]), None):
        note = f"'{clip(for_shell)}' is passed as an argument; for the shell to read it, quote the whole command"
        draft.notes.append(note)

    environment = values.environment(draft.settings.get("env", ["all"]), call.environment)
    spec = job_spec(call, draft, words, script, digest(script.content) if script else None, digest(environment))
    contents = {digest(environment): environment}
    if script and spec.program.script:
        contents[spec.program.script] = script.content
    job = cluster.submit(spec, contents, call.key)

    default = "" if spec.request.queue else "default "
    yield Out(f"Job <{job.id}> is submitted to {default}queue <{job.spec.request.queue}>.\n")
    if call.stderr_is_terminal:
        never = cluster.never(job) if job.state in WAITING else None
        if not never and job.state in WAITING and (doomed := cluster.doomed(job)):
            never = f"Job {doomed[0]} will never start: {doomed[1].text}"
        if notices := [*draft.notices(), *([never] if never else [])]:
            yield Err("".join(f"Note: {one_line(notice).rstrip('.')}.\n" for notice in notices))
    if spec.program.interactive or draft.settings.get("wait"):
        return (yield from _follow(asked, job))
    return 0


def _is_meant_for_a_shell(word: str) -> bool:
    """LSF has a shell read the words again. One with spaces is more likely a script for `sh -c`."""
    return word in _SHELL_OPERATORS or bool(_JOB_VARIABLE.search(word) and " " not in word)


def job_spec(
    call: Call, draft: Draft, words: list[str], script: Script | None, script_digest: bytes | None, environment: bytes
) -> JobSpec:
    """`words` are the command, or the script's name and arguments. `environment` is a digest."""
    command = script.shown() if script and not words else to_bytes(words[0] if len(words) == 1 else shlex.join(words))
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
    )
    return draft.apply(JobSpec(Request(call.user), program, from_host=to_label(call.host)))


def _script_from_stdin(asked: Asked) -> Generator[Effect, Any, Script]:
    for option in _JOB_FILES:
        if asked.has(option):
            raise XceError(f"No command is specified: XCE does not read the file of {option}")
    if asked.call.stdin_is_terminal:
        yield Err("bsub> Type the job's commands, then Ctrl-D.\n")
    data = yield Read(None, MAX_SCRIPT_BYTES + 1)
    if isinstance(data, str):
        raise XceError(f"No command is specified, and no script can be read: {data}")
    return read_script(data)


def _script_from_file(asked: Asked) -> Generator[Effect, Any, Script | None]:
    """The script to spool, if the first word names one that has directives or could not run as a command."""
    path = asked.operands[0]
    if not path or len(path) > values.MAX_PATH or _NO_SCRIPT.search(path):
        return None
    data = yield Read(path, FIRST_READ)
    if isinstance(data, str) or not is_text(data):
        return None
    looks_like_script = data.removeprefix(b"\xef\xbb\xbf").startswith(b"#!") or path.endswith(_SCRIPT_SUFFIXES)
    # A bare name is sought on PATH, so a data file that shares a command's name must not be taken for a script.
    cannot_run = (isinstance(data, NotExecutable) or needs_converting(data)) if "/" in path else looks_like_script
    if not (cannot_run or asked.has("-Zs") or has_directives(data)):
        return None
    if len(data) == FIRST_READ:
        data = yield Read(path, MAX_SCRIPT_BYTES + 1)
        if isinstance(data, str):
            raise XceError(f"{path}: {data}")
    return read_script(bytes(data))


def _follow(asked: Asked, job: Job) -> Steps:
    """Stay until the job ends, and give its exit code."""
    cluster, ref, interactive = asked.cluster, JobRef(job.id), job.spec.program.interactive
    yield Err("<<Waiting for dispatch ...>>\n")
    while set(_states(cluster, job)) <= WAITING:
        yield Wait(frozenset({job.id}))
    started = next((record for record in cluster.find(ref) if record.run), None)
    if started and started.run:
        yield Err(f"<<Starting on {started.run.allocation.buckets[0].host}>>\n")
    if interactive and started:
        yield Attach(started)
    while not set(_states(cluster, job)) <= FINISHED:
        yield Wait(frozenset({job.id}))
    if not interactive:
        yield Err("<<Job is finished>>\n")
    if State.EXIT not in _states(cluster, job):
        return 0
    outcome = next(record.outcome for record in cluster.find(ref) if record.state is State.EXIT)
    if outcome and (outcome.term or outcome.detail):
        yield Err(f"<<{one_line(': '.join(filter(None, (outcome.term, outcome.detail))))}>>\n")
    return (outcome and outcome.exit_code) or 1


def _states(cluster: Cluster, job: Job) -> list[State]:
    return [state for state, count in cluster.counts(job.id).items() if count]


BSUB = Command(
    "bsub",
    "[COMMAND [ARGUMENT...] | SCRIPT [ARGUMENT...] | < SCRIPT]",
    "Submit a job. Options on the command line win over a script's #BSUB lines.",
    _bsub,
    tuple(JOB_OPTIONS.values()),
    refusal="Job not submitted.",
    mixed=False,
)
