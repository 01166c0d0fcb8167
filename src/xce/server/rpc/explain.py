"""`xce why`, `trace`, `shares` and start times. A copy of the daemon works out each, while scheduling goes on."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from xce.commands.effects import EstimateStarts, StartTimes
from xce.core import Controller
from xce.core.scheduler.diagnostics.trace import Level
from xce.explain import estimates, questions
from xce.explain.forking import Copy, Work, answer_in
from xce.model.errors import XceError
from xce.server.engine import Engine

if TYPE_CHECKING:
    from xce.server.rpc.requests import Request

COPIES_AT_ONCE = 2
TIMEOUT = 30  # seconds that a question waits for its turn

_turns = asyncio.Semaphore(COPIES_AT_ONCE)


async def why(request: "Request") -> str:
    job, hosts = request.argument("job", str), request.argument("hosts", bool, False)

    def question(controller: Controller, json: bool) -> Work:
        problem = str(request.service.engine.failure or "")
        return questions.why(controller, request.user, job, hosts=hosts, json=json, problem=problem)

    return await _ask(request, question)


async def trace(request: "Request") -> str:
    kinds: dict[str, Any] = {"words": list[str], "level": Level | None, "lines": int | None}
    arguments = {name: request.argument(name, kind) for name, kind in kinds.items()}
    return await _ask(
        request, lambda controller, json: questions.trace(controller, request.user, json=json, **arguments)
    )


async def shares(request: "Request") -> str:
    return await _ask(request, lambda controller, json: questions.shares(controller, json=json))


async def _ask(request: "Request", question: Callable[[Controller, bool], Work]) -> str:
    json = request.argument("json", bool, False)
    return await _answer_in_copy(request.service.engine, lambda controller: question(controller, json), TIMEOUT)


async def estimate_starts(engine: Engine, wanted: EstimateStarts) -> StartTimes:
    """A listing goes without them rather than fail, or wait much longer than the simulation would take."""
    if engine.failure or not estimates.has_pending(engine.current(), wanted):
        return {}
    try:
        prepare = partial(estimates.prepare, wanted=wanted)
        return estimates.decode(await _answer_in_copy(engine, prepare, COPIES_AT_ONCE * wanted.seconds))
    except XceError:
        return {}


async def _answer_in_copy(engine: Engine, prepare: Callable[[Controller], Work], timeout: float) -> str:
    try:
        await asyncio.wait_for(_turns.acquire(), timeout)
    except TimeoutError:
        raise XceError("Too many questions are waiting for an answer. Try again later") from None
    try:
        await engine.settled()  # so that the history has every finished job
        with Copy(prepare(engine.current())) as copy:
            reader = asyncio.StreamReader()
            protocol = asyncio.StreamReaderProtocol(reader)
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, copy.pipe)
            try:
                data = await reader.read()
            finally:
                transport.close()
    finally:
        _turns.release()
    return answer_in(data)
