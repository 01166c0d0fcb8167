"""The handler of `xce rerun`."""

from contextlib import suppress

from msgspec import msgpack

from xce.commands.effects import Err
from xce.commands.esub.hooks import Checked, Hooks, find_hooks
from xce.commands.submit.modification import apply_changes
from xce.commands.submit.pipeline import Submission, admit, check_storable
from xce.commands.submit.spec_builder import SpecBuilder
from xce.core import Controller
from xce.explain.context import find_job
from xce.explain.failures import rerun as reruns
from xce.explain.failures.rerun import Change, Plan
from xce.journal import JournalError
from xce.model.errors import XceError
from xce.model.selection import JobRef
from xce.model.spec import ATTRIBUTES, digest
from xce.protocol import requests
from xce.protocol.views import Rerun
from xce.server.pacing import in_slices, let_others_run
from xce.server.rpc import sweeps
from xce.server.rpc.context import Context
from xce.util.text import counted, listed

_DEPENDANTS_SHOWN = 5


async def rerun(context: Context, request: requests.RerunJob) -> Rerun:
    engine, user, key = context.service.engine, context.user, f"{context.user}:rerun:{request.key}"
    await context.commit()
    if earlier := _earlier_reply(engine.current(), key):
        await context.commit()
        return earlier
    ref = find_job(engine.controller, user, request.job)
    plan = await in_slices(reruns.plan_rerun(engine.controller, user, ref, request.mem, request.time))
    changes = [change for change in plan.changes.values() if change.settings]
    hooks = None
    if changes:  # as with brequeue, no esub sees a job that runs again unchanged
        hooks = await context.run_hooks(find_hooks(engine.controller.config, "bmod", context.caller.conf_dir))
    checks = [await _run_esubs(context, hooks, change, f"{key}:{n}") for n, change in enumerate(changes) if hooks]
    reply = await (_rerun_sweep if plan.first.sample.job.progress else _rerun_job)(context, plan, key)
    await context.commit()
    for checked in checks:
        if hooks and (job := engine.controller.any_record(JobRef(reply.id))):
            await context.run_hooks(hooks.report(checked, job))
    return reply


async def _run_esubs(context: Context, hooks: Hooks, change: Change, key: str) -> Checked:
    """Show a change to the esubs as a bmod, and add theirs to it."""
    builder = SpecBuilder(context.service.engine.current().now, settings=dict(change.settings), has_esubs=True)
    checked = await context.run_hooks(hooks.check_modification(key, builder))
    await context.perform(Err(builder.warning_text()))
    before = change.sample.job.spec.as_submitted()
    after = apply_changes(builder, before)
    check_storable(after)
    change.settings = {
        name: after.value_of(name)
        for name in ATTRIBUTES
        if name not in ("request", "program") and after.value_of(name) != before.value_of(name)
    }
    return checked


async def _rerun_job(context: Context, plan: Plan, key: str) -> Rerun:
    """Requeue a job or an array. The key is stored with the last part, so that a repeated request does the rest."""
    engine = context.service.engine
    if earlier := _earlier_reply(engine.current(), key):
        return earlier
    for number, part in enumerate(reruns.parts_to_requeue(engine.controller, plan)):
        if number:
            await context.commit()
            await let_others_run()
        try:
            reruns.requeue(engine.current(), context.user, plan, part)
        except XceError as error:  # the cluster has changed since the plan was checked
            if any(change.admitted for change in plan.changes.values()):
                raise XceError(f"Job <{plan.ref}>: Only some of its elements will run again. {error}") from None
            raise
    reply = reruns.result(engine.controller, plan)
    engine.controller.record_rerun(key, reply.id)
    return _keep(engine.controller, key, reply)


async def _rerun_sweep(context: Context, plan: Plan, key: str) -> Rerun:
    change, user = plan.first, context.user
    old, count = change.sample.job, change.sample.count
    context.service.engine.current().check_rerun(user, old, change.spec)
    replies = []

    def submit(controller: Controller, submission: Submission) -> int:
        if not (reply := _earlier_reply(controller, key)):
            job = admit(controller, submission)
            notes = reruns.warnings(controller, change, job)
            if dependants := controller.redirect_dependants(user, old.id, job.id):
                which = listed(list(map(str, dependants))) if len(dependants) <= _DEPENDANTS_SHOWN else len(dependants)
                notes.append(f"The jobs that waited for sweep {old.id} now wait for sweep {job.id}: {which}.")
            notes.append(f"'xce map --attach {job.id}' prints its output.")
            group = reruns.group_of(controller, change, job.spec, job.label, count)
            summary = f"{counted(count, 'item')} of sweep {old.id} will run again, as sweep {job.id}."
            reply = _keep(controller, key, Rerun(id=job.id, count=count, summary=summary, groups=[group], notes=notes))
        replies.append(reply)
        return reply.id

    await sweeps.submit_rest(context, old, change.spec, key, submit)
    return replies[0]


def _reply_key(key: str) -> bytes:
    return b"rerun " + digest(key.encode())


def _keep(controller: Controller, key: str, reply: Rerun) -> Rerun:
    """Store the reply with the rerun itself, for a client that loses it and asks again."""
    controller.store_contents({_reply_key(key): msgpack.encode(reply)})
    return reply


def _earlier_reply(controller: Controller, key: str) -> Rerun | None:
    if (job_id := controller.submitted_as(key)) is None:
        return None
    with suppress(JournalError):  # it has been pruned
        return msgpack.decode(controller.content(_reply_key(key)), type=Rerun)
    return Rerun(id=job_id, count=0, summary=f"Job {job_id} has been rerun by this request before.")
