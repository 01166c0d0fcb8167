"""Runs the site's notify command for `bsub -B` and `-N`: the message on standard input, details in the environment."""

import asyncio
import logging
import os
import signal
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from xce.model.changes import Changes
from xce.model.job import FINISHED, Job, State
from xce.model.orders import Launch, Order
from xce.model.selection import job_name

log = logging.getLogger("xce")

MAX_CONCURRENT = 4
TIME_LIMIT = 60
MAX_WAITING = 10_000
_TIMEOUT_AT_SHUTDOWN = 5


class Notice(NamedTuple):
    """One notification: the text for standard input, and the environment variables."""

    message: str
    details: dict[str, str]


class Notifier:
    """Runs the notify command in the background, a few at a time."""

    def __init__(self, command: str | None) -> None:
        self.command = command
        self._waiting: deque[Notice] = deque(maxlen=MAX_WAITING)
        self._senders: set[asyncio.Task[None]] = set()

    def notices(self, changes: Changes, orders: list[Order]) -> list[Notice]:
        """Return the notices for a turn's changes and orders."""
        if not self.command:
            return []
        started = (order.job for order in orders if isinstance(order, Launch))
        notices = [_notice("start", job) for job in started if "start" in job.spec.notify]
        rewritten = set(changes.revived)  # bpost rewrites finished records, whose end was already notified
        if rewritten:
            rewritten -= {(t.id, t.indices.last if t.indices else 0) for t in changes.transitions}
        for job in changes.jobs:
            wanted = () if job.key in rewritten else job.spec.notify
            if job.state in FINISHED and ("end" in wanted or ("failure" in wanted and job.state is State.EXIT)):
                notices.append(_notice("end", job))
        return notices

    def post(self, notices: list[Notice]) -> None:
        """Queue notices for sending. Call it once their changes are durable."""
        for notice in notices:
            self._post(notice)

    async def finish(self) -> None:
        """Wait a few seconds for queued notices, at shutdown."""
        if self._senders:
            await asyncio.wait(self._senders, timeout=_TIMEOUT_AT_SHUTDOWN)

    def _post(self, notice: Notice) -> None:
        if len(self._waiting) == MAX_WAITING:
            log.warning("The notify command is too slow; dropping a notice of %s", self._waiting[0].details["XCE_JOB"])
        self._waiting.append(notice)
        self._senders = {sender for sender in self._senders if not sender.done()}
        if len(self._senders) < MAX_CONCURRENT:
            self._senders.add(asyncio.create_task(self._send_waiting()))

    async def _send_waiting(self) -> None:
        while self._waiting and self.command:
            notice = self._waiting.popleft()
            try:
                problem = await _run(self.command, notice)
            except (OSError, ValueError) as error:
                problem = str(error)
            if problem:
                log.warning("The notify command failed for job %s: %s", notice.details["XCE_JOB"], problem)


async def _run(command: str, notice: Notice) -> str | None:
    process = await asyncio.create_subprocess_shell(
        command, stdin=asyncio.subprocess.PIPE, env={**os.environ, **notice.details}, start_new_session=True
    )
    try:
        await asyncio.wait_for(process.communicate(notice.message.encode()), TIME_LIMIT)
    except TimeoutError:
        return f"it took more than {TIME_LIMIT} s"
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"exit code {process.returncode}" if process.returncode else None


def _notice(event: str, job: Job) -> Notice:
    name = " ".join(job_name(job)[:200].split())
    outcome = job.outcome
    exit_code = "" if outcome is None or outcome.exit_code is None else str(outcome.exit_code)
    happened = "started" if event == "start" else "is done" if job.state is State.DONE else "failed"
    subject = f"Job {job.label} ({name}) {happened}"
    fields = {
        "Hosts": " ".join(job.run.allocation.tasks_by_host()) if job.run else "",
        "Exit code": exit_code,
        "Cause": " ".join(filter(None, (outcome.term, outcome.detail))) if outcome else "",
    }
    message = f"{subject}.\n" + "".join(f"{label}: {value}\n" for label, value in fields.items() if value)
    details = {
        "XCE_EVENT": event,
        "XCE_JOB": job.label,
        "XCE_JOB_NAME": name,
        "XCE_STATE": job.state.value,
        "XCE_EXIT_CODE": exit_code,
        "XCE_SUBJECT": subject,
        "XCE_TO": job.spec.notify_address or job.spec.request.user,
    }
    return Notice(message, details)
