"""A cluster with virtual hosts and a virtual clock, which drives the controller as the daemon does."""

import time
from collections.abc import Callable
from math import inf

from xce.config.schema import Config
from xce.core import Controller, Factories
from xce.model.changes import Changes, Snapshot
from xce.model.errors import NoSuchJob, WrongState
from xce.model.job import STARTED, WAITING
from xce.model.orders import AttemptId
from xce.model.selection import JobRef
from xce.sim.elastic import VirtualProviders
from xce.sim.history import MemoryHistory
from xce.sim.worker import LengthOf, ResultOf, VirtualWorker, sleep_length

_FIRST_DAY = (2024, 1, 1, 0, 0, 0, 0, 1, -1)  # a Monday at 00:00, so that run windows are easy to follow


class VirtualCluster:
    """The controller, with a virtual worker and clock.

    Changes to the controller start no job until a method such as `session`, `advance` or `step` runs the scheduler.
    With a `snapshot`, it continues from another controller's state, including its started jobs.
    """

    def __init__(
        self,
        config: Config,
        length_of: LengthOf = sleep_length,
        *,
        result_of: ResultOf | None = None,
        now: float | None = None,
        utc_offset: float | None = None,
        snapshot: Snapshot | None = None,
        history: MemoryHistory | None = None,
        plugins: Factories | None = None,
    ) -> None:
        now = time.mktime(_FIRST_DAY) if now is None else now
        utc_offset = time.localtime(now).tm_gmtoff if utc_offset is None else utc_offset
        self.history = history or MemoryHistory()
        self.controller = Controller(
            config, self.history, now, snapshot, utc_offset, plugins or {}, chunks_expire=False
        )
        self.on_commit: Callable[[Changes], None] | None = None
        self._worker = VirtualWorker(length_of, result_of)
        self.providers: VirtualProviders | None = None  # from when the configuration first has a template
        self._plugins, self._has_had_templates = plugins or {}, False
        for job in sorted(self.controller.started(), key=lambda job: job.run.started if job.run else now):
            if ended := self._worker.adopt(job, now):
                self.controller.report(ended)
        self.flush()

    @property
    def now(self) -> float:
        return self.controller.now

    def flush(self) -> None:
        """Execute pending orders, such as a kill, and commit the changes. Call it after using the controller."""
        if self.controller.config.templates and not self._has_had_templates:
            self.providers, self._has_had_templates = VirtualProviders(self.controller, self._plugins), True
        if self.providers:
            self.providers.restore_hosts()
        self._execute_orders()
        self.record()

    def record(self) -> None:
        """Commit the changes since the last time to the history."""
        changes = self.controller.take_changes()
        self.history.commit(changes)
        if self.on_commit:
            self.on_commit(changes)

    def _execute_orders(self) -> bool:
        """Pass the controller's orders to the worker. Return whether any job ended."""
        controller, ended_some = self.controller, False
        orders = controller.take_orders()
        for order in orders:
            if ended := self._worker.execute(order, controller.now):
                controller.report(ended)
                orders += controller.take_orders()
                ended_some = True
        return ended_some

    def session(self) -> None:
        """Start all that can start now."""
        self.flush()
        self.controller.schedule()
        if self.providers:
            self.providers.note_change()
        self.catch_up()

    def catch_up(self) -> None:
        """Run sessions for as long as the controller needs one."""
        self._run_sessions()
        self.record()

    def _run_sessions(self) -> None:
        controller = self.controller
        while True:
            if was_needed := controller.needs_session:
                controller.schedule()
            ended_some = self._execute_orders()
            if self.providers and was_needed:
                self.providers.note_change()
            if not ((was_needed or ended_some) and controller.needs_session):
                break
        if self.providers:
            self.providers.check_demand()

    def next_event(self) -> float:
        """When a job next ends or a timer fires; infinity if never."""
        end, timer = self._worker.next_end, self.controller.next_timer
        if self.providers:
            end = min(end, max(self.providers.next_event, self.controller.now))
        return end if timer is None or end <= timer else max(timer, self.controller.now)

    def next_end(self) -> float:
        return self._worker.next_end

    def move_to(self, moment: float) -> None:
        """Set the clock, to `next_event` at the latest, and end the jobs that are due. Nothing is scheduled."""
        controller, worker = self.controller, self._worker
        has_host_event = self.providers is not None and self.providers.next_event <= moment
        controller.advance(moment)
        while worker.next_end <= moment:
            controller.report(worker.end_next())
        if self.providers and (has_host_event or controller.elastic.closed):
            self.providers.advance()
            if self._execute_orders():  # the jobs of hosts whose time is over
                self.providers.advance()

    def run_until(self, until: float) -> None:
        """Schedule now and at each event before `until`, and move there. It leaves `record` to the caller."""
        self._run_sessions()
        while (moment := self.next_event()) < until:
            self.move_to(moment)
            self._run_sessions()
        self.move_to(until)

    def step(self, until: float = inf) -> bool:
        """Go to the next event and schedule. False, with the clock unmoved, if there is none up to `until`."""
        moment = self.next_event()
        if moment == inf or moment > until:
            return False
        self.move_to(moment)
        self.catch_up()
        return True

    def advance(self, seconds: float) -> None:
        """Let time pass, with a session now and at each event on the way."""
        until = self.now + seconds
        self.session()
        while self.step(until):
            pass
        self.move_to(until)
        self.catch_up()

    def finish(self, ref: JobRef, code: int = 0, peak_mem: int = 0) -> None:
        """End the started elements of a job as if their command had exited."""
        self.flush()
        records = self.controller.find(ref)
        if not records:
            raise NoSuchJob(f"Job <{ref}> is not found")
        started = [job for job in records if job.state in STARTED]
        if not started:
            waits = any(job.state in WAITING for job in records)
            raise WrongState(f"Job <{ref}> has {'not started' if waits else 'already finished'}")
        sweep = self.controller.sweep_activity(ref.id)
        for job in sweep.chunks if sweep else started:
            self.controller.report(self._worker.finish(AttemptId.of(job), self.now, code, peak_mem))
        self.flush()

    def lose_jobs_on(self, host: str) -> None:
        for job in list(self.controller.started()):
            if job.run and host in job.run.allocation.tasks_by_host():
                self._worker.forget(AttemptId.of(job))
                self.controller.lost(job, f"The host {host} failed")
        self.flush()
