"""Drives the controller: one session and one commit for all that happened in a turn of the event loop.

Nothing leaves, neither a reply nor an order nor an acknowledgement, before its cause is in the journal.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from xce.control import Controller
from xce.journal import Journal, JournalError
from xce.model.changes import Changes
from xce.model.config import Config
from xce.model.errors import XceError
from xce.model.job import Term
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Terminate
from xce.worker.link import Worker

log = logging.getLogger("xce")

SESSION_SLICE = 0.02  # seconds, after which a session yields to waiting commands
RETRY_INTERVAL = 1.0
_REQUEUEING = (Term.PREEMPT, Term.REQUEUE)


class Engine:
    def __init__(self, journal: Journal, config: Config, on_commit: Callable[[Changes, list[Order]], None]) -> None:
        self.journal = journal
        self.controller = _load(journal, config)
        self.worker: Worker | None = None
        self.failure: XceError | None = None  # while set, no job starts and the ends of jobs are held back
        self.dispatching = True
        self._on_commit = on_commit
        self._loop = asyncio.get_running_loop()
        self._worker_is_new = False
        self._ended: dict[AttemptId, Ended] = {}  # reported, and not yet durable
        self._settling: list[asyncio.Future[XceError | None]] = []
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self._turn_is_due = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_time: float | None = None
        self._retry_time = 0.0

    def current(self) -> Controller:
        """The controller, with its clock set. A failed commit replaces it, so keep it across no `await`."""
        self.controller.advance(time.time())
        self.wake()
        return self.controller

    def wake(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            self._loop.call_soon(self._turn)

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

    def use_worker(self, worker: Worker | None) -> None:
        self.worker = worker
        self._worker_is_new = worker is not None
        self.wake()

    def take_reports(self, reports: Iterable[Report]) -> None:
        controller = self.current()
        for report in reports:
            if isinstance(report, Ended):
                self._ended[report.attempt] = report
            else:
                controller.report(report)

    def _turn(self) -> None:
        self._turn_is_due = False
        settling, self._settling = self._settling, []
        failure = None
        try:
            self._step()
        except Exception as error:
            failure = self._start_over(error)
        for future in settling:
            if not future.done():
                future.set_result(failure)
        if self._can_schedule():
            self.wake()
        else:
            self._set_timer()

    def _step(self) -> None:
        if self.failure and time.time() >= self._retry_time:
            self._try_recovery()
        controller = self.controller
        controller.advance(time.time())
        ended = [] if self.failure else list(self._ended)
        for attempt in ended:
            controller.report(self._ended[attempt])
        adopted = self.worker if self._worker_is_new and not self.failure else None
        orders = self._adopt(adopted) if adopted else []
        if self._can_schedule():
            deadline = time.monotonic() + SESSION_SLICE
            controller.schedule(lambda: time.monotonic() > deadline)
        changes, new_orders = controller.drain()
        if self._worker_is_new and not adopted:
            new_orders = [order for order in new_orders if isinstance(order, Terminate)]  # adoption repeats the rest
        if changes or adopted:
            self._commit(changes, new_orders, adopted)
        self._send([*orders, *new_orders])
        if adopted:
            self._worker_is_new = False
        if ended and self.worker:
            self.worker.acknowledge(ended)
        for attempt in ended:
            del self._ended[attempt]
        self._announce(job.id for job in changes.jobs)
        self._on_commit(changes, new_orders)

    def _commit(self, changes: Changes, orders: list[Order], adopted: Worker | None) -> None:
        try:
            self.journal.commit(changes, adopted.lineage if adopted else None)
        except JournalError:
            # Ending a job may be the only way to free the disk. Not so a requeue, which would be forgotten.
            self._send(order for order in orders if isinstance(order, Terminate) and order.term not in _REQUEUEING)
            raise

    def _adopt(self, worker: Worker) -> list[Order]:
        """Square the started jobs with what a newly connected launcher holds.

        Its lineage is committed together with the losses, or a crash between the two would run lost jobs again.
        """
        same_lineage = worker.lineage == self.journal.lineage()
        orders: list[Order] = []
        for job in self.controller.started():
            if AttemptId.of(job) in worker.known:
                orders += [order for order in self.controller.orders_for(job) if not isinstance(order, Launch)]
            elif same_lineage:  # its launch never arrived
                orders += self.controller.orders_for(job)
            else:
                log.warning("Job %s was lost with its launcher", job.label)
                self.controller.lost(job, "The process that watched the job ended, or the machine restarted")
        return orders

    def _send(self, orders: Iterable[Order]) -> None:
        if self.worker is None:
            return  # the next one's adoption repeats them
        for order in orders:
            if isinstance(order, Launch):
                self._launch(self.worker, order)
            else:
                self.worker.send(order)

    def _launch(self, worker: Worker, order: Launch) -> None:
        program = order.job.spec.program
        try:
            environment = self.journal.content(program.environment) if program.environment else b""
            script = self.journal.content(program.script) if program.script else None
        except JournalError as error:
            self.current().lost(order.job, str(error))
        else:
            worker.launch(order.job, environment, script)

    def _announce(self, job_ids: Iterable[int]) -> None:
        if self._watchers:
            for job_id in self._watchers.keys() & job_ids:
                for changed in self._watchers[job_id]:
                    changed.set()

    def _can_schedule(self) -> bool:
        return self.dispatching and self.worker is not None and not self.failure and self.controller.needs_session

    def _start_over(self, error: Exception) -> XceError:
        """Forget all that is not in the journal."""
        if isinstance(error, JournalError):
            failure = XceError(f"{error}. The request was not recorded; XCE goes on by itself once it can write")
        else:
            failure = XceError(f"Internal error ({error!a}). The request was not recorded; see the daemon's log")
        if self.failure is None:
            log.error("%s", error, exc_info=None if isinstance(error, JournalError) else error)
        self.failure = failure
        began = time.time()
        try:
            self.controller = _load(self.journal, self.controller.config)
        except Exception:
            log.exception("Stopping, because the state cannot be rebuilt from the journal")
            raise SystemExit(1) from None
        self._retry_time = time.time() + max(RETRY_INTERVAL, 4 * (time.time() - began))
        self._announce(self._watchers)
        return failure

    def _try_recovery(self) -> None:
        try:
            self.journal.probe()
        except JournalError:
            self._retry_time = time.time() + RETRY_INTERVAL
        else:
            log.info("The journal can be written; carrying on")
            self.failure = None

    def _set_timer(self) -> None:
        due = self._retry_time if self.failure else self.controller.next_timer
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


def _load(journal: Journal, config: Config) -> Controller:
    """The collector would walk a million long-lived objects again and again, so they are kept out of its sight."""
    gc.unfreeze()
    gc.collect()
    gc.disable()
    try:
        return Controller(config, journal, time.time(), journal.snapshot(), utc_offset())
    finally:
        gc.freeze()
        gc.enable()
