"""Joins blaunch or battach to the job's shepherd on one of its hosts. What the two then say is
`xce.protocol.resumable`.
"""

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

    def summon(self, job: Job, order: StartTask) -> None: ...


class TaskRelay:
    def __init__(self, service: _Service) -> None:
        self._service = service
        self._waiting: dict[bytes, tuple[str, Connection, asyncio.Event, asyncio.Event]] = {}  # by ticket

    async def ask(self, client: Connection, caller: Caller, payload: bytes) -> None:
        """Blaunch's side. It takes a REFUSAL for a passing trouble, and DENIED for the last word."""
        await self._service.engine.settled()
        try:
            job, order = self._admit(caller, payload)
        except XceError as error:
            return client.post(wire.DENIED, str(error).encode(errors="backslashreplace"))
        came, left = asyncio.Event(), asyncio.Event()
        self._waiting[order.ticket] = (order.host, client, came, left)
        try:
            self._service.summon(job, order)
            await asyncio.wait_for(came.wait(), SHEPHERD_TIMEOUT)
            await left.wait()
        except WrongState as error:
            client.post(wire.DENIED, str(error).encode(errors="backslashreplace"))
        except TimeoutError:
            raise XceError(f"Host {order.host} does not answer") from None
        finally:
            self._waiting.pop(order.ticket, None)
        return None

    async def answer(self, shepherd: Connection, caller: Caller, ticket: bytes) -> None:
        """The shepherd's side: returns when either side has gone."""
        waiting = self._waiting.get(ticket)
        if not (waiting and caller.is_daemon and (self._service.is_one_machine or caller.host == waiting[0])):
            raise NotPermitted()
        _, client, came, left = self._waiting.pop(ticket)
        came.set()
        pours = [asyncio.create_task(_pour(*ends)) for ends in ((client, shepherd), (shepherd, client))]
        try:
            await asyncio.wait(pours, return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.set()
            for pour in pours:
                pour.cancel()

    def _admit(self, caller: Caller, payload: bytes) -> tuple[Job, StartTask]:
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


async def _pour(source: Connection, target: Connection) -> None:
    with suppress(ConnectionClosed):
        while True:
            await target.write(await source.read())
