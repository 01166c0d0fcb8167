"""A host's jobs: passes the leader's orders to the launcher, and its reports back until they are acknowledged."""

import asyncio
import logging
import os
from collections.abc import Callable

from msgspec.structs import replace

from xce.cluster.node import Node
from xce.cluster.transport.channel import WINDOW_BYTES, ReliableChannel
from xce.cluster.transport.messages import Down, NodeState, Reports
from xce.model.errors import XceError
from xce.model.job import Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Terminate
from xce.protocol.launcher import Acknowledge, Control, Environment, Script
from xce.server.spool_retention import keep_spool_pruned
from xce.worker.client import LauncherClient, Settings
from xce.worker.host_lease import uptime
from xce.worker.probes.hardware import probe_host

log = logging.getLogger("xce")

USAGE_INTERVAL = 30  # seconds between two reports on a job whose memory is steady
_MEMORY_CHANGE = 0.1
_LONGEST_PAUSE = 10


class Dispatch:
    def __init__(self, node: Node, on_new_launcher: Callable[[], None]) -> None:
        self._node = node
        self._on_new_launcher = on_new_launcher
        self._settings = self._own(Settings())
        self._machine = probe_host()
        self._worker: LauncherClient | None = None
        self._problem = ""
        self._link: ReliableChannel[Down] | None = None
        self._results: dict[AttemptId, Ended] = {}
        self._told: dict[AttemptId, tuple[float, Usage]] = {}
        self._environment, self._script = Environment(), Script()
        self._is_lost = asyncio.Event()

    async def connect(self) -> None:
        """Without a launcher the node still serves its users, and the leader is told why it takes no jobs."""
        before = self._problem
        try:
            self._results.clear()  # the launcher sends them again
            self._worker = await LauncherClient.connect(self._node.folder, self._settings, self._take, self._on_lost)
            log.info("The launcher is process %d and tracks jobs by %s", self._worker.pid, self._worker.tracking)
            self._problem = ""
        except (XceError, OSError) as error:
            log.error("Cannot start a launcher: %s", error)
            self._problem = f"It cannot start a launcher: {error}"
            self._is_lost.set()
        if self._worker or self._problem != before:
            self._on_new_launcher()

    async def keep_connected(self) -> None:
        pause = 0.05
        while True:
            await self._is_lost.wait()
            await asyncio.sleep(pause)
            self._is_lost.clear()
            await self.connect()
            pause = 0.05 if self._worker else min(2 * pause, _LONGEST_PAUSE)

    async def keep_spool_pruned(self) -> None:
        """Without a launcher, nothing tells which files are in use."""
        await keep_spool_pruned(
            self._node.folder,
            lambda: self._settings.keep_output if self._worker else None,
            lambda: self._worker.known if self._worker else (),
        )

    async def close(self) -> None:
        """Running jobs go on, and their results wait with the launcher."""
        worker, self._worker = self._worker, None
        if worker:
            await worker.close()

    def _on_lost(self) -> None:
        log.warning("The launcher went away")
        self._worker = None
        self._is_lost.set()

    def begin(self, link: ReliableChannel[Down], arrival: NodeState) -> None:
        self._link, self._environment, self._script = link, Environment(), Script()
        self._told.clear()
        if worker := self._worker:
            link.put(replace(arrival, machine=self._machine, lineage=worker.lineage, known=list(worker.known)))
            for result in self._results.values():  # one by one, since a lease's may be large
                link.put(Reports([result]))
        else:
            link.put(replace(arrival, problem=self._problem or "Its launcher is starting"))

    def configure(self, settings: Settings) -> None:
        self._settings = self._own(settings)
        if self._worker:
            self._worker.configure(self._settings)

    def _own(self, settings: Settings) -> Settings:
        node = self._node
        environment = {**settings.environment, b"XCE_SERVER": os.fsencode(node.socket)}
        settings = replace(settings, host=node.name, environment=environment)
        return replace(settings, daemon_socket=node.socket, lease=node.host_lease)

    def obey(self, message: Order | Control | Acknowledge | Environment | Script) -> None:
        """With no launcher an order is dropped: the next one begins a new session, whose adoption repeats it."""
        worker = self._worker
        if isinstance(message, Environment):
            self._environment = message
        elif isinstance(message, Script):
            self._script = message
        elif worker is None:
            return
        elif isinstance(message, Launch):
            worker.known.add(message.attempt)
            worker.launch(message.job, self._environment.entries, self._script.text)
        elif isinstance(message, Acknowledge):
            worker.known.difference_update(message.attempts)
            worker.acknowledge(message.attempts)
            for attempt in message.attempts:
                self._results.pop(attempt, None)
        else:
            worker.send(message)

    def end_all_jobs(self, why: str) -> None:
        for attempt in self._worker.known if self._worker else ():
            self.obey(Terminate(attempt, Term.LOST, why))

    def _take(self, reports: list[Report]) -> None:
        news = [report for report in reports if self._is_news(report)]
        if news and self._link:
            self._link.put(Reports(news))

    def _is_news(self, report: Report) -> bool:
        """Shepherds report every two seconds, which from thousands of hosts would be the leader's main work."""
        if isinstance(report, Ended):
            self._results[report.attempt] = report
            self._told.pop(report.attempt, None)
            return True
        if self._link is None or self._link.backlog > WINDOW_BYTES:
            return False
        if not report.is_urgent and (told := self._told.get(report.attempt)):
            when, usage = told
            if uptime() - when < USAGE_INTERVAL and abs(report.usage.mem - usage.mem) <= _MEMORY_CHANGE * usage.mem:
                return False
        self._told[report.attempt] = (uptime(), report.usage)
        return True
