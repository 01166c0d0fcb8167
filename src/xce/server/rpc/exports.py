"""Handlers of the requests that copy jobs to the client: for the simulator, and for `xce export`."""

from collections.abc import Iterable
from itertools import chain, islice

from msgspec import Raw, msgpack
from msgspec.structs import replace

from xce.config.schema import Config
from xce.core import Queries
from xce.model.job import Job
from xce.model.prediction import FROM_COMMAND
from xce.model.selection import Selection
from xce.model.spec import Program
from xce.protocol import requests
from xce.resreq.names import FIXED_POINT
from xce.server.pacing import let_others_run
from xce.server.rpc.context import Context

_BATCH = 1000  # records between two turns of the event loop
_PAGE = 500  # records in a reply to `ended`
_PAGE_BYTES = 2**20
_REDACTED = Program(b"-")


async def export(context: Context, request: requests.Export) -> list[str]:
    from xce.sim.live import LiveState, pack  # imported late, since most daemons never get this request

    service, user = context.service, context.user
    seconds = request.seconds
    controller = service.engine.current()
    snapshot = controller.snapshot()
    config, unfinished = _with_licence_totals(controller, user in controller.config.admins), list(snapshot.jobs)
    circumstances = LiveState(
        config if user in config.admins else replace(config, notify_command=None, report_script=None),
        service.machine,
        service.options.slots,
        service.membership(),
        controller.now,
        controller.utc_offset,
        snapshot.cluster_state,
        list(snapshot.past_use),
        {status.host.name: dict(status.load) for status in controller.hosts() if status.load},
        user,
        job_groups=snapshot.job_groups,
        advance_reservations=snapshot.advance_reservations,
        predictions=[
            group
            for group in snapshot.predictions
            if group.user == user or user in config.admins or not group.key & FROM_COMMAND
        ],
    )
    packed = [pack(circumstances)]
    await context.commit()  # what had finished by then is now in the journal
    finished = service.engine.journal.finished(Selection(ended_after=circumstances.now - seconds))
    earlier = (job for job in finished if job.outcome and job.outcome.ended <= circumstances.now)
    jobs: Iterable[Job] = chain(unfinished, _without(earlier, unfinished))
    if user not in circumstances.config.admins:
        jobs = (job if job.spec.request.user == user else redacted(job) for job in jobs)
    while batch := list(islice(jobs, _BATCH)):
        packed.append(pack(batch))
        await let_others_run()
    return packed


def _with_licence_totals(queries: Queries, is_admin: bool) -> Config:
    """Return the configuration with, as each licence's total, the tokens that others leave to jobs."""
    resources = dict(queries.config.resources)
    for status in queries.licences():
        resource = resources[status.resource]
        assert resource.flexlm
        # A total of 0 would mean that none is given.
        total = resource.shared if status.issued is None else max(status.issued - status.others, 1 / FIXED_POINT)
        flexlm = resource.flexlm if is_admin else replace(resource.flexlm, command="-")
        resources[status.resource] = replace(resource, shared=total, flexlm=flexlm)
    return replace(queries.config, resources=resources)


async def ended(context: Context, request: requests.Ended) -> object:
    engine, user = context.service.engine, context.user
    await engine.committed()
    is_admin = user in engine.controller.config.admins
    records, size, after = [], 0, None
    for position, job in engine.journal.ended_after(request.after, _PAGE):
        if position[0] >= request.until or size > _PAGE_BYTES:
            break
        record = msgpack.encode(job if is_admin or job.spec.request.user == user else redacted(job))
        records.append(Raw(record))
        size, after = size + len(record), position
    return {"jobs": msgpack.encode(records), "after": after}


def _without(finished: Iterable[Job], unfinished: list[Job]) -> Iterable[Job]:
    """Drop the jobs that the snapshot has as unfinished. A late report can date a job's end before the snapshot."""
    keys = {job.key for job in unfinished}
    return (job for job in finished if job.key not in keys)


def redacted(job: Job) -> Job:
    """Return the job without its command and paths, which only its owner and the administrators may read."""
    return replace(
        job,
        spec=replace(job.spec, program=_REDACTED, ignored=(), notify_address=""),
        events=tuple(replace(event, detail="") for event in job.events),
        outcome=job.outcome and replace(job.outcome, detail="", stderr=b""),
    )
