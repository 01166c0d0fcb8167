"""The leader's driver of `ElasticPolicy`: it runs trials in a fork, stores the state and calls the providers."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from xce.cluster.elastic.allocations.provider import AllocationProvider
from xce.cluster.elastic.provider import HostProvider
from xce.cluster.elastic.resource_connector import ResourceConnector
from xce.cluster.node import Node
from xce.config.schema import Provider
from xce.core import Controller, try_new_hosts
from xce.explain.forking import Work
from xce.model.errors import XceError
from xce.protocol.elastic import HostRequest, RequestReport
from xce.server.engine import Engine
from xce.server.rpc.explain import TIMEOUT, answer_in_copy
from xce.sim.history import MemoryHistory
from xce.util.text import duration

log = logging.getLogger("xce")

PROVIDERS: Mapping[str, Callable[[Provider, Node], HostProvider]] = {
    "resource_connector": ResourceConnector,
    "slurm": AllocationProvider,
    "lsf": AllocationProvider,
}

_LONGEST_TICK = 1.0  # seconds
_PAUSE_FACTOR = 5  # the pause after a trial is at least this many times its length

T = TypeVar("T")


class ElasticManager:
    """Asks for machines and returns them, for one term of a leader. Each provider has at most one task at a time."""

    def __init__(
        self, engine: Engine, node: Node, issue_token: Callable[[Sequence[str], float], Awaitable[tuple[str, str]]]
    ) -> None:
        self._engine, self._node, self._issue_token = engine, node, issue_token
        self._policy = engine.controller.elastic
        self._unsent: set[str] = set()  # the keys of this term's requests that no provider has been given yet
        self._providers: dict[str, tuple[Provider, HostProvider]] = {}
        self._polls: dict[str, asyncio.Task[None]] = {}
        self._next_poll: dict[str, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_checking_demand())
            while True:
                if self._policy.state.requests:
                    with self._engine.logging_errors():
                        self._engine.current()
                        self._policy.review()
                        self._start_polls(tasks)
                await asyncio.sleep(min(self._interval / 2, _LONGEST_TICK))

    @property
    def _interval(self) -> float:
        providers = self._engine.controller.config.providers.values()
        return min((provider.interval for provider in providers), default=2 * _LONGEST_TICK)

    async def _keep_checking_demand(self) -> None:
        await asyncio.sleep(
            3 * self._node.timing.heartbeat
        )  # hosts that have yet to reconnect would seem to be missing
        while True:
            began = time.monotonic()
            with self._engine.logging_errors():
                if self._engine.controller.config.templates and self._engine.current().elastic.may_need_hosts():
                    await self._check_demand()
            await asyncio.sleep(max(self._interval, _PAUSE_FACTOR * (time.monotonic() - began)))

    async def _check_demand(self) -> None:
        def prepare(controller: Controller) -> Work:
            return lambda: json.dumps(try_new_hosts(controller.start_what_if(MemoryHistory()).controller).wanted)

        try:
            wanted = json.loads(await answer_in_copy(self._engine, prepare, TIMEOUT))
        except XceError as error:
            log.warning("Could not check whether elastic hosts would help: %s", error)
            return
        self._engine.current()
        for request in self._policy.plan(wanted, self._node.name):
            self._unsent.add(request.key)
            self._next_poll[request.provider.name] = 0

    # Calls to the providers

    def _start_polls(self, tasks: asyncio.TaskGroup) -> None:
        configured, now = self._engine.controller.config.providers, time.monotonic()
        tables = {request.provider.name: request.provider for request in self._policy.state.requests.values()}
        for name, stored in tables.items():
            if now >= self._next_poll.get(name, 0) and (name not in self._polls or self._polls[name].done()):
                table = configured[name] if name in configured and configured[name].type == stored.type else stored
                self._next_poll[name] = now + table.interval
                self._polls[name] = tasks.create_task(self._poll(table))

    async def _poll(self, table: Provider) -> None:
        with self._engine.logging_errors():  # no failure here may end the leader's term
            if table.name not in self._providers or self._providers[table.name][0] != table:
                self._providers[table.name] = table, PROVIDERS[table.type](table, self._node)
            provider = self._providers[table.name][1]
            for request in self._requests_of(table):
                if request.key in self._unsent:
                    self._unsent.remove(request.key)
                    await self._ask(table, provider, request)
                if request.provider_id is None and not request.is_complete:
                    await self._find(table, provider, request)
            if accepted := [request for request in self._requests_of(table) if request.provider_id is not None]:
                await self._read_status(table, provider, accepted)
            for request in self._requests_of(table):
                if request.returning:
                    await self._release(table, provider, request)

    def _requests_of(self, table: Provider) -> list[HostRequest]:
        return [each for each in self._policy.state.requests.values() if each.provider.name == table.name]

    async def _ask(self, table: Provider, provider: HostProvider, request: HostRequest) -> None:
        log.info("Asking provider %s for %d of template %s", table.name, request.count, request.template.name)
        try:
            id, token = await self._issue_token(request.token_names, max(1, request.template.boot_timeout))
            self._policy.set_token(request, id)
            self._policy.accepted(request, await self._call(table, lambda: provider.request(request, token)))
        except XceError as error:
            self._policy.request_failed(request, f"provider {table.name} failed: {error}")

    async def _find(self, table: Provider, provider: HostProvider, request: HostRequest) -> None:
        with self._noting_failure(table, [] if request.has_failed else [request]):  # the first failure says more
            self._policy.accepted(request, await self._call(table, lambda: provider.find(request)))

    async def _read_status(self, table: Provider, provider: HostProvider, requests: list[HostRequest]) -> None:
        with self._noting_failure(table, requests):
            reports = await self._call(table, lambda: provider.status(requests))
            for request in requests:
                if request.key in self._policy.state.requests:
                    self._policy.report(request, reports.get(request.key, RequestReport()))

    async def _release(self, table: Provider, provider: HostProvider, request: HostRequest) -> None:
        machines = request.returning
        with self._noting_failure(table, [request]):
            self._policy.returned(request, set(await self._call(table, lambda: provider.release(request, machines))))

    @contextmanager
    def _noting_failure(self, table: Provider, requests: Sequence[HostRequest]) -> Iterator[None]:
        """Show a call's failure in the requests' notes, until a call succeeds."""
        prefix = f"provider {table.name} failed: "
        try:
            yield
        except XceError as error:
            for request in requests:
                self._policy.note(request, f"{prefix}{error}")
        else:
            for request in requests:
                if request.note.startswith(prefix) and not request.returning:
                    self._policy.note(request, "")

    async def _call(self, table: Provider, call: Callable[[], Awaitable[T]]) -> T:
        """Commit what led to a call, and then make it. A leader that has lost its lease gets no further."""
        if failure := await self._engine.committed():
            raise failure
        try:
            async with asyncio.timeout(table.call_timeout):
                return await call()
        except TimeoutError:
            raise XceError(f"it did not answer in {duration(table.call_timeout)}") from None
        except OSError as error:
            raise XceError(str(error)) from None
        finally:
            self._engine.current()
