"""`xce why`, `xce trace` and `xce shares`. A copy of the daemon works out each answer, while scheduling goes on."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xce.control import Controller
from xce.explain import questions
from xce.explain.forking import Copy, Work, answer_in
from xce.model.errors import XceError
from xce.sched.trace import Level

if TYPE_CHECKING:
    from xce.daemon.requests import Request

COPIES_AT_ONCE = 2
PATIENCE = 30  # seconds that a question waits for its turn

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
    json, engine = request.argument("json", bool, False), request.service.engine
    try:
        await asyncio.wait_for(_turns.acquire(), PATIENCE)
    except TimeoutError:
        raise XceError("Too many questions are waiting for an answer. Try again later") from None
    try:
        await engine.settled()  # so that the history has every finished job
        with Copy(question(engine.current(), json)) as copy:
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
