"""Connects a node's host agent to the leader's channel."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from xce.cluster.agent.job_reports import JobReporter
from xce.cluster.node import IN_ALLOCATION, Node
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import Down, NodeState, Reports
from xce.model.job import Term
from xce.model.orders import AttemptId, Ended, Launch, Report, SetLimits, Suspend, Terminate
from xce.protocol.launcher import Settings
from xce.worker.host_agent import HostAgent, HostMessage
from xce.worker.probes.hardware import probe_host
from xce.worker.probes.report_script import ReportScript

_ALLOCATION_FAILURE_DELAY = 5
_RESULT_WINDOW = 0.02  # see `xce.worker.launcher.result_batch`


class JobRelay:
    """Tells each new leader what the launcher holds, and passes on orders and job reports."""

    def __init__(self, node: Node, on_launcher_change: Callable[[], None]) -> None:
        self._node = node
        script = ReportScript(node.settings.report_script, node.folder, node.timing.heartbeat)
        settings = self._for_this_node(Settings())
        # An allocation's end signals its processes in any order. A job that dies first must be requeued, not failed.
        delay = _ALLOCATION_FAILURE_DELAY if IN_ALLOCATION in os.environ else 0
        self.host_agent = HostAgent(node.folder, settings, script, self._forward, on_launcher_change, delay)
        self._machine = probe_host()
        self.reporter = JobReporter(node.timing.heartbeat)
        self._as_launched: set[AttemptId] = set()  # this process has launched them, and not suspended or changed them

    def on_connected(self, channel: ReliableChannel[Down], state: NodeState) -> None:
        """Send the state that the leader reconciles, and again every result that is not yet acknowledged."""
        agent = self.host_agent
        agent.reset_launch_context()
        if launcher := agent.launcher:
            self._as_launched &= launcher.known
            known, amended = list(launcher.known), list(launcher.known - self._as_launched)
            channel.put(replace(state, machine=self._machine, lineage=launcher.lineage, known=known, amended=amended))
            for result in agent.results.values():  # one by one, since a sweep chunk's may be large
                channel.put(Reports([result]))
        else:
            channel.put(replace(state, problem=agent.problem or "Its launcher is starting"))
        self.reporter.on_connected(channel, launcher.known if launcher else ())

    def handle(self, message: HostMessage) -> None:
        """Pass a message from the leader on to the host agent."""
        if isinstance(message, Launch):
            if (launcher := self.host_agent.launcher) and message.attempt not in launcher.known:
                self._as_launched.add(message.attempt)
        elif isinstance(message, (Suspend, SetLimits)):
            self._as_launched.discard(message.attempt)
        self.host_agent.handle(message)

    def configure(self, settings: Settings) -> None:
        self.host_agent.configure(self._for_this_node(settings))

    def end_all_jobs(self, why: str) -> None:
        launcher = self.host_agent.launcher
        for attempt in launcher.known if launcher else ():
            self.host_agent.handle(Terminate(attempt, Term.LOST, why))

    def _for_this_node(self, settings: Settings) -> Settings:
        node = self._node
        environment = {**settings.environment, b"XCE_SERVER": os.fsencode(node.socket)}
        settings = replace(settings, host=node.name, environment=environment, result_window=_RESULT_WINDOW)
        return replace(settings, daemon_socket=node.socket, lease=node.host_lease)

    def _forward(self, reports: list[Report]) -> None:
        self._as_launched.difference_update(report.attempt for report in reports if isinstance(report, Ended))
        self.reporter.take(reports)
