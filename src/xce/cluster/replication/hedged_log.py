"""A stream that is reached through every NATS server, so that a dead or silent one costs only a moment."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from itertools import cycle
from math import inf
from typing import Any, TypeVar

from msgspec.structs import replace

from xce.cluster.node import Node
from xce.cluster.replication.streams import RETRY_PAUSE, TIMEOUT, FencedLog
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Bus, Unreachable
from xce.cluster.transport.subjects import Stream

T = TypeVar("T")

_HEDGE_AFTER = 0.25  # seconds without an answer, after which the next server is asked too


class ServerConnections:
    """A connection to each of a node's NATS servers."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.buses = [Bus(Node(node.folder, replace(node.settings, servers=(url,)))) for url in node.settings.servers]

    async def run(self) -> None:
        """Stay connected."""
        await first_of(*(bus.run() for bus in self.buses))


class HedgedLog:
    """One `FencedLog` for each server."""

    def __init__(self, servers: ServerConnections, stream: Stream) -> None:
        self._logs = [FencedLog(bus, stream) for bus in servers.buses]  # the one that answered last is first

    async def ask(self, request: Callable[[FencedLog], Coroutine[Any, Any, T]], timeout: float | None = None) -> T:
        """Send a request, which must be safe to repeat, through one server after another, and return the first answer.

        Raises Unreachable after `timeout`.
        """
        pending: dict[asyncio.Task[T], FencedLog] = {}
        logs, problem = cycle([*self._logs]), "JetStream does not answer"
        warn_at = inf if timeout else time.monotonic() + TIMEOUT
        try:
            async with asyncio.timeout(timeout):
                while True:
                    log = next(logs)
                    pending[asyncio.create_task(request(log))] = log
                    done, _ = await asyncio.wait(pending, timeout=_HEDGE_AFTER, return_when=asyncio.FIRST_COMPLETED)
                    for task in [each for each in pending if each in done]:
                        log = pending.pop(task)
                        if not isinstance(error := task.exception(), Unreachable):
                            self._logs.insert(0, self._logs.pop(self._logs.index(log)))
                            return task.result()
                        problem = str(error)
                    if time.monotonic() > warn_at:
                        warn_at = inf
                        logging.getLogger("xce").warning("Waiting to write %s: %s", log.name, problem)
                    if done:
                        await asyncio.sleep(RETRY_PAUSE)
        except TimeoutError:
            raise Unreachable(problem) from None
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
