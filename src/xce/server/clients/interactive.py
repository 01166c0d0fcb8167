"""Relays the input and output of interactive jobs (`bsub -I`), and ends the jobs whose client is gone.

A client and a shepherd that can both resume speak `xce.protocol.resumable`, so the relay keeps nothing that they need.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from xce.client import wire
from xce.model.errors import NotPermitted, XceError
from xce.model.job import CLIENT_LOST, Job, Term
from xce.model.orders import AttemptId
from xce.model.selection import JobRef
from xce.protocol.resumable import MORE, RECEIVED, RESUMABLE
from xce.server.clients.connection import Caller, Connection, ConnectionClosed, RetryLater
from xce.server.clients.waiting import wait_until_finished
from xce.server.engine import Engine
from xce.server.pacing import let_others_run
from xce.util.text import duration

CLIENT_TIMEOUT = 120  # seconds for which a job waits for its client to reconnect, while the client's host answers
CLIENT_HOST_TIMEOUT = 3600  # and in all, if that host does not

_CHECK_INTERVAL = 1
_SCAN_SLICE = 5000  # jobs


@dataclass
class _Attached:
    """A client's connection that waits for its job's shepherd, or is joined to it."""

    client: Connection
    mode: bytes
    can_resume: bool
    relay: asyncio.Task[None] | None = None
    must_reconnect: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Absence:
    """For how many seconds a job has had no client: in all, and with the client's host reachable."""

    total: int = 0
    reachable: int = 0


