"""Runs a b* command in the daemon, for a client that only passes its input and output."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, assert_never, cast

from xce.client import wire
from xce.commands import registry
from xce.commands.effects import (
    Attach,
    Call,
    Effect,
    Err,
    EstimateStarts,
    ListHooks,
    NotExecutable,
    Out,
    Peek,
    Read,
    ReadFiles,
    ReadStatistics,
    Reconfigure,
    ResumePoint,
    RunHooks,
    Wait,
)
from xce.commands.submit.pipeline import check_storable
from xce.config.old_hosts import OLD_RELEASE
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.selection import JobRef
from xce.model.spec import JobSpec
from xce.protocol.cluster import Cluster
from xce.server.clients.connection import Caller, Connection, RetryLater
from xce.server.clients.hooks import ask_client
from xce.server.engine import Engine
from xce.server.pacing import SLICE, let_others_run
from xce.server.rpc.explain import estimate_starts
from xce.server.service import Service


class ClusterView:
    """A command's proxy for the engine's controller, which may be replaced while the command runs.

    It records whether the command changed anything, and the interactive job that it submitted.
    """

    def __init__(self, engine: Engine, *, is_crowded: bool = False) -> None:
        self._engine = engine
        self._is_crowded = is_crowded
        self.interactive_job: int | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine.controller, name)

    def submit(self, spec: JobSpec, contents: Mapping[bytes, bytes], key: str | None = None) -> Job:
        if self._is_crowded and spec.program.interactive:  # once submitted, it needs its connection
            raise RetryLater
        job = self._engine.controller.submit(spec, contents, key)
        if spec.program.interactive:
            self.interactive_job = job.id
        return job

    def modify(self, by: str, ref: JobRef, change: Callable[[JobSpec], JobSpec]) -> None:
        self._engine.controller.modify(by, ref, lambda spec: self._checked(change(spec)))

    def _checked(self, spec: JobSpec) -> JobSpec:
        check_storable(spec)
        return spec


class CommandRunner:
    """Steps one command's generator, and performs each effect once the changes before it are durable."""

    def __init__(self, service: Service, client: Connection, caller: Caller, payload: bytes) -> None:
        self._service = service
        self._engine = service.engine
        self._client = client
        self._caller, self._call = caller, _read_call(payload, caller, service)
        self._view = ClusterView(service.engine, is_crowded=client.is_crowded)
        self._has_changes = False  # whether the command has asked for a change since the last commit
        self._may_warn = self._call.stderr_is_terminal
        self._busy_seconds = 0.0  # in steps, since it last let other commands run
        self._has_hung_up = False

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task
        if self._client.is_lost:
            return
        self._client.on_hang_up = partial(self._on_hang_up, task)
        self._engine.perfmon.count_command(self._call.command, time.monotonic())
        try:
            code = await self._run_steps()
        except BaseException as error:
            job_id = self._view.interactive_job
            is_gone = self._has_hung_up or isinstance(error, XceError) or self._call.resume is None
            self._service.interactive_relay.on_client_lost(self._client, is_gone=is_gone and job_id is not None)
            if job_id and self._service.stopping.is_set() and not self._engine.controller.unfinished(JobRef(job_id)):
                raise XceError(f"{wire.SHUT_DOWN}, and the job has ended") from None  # so it waits for no restart
            raise
        self._service.interactive_relay.on_client_lost(self._client, is_gone=False)
        for note in self._service.notes() if self._call.stderr_is_terminal else ():
            self._client.post(wire.ERR, os.fsencode(f"Note: {note}.\n"))
        self._client.post(wire.EXIT, b"%d" % code)

    def _on_hang_up(self, task: asyncio.Task[Any]) -> None:
        self._has_hung_up = not self._client.is_cut_off
        task.cancel()

    async def _run_steps(self) -> int:
        with closing(registry.run(self._call, cast(Cluster, self._view))) as steps:
            answer = None
            while True:
                try:
                    effect = self._step(steps, answer)
                except StopIteration as end:
                    await self._commit()
                    return int(end.value)
                answer = await self._perform(effect)
                if self._busy_seconds > SLICE and isinstance(effect, Out | Err):
                    self._busy_seconds = 0.0
                    await let_others_run()

    def _step(self, steps: Generator[Effect, Any, int], answer: object) -> Effect:
        """Run the command up to its next effect, and note whether it asked for a change."""
        controller = self._engine.current()
        writes, began = controller.write_count, time.monotonic()
        try:
            return steps.send(answer)
        finally:
            self._has_changes |= controller.write_count != writes
            self._busy_seconds += time.monotonic() - began

    async def _commit(self) -> None:
        failure = await self._engine.committed()
        if failure and self._has_changes:
            self._view.interactive_job = None  # its id may be reused for another job
            raise failure
        self._has_changes = False
        if self._engine.failure and self._may_warn:
            self._may_warn = False
            self._client.post(wire.ERR, os.fsencode(f"Note: No job starts at present. {self._engine.failure}.\n"))

    async def _perform(self, effect: Effect) -> object:
        if isinstance(effect, ResumePoint):
            self._view.interactive_job = effect.interactive_job
        if self._view.interactive_job is not None:
            self._service.interactive_relay.on_client(self._view.interactive_job, self._client)
        if self._client.is_crowded and (isinstance(effect, Wait) or (isinstance(effect, Peek) and effect.follow)):
            await self._commit()
            raise RetryLater
        if isinstance(effect, Wait):
            await self._wait(effect)
            return None
        await self._commit()
        match effect:
            case Out(text) | Err(text):
                await self._client.send(wire.OUT if isinstance(effect, Out) else wire.ERR, os.fsencode(text))
            case Read(path, limit):
                self._client.post(wire.READ, os.fsencode(str(limit) if path is None else f"{limit} {path}"))
                return await self._receive_answer()
            case ReadFiles(paths, limit):
                for each in paths:
                    self._client.post(wire.READ, os.fsencode(f"{limit} {each}"))
                return [await self._receive_answer() for _ in paths]
            case ListHooks() | RunHooks():
                if self._caller.is_outdated:
                    raise XceError(f"Host {self._caller.host} must be upgraded: {OLD_RELEASE} cannot run esubs")
                return await ask_client(self._client, effect)
            case Peek():
                return await self._service.peek(self._client, effect)
            case Attach(job):
                await self._service.interactive_relay.attach(self._client, job, self._call.resume is not None)
            case ResumePoint(state, until, _):
                seconds = math.inf if until is None else until - time.time()
                self._client.post(wire.RESUME_POINT, f"{seconds} {state}".encode())
            case ReadStatistics(finished_since):
                return self._service.statistics(finished_since)
            case EstimateStarts():
                return await estimate_starts(self._engine, effect)
            case Reconfigure(check_only, by, comment):
                service = self._service
                try:
                    if note := await (service.check_config() if check_only else service.reconfigure(by, comment)):
                        self._client.post(wire.ERR, os.fsencode(f"Note: {note}.\n"))
                except XceError as error:
                    return str(error)
            case _:
                assert_never(effect)
        return None

    async def _wait(self, wait: Wait) -> None:
        with self._engine.watching(wait.jobs) as changed:  # before the commit, whose session may be the awaited change
            await self._commit()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if wait.until is None else wait.until - time.time()):
                    while await changed.wait() and not wait.is_over():
                        changed.clear()

    async def _receive_answer(self) -> bytes | str:
        kind, payload = await self._client.receive(wire.ANSWER + wire.NOT_EXECUTABLE + wire.ERROR)
        if kind == wire.ERROR:
            return os.fsdecode(payload)
        return payload if kind == wire.ANSWER else NotExecutable(payload)


