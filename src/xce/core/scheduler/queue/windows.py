"""Run windows, in which a queue's jobs may run, and dispatch windows, in which queues and hosts start jobs."""

from math import inf
from typing import NamedTuple

from xce.config.schema import Config, Queue
from xce.config.times import WEEK

Windows = tuple[tuple[int, int], ...]

_EPOCH_WEEKDAY = 3 * 24 * 3600  # 1 January 1970 was a Thursday


def is_open(queue: Queue, local_time: float) -> bool:
    """Whether a queue is inside its run windows, or has none."""
    return not queue.run_windows or is_within(queue.run_windows, local_time)


def is_within(windows: Windows, local_time: float) -> bool:
    moment = (local_time + _EPOCH_WEEKDAY) % WEEK
    return any(start <= moment < end for start, end in windows)


def until_next_edge(queue: Queue, local_time: float) -> float:
    """Seconds until one of the queue's windows opens or closes."""
    return until_edge(queue.run_windows, local_time)


def until_edge(windows: Windows, local_time: float) -> float:
    moment = (local_time + _EPOCH_WEEKDAY) % WEEK
    return min((edge - moment) % WEEK or WEEK for window in windows for edge in window)


class WindowChange(NamedTuple):
    """The dispatch windows that have opened or closed since the last update."""

    hosts: dict[str, bool]  # those that open or close, and whether each is closed now
    has_queues: bool  # whether a queue opens or closes
    next_edge: float  # when to update again


class DispatchWindows:
    """Tracks which of a configuration's dispatch windows are closed. All count as open until the first update."""

    def __init__(self, config: Config) -> None:
        self._hosts: dict[Windows, dict[str, None]] = {}
        for host in config.hosts.values():
            if host.dispatch_windows:
                self._hosts.setdefault(host.dispatch_windows, {})[host.name] = None
        self._of_queues = {queue.dispatch_windows for queue in config.queues.values() if queue.dispatch_windows}
        self._all = self._of_queues | self._hosts.keys()
        self.exist = bool(self._all)
        self._closed: set[Windows] = set()
        self._since, self._until, self._utc_offset = inf, inf, 0.0  # for which `_closed` holds

    def set_host(self, name: str, windows: Windows) -> bool:
        """Set one host's windows. Returns whether they were closed at the last update."""
        for hosts in self._hosts.values():
            hosts.pop(name, None)
        if windows:
            self._hosts.setdefault(windows, {})[name] = None
            if windows not in self._all:
                self._all.add(windows)
                self.exist, self._since = True, inf
        return windows in self._closed

    def update(self, now: float, utc_offset: float) -> WindowChange | None:
        """What has changed since the last update. None if no window can have opened or closed."""
        if not self.exist or (self._since <= now < self._until and utc_offset == self._utc_offset):
            return None
        local_time = now + utc_offset
        closed = {windows for windows in self._all if not is_within(windows, local_time)}
        changed, self._closed = closed ^ self._closed, closed
        next_edge = round(now + min(until_edge(windows, local_time) for windows in self._all))
        self._since, self._until, self._utc_offset = now, max(next_edge, int(now) + 1), utc_offset
        hosts = {name: windows in closed for windows in sorted(changed) for name in self._hosts.get(windows, ())}
        return WindowChange(hosts, not changed.isdisjoint(self._of_queues), self._until)