class InteractiveRelay:
    """Joins an interactive job's connection to its client's, whichever of them connects first."""

    def __init__(self, engine: Engine, is_reachable: Callable[[str], bool], *, is_one_machine: bool) -> None:
        self._engine = engine
        self._is_reachable = is_reachable
        self._is_one_machine = is_one_machine  # then every host's jobs run here
        self._jobs: dict[Connection, int] = {}  # of each connected client, even while its job is pending
        self._attached: dict[int, _Attached] = {}
        self._absent: dict[int, _Absence] = {}
        self._has_absent = asyncio.Event()
        self._abandoned: dict[int, bytes] = {}  # jobs that were ended recently for want of a client, and why
        self._clients_changed = asyncio.Event()

    # Clients

    def on_client(self, job_id: int, client: Connection) -> None:
        """Note the job's own bsub, which has submitted it or presented the key of that submission."""
        self._jobs[client] = job_id
        self._absent.pop(job_id, None)

    def on_client_lost(self, client: Connection, *, is_gone: bool) -> None:
        """End the job of a client that has exited, or begin to wait for one that was cut off."""
        job_id = self._jobs.pop(client, None)
        if job_id is None or job_id in self._jobs.values() or not (job := self._unfinished(job_id)):
            return
        if is_gone:
            self._engine.current().kill(job.spec.request.user, JobRef(job_id))
            self._abandon(job_id, Term.OWNER, "The interactive client was closed.")
        else:
            self._expect(job_id)

    async def attach(self, client: Connection, job: Job, can_resume: bool) -> None:
        """Serve the client's connection. Returns when the job has ended and all that it wrote has been passed on."""
        if earlier := self._attached.get(job.id):
            earlier.must_reconnect.set()
        attached = _Attached(client, (job.spec.program.interactive or "pipe").encode(), can_resume)
        if not can_resume:
            client.post(wire.ATTACH, attached.mode)
        self._attached[job.id] = attached
        finished = asyncio.create_task(wait_until_finished(self._engine, job))
        replaced = asyncio.create_task(attached.must_reconnect.wait())
        try:
            self._wake_jobs()
            await asyncio.wait([finished, replaced], return_when=asyncio.FIRST_COMPLETED)
            if not finished.done():
                raise RetryLater("The connection to the job's host was lost")
            if attached.relay:
                await asyncio.wait([attached.relay])
        finally:
            if self._attached.get(job.id) is attached:
                del self._attached[job.id]
            for task in filter(None, (finished, replaced, attached.relay)):
                task.cancel()
        if attached.relay or not can_resume:
            client.post(wire.RELEASE)

    # Shepherds

    async def serve_job(self, shepherd: Connection, caller: Caller, payload: bytes) -> None:
        """Serve the job's connection. Returns when either side has disconnected."""
        try:
            attempt = AttemptId(*map(int, payload.split()))
        except (ValueError, TypeError):
            raise XceError("This is not XCE's protocol") from None
        job = self._engine.controller.running(attempt)
        if job is None or not self._is_shepherd_of(caller, job):
            raise NotPermitted()
        can_resume = payload.endswith(b"\n")
        if attached := await self._await_client(job.id, shepherd):
            is_resumable = can_resume and attached.can_resume
            if attached.can_resume:
                attached.client.post(wire.ATTACH, attached.mode + (b" " + RESUMABLE) * is_resumable)
            shepherd.post(wire.ATTACH, RESUMABLE * is_resumable)  # now `attach` waits for the output
            attached.relay = asyncio.create_task(_relay(attached.client, shepherd))
            await asyncio.wait([attached.relay])
        if can_resume and job.id in self._abandoned:
            shepherd.post(wire.DENIED, self._abandoned[job.id])

    async def _await_client(self, job_id: int, shepherd: Connection) -> _Attached | None:
        """Wait for a client's connection that no shepherd has used: each pair of connections begins the stream anew."""
        shepherd.on_hang_up = self._wake_jobs
        while job_id not in self._abandoned and not shepherd.is_lost:
            if attached := self._attached.get(job_id):
                if not (attached.relay and attached.can_resume):
                    return attached
                attached.must_reconnect.set()
            await self._clients_changed.wait()
        return None

    def _is_shepherd_of(self, caller: Caller, job: Job) -> bool:
        assert job.run
        is_there = self._is_one_machine or caller.host == job.run.allocation.buckets[0].host
        return is_there and (caller.is_daemon or caller.user == job.spec.request.user)

    def _wake_jobs(self) -> None:
        self._clients_changed.set()
        self._clients_changed.clear()

    # Jobs without a client

    async def run(self) -> None:
        """End the jobs whose client does not reconnect. Only time in which it could have done so counts."""
        await self._expect_earlier_clients()
        while await self._has_absent.wait():
            await asyncio.sleep(_CHECK_INTERVAL)
            with self._engine.logging_errors():
                for job_id, absence in list(self._absent.items()):
                    self._check_absence(job_id, absence)
            if not self._absent:
                self._has_absent.clear()

    async def _expect_earlier_clients(self) -> None:
        """Find the interactive jobs that an earlier daemon or leader accepted."""
        for count, job in enumerate(self._engine.controller.unpacked(), 1):
            if job.spec.program.interactive and job.id not in self._jobs.values():
                self._expect(job.id)
            if count % _SCAN_SLICE == 0:
                await let_others_run()

    def _expect(self, job_id: int) -> None:
        self._absent.setdefault(job_id, _Absence())
        self._has_absent.set()

    def _check_absence(self, job_id: int, absence: _Absence) -> None:
        job = self._unfinished(job_id)
        if job is None:
            del self._absent[job_id]
            return
        if self._engine.failure or job_id in self._abandoned:
            return
        host = job.spec.from_host
        absence.total += _CHECK_INTERVAL
        absence.reachable = (absence.reachable + _CHECK_INTERVAL) * self._is_reachable(host)
        if absence.reachable >= CLIENT_TIMEOUT:
            detail = f"{CLIENT_LOST} on {host} did not reconnect within {duration(CLIENT_TIMEOUT)} after an outage."
        elif absence.total >= CLIENT_HOST_TIMEOUT:
            detail = f"{CLIENT_LOST} ran on {host}, which did not answer for {duration(CLIENT_HOST_TIMEOUT)}."
        else:
            return
        self._engine.current().end_without_client(job, detail)
        self._abandon(job_id, Term.LOST, detail)

    def _unfinished(self, job_id: int) -> Job | None:
        jobs = self._engine.controller.unfinished(JobRef(job_id))
        return next((job for job in jobs if job.spec.program.interactive), None)

    def _abandon(self, job_id: int, term: Term, detail: str) -> None:
        """Tell the job's shepherd, now or when it connects, so that it hangs up and waits for no client."""
        self._abandoned[job_id] = f"{term} {detail}".encode()
        asyncio.get_running_loop().call_later(CLIENT_TIMEOUT, self._abandoned.pop, job_id, None)
        self._wake_jobs()


async def _relay(client: Connection, shepherd: Connection) -> None:
    inward = asyncio.create_task(_pass_frames(client, shepherd, wire.INPUT + wire.WINDOW + RECEIVED))
    try:
        await _pass_frames(shepherd, client, wire.OUT + wire.ERR + MORE + RECEIVED)
    finally:
        inward.cancel()


async def _pass_frames(source: Connection, target: Connection, kinds: bytes) -> None:
    with suppress(ConnectionClosed, XceError):
        while True:
            await target.send(*await source.receive(kinds))
