"""Sends a host's job reports to the leader, and gathers its jobs' usage into few messages."""

import asyncio
import random
from collections.abc import Collection, Iterable

from xce.cluster.agent.schedule import Schedule
from xce.cluster.transport.channel import WINDOW_BYTES, ReliableChannel
from xce.cluster.transport.messages import Down, Reports
from xce.model.job import Usage
from xce.model.orders import AttemptId, Ended, Report, Running
from xce.worker.host_lease import uptime

USAGE_INTERVAL = 30  # seconds between two reports on a job whose memory is steady
_LONGEST_CHECK_INTERVAL = 5
_MEMORY_CHANGE = 0.1


class JobReporter:
    """Forwards results, urgent reports and each job's first one at once. Other usage waits for `send_usage`.

    A shepherd reports every two seconds, and from thousands of hosts that would be more than the leader can read.
    """

    def __init__(self, heartbeat: float) -> None:
        self._schedule = Schedule(min(heartbeat, _LONGEST_CHECK_INTERVAL))
        self.usage_factor = 1  # the leader's: usage is sent at only one of so many checks
        self._checks = random.randrange(2**16)  # hosts differ in which
        self._channel: ReliableChannel[Down] | None = None
        self._latest: dict[AttemptId, Running] = {}
        self._sent: dict[AttemptId, Running] = {}
        self._all_due_at = uptime() + random.uniform(0, USAGE_INTERVAL - self._schedule.interval)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._schedule.delay())
            self.send_usage()

    def on_connected(self, channel: ReliableChannel[Down], known: Collection[AttemptId]) -> None:
        """Send the usage of the jobs that the launcher still has, since a new leader knows none."""
        self._channel = channel
        self._latest = {attempt: report for attempt, report in self._latest.items() if attempt in known}
        self._sent = self._latest.copy()
        self._send([*self._latest.values()])

    def take(self, reports: Iterable[Report]) -> None:
        """Take the launcher's reports."""
        at_once: list[Report] = []
        for report in reports:
            attempt = report.attempt
            if isinstance(report, Ended):
                self._latest.pop(attempt, None)
                self._sent.pop(attempt, None)
                at_once.append(report)
                continue
            self._latest[attempt] = report
            if report.is_urgent:  # if there is no room, it is due as soon as there is, however little has changed
                self._sent.pop(attempt, None)
            if attempt not in self._sent and self._has_room:
                self._sent[attempt] = report
                at_once.append(report)
        self._send(at_once)

    def send_usage(self) -> None:
        """Send the usage that has changed much, or every `USAGE_INTERVAL` seconds all that is new, in one message."""
        self._checks += 1
        if self._checks % self.usage_factor or not self._has_room:
            return
        if all_are_due := uptime() >= self._all_due_at:
            self._all_due_at = uptime() + USAGE_INTERVAL * self.usage_factor - self._schedule.interval / 2
        due: list[Report] = []
        for attempt, report in self._latest.items():
            sent = self._sent.get(attempt)
            if report is not sent and (all_are_due or sent is None or _differs_much(report.usage, sent.usage)):
                self._sent[attempt] = report
                due.append(report)
        self._send(due)

    @property
    def _has_room(self) -> bool:
        return self._channel is not None and self._channel.backlog <= WINDOW_BYTES and not self._channel.is_stalled

    def _send(self, reports: list[Report]) -> None:
        if reports and self._channel:
            self._channel.put(Reports(reports))


def _differs_much(usage: Usage, sent: Usage) -> bool:
    starts_series = usage.mem_series is not None and sent.mem_series is None
    return starts_series or abs(usage.mem - sent.mem) > _MEMORY_CHANGE * sent.mem
