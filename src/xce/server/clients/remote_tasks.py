"""Relays between blaunch or battach and a job's shepherd. The two speak `xce.protocol.resumable`."""

import asyncio
import secrets
from contextlib import suppress
from typing import Protocol

from xce.client import wire
from xce.model.errors import NoSuchJob, NotPermitted, WrongState, XceError
from xce.model.indices import Indices
from xce.model.job import Job
from xce.model.orders import AttemptId
from xce.model.selection import JobRef
from xce.protocol.launcher import StartTask
from xce.server.clients.connection import Caller, Connection, ConnectionClosed
from xce.server.engine import Engine

SHEPHERD_TIMEOUT = 10  # seconds, after which blaunch asks again


class _Service(Protocol):
    """What the relay needs of `xce.server.service.Service`, which creates it."""

    @property
    def engine(self) -> Engine: ...

    @property
    def is_one_machine(self) -> bool: ...

    def start_task(self, job: Job, order: StartTask) -> None: ...


class TaskRelay:
    """Orders a shepherd to connect with a one-time ticket, and joins that connection to the waiting client's."""

    def __init__(self, service: _Service) -> None:
        self._service = service
        self._waiting: dict[bytes, tuple[str, Connection, asyncio.Event, asyncio.Event]] = {}  # by ticket

    async def serve_client(self, client: Connection, caller: Caller, payload: bytes) -> None:
        """Serve blaunch's or battach's connection. The client retries after a REFUSAL, and gives up after DENIED."""
        await self._service.engine.committed()
        try:
            job, order = self._check_request(caller, payload)
        except XceError as error:
            return client.post(wire.DENIED, str(error).encode(errors="backslashreplace"))
        connected, closed = asyncio.Event(), asyncio.Event()
        self._waiting[order.ticket] = (order.host, client, connected, closed)
        try:
            self._service.start_task(job, order)
            await asyncio.wait_for(connected.wait(), SHEPHERD_TIMEOUT)
            await closed.wait()
        except WrongState as error:
            client.post(wire.DENIED, str(error).encode(errors="backslashreplace"))
        except TimeoutError:
            raise XceError(f"Host {order.host} does not answer") from None
        finally:
            self._waiting.pop(order.ticket, None)
        return None

    async def serve_shepherd(self, shepherd: Connection, caller: Caller, ticket: bytes) -> None:
        """Serve the shepherd's connection. Returns when either side has disconnected."""
        waiting = self._waiting.get(ticket)
        if not (waiting and caller.is_daemon and (self._service.is_one_machine or caller.host == waiting[0])):
            raise NotPermitted()
        _, client, connected, closed = self._waiting.pop(ticket)
        connected.set()
        copies = [asyncio.create_task(_copy(*ends)) for ends in ((client, shepherd), (shepherd, client))]
        try:
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        finally:
            closed.set()
            for copy in copies:
                copy.cancel()

    def _check_request(self, caller: Caller, payload: bytes) -> tuple[Job, StartTask]:
        try:
            number, index, task, name = payload.split(b" ", 3)
            job_id, element, host = int(number), int(index), name.decode(errors="backslashreplace")
            if not (0 < job_id < 2**62 and 0 <= element < 2**62 and len(task) <= 64):
                raise ValueError(payload)
        except ValueError:
            raise XceError("LSB_JOBID and LSB_JOBINDEX do not name a job") from None
        ref = JobRef(job_id, Indices.one(element) if element else None)
        job = next(iter(self._service.engine.current().unfinished(ref)), None)
        if job and job.indices and not element:
            raise XceError(f"Job <{ref}> is an array: name one element, such as {job_id}[{job.index}]")
        if job is None or (job.run and job.index != element):
            raise NoSuchJob(f"Job <{ref}> is not running")
        if job.spec.request.user != caller.user:  # not even an administrator, since the task runs as the owner
            raise NotPermitted(f"Job <{ref}>: User permission denied")
        if job.progress:
            raise WrongState("A sweep's item has one slot, and cannot start tasks")
        if job.run is None:
            raise WrongState(f"Job <{ref}> is not running")
        hosts = list(job.run.allocation.tasks_by_host())
        host = host or hosts[0]  # battach without -m
        if host not in hosts:
            shown = ", ".join(hosts[:10]) + ", ..." * (len(hosts) > 10)
            raise NotPermitted(f"{host[:100]} is not one of the hosts of job <{ref}>: {shown}")
        return job, StartTask(AttemptId.of(job), host, task, secrets.token_bytes(16))


async def _copy(source: Connection, target: Connection) -> None:
    with suppress(ConnectionClosed):
        while True:
            await target.write(await source.read())
