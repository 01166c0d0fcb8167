"""Handlers of the requests about the daemon itself: status, reload and shutdown."""

import asyncio
import os
from collections import Counter
from contextlib import suppress

from xce.config.resolver import containers_of
from xce.model.errors import WrongState
from xce.model.job import STARTED, WAITING, State
from xce.model.selection import JobRef, Selection
from xce.protocol import requests
from xce.server.pacing import let_others_run
from xce.server.rpc.context import Context
from xce.util.version import __version__

_BATCH = 2000  # records between two turns of the event loop
_KILL_TIMEOUT = 30  # seconds, beyond those that the signals take


async def status(context: Context, request: requests.Status) -> object:
    service, engine = context.service, context.service.engine
    jobs = Counter({state: 0 for state in State if state in WAITING | STARTED})
    for count, (state, size) in enumerate(engine.current().state_counts(), 1):
        jobs[state] += size
        if count % _BATCH == 0:
            await let_others_run()
    return {
        "running": True,
        "pid": os.getpid(),
        "version": __version__,
        "started": service.started,
        "cluster": engine.controller.config.name,
        "home": str(service.home.path),
        **service.describe(),
        "problem": engine.failure and str(engine.failure),
        "licences": engine.controller.licences(),
        "elim_problems": service.elim_problems(),
        "elastic_problems": engine.controller.elastic.problems(),
        "hosts": [
            {"name": each.host.name, "status": each.status, "slots": each.host.slots, "free_slots": each.free["slots"]}
            for each in engine.controller.hosts()
        ],
        "jobs": {state.value: count for state, count in jobs.items() if state in WAITING | STARTED},
    }


async def options(context: Context, request: requests.StartOptions) -> object:
    return {"pid": os.getpid(), "options": context.service.options}


async def environment(context: Context, request: requests.Environment) -> object:
    return context.service.environment(context.caller.conf_dir)


async def containers(context: Context, request: requests.Containers) -> object:
    return containers_of(context.service.engine.controller.config)


async def finds_commands(context: Context, request: requests.FindsCommands) -> bool:
    config = context.service.engine.controller.config
    levels = (*config.queues.values(), *config.applications.values())
    return bool(config.server_dir) or any(level.container or level.job_starter for level in levels)


async def reload(context: Context, request: requests.Reload) -> str | None:
    note = await context.service.reconfigure(context.user)
    await context.commit()
    return note


async def down(context: Context, request: requests.Down) -> object:
    engine = context.service.engine
    if request.kill:
        engine.dispatching = False
        try:
            await _kill_all_jobs(context)
        except BaseException:
            engine.dispatching = True
            raise
    engine.dispatching = False
    context.service.stopping.set()
    return {
        "pid": os.getpid(),
        "launcher_pid": context.service.describe()["launcher_pid"],
        "still_running": len(engine.controller.started_jobs()),
    }


async def _kill_all_jobs(context: Context) -> None:
    engine = context.service.engine
    unfinished = sorted({job.id for job in engine.current().select(Selection(states=WAITING | STARTED))})
    for start in range(0, len(unfinished), _BATCH):
        for job_id in unfinished[start : start + _BATCH]:
            with suppress(WrongState):
                engine.current().kill(context.user, JobRef(job_id))
        await context.commit()
    with engine.watching(job.id for job in engine.controller.started()) as changed, suppress(TimeoutError):
        async with asyncio.timeout(3 * engine.controller.config.kill_grace + _KILL_TIMEOUT):
            while engine.controller.started():
                await changed.wait()
                changed.clear()
