"""The engine: the commit loop that drives the controller, in a private daemon and in a cluster's leader.

Each turn applies what the hosts reported, runs at most one scheduling session, and commits all changes at once. No
reply, order or acknowledgement is sent before its cause is durable. The two modes differ only in their ports
(`xce.server.ports`). With a local journal a turn is one synchronous call. With a replicated one, a single commit is in
flight at a time, and the next turn's changes collect meanwhile.
"""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import DecodeError

from xce.config.schema import Config
from xce.core import Controller
from xce.journal import Journal, JournalError
from xce.model.changes import Changes, UtilisationSample
from xce.model.errors import XceError
from xce.model.orders import Order
from xce.server.failures import FIRST_DELAY, FailureTracker, describe
from xce.server.metrics import DaemonMetrics, PerformanceMonitor
from xce.server.notify import Notifier
from xce.server.pacing import PAUSE_ITERATIONS
from xce.server.ports import CommitLog, HostTransport
from xce.server.process.gc_tuning import COLLECTOR
from xce.server.retention import Retention

log = logging.getLogger("xce")

SESSION_SLICE = 0.02  # seconds, after which a session yields to waiting commands
SEED_JOBS = 5000  # finished jobs from which predictions start, where the journal has none
REVIEW_LIMIT = 100  # dependants that one event releases or ends at once, in about as long
ANY_JOB = -1  # to be watched like a job's id

_Waiter = asyncio.Future[XceError | None]


