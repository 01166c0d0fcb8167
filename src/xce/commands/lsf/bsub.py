"""bsub: submit a job."""

import math
from collections.abc import Callable, Generator
from typing import Any

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Attach, Effect, Err, Out, Read, Steps, Wait
from xce.commands.submit.job_builder import JobBuilder, submitted_message
from xce.commands.submit.option_file import expand_option_file
from xce.commands.submit.options import JOB_OPTIONS
from xce.commands.submit.pack import submit_pack
from xce.commands.submit.script import Script, read_script
from xce.commands.submit.spec_builder import SpecBuilder
from xce.model.errors import PendingLimitReached, XceError
from xce.model.job import FINISHED, WAITING, Job, State
from xce.model.selection import JobRef
from xce.model.spec import MAX_SCRIPT_BYTES
from xce.protocol.cluster import Cluster
from xce.util.text import one_line

TERMINATED_WHILE_PENDING = 126  # the exit code of bsub -K
RETRY_INTERVAL = 60  # seconds; the default of SUB_TRY_INTERVAL

_JOB_FILES = ("-jsdl", "-jsdl_strict")


def _bsub(context: CommandContext) -> Steps:
    if context.has("-pack"):
        return (yield from submit_pack(context))
    call, cluster = context.call, context.cluster
    SpecBuilder(cluster.now).take(context.options)  # a wrong option must not wait for a script to be typed
    given, words = yield from expand_option_file(context.options, context.operands, cluster.now)
    builder = JobBuilder(call, cluster, strict_words=cluster.config.strict_lsf)
    script = yield from (builder.script_named(words[0], given) if words else _script_from_stdin(context))
    draft = yield from builder.draft(given, script)
    report = Err if "BSUB_STDERR" in call.environment else Out
    if "BSUB_CHK_RESREQ" in call.environment:
        builder.check_requirement(draft)
        yield report("Resource requirement string is valid.\n")
        return 0

    job = yield from _retrying(context, lambda: builder.submit(draft, words, script, call.key))
    if "BSUB_QUIET" not in call.environment:
        yield report(submitted_message(draft, job))
    if draft.warnings:
        yield Err(draft.warning_text())
    if call.stderr_is_terminal:
        never = cluster.never(job) if job.state in WAITING else None
        if not never and job.state in WAITING and (doomed := cluster.doomed(job)):
            never = f"Job {doomed[0]} will never start: {doomed[1].text}"
        if notices := [*draft.notices(), *([never] if never else [])]:
            yield Err("".join(f"Note: {one_line(notice).rstrip('.')}.\n" for notice in notices))
    if job.spec.program.interactive or draft.settings.get("wait"):
        return (yield from _follow(context, job))
    return 0


def _retrying(
    context: CommandContext, submit: Callable[[], Generator[Effect, Any, Job]]
) -> Generator[Effect, Any, Job]:
    """At a limit on pending jobs, LSF's bsub tries LSB_NTRIES times, and by default for ever."""
    cluster, tries = context.cluster, context.call.environment.get("LSB_NTRIES", "")
    left = float(tries) if tries.isdecimal() else math.inf if cluster.config.strict_lsf else 1
    while True:
        try:
            return (yield from submit())
        except PendingLimitReached as error:
            left -= 1
            if left <= 0 or not error.is_temporary:
                raise
        yield Err(f"Pending job threshold reached. Retrying in {RETRY_INTERVAL} seconds...\n")
        until = cluster.now + RETRY_INTERVAL
        while cluster.now < until:
            yield Wait(frozenset(), until)


def _script_from_stdin(context: CommandContext) -> Generator[Effect, Any, Script]:
    for option in _JOB_FILES:
        if context.has(option):
            raise XceError(f"No command is specified: XCE does not read the file of {option}")
    if context.call.stdin_is_terminal:
        yield Err("bsub> Type the job's commands, then Ctrl-D.\n")
    data = yield Read(None, MAX_SCRIPT_BYTES + 1)
    if isinstance(data, str):
        raise XceError(f"No command is specified, and no script can be read: {data}")
    return read_script(data, strict=context.cluster.config.strict_lsf)


def _follow(context: CommandContext, job: Job) -> Steps:
    """Stay until the job ends, and give its exit code."""
    cluster, ref, interactive = context.cluster, JobRef(job.id), job.spec.program.interactive
    reports_start, reports_end = (name not in context.call.environment for name in ("BSUB_QUIET", "BSUB_QUIET2"))
    if reports_start:
        yield Err("<<Waiting for dispatch ...>>\n")
    while set(_states(cluster, job)) <= WAITING:
        yield Wait(frozenset({job.id}))
    started = next((record for record in cluster.find(ref) if record.run), None)
    if started and started.run and reports_start:
        yield Err(f"<<Starting on {started.run.allocation.buckets[0].host}>>\n")
    if interactive and started:
        yield Attach(started)
    while not set(_states(cluster, job)) <= FINISHED:
        yield Wait(frozenset({job.id}))
    failed = None
    if State.EXIT in _states(cluster, job):
        failed = next(record for record in cluster.find(ref) if record.state is State.EXIT)
    was_pending = not interactive and failed is not None and failed.run is None
    if not interactive and reports_end:
        yield Err("<<Terminated while pending>>\n" if was_pending else "<<Job is finished>>\n")
    if failed is None:
        return 0
    outcome = failed.outcome
    if outcome and (outcome.term or outcome.detail) and reports_end:
        yield Err(f"<<{one_line(': '.join(filter(None, (outcome.term, outcome.detail))))}>>\n")
    return TERMINATED_WHILE_PENDING if was_pending else (outcome and outcome.exit_code) or 1


def _states(cluster: Cluster, job: Job) -> list[State]:
    return [state for state, count in cluster.counts(job.id).items() if count]


BSUB = Command(
    "bsub",
    "[COMMAND [ARGUMENT...] | SCRIPT [ARGUMENT...] | < SCRIPT]",
    "Submit a job. Options on the command line win over a script's #BSUB lines.",
    _bsub,
    tuple(JOB_OPTIONS.values()),
    error_suffix="Job not submitted.",
    mixed=False,
)
