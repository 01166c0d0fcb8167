"""The host agent: runs one machine's jobs through its launcher, in a private cluster and in a shared one."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from xce.model.errors import XceError
from xce.model.orders import AttemptId, Ended, Launch, Order, Report
from xce.protocol.launcher import Acknowledge, Control, Environment, Script, Settings
from xce.util.backoff import Backoff
from xce.worker.client import LauncherClient
from xce.worker.probes.load import LoadSampler
from xce.worker.probes.report_script import ReportScript
from xce.worker.spool_retention import keep_spool_pruned

log = logging.getLogger("xce")

HostMessage = Order | Control | Acknowledge | Environment | Script


class HostAgent:
    """Passes orders to the launcher, restarts it, keeps results until they are acknowledged, and prunes the spool.

    A private daemon calls it directly. In a shared cluster, `xce.cluster.agent` calls it with the leader's messages.
    """

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        report_script: ReportScript,
        on_reports: Callable[[list[Report]], None],
        on_launcher_change: Callable[[], None],
        failure_delay: float = 0,
    ) -> None:
        self._failure_delay = failure_delay  # seconds for which a job's failure is held back
        self.launcher: LauncherClient | None = None
        self.problem = ""  # why no launcher can be started
        self.results: dict[AttemptId, Ended] = {}  # reported, and not yet acknowledged
        self.report_script = report_script
        self._folder, self._settings = folder, settings
        self._on_reports, self._on_launcher_change = on_reports, on_launcher_change
        self._sampler = LoadSampler()
        self._environment, self._script = Environment(), Script()  # for the next launches
        self._needs_launcher = asyncio.Event()

    def background_loops(self) -> list[Coroutine[Any, Any, None]]:
        """Return the loops that the caller must run while the agent is in use."""
        return [self._restart_launcher_when_lost(), self._prune_spool(), self.report_script.run()]

    def sample_load(self) -> dict[str, float]:
        """Measure the machine's load indices. Raises OSError."""
        return self._sampler.sample()

    # The launcher

    async def connect(self) -> None:
        """Attach to the launcher, starting one if none runs. Raises XceError or OSError."""
        settings = self._settings
        launcher = await LauncherClient.connect(self._folder, settings, self._take_reports, self._on_launcher_lost)
        if self._settings is not settings:  # reconfigured while connecting
            launcher.configure(self._settings)
        log.info("The launcher is process %d and tracks jobs by %s", launcher.pid, launcher.tracking)
        self.launcher, self.problem = launcher, ""
        self._on_launcher_change()

    async def try_connect(self) -> None:
        """Like `connect`, but a failure is logged, kept in `problem`, and retried in the background."""
        try:
            await self.connect()
        except (XceError, OSError) as error:
            log.error("Cannot start a launcher: %s", error)
            self._needs_launcher.set()
            if (problem := f"It cannot start a launcher: {error}") != self.problem:
                self.problem = problem
                self._on_launcher_change()

    async def close(self) -> None:
        """Detach from the launcher. Running jobs continue, and the launcher keeps their results."""
        launcher, self.launcher = self.launcher, None
        if launcher:
            await launcher.close()

    def _on_launcher_lost(self) -> None:
        log.warning("The launcher went away")
        self.launcher = None
        self._needs_launcher.set()

    async def _restart_launcher_when_lost(self) -> None:
        backoff = Backoff(0.05, 10)
        while True:
            await self._needs_launcher.wait()
            await asyncio.sleep(backoff.next_delay())
            self._needs_launcher.clear()
            await self.try_connect()
            if self.launcher:
                backoff.reset()

    async def _prune_spool(self) -> None:
        """Prune only while there is a launcher, since only it knows which files are in use."""
        await keep_spool_pruned(
            self._folder,
            lambda: self._settings.keep_output if self.launcher else None,
            lambda: self.launcher.known if self.launcher else (),
        )

    # Orders and reports

    def configure(self, settings: Settings) -> None:
        """Apply new settings to the current launcher and to later ones."""
        self._settings = settings
        if self.launcher:
            self.launcher.configure(settings)

    def handle(self, message: HostMessage) -> None:
        """Act on one message from the engine.

        Without a launcher an order is dropped: the engine reconciles with the next launcher, and repeats it then.
        """
        launcher = self.launcher
        if isinstance(message, Environment):
            self._environment = message
        elif isinstance(message, Script):
            self._script = message
        elif isinstance(message, Acknowledge):
            for attempt in message.attempts:
                self.results.pop(attempt, None)
            if launcher:
                launcher.known.difference_update(message.attempts)
                launcher.acknowledge(message.attempts)
        elif launcher is None:
            return
        elif isinstance(message, Launch):
            launcher.launch(message.job, self._environment.entries, self._script.text)
            launcher.known.add(message.attempt)
        else:
            launcher.send(message)

    def reset_launch_context(self) -> None:
        """Forget the last environment and script, as a new `Outbox` expects."""
        self._environment, self._script = Environment(), Script()

    def _take_reports(self, reports: list[Report]) -> None:
        if self._failure_delay and (failures := list(filter(_is_failure, reports))):
            asyncio.get_running_loop().call_later(self._failure_delay, self._report_late, self.launcher, failures)
            reports = [report for report in reports if not _is_failure(report)]
        self._report(reports)

    def _report_late(self, launcher: LauncherClient | None, failures: list[Report]) -> None:
        if self.launcher and launcher in (None, self.launcher):  # else the next launcher reports them again
            self._report(failures)

    def _report(self, reports: list[Report]) -> None:
        for report in reports:
            if isinstance(report, Ended):
                self.results[report.attempt] = report
        self._on_reports(reports)


def _is_failure(report: Report) -> bool:
    """Whether a job has failed, and XCE did not end it."""
    return isinstance(report, Ended) and bool(report.outcome.exit_code) and report.outcome.term is None