class Engine:
    """Runs the controller's sessions, commits their changes, and then sends orders and wakes the waiting commands."""

    def __init__(self, controller: Controller, commit_log: CommitLog, hosts: HostTransport) -> None:
        self.controller = controller
        self.journal = commit_log.journal
        self.failure: XceError | None = None  # while set, no job starts and no job's end is recorded
        self.dispatching = True
        self.reconfigured = asyncio.Event()  # set by each reload, and cleared by the licence poller
        self.metrics = DaemonMetrics()
        self.perfmon = PerformanceMonitor(time.monotonic(), controller.cluster_state.next_id)
        self.notifier = Notifier(controller.config.notify_command)
        self._log, self._hosts = commit_log, hosts
        self._loop = asyncio.get_running_loop()
        self._turn_is_due = False
        self._sessions_paused = False  # briefly, after a session that has used up its slice
        self._commit: asyncio.Future[None] | None = None  # in flight
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._waiters: list[_Waiter] = []  # for the next commit
        self._watchers: dict[int, set[asyncio.Event]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_time: float | None = None
        self._retention = Retention(self.journal, time.time(), self._watchers.__contains__)
        self._failures = FailureTracker()
        self._retry_time = 0.0  # on the monotonic clock, since the wall clock may be set back

    # For commands and requests

    def current(self) -> Controller:
        """Return the controller with its clock set. A failed commit replaces it, so keep it across no `await`."""
        self.controller.advance(time.time())
        self.wake()
        return self.controller

    def wake(self) -> None:
        """Schedule a turn."""
        if not self._turn_is_due:
            self._turn_is_due = True
            self._loop.call_soon(self._turn)

    def committed(self) -> _Waiter:
        """Return a future that is done when all changes so far are durable. After a rollback, its result says why."""
        waiter: _Waiter = self._loop.create_future()
        self._waiters.append(waiter)
        self.wake()
        return waiter

    @contextmanager
    def watching(self, job_ids: Iterable[int]) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever a change to one of these jobs has become durable."""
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

    def reconfigure(self, config: Config) -> None:
        """Apply a new configuration to the controller, the notifier and the hosts. A ConfigError changes nothing."""
        controller = self.current()
        before = controller.config
        controller.reconfigure(config)
        self.notifier.command = config.notify_command
        self.reconfigured.set()
        self._hosts.reconfigure(before, controller.config)

    @contextmanager
    def logging_errors(self) -> Iterator[None]:
        """Log and suppress an error in work that needs no rollback."""
        try:
            yield
        except Exception as error:
            self._failures.log(error)

    async def run_until_failure(self) -> None:
        """Raise the first failure of a commit log that cannot roll back. After that or a cancellation, no turn runs."""
        try:
            await self._stopped
        finally:
            self._set_timer(None)
            if self._commit:
                self._commit.cancel()
                await asyncio.gather(self._commit, return_exceptions=True)

    # One turn

    def _turn(self) -> None:
        if self._commit or self._stopped.done():
            return
        self._turn_is_due = False
        waiters, self._waiters = self._waiters, []
        had_failed, rejection = self.failure is not None, None
        try:
            publish = self._schedule_and_commit()
            if self._commit:
                self._commit.add_done_callback(partial(self._on_committed, publish, waiters))
                return
            publish()
        except Exception as error:
            if not self._log.can_roll_back:
                self._stopped.set_exception(error)
                return
            self._roll_back(error)
            rejection = XceError(f"The request was not recorded. {self.failure}")
        if had_failed != (self.failure is not None):  # not at each failure, or the watchers would trigger the next
            self._notify_watchers(self._watchers)
            if had_failed:
                self._failures.log_recovery()
        self._end_turn(waiters, rejection)

    def _schedule_and_commit(self) -> Callable[[], None]:
        """Run a session and start its commit. Return the function that publishes the results once they are durable."""
        if self.failure and time.monotonic() >= self._retry_time:
            self._try_recovery()
        controller, hosts = self.controller, self._hosts
        controller.advance(time.time())
        hosts.apply_reports(controller, is_degraded=self.failure is not None)
        self._schedule()
        changes, orders = self._drain()
        facts = hosts.take_facts()
        if changes or facts:
            try:
                self._commit = self._log.append(changes, facts)
            except JournalError:
                hosts.on_commit_failed(orders)
                raise
        # Jobs keep changing while a commit is in flight, so everything that will be sent is encoded now.
        notices = []
        with self.logging_errors():
            notices = self.notifier.notices(changes, orders)
        send = hosts.route(controller, orders)

        def publish() -> None:
            if changes or facts:
                self.metrics.after_commit(changes, orders, time.time())
                self.perfmon.count_commit(changes, orders, time.monotonic())
            send()
            if changes.transitions:
                self._notify_watchers([ANY_JOB])
            self._notify_watchers(job.id for job in changes.jobs)
            self.notifier.post(notices)

        return publish

    def _on_committed(self, publish: Callable[[], None], waiters: list[_Waiter], commit: asyncio.Future[None]) -> None:
        """Finish the turn whose commit was in flight."""
        if commit.cancelled():
            self._stopped.cancel()
        if self._stopped.done():
            return
        self._commit = None
        try:
            commit.result()
            publish()
            if self._turn_is_due:
                self._loop.call_soon(self._turn)
            self._end_turn(waiters, None)
        except Exception as error:
            self._stopped.set_exception(error)

    def _end_turn(self, waiters: list[_Waiter], rejection: XceError | None) -> None:
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(rejection)
        if self._can_schedule() or self._hosts.needs_turn:
            self.wake()
        elif self.failure:
            self._set_timer(time.time() + self._retry_time - time.monotonic())
        else:
            self._set_timer(self.controller.next_timer)

    def _can_schedule(self) -> bool:
        may_dispatch = self.dispatching and not self.failure and not self._sessions_paused
        return may_dispatch and self._hosts.can_launch and self.controller.needs_session

    def _schedule(self) -> None:
        if self._can_schedule():
            began = time.monotonic()
            self.controller.schedule(lambda: time.monotonic() > began + SESSION_SLICE)
            self.metrics.session.observe(seconds := time.monotonic() - began)
            if seconds > SESSION_SLICE and self.controller.needs_session:
                self._pause_sessions(PAUSE_ITERATIONS)

    def _pause_sessions(self, iterations: int) -> None:
        """Run no session for so many iterations of the event loop. Turns still commit the changes of commands."""
        self._sessions_paused = iterations > 0
        if iterations:
            self._loop.call_soon(self._pause_sessions, iterations - 1)
        else:
            self.wake()

    def _drain(self) -> tuple[Changes, list[Order]]:
        if self.controller.pack_jobs():
            self.wake()
        changes, orders = self.controller.drain()
        self._prune(changes)
        COLLECTOR.follow(self.controller.pending)
        if changes:
            slots, _ = self.controller.inspector.in_use("slots")
            changes.level = UtilisationSample(time.time(), slots, self.controller.pending)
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

    def _notify_watchers(self, job_ids: Iterable[int]) -> None:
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

    # Failures

    def _roll_back(self, error: Exception) -> None:
        """Discard every change that is not in the journal, and start no job until the journal can be written again."""
        self._failures.log(error)
        began = time.monotonic()
        try:
            self.controller = load_controller(self.journal, self.controller.config)
        except Exception:
            log.exception("Stopping, because the state cannot be rebuilt from the journal")
            self.journal.close()
            raise SystemExit(1) from None
        if self.failure is None:
            self._retry_time = time.monotonic() + max(self._failures.next_delay(), 4 * (time.monotonic() - began))
        self.failure = XceError(describe(error))

    def _try_recovery(self) -> None:
        self._retry_time = time.monotonic() + FIRST_DELAY
        with suppress(JournalError):
            self.journal.probe()
            self.failure = None


def utc_offset() -> float:
    """Return the local time zone's current offset, in seconds."""
    return time.localtime().tm_gmtoff


def load_controller(journal: Journal, config: Config) -> Controller:
    """Build the controller from the journal. Its objects are frozen, or each garbage collection would walk them all."""
    gc.unfreeze()
    gc.collect()
    gc.disable()
    try:
        controller = Controller(
            config,
            journal,
            time.time(),
            journal.snapshot(encoded=True),
            utc_offset(),
            review_limit=REVIEW_LIMIT,
            polls_licences=True,
            has_elims=True,
            has_providers=config.controllers is not None,
            packs_jobs=True,
        )
        with suppress(JournalError):  # a damaged history must not keep unfinished jobs from running
            controller.seed_predictions(SEED_JOBS)
        return controller
    except (DecodeError, UnicodeDecodeError) as error:
        raise journal.damaged(error) from error
    finally:
        gc.freeze()
        gc.enable()
