"""Runs a multi-host job's part on a host other than its first. It has no command, only blaunch tasks."""

import math
import os
import time
from contextlib import ExitStack
from signal import SIGTERM

from xce.model.job import Job, Outcome, Term
from xce.model.orders import AttemptId, Ended, Running, Signal
from xce.worker.job_setup.environment import job_environment
from xce.worker.job_setup.failures import CannotStart
from xce.worker.os.accounts import account_of
from xce.worker.shepherd.container import JobContainer
from xce.worker.shepherd.context import ShepherdContext
from xce.worker.shepherd.monitor import SHORT_GRACE, JobMonitor
from xce.worker.shepherd.tasks import TaskServer


class RemotePartMonitor(JobMonitor):
    """Monitors a job's tasks on one of its other hosts. The first host enforces the run limit."""

    def serve_tasks(self) -> None:
        """Monitor the tasks until a Terminate order, which the controller sends when the job has ended."""
        self._tree.limit_memory(self._mem_limit)
        while not self.term:
            self._step(math.inf)

    def end(self, term: Term, detail: str = "", first_signal: int | None = None) -> None:
        if term is Term.LOST:  # the remaining tasks have outlived the job's command
            self._grace, first_signal = min(self._grace, SHORT_GRACE), SIGTERM
        super().end(term, detail, first_signal)

    def report_now(self) -> None:
        self._connection.report(Running(self._attempt, self._tree.usage(), is_urgent=True))

    def _running(self) -> Running:
        limits = (self._mem_limit, self._cpu_limit, self._swap_limit, self._process_limit, self._thread_limit)
        is_limited = any(limit is not None for limit in limits)
        return Running(self._attempt, self._tree.usage(), is_urgent=is_limited and not self._tree.empty)

    def _handle_order(self, order: object) -> None:
        if not (isinstance(order, Signal) and self._tree.empty):
            super()._handle_order(order)

    def _next_run_limit_event(self) -> float:
        return math.inf  # the first host enforces the run limit


class RemotePartExecution:
    """Serves blaunch on one of a job's other hosts, until the job ends."""

    def __init__(self, context: ShepherdContext, attempt: AttemptId, job: Job) -> None:
        self._context, self._attempt, self._job = context, attempt, job
        self._container: JobContainer | CannotStart | None = None

    def run(self) -> Ended:
        context, job = self._context, self._job
        context.tree.reset(limited=job.spec.request.mem_limit is not None)
        monitor = RemotePartMonitor(self._attempt, job, context.settings, context.connection, context.tree)
        tasks = TaskServer(context, job, monitor.report_now, self._container_for_task)
        monitor.on_start_task = tasks.connect_task
        with ExitStack() as stack:
            if job.spec.program.container:
                self._start_container(monitor, stack)
            monitor.serve_tasks()
            monitor.end_remaining_processes()
        tasks.close()
        os.umask(0o077)
        return Ended(
            self._attempt, Outcome(time.time(), term=monitor.term, detail=monitor.detail), context.tree.usage()
        )

    def _start_container(self, monitor: JobMonitor, stack: ExitStack) -> None:
        context, job, settings = self._context, self._job, self._context.settings
        try:
            account = account_of(job.spec.request.user, allow_root=settings.root_jobs)
            variables = job_environment(job, settings.host, account, context.environment, settings)
            self._container = stack.enter_context(JobContainer(context, job, monitor, account, variables))
        except CannotStart as failure:
            self._container = failure

    def _container_for_task(self) -> JobContainer | None:
        if isinstance(self._container, CannotStart):
            raise CannotStart(str(self._container))
        return self._container
