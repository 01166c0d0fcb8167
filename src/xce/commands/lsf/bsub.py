"""bsub: submit a job."""

import math
from collections.abc import Generator
from typing import Any

from xce.commands.command import Command, CommandContext
from xce.commands.effects import Attach, Effect, Err, Out, Read, ResumePoint, Steps, Wait
from xce.commands.esub.hooks import find_hooks
from xce.commands.submit.bsub_parser import BsubParser, submitted_message
from xce.commands.submit.option_file import expand_option_file
from xce.commands.submit.options import JOB_OPTIONS
from xce.commands.submit.pack import submit_pack
from xce.commands.submit.pipeline import Submission, admit, prepare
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
    if call.resume:  # it has submitted its job, and must not do so again even if that has been forgotten
        job_id = cluster.submitted_as(call.key or "")
        if not (job_id and (records := cluster.find(JobRef(job_id)))):
            yield Err("bsub: The cluster no longer knows the job, so its result is lost\n")
            return 255
        return (yield from _wait_for_job(context, records[0]))
    SpecBuilder(cluster.now).add_options(context.options)  # report a bad option before reading a script from stdin
    options, argv = yield from expand_option_file(context.options, context.operands, cluster.now)
    hooks = yield from find_hooks(cluster.config, "bsub", call.conf_dir)
    parser = BsubParser(call, cluster, strict_words=cluster.config.strict_lsf, has_esubs=bool(hooks))
    script = yield from (parser.find_script(argv[0], options) if argv else _script_from_stdin(context))
    builder = yield from parser.parse_options(options, script)
    report = Err if "BSUB_STDERR" in call.environment else Out
    if "BSUB_CHK_RESREQ" in call.environment:
        parser.check_requirement(builder)
        yield report("Resource requirement string is valid.\n")
        return 0

    submission = yield from parser.submission(builder, argv, script, call.key)
    if hooks:
        submission, checked = yield from hooks.check_submission(submission, builder)
    try:
        job = yield from _admit_with_retries(context, prepare(submission))
    except XceError as error:
        if hooks:
            yield from hooks.report(checked, error)
        raise
    if "BSUB_QUIET" not in call.environment:
        yield report(submitted_message(builder, job))
    if builder.warnings:
        yield Err(builder.warning_text())
    if hooks:
        yield from hooks.report(checked, job)
    if call.stderr_is_terminal:
        never = cluster.never(job) if job.state in WAITING else None
        if not never and job.state in WAITING and (doomed := cluster.doomed(job)):
            never = f"Job {doomed[0]} will never start: {doomed[1].text}"
        if notes := [*builder.all_notes(), *([never] if never else [])]:
            yield Err("".join(f"Note: {one_line(note).rstrip('.')}.\n" for note in notes))
    if job.spec.program.interactive or builder.settings.get("wait"):
        return (yield from _wait_for_job(context, job))
    return 0


def _admit_with_retries(context: CommandContext, submission: Submission) -> Generator[Effect, Any, Job]:
    """Admit the job. At a limit on pending jobs, LSF's bsub tries LSB_NTRIES times, and by default for ever."""
    cluster, tries = context.cluster, context.call.environment.get("LSB_NTRIES", "")
    tries_left = float(tries) if tries.isdecimal() else math.inf if cluster.config.strict_lsf else 1
    while True:
        try:
            return admit(cluster, submission)
        except PendingLimitReached as error:
            tries_left -= 1
            if tries_left <= 0 or not error.is_temporary:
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


def _wait_for_job(context: CommandContext, job: Job) -> Steps:
    """Wait for the job to end, for -K and -I, and return its exit code."""
    cluster, ref, interactive = context.cluster, JobRef(job.id), job.spec.program.interactive
    reports_start, reports_end = (name not in context.call.environment for name in ("BSUB_QUIET", "BSUB_QUIET2"))
    if context.call.resume is not None:
        yield ResumePoint("interactive", interactive_job=job.id) if interactive else ResumePoint("submitted")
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
