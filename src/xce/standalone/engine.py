"""A single machine's engine: one session and one commit for all that happened in a turn of the event loop."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from xce.config.schema import Config
from xce.journal import Journal, JournalError
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.model.job import Term
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Terminate
from xce.server.backoff import FIRST_PAUSE, FailureBackoff, describe
from xce.server.engine import Engine, load_controller
from xce.server.reconcile import adopt, orders_for_removed, reserve_reported_ids
from xce.worker.client import LauncherClient

log = logging.getLogger("xce")

_REQUEUEING = (Term.PREEMPT, Term.REQUEUE)


class LocalEngine(Engine):
    def __init__(self, journal: Journal, config: Config, on_commit: Callable[[Changes, list[Order]], None]) -> None:
        super().__init__(journal, load_controller(journal, config))
        journal.count_commits()
        if loss := journal.lost_commits():
            log.error("%s", loss)
        self.worker: LauncherClient | None = None
        self.backoff = FailureBackoff()
        self._on_commit = on_commit
        self._worker_is_new = False
        self._ended: dict[AttemptId, Ended] = {}  # reported, and not yet durable
        self._turn_is_due = False
        self._retry_time = 0.0  # on the monotonic clock, since the other may be set back

    def wake(self) -> None:
        if not self._turn_is_due:
            self._turn_is_due = True
            self._loop.call_soon(self._turn)

    def use_worker(self, worker: LauncherClient | None) -> None:
        self.worker = worker
        self._worker_is_new = worker is not None
        self.wake()

    def take_reports(self, reports: Iterable[Report]) -> None:
        self.wake()
        for report in reports:
            if isinstance(report, Ended):
                self._ended[report.attempt] = report
            else:
                with self.shrugging_off():
                    self.current().report(report)

    @contextmanager
    def shrugging_off(self) -> Iterator[None]:
        """For work whose failure undoes nothing, and must not stop what follows it."""
        try:
            yield
        except Exception as error:
            self.backoff.log(error)

    def _turn(self) -> None:
        self._turn_is_due = False
        settling, self._settling = self._settling, []
        failure, had_failed = None, self.failure is not None
        try:
            self._step()
        except Exception as error:
            self._start_over(error)
            failure = XceError(f"The request was not recorded. {self.failure}")
        if had_failed != (self.failure is not None):  # not at each failure, or those who wait would bring on the next
            self._announce(self._watchers)
            if had_failed:
                self.backoff.log_recovery()
        for future in settling:
            if not future.done():
                future.set_result(failure)
        if self._can_schedule():
            self.wake()
        else:
            retry = time.time() + self._retry_time - time.monotonic()
            self._set_timer(retry if self.failure else self.controller.next_timer)

    def _step(self) -> None:
        if self.failure and time.monotonic() >= self._retry_time:
            self._try_recovery()
        controller = self.controller
        controller.advance(time.time())
        ended = [] if self.failure else list(self._ended)
        for attempt in ended:
            controller.report(self._ended[attempt])
        adopted = self.worker if self._worker_is_new and not self.failure else None
        orders = self._adopt(adopted) if adopted else []
        self._schedule()
        changes, new_orders = self._drain()
        if self._worker_is_new and not adopted:
            new_orders = [order for order in new_orders if isinstance(order, Terminate)]  # adoption repeats the rest
        if changes or adopted:
            self._commit(changes, new_orders, adopted)
            self._note_durable(changes, new_orders)
        self._send([*orders, *new_orders])
        if adopted:
            self._worker_is_new = False
        if ended and self.worker:
            self.worker.acknowledge(ended)
        for attempt in ended:
            del self._ended[attempt]
        self._announce(job.id for job in changes.jobs)
        with self.shrugging_off():
            self._on_commit(changes, new_orders)

    def _commit(self, changes: Changes, orders: list[Order], adopted: LauncherClient | None) -> None:
        try:
            self.journal.commit(changes, adopted.lineage if adopted else None)
        except JournalError:
            # Ending a job may be the only way to free the disk. Not so a requeue, which would be forgotten.
            self._send(order for order in orders if isinstance(order, Terminate) and order.term not in _REQUEUEING)
            raise

    def _adopt(self, worker: LauncherClient) -> list[Order]:
        """Its lineage is committed together with the losses, or a crash between the two would run lost jobs again."""
        reserve_reported_ids(self.controller, worker.known)
        same_lineage = worker.lineage == self.journal.lineage()
        orders = adopt(self.controller, self.controller.started(), worker.known, same_lineage=same_lineage)
        return [*orders, *orders_for_removed(self.controller, worker.known)]

    def _send(self, orders: Iterable[Order]) -> None:
        if self.worker is None:
            return  # the next one's adoption repeats them
        for order in orders:
            if isinstance(order, Launch):
                self._launch(self.worker, order)
            else:
                self.worker.send(order)

    def _launch(self, worker: LauncherClient, order: Launch) -> None:
        program = order.job.spec.program
        try:
            environment = self.journal.content(program.environment) if program.environment else b""
            script = self.journal.content(program.script) if program.script else None
            worker.launch(order.job, environment, script)
        except Exception as error:  # the start is recorded, so starting over would leave the job running nowhere
            self.backoff.log(error)
            self.current().lost(order.job, f"The job could not be handed to the launcher: {error}")

    def _can_schedule(self) -> bool:
        return self.worker is not None and super()._can_schedule()

    def _start_over(self, error: Exception) -> None:
        """Forget all that is not in the journal."""
        self.backoff.log(error)
        began = time.monotonic()
        try:
            self.controller = load_controller(self.journal, self.controller.config)
        except Exception:
            log.exception("Stopping, because the state cannot be rebuilt from the journal")
            self.journal.close()
            raise SystemExit(1) from None
        if self.failure is None:
            self._retry_time = time.monotonic() + max(self.backoff.next_pause(), 4 * (time.monotonic() - began))
        self.failure = XceError(describe(error))

    def _try_recovery(self) -> None:
        self._retry_time = time.monotonic() + FIRST_PAUSE
        with suppress(JournalError):
            self.journal.probe()
            self.failure = None
