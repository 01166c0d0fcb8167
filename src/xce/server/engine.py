"""What drives the controller, on one machine or as a cluster's leader.

Nothing leaves, neither a reply nor an order nor an acknowledgement, before its cause is in the journal.
"""

import asyncio
import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from xce.config.schema import Config
from xce.core import Controller, status
from xce.journal import Journal
from xce.model.changes import Changes, Level
from xce.model.errors import XceError
from xce.model.orders import Order
from xce.server.metrics import DaemonMetrics, PerformanceMonitor
from xce.server.process.gc_tuning import COLLECTOR
from xce.server.retention import Retention

SESSION_SLICE = 0.02  # seconds, after which a session yields to waiting commands
ANY_JOB = -1  # to be watched like a job's id


class Engine(ABC):
    def __init__(self, journal: Journal, controller: Controller) -> None:
        self.journal = journal
        self.controller = controller
        self.failure: XceError | None = None  # while set, no job starts and the ends of jobs are held back
        self.dispatching = True
        self.meters = DaemonMetrics()
        self.perfmon = PerformanceMonitor(time.monotonic(), controller.standing.next_id)
        self._loop = asyncio.get_running_loop()
        self._settling: list[asyncio.Future[XceError | None]] = []
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_time: float | None = None
        self._retention = Retention(journal, time.time(), self._watchers.__contains__)

    def current(self) -> Controller:
        """The controller, with its clock set. A failed commit replaces it, so keep it across no `await`."""
        self.controller.advance(time.time())
        self.wake()
        return self.controller

    @abstractmethod
    def wake(self) -> None:
        """Have a turn soon."""

    def settled(self) -> asyncio.Future[XceError | None]:
        """Done when all changes so far are durable, or with the reason why they were undone."""
        future: asyncio.Future[XceError | None] = self._loop.create_future()
        self._settling.append(future)
        self.wake()
        return future

    @contextmanager
    def watching(self, job_ids: Iterable[int]) -> Iterator[asyncio.Event]:
        """An event that is set whenever a change to one of these jobs has become durable."""
        changed = asyncio.Event()
        ids = set(job_ids)
        for job_id in ids:
            self._watchers.setdefault(job_id, set()).add(changed)
        try:
            yield changed
        finally:
            for job_id in ids:
                self._watchers[job_id].remove(changed)
                if not self._watchers[job_id]:
                    del self._watchers[job_id]

    def _can_schedule(self) -> bool:
        return self.dispatching and not self.failure and self.controller.needs_session

    def _schedule(self) -> None:
        if self._can_schedule():
            began = time.monotonic()
            self.controller.schedule(lambda: time.monotonic() > began + SESSION_SLICE)
            self.meters.session.observe(time.monotonic() - began)

    def _drain(self) -> tuple[Changes, list[Order]]:
        changes, orders = self.controller.drain()
        self._prune(changes)
        COLLECTOR.follow(self.controller.pending)
        if changes:
            slots, _ = status.in_use(self.controller.scheduler, "slots")
            changes.level = Level(time.time(), slots, self.controller.pending)
        return changes, orders

    def _prune(self, changes: Changes) -> None:
        if self.failure:
            self._retention.interrupt(time.time())
            return
        self._retention.step(changes, self.controller.config, time.time())
        if changes.expired:
            self.controller.forget(job_id for job_id, _ in changes.expired.records)
        if self._retention.is_busy:
            self.wake()

    def _note_durable(self, changes: Changes, orders: list[Order]) -> None:
        self.meters.after_commit(changes, orders, time.time())
        self.perfmon.count_commit(changes, orders, time.monotonic())
        if changes.transitions:
            self._announce([ANY_JOB])

    def _announce(self, job_ids: Iterable[int]) -> None:
        if self._watchers:
            for job_id in self._watchers.keys() & job_ids:
                for changed in self._watchers[job_id]:
                    changed.set()

    def _set_timer(self, due: float | None) -> None:
        if due != self._timer_time:
            if self._timer:
                self._timer.cancel()
            self._timer_time = due
            self._timer = None if due is None else self._loop.call_later(due - time.time(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer_time = None
        self.wake()


def utc_offset() -> float:
    return time.localtime().tm_gmtoff


def load_controller(journal: Journal, config: Config) -> Controller:
    """The collector would walk a million long-lived objects again and again, so they are kept out of its sight."""
    gc.unfreeze()
    gc.collect()
    gc.disable()
    try:
        return Controller(config, journal, time.time(), journal.snapshot(), utc_offset())
    finally:
        gc.freeze()
        gc.enable()
