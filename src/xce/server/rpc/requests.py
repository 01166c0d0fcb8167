"""The requests that are answered with data. A handler's result becomes JSON, and an XceError a refusal."""

import asyncio
import json
import os
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec

from xce.model.errors import WrongState, XceError, encode_error
from xce.model.job import STARTED, WAITING, State
from xce.model.selection import JobRef, Selection
from xce.server import rpc
from xce.server.clients.connection import Caller
from xce.server.rpc import access, explain, owners, sweeps
from xce.server.rpc.exports import export
from xce.server.service import Service

T = TypeVar("T")

_BATCH = 2000  # records between two turns of the event loop
_KILL_TIMEOUT = 30  # seconds, beyond those that the signals take


@dataclass(frozen=True)
class Request:
    service: Service
    caller: Caller
    arguments: dict[str, Any]

    @property
    def user(self) -> str:
        return self.caller.user

    def argument(self, name: str, kind: type[T], default: T | None = None) -> T:
        try:
            return msgspec.convert(self.arguments.get(name, default), kind)
        except msgspec.ValidationError as error:
            raise XceError(f"The argument {name!r} is wrong: {error}") from None

    async def settle(self) -> None:
        """Wait until the request's changes are durable."""
        if failure := await self.service.engine.settled():
            raise failure


async def status(request: Request) -> object:
    service, engine = request.service, request.service.engine
    jobs = Counter({state: 0 for state in State if state in WAITING | STARTED})
    for place, job in enumerate(engine.current().select(Selection(states=WAITING | STARTED)), 1):
        jobs[job.state] += job.count
        if place % _BATCH == 0:
            await asyncio.sleep(0)
    return {
        "running": True,
        "pid": os.getpid(),
        "version": VERSION,
        "started": service.started,
        "cluster": engine.controller.config.name,
        "home": str(service.home.path),
        **service.describe(),
        "problem": engine.failure and str(engine.failure),
        "hosts": [
            {"name": each.host.name, "status": each.status, "slots": each.host.slots, "free_slots": each.free["slots"]}
            for each in engine.controller.hosts()
        ],
        "jobs": {state.value: count for state, count in jobs.items() if state in WAITING | STARTED},
    }


async def options(request: Request) -> object:
    """The flags with which the daemon was started."""
    return {"pid": os.getpid(), "options": request.service.options}


async def environment(request: Request) -> object:
    return request.service.environment(request.caller.conf_dir)


async def reload(request: Request) -> str | None:
    note = await request.service.reconfigure()
    await request.settle()
    return note


async def down(request: Request) -> object:
    engine = request.service.engine
    if request.argument("kill", bool, False):
        engine.dispatching = False
        try:
            await _kill_everything(request)
        except BaseException:
            engine.dispatching = True
            raise
    engine.dispatching = False
    request.service.stopping.set()
    return {
        "pid": os.getpid(),
        "launcher_pid": request.service.describe()["launcher_pid"],
        "still_running": len(engine.controller.started_jobs()),
    }


async def _kill_everything(request: Request) -> None:
    engine = request.service.engine
    unfinished = sorted({job.id for job in engine.current().select(Selection(states=WAITING | STARTED))})
    for start in range(0, len(unfinished), _BATCH):
        for job_id in unfinished[start : start + _BATCH]:
            with suppress(WrongState):
                engine.current().kill(request.user, JobRef(job_id))
        await request.settle()
    with engine.watching(job.id for job in engine.controller.started()) as changed, suppress(TimeoutError):
        async with asyncio.timeout(3 * engine.controller.config.kill_grace + _KILL_TIMEOUT):
            while engine.controller.started():
                await changed.wait()
                changed.clear()


VERSION = version("xce")  # of the code that is running, whatever is installed later

Handler = Callable[[Request], Awaitable[object]]

HANDLERS: dict[str, Handler] = {
    "down": down,
    "environment": environment,
    "export": export,
    "options": options,
    "owner": owners.owner,
    "program": owners.program,
    "reload": reload,
    "shares": explain.shares,
    "status": status,
    "trace": explain.trace,
    "why": explain.why,
    **rpc.HANDLERS,
    **sweeps.HANDLERS,
}


_LONG_POLLS = {"events": "seconds", "wait": "seconds", "sweep_follow": "wait"}  # with the argument that says how long


class _Message(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}
    typed: bool = False  # the reply is {"result": ...}, or {"refusal": ...} as `encode_error` gives it


async def answer(service: Service, caller: Caller, payload: bytes, *, may_wait: bool = True) -> bytes:
    """Unless `may_wait`, a long poll is answered at once, and its typed reply has the seconds to "pause" instead."""
    try:
        message = msgspec.json.decode(payload, type=_Message)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise XceError(f"The request cannot be read: {error}") from None
    handler = service.requests.get(message.name) or HANDLERS.get(message.name)
    if handler is None:
        raise XceError(f"The daemon has no request {message.name[:40]!a}. If XCE was upgraded, restart it")
    try:
        access.check(message.name, caller.user, service.engine.controller.config)
        request, extra = Request(service, caller, message.arguments), {}
        if not may_wait and (name := _LONG_POLLS.get(message.name)):
            extra["pause"], message.arguments[name] = min(request.argument(name, float, 0.0), 1.0), 0.0
        result = await handler(request)
        result = {"result": result, **extra} if message.typed else result
    except XceError as error:
        if not message.typed:
            raise
        result = {"refusal": encode_error(error)}
    return json.dumps(msgspec.to_builtins(result)).encode()  # unlike msgspec, json can carry a path that is not UTF-8
