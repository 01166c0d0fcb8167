"""A node's agent process. It tunnels local users' connections to the leader, and on a host it runs the jobs."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from xce.client import wire
from xce.cluster.admin import server_list
from xce.cluster.agent import config_file, controller_monitor, peek
from xce.cluster.agent.job_relay import JobRelay
from xce.cluster.agent.uplink import Sample, Uplink
from xce.cluster.node import Node
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import CloseTunnel, Credit, Data, Down, NodeState, NodeStopping, OpenTunnel, Setup
from xce.cluster.transport.multiplexer import Multiplexer, join
from xce.model.errors import XceError
from xce.protocol.elims import ElimSettings
from xce.protocol.requests import REQUESTS, Retry
from xce.server.clients.acceptor import Acceptor
from xce.server.clients.connection import FIRST_FRAME_TIMEOUT, Connection, ConnectionClosed, allow_many_descriptors
from xce.util.system import user_name, write_atomic
from xce.worker import host_lease
from xce.worker.probes.elims import Elims

log = logging.getLogger("xce")

SERVICES: dict[str, Callable[[Node, Connection], Awaitable[None]]] = {
    config_file.SERVICE: config_file.serve,
    peek.SERVICE: peek.serve,
}
"""The services that the leader may call on a node."""

_STOP_TIMEOUT = 1
_NSS_THREADS = ThreadPoolExecutor(4, "nss")
_TRIES = 3


class Agent:
    """Owns the node's socket, its uplink to the leader and, on a host, the job relay."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._bus = Bus(node)
        self._uplink = Uplink(self._bus, _machine_id(node.folder), self, self._sample)
        self._jobs = JobRelay(node, self._uplink.reconnect) if "host" in node.roles else None
        self._elims = Elims()  # not the host agent's: a leader that runs no jobs has elims too
        self._tunnels: Multiplexer | None = None
        self._lease_renewed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        connection = asyncio.create_task(self._bus.run())
        work = [self._uplink.run(), self._elims.run()]
        if "controller" in self._node.roles:
            work.append(controller_monitor.run(self._node))
        if self._jobs:
            await self._jobs.host_agent.try_connect()  # without a launcher, the node still serves its users
            work += [*self._jobs.host_agent.background_loops(), self._jobs.reporter.run()]
        allow_many_descriptors()  # only now, so that the launcher and its jobs keep the usual limit
        server = self._listen()
        try:
            await first_of(asyncio.shield(connection), *work)
        finally:
            server.close()
            await self._stop()
            connection.cancel()

    def _listen(self) -> Acceptor:
        path = self._node.socket
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        return Acceptor(self._node.folder, path, self._on_client, 0o666 if os.geteuid() == 0 else 0o600)

    async def _stop(self) -> None:
        """Tell the leader that this node is stopping, and detach from the launcher. Jobs keep running."""
        if link := self._uplink.link:
            link.put(NodeStopping())
            with suppress(TimeoutError):
                async with asyncio.timeout(_STOP_TIMEOUT):
                    while link.backlog:
                        await asyncio.sleep(0.02)
        if self._jobs:
            await self._jobs.host_agent.close()

    def _sample(self) -> Sample:
        report = self._elims.report()
        elims = report if report.values or report.missing else None
        if self._jobs is None:
            return {}, {}, elims
        agent = self._jobs.host_agent
        try:
            return agent.sample_load(), agent.report_script.values, elims
        except OSError:
            return {}, agent.report_script.values, elims

    # Events from the uplink

    def on_channel(self, link: ReliableChannel[Down] | None) -> None:
        if self._tunnels:
            self._tunnels.close()
        self._tunnels = Multiplexer(link, self._on_call, is_leader=False) if link else None
        if link:
            state = NodeState(str(self._node.conf_dir))
            if self._jobs:
                self._jobs.on_connected(link, state)
            else:
                link.put(state)

    def on_message(self, message: Down) -> None:
        if isinstance(message, (OpenTunnel, Data, Credit, CloseTunnel)):
            assert self._tunnels
            self._tunnels.take(message)
        elif isinstance(message, Setup):
            self._apply_setup(message)
        elif self._jobs:
            self._jobs.handle(message)

    def on_lease(self, until: float, usage_factor: int) -> None:
        self._lease_renewed.set()
        if self._jobs:
            self._jobs.reporter.usage_factor = usage_factor
            try:
                host_lease.extend(self._node.host_lease, until)
            except OSError as error:
                log.error("Cannot extend the host lease, so rerunnable jobs will be stopped: %s", error)

    def on_revoked(self) -> None:
        self._elims.configure(ElimSettings())
        if self._jobs:
            self._jobs.end_all_jobs("The host has been revoked.")

    def _apply_setup(self, setup: Setup) -> None:
        """Apply the leader's launcher settings, and write lsf.conf and the other generated files."""
        if self._jobs:
            self._jobs.configure(setup.settings)
        if setup.plan:
            server_list.follow(self._node, setup.plan)
        elims = setup.elims or ElimSettings()
        self._elims.configure(replace(elims, environment={**elims.environment, "XCE_SERVER": str(self._node.socket)}))
        try:
            for name, text in setup.conf_files.items():
                write_atomic(self._node.conf_dir / name, os.fsencode(text), 0o644)
            for path in (self._node.conf_dir, *self._node.conf_dir.rglob("*")):  # every user's clients read them
                path.chmod(0o755 if path.is_dir() else 0o644)
        except OSError as error:
            log.warning("Cannot write lsf.conf: %s", error)

    def _on_call(self, opening: OpenTunnel, leader: Connection) -> None:
        """Serve the leader's call of one of the `SERVICES`."""

        async def serve() -> None:
            if opening.service not in SERVICES:
                raise XceError(f"Host {self._node.name} has no service {opening.service}. Upgrade its XCE")
            await SERVICES[opening.service](self._node, leader)

        self._serve(leader, serve())

    # Local users

    def _on_client(self, client: Connection) -> None:
        self._serve(client, self._forward_to_leader(client))

    async def _forward_to_leader(self, client: Connection) -> None:
        """Tunnel a client to the leader. A request that is safe to repeat is retried across a failover."""
        is_daemon = client.uid == os.geteuid()
        if not is_daemon and os.geteuid() != 0:  # only root can run jobs as other users
            raise XceError(f"This node serves only {user_name(os.geteuid())}, because it was not started by root")
        async with asyncio.timeout(FIRST_FRAME_TIMEOUT):
            kind, payload = await client.receive(wire.FIRST_FRAMES)
        timing = self._node.timing
        timeout = timing.leader_lease + 2 * timing.heartbeat if kind == wire.REQUEST else timing.host_lease / 2
        is_repeatable = kind == wire.REQUEST and _is_repeatable(payload)
        needs_reply = kind == wire.CALL or is_repeatable
        user = await self._user_of(client.uid)
        for _ in range(_TRIES):
            tunnels = await self._await_leader(timeout)
            if client.is_lost and needs_reply:
                return
            leader = tunnels.open(user, is_daemon=is_daemon)
            if client.is_crowded and self._uplink.leader_level:
                leader.post(wire.LOW_ON_FDS)
            leader.post(kind, payload)
            if needs_reply:  # other connections, such as a job's output, are forwarded to their end
                client.on_hang_up = leader.abort
            if is_repeatable:
                try:
                    await client.write(await leader.read())
                except ConnectionClosed:
                    continue
            await join(client, leader)
            return

    async def _user_of(self, uid: int) -> str:
        """Look a user up in a thread, since LDAP may hang. Shepherds use the agent's own account and never wait."""
        if uid == os.geteuid():
            return user_name(uid)
        return await asyncio.get_running_loop().run_in_executor(_NSS_THREADS, user_name, uid)

    async def _await_leader(self, timeout: float) -> Multiplexer:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self._uplink.is_live and not self._uplink.refusal:
                    self._lease_renewed.clear()
                    await self._lease_renewed.wait()
        if not (self._uplink.is_live and self._tunnels):
            raise XceError(f"{wire.NO_LEADER} {self._node.name}: {self._uplink.problem}")
        return self._tunnels

    def _serve(self, connection: Connection, work: Coroutine[Any, Any, None]) -> None:
        async def serve() -> None:
            try:
                await work
            except (ConnectionClosed, TimeoutError):
                pass
            except (XceError, OSError) as error:
                connection.post(wire.ERROR, str(error).encode(errors="backslashreplace"))
            finally:
                connection.close()

        task = asyncio.create_task(serve())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class _Request(msgspec.Struct):
    name: str


def _is_repeatable(request: bytes) -> bool:
    try:
        return REQUESTS[msgspec.json.decode(request, type=_Request).name].retry is Retry.AGENT
    except (KeyError, ValueError, RecursionError):
        return False


async def run(node: Node) -> None:
    """Run the agent role of a node until it is cancelled."""
    await Agent(node).run()


def _machine_id(folder: Path) -> str:
    """Identify this installation, so that the leader can tell a restart from a copy of the certificate."""
    return f"{os.uname().nodename} {folder} {folder.stat().st_ino}"