def _read_call(payload: bytes, caller: Caller, service: Service) -> Call:
    """Decode the frame with which a client starts a command."""
    version, *fields = os.fsdecode(payload).split("\0")
    if version != wire.VERSION.decode():
        raise XceError("The daemon runs another version of XCE. Restart it with 'xce down' and 'xce up'")
    try:
        command, key, cwd, umask, terminals, count, *rest = fields
        words, entries, mask = rest[: int(count)], rest[int(count) :], int(umask) & 0o777
        if not (key.isascii() and 0 < len(key) <= 64):
            raise ValueError(key)
        resume, _, offset = terminals[2:-1].partition("@")
        resume_offset = int(offset) % 2**63 if offset else None
    except ValueError:
        raise XceError("This is not XCE's protocol") from None
    if command not in registry.COMMANDS:
        raise XceError(f"The daemon has no command {command[:40]!a}")
    return Call(
        command=command,
        argv=words,
        user=caller.user,
        host=caller.host,
        cwd=cwd,
        environment=dict([entry.split("=", 1) for entry in entries if "=" in entry]),
        umask=mask,
        stdin_is_terminal=terminals.startswith("1"),
        stderr_is_terminal=terminals.endswith("1"),
        key=f"{caller.user}:{key}",
        conf_dir=caller.conf_dir,
        leader=service.leader,
        config_file=service.private_config_file,
        resume=resume if terminals[1:2] == wire.CAN_RESUME else None,
        resume_offset=resume_offset,
    )
