"""Runs each licence resource's command at its interval, and gives the results to the controller."""

import asyncio
import logging
import os
import signal
import time
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from xce.config.schema import Flexlm
from xce.model.errors import XceError
from xce.model.licences import FeatureUse
from xce.server.engine import Engine
from xce.server.licences.lmstat import read_lmstat
from xce.server.pacing import TimeSlice
from xce.util.encoding import decode
from xce.util.text import duration, one_line

log = logging.getLogger("xce")

MAX_OUTPUT = 32 * 2**20
# After a job's end the server is polled early: so many seconds after the last poll, or ten times as long as that took.
_LEAST_PAUSE, _PAUSE_FACTOR = 2.0, 10
_CHECK_INTERVAL = 0.25


async def poll_licence_servers(engine: Engine, folder: Path) -> None:
    """Keep one task for each command, which serves all the resources that have it."""
    running: dict[str, tuple[dict[str, Flexlm], asyncio.Task[None]]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            engine.reconfigured.clear()
            wanted: dict[str, dict[str, Flexlm]] = {}
            for name, resource in engine.controller.config.resources.items():
                if resource.flexlm:
                    wanted.setdefault(resource.flexlm.command, {})[name] = resource.flexlm
            for command in [command for command in running if running[command][0] != wanted.get(command)]:
                running.pop(command)[1].cancel()
            for command in wanted.keys() - running.keys():
                task = tasks.create_task(_keep_polling(engine, command, wanted[command], folder))
                running[command] = wanted[command], task
            await engine.reconfigured.wait()


async def _keep_polling(engine: Engine, command: str, resources: dict[str, Flexlm], folder: Path) -> None:
    interval = min(each.interval for each in resources.values())
    time_limit = min(each.time_limit for each in resources.values())
    features = {each.feature for each in resources.values()}
    logged: dict[str, str] = {}
    while True:
        started = time.monotonic()
        with engine.logging_errors():  # no failure here may stop the daemon or end the leader's term
            began = engine.current().now
            results = await poll(command, features, time_limit, folder)
            time_slice = TimeSlice()
            for name, flexlm in resources.items():
                result = results[flexlm.feature]
                if engine.controller.config.licences().get(name) == flexlm:
                    engine.current().report_licence(name, result, began)
                    _log_change(name, result, logged)
                await time_slice.yield_if_due()
        ended = time.monotonic()
        early = ended + max(_LEAST_PAUSE, _PAUSE_FACTOR * (ended - started))
        await asyncio.sleep(min(started + interval, early) - ended)
        while time.monotonic() < started + interval and not any(map(engine.controller.licence_needs_poll, resources)):
            await asyncio.sleep(_CHECK_INTERVAL)


def _log_change(name: str, result: FeatureUse | str, logged: dict[str, str]) -> None:
    text = f"no job that needs it starts, because {result}" if isinstance(result, str) else result.warning
    if text != logged.get(name, ""):
        logged[name] = text
        log.log(logging.WARNING if text else logging.INFO, "Licence %s: %s", name, text or "its server answers again")


async def poll(command: str, features: Collection[str], time_limit: float, folder: Path) -> dict[str, FeatureUse | str]:
    """Run a command once. Return each feature's use, or else why it is not known."""
    try:
        code, output = await _run(command, time_limit, folder)
    except XceError as error:
        return dict.fromkeys(features, f"its licence command {error}")
    results = await asyncio.to_thread(lambda: read_lmstat(decode(output), features))
    last_line = one_line(output[-4096:].strip().rpartition(b"\n")[2][:200])
    failure = f"its licence command ended with code {code}" + (f': "{last_line}"' if last_line else "")
    for feature, result in results.items():
        # lmstat also fails if only one of several servers is down.
        is_down = result.startswith("the licence server") if isinstance(result, str) else bool(result.warning)
        if code and not is_down:
            results[feature] = failure
    return results


async def _run(command: str, time_limit: float, folder: Path) -> tuple[int, bytes]:
    try:
        process = await asyncio.create_subprocess_shell(
            command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, cwd=folder, start_new_session=True
        )
    except OSError as error:
        raise XceError(f"could not be run: {error.strerror}") from None
    assert process.stdout
    try:
        async with asyncio.timeout(time_limit):
            try:
                await process.stdout.readexactly(MAX_OUTPUT + 1)
            except asyncio.IncompleteReadError as end:
                return await process.wait(), end.partial
            raise XceError(f"printed more than {MAX_OUTPUT >> 20} MB")
    except TimeoutError:
        raise XceError(f"did not finish in {duration(time_limit)}") from None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):  # the pipe closes only once it has been read to its end
            await asyncio.wait_for(process.communicate(), 1)
