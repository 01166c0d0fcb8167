"""Handlers for the requests about sweeps. `xce.api.sweeps` is their client."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from msgspec import msgpack
from msgspec.structs import replace

from xce.commands.effects import Err
from xce.commands.esub.hooks import find_hooks
from xce.commands.submit.pipeline import Submission, admit, prepare
from xce.commands.submit.spec_builder import SpecBuilder
from xce.core import Controller
from xce.core.queries import Pick, command_name
from xce.journal import JournalError
from xce.model.errors import NoSuchJob, NotPermitted, WrongState, XceError
from xce.model.items import MAX_BLOCK_BYTES, items_in, select_items
from xce.model.job import FINISHED, WAITING, Job
from xce.model.reasons import Code
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, digest
from xce.model.sweep import NO_COMMAND, Failure, block_key, failures_key, output_key, released_key
from xce.protocol import requests
from xce.protocol.sweeps import SweepStatus, SweepUpdate
from xce.server.pacing import TimeSlice
from xce.server.rpc.context import Context
from xce.util.text import counted

_UPDATE_BYTES = 2**20  # a reply stops at the batch that passes this
_UPDATE_BATCHES = 2000
_MAX_WAIT = 5  # seconds
_PICKS_SHOWN = 20
_MAX_NUMBER = 2**62

Admit = Callable[[Controller, Submission], int]  # records a submission, and returns the job's id


async def store(context: Context, request: requests.StoreSweepItems) -> None:
    _store(context, request.chunks)
    await context.commit()


def _store(context: Context, blocks: list[bytes]) -> None:
    if any(len(block) > MAX_BLOCK_BYTES for block in blocks):
        raise XceError("A block of items is too large")
    context.service.engine.current().store_contents({block_key(context.user, digest(block)): block for block in blocks})


async def submit(context: Context, request: requests.SubmitSweep) -> int:
    sweep, controller = request.sweep, context.service.engine.current()
    blocks = {block_key(context.user, digest(block)): block for block in sweep.chunks}
    spec = sweep.spec(context.user, context.caller.host, is_on_one_machine=context.service.is_one_machine)
    for piece in sweep.pieces:
        if piece.block and (key := block_key(context.user, piece.block)) not in blocks:
            try:
                controller.content(key)
            except JournalError:
                raise XceError("Part of the list of items has not arrived") from None
    contents = {**blocks, digest(sweep.environment): sweep.environment}
    return await _submit(context, Submission(spec, contents, _key(context, request.key)))


def _admit(controller: Controller, submission: Submission) -> int:
    return admit(controller, submission).id


async def _submit(context: Context, submission: Submission, admit: Admit = _admit) -> int:
    """Pass a sweep through the site's esubs, admit it, and return its id."""
    engine = context.service.engine
    hooks = await context.run_hooks(find_hooks(engine.controller.config, "bsub", context.caller.conf_dir))
    if hooks:
        builder = SpecBuilder(engine.current().now)
        submission, checked = await context.run_hooks(hooks.check_submission(submission, builder))
        await context.perform(Err(builder.warning_text()))
    try:
        job_id = admit(engine.current(), prepare(submission))
        await context.commit()
    except XceError as error:
        if hooks:
            await context.run_hooks(hooks.report(checked, error))
        raise
    if hooks and (job := engine.controller.any_record(JobRef(job_id))):
        await context.run_hooks(hooks.report(checked, job))
    return job_id


def _key(context: Context, key: str) -> str | None:
    return f"{context.user}:{key[:64]}" if key else None


def _find_sweep(context: Context, request: requests.SweepRequest) -> Job:
    """The sweep that a request names, if the caller may access it."""
    job_id, controller = request.job, context.service.engine.current()
    job = next(iter(controller.find(JobRef(job_id))), None) if 0 < job_id < _MAX_NUMBER else None
    if job is None:
        raise NoSuchJob(f"Job <{job_id}> is not found")
    if job.progress is None:
        raise WrongState(f"Job <{job_id}> is not a sweep")
    if context.user != job.spec.request.user and context.user not in controller.config.admins:
        raise NotPermitted()
    return job


async def follow(context: Context, request: requests.FollowSweep) -> SweepUpdate:
    engine, cursor = context.service.engine, max(0, request.cursor)
    with engine.watching([_find_sweep(context, request).id]) as changed, suppress(TimeoutError):
        async with asyncio.timeout(min(request.wait, _MAX_WAIT)):
            while (
                (job := _find_sweep(context, request)).state not in FINISHED
                and job.progress
                and job.progress.batches <= cursor
            ):
                await changed.wait()
                changed.clear()
    job = _find_sweep(context, request)
    progress, status = job.progress, _status(engine.controller, job)
    first_open = _first_open_item(engine.controller, job)
    assert progress
    if await engine.committed():  # the commit failed, which undid what was just read
        return await follow(context, request)
    update, size, with_output = SweepUpdate(status, cursor), 0, request.output
    while update.cursor < min(progress.batches, cursor + _UPDATE_BATCHES) and size < _UPDATE_BYTES:
        failures, output = engine.controller.content(failures_key(job.id, update.cursor)), b""
        update.failures += [
            _with_item(engine.controller, job, each) for each in msgpack.decode(failures, type=list[Failure])
        ]
        try:
            output = engine.controller.content(output_key(job.id, update.cursor)) if with_output else b""
        except JournalError:
            engine.controller.content(released_key(job.id))  # raises if the output is missing for any other reason
            update.was_released = True
        update.output += [output] * bool(output)
        update.cursor, size = update.cursor + 1, size + len(failures) + len(output)
    if update.cursor >= progress.batches:
        update.settled_below, update.is_last = first_open, status.state in FINISHED
    return update


