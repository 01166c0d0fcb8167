"""Hands a copy of the cluster's state and recent past to the simulator, which runs in the asker's own process."""

import asyncio
from collections.abc import Iterable
from itertools import chain, islice

from msgspec.structs import replace

from xce.model.job import Job
from xce.model.selection import Selection
from xce.model.spec import Program
from xce.protocol import requests
from xce.server.rpc.context import Context

_BATCH = 1000  # records between two turns of the event loop
_HIDDEN = Program(b"-")


async def export(context: Context, request: requests.Export) -> list[str]:
    from xce.sim.live import LiveState, pack  # most daemons are never asked

    service, user = context.service, context.user
    seconds = request.seconds
    controller = service.engine.current()
    snapshot = controller.snapshot()
    config, unfinished = controller.config, list(snapshot.jobs)
    circumstances = LiveState(
        config if user in config.admins else replace(config, notify_command=None, report_script=None),
        service.machine,
        service.options.slots,
        service.membership(),
        controller.now,
        controller.utc_offset,
        snapshot.standing,
        list(snapshot.past_use),
        {status.host.name: dict(status.load) for status in controller.hosts() if status.load},
        user,
    )
    packed = [pack(circumstances)]
    await context.commit()  # what had finished by then is now in the journal
    finished = service.engine.journal.finished(Selection(ended_after=circumstances.now - seconds))
    earlier = (job for job in finished if job.outcome and job.outcome.ended <= circumstances.now)
    jobs: Iterable[Job] = chain(unfinished, _without(earlier, unfinished))
    if user not in circumstances.config.admins:
        jobs = (job if job.spec.request.user == user else _hidden(job) for job in jobs)
    while batch := list(islice(jobs, _BATCH)):
        packed.append(pack(batch))
        await asyncio.sleep(0)
    return packed


def _without(finished: Iterable[Job], unfinished: list[Job]) -> Iterable[Job]:
    """A job's end may be reported late, and so be dated before the copy in which it still runs."""
    keys = {job.key for job in unfinished}
    return (job for job in finished if job.key not in keys)


def _hidden(job: Job) -> Job:
    """Only its owner and the administrators may read a job's command and paths."""
    return replace(
        job,
        spec=replace(job.spec, program=_HIDDEN, ignored=(), notify_address=""),
        events=tuple(replace(event, detail="") for event in job.events),
        outcome=job.outcome and replace(job.outcome, detail=""),
    )
