"""Connects a node's host agent to the leader's channel."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from xce.cluster.node import IN_ALLOCATION, Node
from xce.cluster.transport.channel import WINDOW_BYTES, ReliableChannel
from xce.cluster.transport.messages import Down, NodeState, Reports
from xce.model.job import Term, Usage
from xce.model.orders import AttemptId, Ended, Report, Terminate
from xce.protocol.launcher import Settings
from xce.worker.host_agent import HostAgent
from xce.worker.host_lease import uptime
from xce.worker.probes.hardware import probe_host
from xce.worker.probes.report_script import ReportScript

USAGE_INTERVAL = 30  # seconds between two reports on a job whose memory is steady
_MEMORY_CHANGE = 0.1
_ALLOCATION_FAILURE_DELAY = 5
_RESULT_WINDOW = 0.02  # see `xce.worker.launcher.result_batch`


class JobRelay:
    """Tells each new leader what the launcher holds, and forwards job reports. Orders go straight to `host_agent`."""

    def __init__(self, node: Node, on_launcher_change: Callable[[], None]) -> None:
        self._node = node
        script = ReportScript(node.settings.report_script, node.folder, node.timing.heartbeat)
        settings = self._for_this_node(Settings())
        # An allocation's end signals its processes in any order. A job that dies first must be requeued, not failed.
        delay = _ALLOCATION_FAILURE_DELAY if IN_ALLOCATION in os.environ else 0
        self.host_agent = HostAgent(node.folder, settings, script, self._forward, on_launcher_change, delay)
        self._machine = probe_host()
        self._channel: ReliableChannel[Down] | None = None
        self._last_sent: dict[AttemptId, tuple[float, Usage]] = {}

    def on_connected(self, channel: ReliableChannel[Down], state: NodeState) -> None:
        """Send the state that the leader reconciles, and again every result that is not yet acknowledged."""
        agent, self._channel = self.host_agent, channel
        agent.reset_launch_context()
        self._last_sent.clear()
        if launcher := agent.launcher:
            channel.put(replace(state, machine=self._machine, lineage=launcher.lineage, known=list(launcher.known)))
            for result in agent.results.values():  # one by one, since a sweep chunk's may be large
                channel.put(Reports([result]))
        else:
            channel.put(replace(state, problem=agent.problem or "Its launcher is starting"))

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
        wanted = [report for report in reports if self._should_forward(report)]
        if wanted and self._channel:
            self._channel.put(Reports(wanted))

    def _should_forward(self, report: Report) -> bool:
        """Thin out usage reports: one every two seconds from thousands of hosts would be the leader's main work."""
        if isinstance(report, Ended):
            self._last_sent.pop(report.attempt, None)
            return True
        if self._channel is None or self._channel.backlog > WINDOW_BYTES:
            return False
        if not report.is_urgent and (last := self._last_sent.get(report.attempt)):
            when, usage = last
            is_steady = abs(report.usage.mem - usage.mem) <= _MEMORY_CHANGE * usage.mem
            starts_series = report.usage.mem_series and not usage.mem_series
            if uptime() - when < USAGE_INTERVAL and is_steady and not starts_series:
                return False
        self._last_sent[report.attempt] = (uptime(), report.usage)
        return True
