"""Handlers of `xce why`, `trace` and `shares`, and start time estimates.

Each long answer is computed in a forked copy of the daemon, so that scheduling goes on meanwhile.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from xce.commands.effects import EstimateStarts, StartTimes
from xce.core import Controller
from xce.explain import estimates, questions
from xce.explain.context import find_job
from xce.explain.failures.next_step import report_failures
from xce.explain.forking import Copy, Work, answer_in
from xce.model.errors import XceError
from xce.protocol import requests
from xce.server.engine import Engine
from xce.server.pacing import in_slices
from xce.server.rpc.context import Context

MAX_COPIES = 2
TIMEOUT = 30  # seconds that a request waits while MAX_COPIES are running

_copy_slots = asyncio.Semaphore(MAX_COPIES)


async def why(context: Context, request: requests.Why) -> str:
    engine = context.service.engine
    await engine.committed()
    ref = find_job(engine.current(), context.user, request.job)
    report = await in_slices(report_failures(engine.controller, context.user, ref))

    def prepare(controller: Controller) -> Work:
        problem = str(engine.failure or "")
        return questions.why(
            controller, context.user, str(ref), hosts=request.hosts, json=request.json, problem=problem, report=report
        )

    return await answer_in_copy(engine, prepare, TIMEOUT)


async def why_summary(context: Context, request: requests.WhySummary) -> str:
    engine = context.service.engine
    return questions.why_unfinished(engine.current(), request.job, problem=str(engine.failure or ""))


async def trace(context: Context, request: requests.Trace) -> str:
    def prepare(controller: Controller) -> Work:
        return questions.trace(
            controller, context.user, request.words, level=request.level, lines=request.lines, json=request.json
        )

    answer = await answer_in_copy(context.service.engine, prepare, TIMEOUT)
    if {"on", "off"}.intersection(request.words[:1]):
        await context.commit()
    return answer


async def shares(context: Context, request: requests.Shares) -> str:
    return await answer_in_copy(context.service.engine, partial(questions.shares, json=request.json), TIMEOUT)


async def estimate_starts(engine: Engine, wanted: EstimateStarts) -> StartTimes:
    """Estimate pending jobs' start times. On an error or a long wait it returns none, so that the listing succeeds."""
    if engine.failure or not estimates.has_pending(engine.current(), wanted):
        return {}
    try:
        prepare = partial(estimates.prepare, wanted=wanted)
        return estimates.decode(await answer_in_copy(engine, prepare, MAX_COPIES * wanted.seconds))
    except XceError:
        return {}


async def answer_in_copy(engine: Engine, prepare: Callable[[Controller], Work], timeout: float) -> str:
    try:
        await asyncio.wait_for(_copy_slots.acquire(), timeout)
    except TimeoutError:
        raise XceError("Too many questions are waiting for an answer. Try again later") from None
    try:
        await engine.committed()  # so that the history has every finished job
        with Copy(prepare(engine.current())) as copy:
            reader = asyncio.StreamReader()
            protocol = asyncio.StreamReaderProtocol(reader)
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, copy.pipe)
            try:
                data = await reader.read()
            finally:
                transport.close()
    finally:
        _copy_slots.release()
    return answer_in(data)
