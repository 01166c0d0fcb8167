"""The provider whose machines are allocations in another cluster.

An allocation's job name holds a digest of this cluster and of its request, so the other cluster's listing is all the
state there is. It starts from a file in `data_path` that only the user can read, which holds the join token. One whose
file has been deleted ends at once, so a submission that arrives after XCE has given it up leaves nothing running.
"""

import asyncio
import hashlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from xce.cluster.elastic.allocations import node as allocation_node
from xce.cluster.elastic.allocations.commands import OuterCommands
from xce.cluster.elastic.allocations.schedulers import SCHEDULERS, OuterJob
from xce.cluster.node import Node
from xce.config.schema import Provider
from xce.model.errors import XceError
from xce.protocol.elastic import HostRequest, Machine, MachineReport, RequestReport
from xce.util.system import write_atomic
from xce.util.text import one_line

KEEP_LOGS = 30 * 86400
END_MARGIN = 5  # seconds by which a host ends before its allocation. Smaller changes of the end are not reported
_LISTING_DELAY = 60  # seconds for which a new job may be missing from the listing


class AllocationProvider:
    """Submits, follows and cancels one job of the other cluster for each machine."""

    def __init__(self, provider: Provider, node: Node) -> None:
        self._scheduler = SCHEDULERS[provider.type]
        self._folder = Path(provider.data_path or node.folder / "providers" / provider.name)
        self._timeout = provider.call_timeout / 2.5  # a call may run two commands
        self._commands = OuterCommands(provider, self._scheduler, node, self._folder, self._timeout)
        self._prefix = f"xce-{hashlib.sha256(node.ca.read_bytes()).hexdigest()[:6]}"
        self._failures: dict[str, str] = {}  # why requests got fewer allocations than they asked for, by key

    async def request(self, request: HostRequest, join_token: str) -> str:
        template, ids, began = request.template, list[str](), time.monotonic()
        ticket = allocation_node.Ticket(join_token, "", template.idle_time)
        await self._on_disk(self._prune)
        try:
            for host in request.allocation_names:
                if time.monotonic() - began > self._timeout:
                    self._failures[request.key] = f"{self._scheduler.submit_program} is too slow to submit more at once"
                    break
                ids.append(await self._submit(request, msgspec.structs.replace(ticket, host=host)))
        except XceError as error:
            self._failures[request.key] = str(error)
            raise
        return ",".join(ids)

    async def _submit(self, request: HostRequest, ticket: allocation_node.Ticket) -> str:
        name = self._job_prefix(request) + ticket.host
        path = self._folder / f"{name}.json"
        await self._on_disk(lambda: write_atomic(path, msgspec.json.encode(ticket)))
        command = shlex.join([sys.executable, "-P", "-X", "utf8", "-m", allocation_node.__name__, str(path)])
        script = f"#!/bin/bash\n{request.template.setup or ''}\nexec {command}\n"
        result = await self._commands.run(self._scheduler.submit(request.template, name, f"{name}.log"), script)
        if result.code or not (found := self._scheduler.job_id.search(result.out)):
            raise result.error
        return found[1]

    async def find(self, request: HostRequest) -> str | None:
        jobs = self._jobs_of(request, await self._list())
        await self._withdraw(
            request, set(request.allocation_names) - {self._host(request, job) for job in jobs.values()}
        )
        if not jobs:
            self._failures.pop(request.key, None)
        return ",".join(jobs) or None

    async def status(self, requests: Sequence[HostRequest]) -> dict[str, RequestReport]:
        now, listing = time.time(), await self._list()
        return {request.key: await self._report(request, self._jobs_of(request, listing), now) for request in requests}

    async def _report(self, request: HostRequest, jobs: dict[str, OuterJob], now: float) -> RequestReport:
        title, machines, is_complete = self._scheduler.title, [], True
        ids = (request.provider_id or "").split(",")
        for id in ids:
            job, known = jobs.get(id), request.machines.get(id)
            if known and (known.is_gone or known.state == "returned"):
                continue
            if job and not job.has_ended:
                end, message = self._end(request, job, known, now), f"{title} job {id} is {job.state}"
                machines.append(MachineReport(id, self._host(request, job), end=end, message=message))
            elif job or known or now > request.time + request.provider.call_timeout + _LISTING_DELAY:
                host = self._host(request, job) if job else known.name if known else ""
                message = f"{title} job {id} is {job.state if job else 'no longer listed'}"
                if host and (known is None or known.state == "starting"):
                    message += await asyncio.to_thread(self._log_summary, self._job_prefix(request) + host)
                machines.append(MachineReport(id, host, is_gone=True, message=message))
            else:
                is_complete = False
        if is_complete and len(ids) < request.count:
            return RequestReport(tuple(machines), True, self._failures.pop(request.key, ""))
        # Until its machines have joined, the request stays open, so that `xce why` can quote what they wait for.
        joined = {id for id, machine in request.machines.items() if machine.state != "starting"}
        waiting = next((each.message for each in machines if each.id not in joined and not each.is_gone), "")
        return RequestReport(tuple(machines), is_complete and not waiting, waiting)

    def _end(self, request: HostRequest, job: OuterJob, known: Machine | None, now: float) -> float:
        """The earliest time at which an allocation can end. One that waits may join before the next poll."""
        assert request.template.lifetime
        left = request.template.lifetime - (job.elapsed or 0)
        if job.left is not None and (job.elapsed is None or job.left + 60 < left):
            left = job.left
        end = now + left - END_MARGIN
        return known.end if known and known.end and abs(known.end - end) < END_MARGIN else end

    async def release(self, request: HostRequest, machines: Sequence[Machine]) -> Collection[str]:
        await self._withdraw(request, [machine.name for machine in machines if machine.name])
        jobs, ids = self._jobs_of(request, await self._list()), {machine.id for machine in machines}
        alive = [id for id, job in jobs.items() if id in ids and not job.has_ended]
        if alive and (result := await self._commands.run(self._scheduler.cancel(alive))).code:
            raise result.error
        return ids.difference(alive)

    # The other cluster's listing

    async def _list(self) -> list[OuterJob]:
        await self._on_disk(lambda: self._folder.mkdir(0o700, parents=True, exist_ok=True))
        scheduler = self._scheduler
        result = await self._commands.run(scheduler.list_jobs(self._prefix))
        if scheduler.no_jobs and scheduler.no_jobs.search(result.err + result.out):
            return []
        if result.code or (scheduler.no_jobs and not result.out.strip()):
            raise result.error
        return [scheduler.read_job(line) for line in result.out.splitlines() if self._prefix in line]

    def _job_prefix(self, request: HostRequest) -> str:
        """The start of its jobs' names. It depends on the time, since a restored journal gives out old keys again."""
        return f"{self._prefix}{hashlib.sha256(f'{request.key} {request.time:.3f}'.encode()).hexdigest()[:6]}-"

    def _jobs_of(self, request: HostRequest, listing: Iterable[OuterJob]) -> dict[str, OuterJob]:
        prefix = self._job_prefix(request)
        return {job.id: job for job in listing if job.name.startswith(prefix)}

    def _host(self, request: HostRequest, job: OuterJob) -> str:
        return job.name.removeprefix(self._job_prefix(request))

    # Files

    async def _on_disk(self, work: Callable[[], object]) -> None:
        """Work in a thread, since a shared file system may hang."""
        try:
            await asyncio.to_thread(work)
        except OSError as error:
            raise XceError(f"cannot write in {self._folder}: {error.strerror}") from None

    async def _withdraw(self, request: HostRequest, hosts: Iterable[str]) -> None:
        """Delete the files that these allocations would start from."""

        def delete() -> None:
            for host in hosts:
                (self._folder / f"{self._job_prefix(request)}{host}.json").unlink(missing_ok=True)

        await self._on_disk(delete)

    def _prune(self) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        for path in self._folder.glob(f"{self._prefix}*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - KEEP_LOGS:
                    path.unlink()

    def _log_summary(self, name: str) -> str:
        path = self._folder / f"{name}.log"
        try:
            with path.open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
                lines = file.read().decode(errors="replace").splitlines()
        except OSError:
            return f". It wrote no log: it never ran, or its machine cannot write in {self._folder}"
        own = [line for line in lines if line.startswith(allocation_node.FAILURE)]
        return f". See {path}" + (f": {one_line(own[-1].removeprefix(allocation_node.FAILURE)[:300])}" if own else "")