def _with_item(controller: Controller, job: Job, failure: Failure) -> Failure:
    """Fill in the item's text, which no host has reported if the item was lost."""
    if failure.item:
        return failure
    assert job.spec.sweep
    offset = failure.number - 1
    for piece in job.spec.sweep.pieces:
        if offset < piece.count:
            block = piece.block and controller.content(block_key(job.spec.request.user, piece.block))
            return replace(failure, item=next(iter(items_in(piece, block, offset, 1))))
        offset -= piece.count
    return failure


def _first_open_item(controller: Controller, job: Job) -> int:
    """The lowest item number that a later batch may still report."""
    assert job.spec.sweep
    activity = controller.sweep_activity(job.id)
    return activity.first_open_item if activity else job.spec.sweep.count + 1


def _status(controller: Controller, job: Job) -> SweepStatus:
    assert job.progress
    assert job.spec.sweep
    progress, activity = job.progress, controller.sweep_activity(job.id)
    chunks = activity.chunks if activity else []
    until = job.outcome.ended if job.outcome else controller.now
    status = SweepStatus(
        job.id,
        job.state,
        job.spec.sweep.count,
        progress.done,
        progress.failed,
        activity.items_run if activity else 0,
        len(chunks),
        len({chunk.run.allocation.buckets[0].host for chunk in chunks if chunk.run}),
        0 if progress.began is None else max(0.0, until - progress.began),
    )
    if job.outcome:
        status.exit_code = job.outcome.exit_code
        if job.outcome.term or progress.waiting:
            status.why = job.outcome.detail or "It was killed."
    elif job.state in WAITING:
        reason = controller.reasons(job)[0]
        status.why = "" if reason.code is Code.NEW else reason.text
        if reason.code is Code.NO_ELIGIBLE_HOST or controller.never(job):
            picks = controller.sweep_picks(job)
            status.picks = _describe_picks(controller, picks)
            if not job.spec.sweep.programs and (lacking := sum([pick.rejection == NO_COMMAND for pick in picks])):
                where = "any host" if lacking == len(picks) else f"{counted(lacking, 'host')}, and no other is eligible"
                status.why = f"the command {command_name(job.spec)} was not found on {where}"
    return status


def _describe_picks(controller: Controller, picks: list[Pick]) -> list[str]:
    names = controller.inspector.host_names
    lines = [f"{names[pick.system]}  {pick}" for pick in picks[:_PICKS_SHOWN]]
    return lines + [f"and {len(picks) - len(lines):,} more hosts"] * (len(picks) > len(lines))


async def release(context: Context, request: requests.ReleaseSweep) -> None:
    job = _find_sweep(context, request)
    if job.progress and job.state in FINISHED and context.user == job.spec.request.user:
        controller = context.service.engine.controller
        controller.store_contents({released_key(job.id): b""})
        controller.delete_contents(output_key(job.id, n) for n in range(job.progress.batches))
        await context.commit()


async def kill(context: Context, request: requests.KillSweep) -> None:
    with suppress(WrongState):
        context.service.engine.current().kill(context.user, JobRef(_find_sweep(context, request).id))
    await context.commit()


async def rerun(context: Context, request: requests.RerunSweep) -> int:
    job = _find_sweep(context, request)
    if context.user != job.spec.request.user:
        raise NotPermitted("Only its owner may rerun a sweep")
    if job.state not in FINISHED:
        raise WrongState(f"Sweep {job.id} has not finished")
    return await submit_rest(context, job, job.spec, _key(context, request.key))


async def submit_rest(context: Context, job: Job, spec: JobSpec, key: str | None, admit: Admit = _admit) -> int:
    """Submit `spec` with the items of a finished sweep that failed or never ran, and return the new job's id."""
    engine = context.service.engine
    assert job.progress
    assert job.spec.sweep
    await context.commit()
    spans, time_slice = [range(span.first, span.end) for span in job.progress.waiting], TimeSlice()
    for batch in range(job.progress.batches):
        failures = msgpack.decode(engine.controller.content(failures_key(job.id, batch)), type=list[Failure])
        spans += [range(each.number, each.number + 1) for each in failures]
        await time_slice.yield_if_due()
    spans.sort(key=lambda span: span.start)
    steps = select_items(job.spec.sweep.pieces, spans, lambda d: engine.controller.content(block_key(context.user, d)))
    items = next(steps)
    for _ in steps:
        await time_slice.yield_if_due()
    spec = replace(spec, sweep=replace(job.spec.sweep, pieces=items.pieces()), dependency=None, deadline=None)
    blocks = {block_key(context.user, name): block for name, block in items.blocks.items()}
    if spec.program.environment:  # an esub may change it
        blocks[spec.program.environment] = engine.controller.content(spec.program.environment)
    return await _submit(context, Submission(spec, blocks, key), admit)
