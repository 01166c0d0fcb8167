"""The engine's ports in a private cluster: a local SQLite journal, and a host agent in the same process."""

from collections.abc import Callable, Mapping
from functools import partial

from xce.config.schema import Config
from xce.core import Controller
from xce.journal import Journal
from xce.model.changes import Changes
from xce.model.job import Job, Term
from xce.model.orders import AttemptId, Launch, Order, Terminate
from xce.protocol.launcher import Acknowledge, Settings
from xce.server.failures import FailureTracker
from xce.server.ports import Outbox
from xce.server.reconcile import orders_for_removed, reconcile
from xce.worker.client import LauncherClient
from xce.worker.host_agent import HostAgent, HostMessage

_LINEAGE = "lineage"  # the only fact of a private cluster
_REQUEUEING = (Term.PREEMPT, Term.REQUEUE)


class JournalLog:
    """A `CommitLog` whose commit is one synchronous SQLite transaction."""

    can_roll_back = True

    def __init__(self, journal: Journal) -> None:
        self.journal = journal

    def append(self, changes: Changes, facts: Mapping[str, bytes | None]) -> None:
        lineage = facts.get(_LINEAGE)
        self.journal.commit(changes, lineage.decode() if lineage else None)


class LocalTransport:
    """A `HostTransport` to this machine's host agent, which runs the jobs of every configured host."""

    def __init__(self, agent: HostAgent, journal: Journal, settings_for: Callable[[Config], Settings]) -> None:
        self._agent, self._journal, self._settings_for = agent, journal, settings_for
        self._outbox: Outbox[HostMessage] = Outbox(lambda message: message)
        self._reconciled: LauncherClient | None = None
        self._failures = FailureTracker()
        self._failed_launches: list[tuple[Job, str]] = []
        # Of the current turn. If its commit fails, the next turn works them out again.
        self._reconciling: LauncherClient | None = None
        self._missed_orders: list[Order] = []
        self._ended: list[AttemptId] = []

    @property
    def can_launch(self) -> bool:
        return self._agent.launcher is not None

    @property
    def needs_turn(self) -> bool:
        return bool(self._failed_launches)

    def apply_reports(self, controller: Controller, *, is_degraded: bool) -> None:
        failed, self._failed_launches = self._failed_launches, []
        for job, why in failed:
            controller.lost(job, why)
        self._reconciling, self._missed_orders, self._ended = None, [], []
        if is_degraded:
            return
        self._ended = list(self._agent.results)
        for result in self._agent.results.values():
            controller.report(result)
        if (launcher := self._agent.launcher) and launcher is not self._reconciled:
            self._reconciling = launcher
            same_lineage = launcher.lineage == self._journal.lineage()
            self._missed_orders = reconcile(controller, controller.started(), launcher.known, same_lineage=same_lineage)
            self._missed_orders += orders_for_removed(controller, launcher.known)

    def take_facts(self) -> Mapping[str, bytes | None]:
        return {_LINEAGE: self._reconciling.lineage.encode()} if self._reconciling else {}

    def on_commit_failed(self, orders: list[Order]) -> None:
        """Send the kills, since ending a job may be the only way to free the disk. A requeue would be forgotten."""
        for order in orders:
            if isinstance(order, Terminate) and order.term not in _REQUEUEING:
                self._agent.handle(order)

    def route(self, controller: Controller, orders: list[Order]) -> Callable[[], None]:
        if self._agent.launcher not in (self._reconciled, self._reconciling):
            orders = [order for order in orders if isinstance(order, Terminate)]  # reconciling repeats the others
        return partial(self._send, controller, [*self._missed_orders, *orders])

    def _send(self, controller: Controller, orders: list[Order]) -> None:
        for order in orders if self._agent.launcher else ():
            if isinstance(order, Launch):
                self._launch(controller, order)
            else:
                self._agent.handle(order)
        self._reconciled = self._reconciling or self._reconciled
        if self._ended:
            self._agent.handle(Acknowledge(self._ended))

    def _launch(self, controller: Controller, order: Launch) -> None:
        try:
            self._outbox.put_launch(order, controller.content)
            for message in self._outbox.take():
                self._agent.handle(message)
        except Exception as error:  # the start is committed, so a rollback would leave the job running nowhere
            self._failures.log(error)
            self._failed_launches.append((order.job, f"The job could not be handed to the launcher: {error}"))

    def reconfigure(self, before: Config, config: Config) -> None:
        self._agent.configure(self._settings_for(config))
        self._agent.report_script.set_command(config.report_script)
