"""Relays the input and output of interactive jobs (`bsub -I`)."""

import asyncio
from contextlib import suppress

from xce.client import wire
from xce.model.errors import NotPermitted, XceError
from xce.model.indices import Indices
from xce.model.job import Job
from xce.model.orders import AttemptId
from xce.model.selection import JobRef
from xce.server.clients.connection import Caller, Connection, ConnectionClosed
from xce.server.clients.waiting import wait_until_finished
from xce.server.engine import Engine

CLIENT_TIMEOUT = 30  # seconds for which a started job waits for a client that may have died while the daemon was down


class InteractiveRelay:
    """Joins an interactive job's connection to its client's, whichever of them connects first."""

    def __init__(self, engine: Engine, *, is_one_machine: bool) -> None:
        self._engine = engine
        self._is_one_machine = is_one_machine  # then every host's jobs run here
        self._clients: dict[tuple[int, int], Connection] = {}
        self._abandoned: set[int] = set()  # jobs whose client disconnected recently
        self._clients_changed = asyncio.Event()
        self._relays: dict[tuple[int, int], asyncio.Task[None]] = {}

    async def attach(self, client: Connection, job: Job) -> None:
        """Serve the client's connection. Returns when the job has ended and all that it wrote has been passed on."""
        key = (job.id, job.index)
        client.post(wire.ATTACH, (job.spec.program.interactive or "pipe").encode())
        self._clients[key] = client
        try:
            self._wake_jobs()
            await wait_until_finished(self._engine, job)
            if relay := self._relays.get(key):
                await asyncio.wait([relay])
        finally:
            self._clients.pop(key, None)
            if relay := self._relays.get(key):
                relay.cancel()
        client.post(wire.RELEASE)

    async def serve_job(self, job_side: Connection, caller: Caller, payload: bytes) -> None:
        """Serve the job's connection. Returns when either side has disconnected."""
        try:
            attempt = AttemptId(*map(int, payload.split()))
        except (ValueError, TypeError):
            raise XceError("This is not XCE's protocol") from None
        job_id, element = key = attempt[:2]
        job = self._engine.controller.running(attempt)
        if job is None or not self._is_shepherd_of(caller, job):
            raise NotPermitted()
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT):
                while key not in self._clients and job_id not in self._abandoned:
                    await self._clients_changed.wait()
        except TimeoutError:
            self._kill(job.spec.request.user, JobRef(job_id, Indices.one(element) if element else None))
            return
        client = self._clients.get(key)
        if client is None:
            return
        relay = self._relays[key] = asyncio.create_task(_relay(client, job_side))
        try:
            await asyncio.wait([relay])
        finally:
            if self._relays.get(key) is relay:
                del self._relays[key]

    def _is_shepherd_of(self, caller: Caller, job: Job) -> bool:
        assert job.run
        is_there = self._is_one_machine or caller.host == job.run.allocation.buckets[0].host
        return is_there and (caller.is_daemon or caller.user == job.spec.request.user)

    def abandon(self, user: str, ref: JobRef) -> None:
        """Kill an interactive job whose client has disconnected, and stop its wait for that client."""
        self._kill(user, ref)
        self._abandoned.add(ref.id)
        asyncio.get_running_loop().call_later(CLIENT_TIMEOUT, self._abandoned.discard, ref.id)
        self._wake_jobs()

    def _kill(self, user: str, ref: JobRef) -> None:
        with suppress(XceError):  # it may have finished
            self._engine.current().kill(user, ref)

    def _wake_jobs(self) -> None:
        self._clients_changed.set()
        self._clients_changed.clear()


async def _relay(client: Connection, job_side: Connection) -> None:
    job_side.post(wire.ATTACH)  # from now on `attach` waits for the output, so the job may report its end
    inward = asyncio.create_task(_pass_frames(client, job_side, wire.INPUT + wire.WINDOW))
    try:
        await _pass_frames(job_side, client, wire.OUT + wire.ERR)
    finally:
        inward.cancel()


async def _pass_frames(source: Connection, target: Connection, kinds: bytes) -> None:
    with suppress(ConnectionClosed, XceError):
        while True:
            await target.send(*await source.receive(kinds))
