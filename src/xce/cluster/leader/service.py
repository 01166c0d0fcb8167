"""One term of a leader: it wires up the engine, the hosts and the clients, from takeover until it steps down."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec import msgpack

from xce.cluster.agent.config_file import update_config_file
from xce.cluster.agent.peek import SERVICE as PEEK_SERVICE
from xce.cluster.elastic.manager import ElasticManager
from xce.cluster.elastic.stored import stored_state
from xce.cluster.leader import peek
from xce.cluster.leader.commit_log import ReplicatedLog
from xce.cluster.leader.config_edits import find_edit
from xce.cluster.leader.elastic_members import LeaderMembers
from xce.cluster.leader.heartbeats import HeartbeatTracker
from xce.cluster.leader.hosts import HostManager, first_host
from xce.cluster.leader.membership import Members
from xce.cluster.leader.node_channel import NodeChannel
from xce.cluster.leader.requests import LeaderRequests
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.replica import Replica
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.messages import LEVEL, Heartbeat, NodeState, NodeStopping, OpenTunnel, Reports, Up
from xce.commands.effects import Peek
from xce.config.differences import checksums, describe_differences
from xce.config.membership import Membership
from xce.core import Controller
from xce.journal import Journal
from xce.model.audit import CONFIGURATION, DAEMON
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.orders import Ended
from xce.protocol.launcher import StartTask
from xce.server.clients.connection import Caller, Connection, RetryLater
from xce.server.clients.listener import serve_connection
from xce.server.engine import Engine, utc_offset
from xce.server.licences.poller import poll_licence_servers
from xce.server.process.home import Home, Options
from xce.server.rpc.context import handlers_in
from xce.server.rpc.dispatch import HANDLERS
from xce.server.service import Service

log = logging.getLogger("xce")

HOST_LEASE = "host_lease"  # the journal's fact that holds the longest host lease that may still be running
LEADER_LEVEL = "leader_level"  # the fact that holds the latest leader's `LEVEL`; 0.1.0 wrote none
_SNAPSHOT_INTERVAL = 10  # seconds between two checks of the stream's size


def longest_host_lease(journal: Journal) -> float:
    """Return the longest host lease, in seconds, that an earlier leader may have granted."""
    stored = journal.fact(HOST_LEASE)
    return msgpack.decode(stored, type=float) if stored else 0.0


class Leader(Service):
    """The `Service` of a shared cluster. It receives the nodes' messages and serves their users' commands."""

    is_one_machine = False

    def __init__(
        self, bus: Bus, lease: LeaderLease, replica: Replica, members: Members, controller: Controller
    ) -> None:
        super().__init__(Home(bus.node.folder), Options())
        self.node, self.members, self.leader = bus.node, members, bus.node.name
        self._lease, self._replica = lease, replica
        self._earlier_lease = longest_host_lease(replica.journal)
        self.epoch = replica.position.epoch
        self.heartbeats = HeartbeatTracker(bus, members, self.epoch, lambda: lease.is_held, self._earlier_lease, self)
        self.host_manager = HostManager(controller, members, self.heartbeats, self.apply_members, self.node.name)
        self.engine = Engine(controller, ReplicatedLog(replica), self.host_manager)
        self.requests = LeaderRequests(self.node, members, self.heartbeats, self.host_manager, self.engine)
        self._handlers = {**HANDLERS, **handlers_in(self.requests)}
        self._elastic_members = LeaderMembers(self.engine, members, self.heartbeats, self.host_manager)
        controller.elastic.start(self._elastic_members, stored_state(replica.journal))
        self._clients: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Lead the cluster. This ends only by an exception."""
        self.host_manager.update_availability(self.engine.controller.config.hosts)
        self.host_manager.note_former_members()
        self.heartbeats.open()
        self.engine.current().audit("", DAEMON, self.node.name, "became the leader")
        try:
            await first_of(
                self.engine.run_until_failure(),
                self._tick_forever(),
                self._take_snapshots(),
                self.unix_groups.run(),
                self.interactive_relay.run(),
                poll_licence_servers(self.engine, self.home.path),
                ElasticManager(self.engine, self.node, self.issue_token).run(),
            )
        finally:
            self.heartbeats.close()
            for task in self._clients:
                task.cancel()
            await asyncio.gather(*self._clients, return_exceptions=True)

    async def _tick_forever(self) -> None:
        """Check heartbeats and host leases, and apply load reports, about once a second."""
        timing = self.node.timing
        while True:
            await asyncio.sleep(min(1, timing.heartbeat / 2))
            self.heartbeats.tick()
            self.engine.current().set_utc_offset(utc_offset())
            self.host_manager.apply_heartbeats()
            self.host_manager.multi_host.review()
            self._elastic_members.delete_returned()
            if self._earlier_lease > timing.host_lease and self.heartbeats.has_outlived_earlier_leases:
                self._earlier_lease = timing.host_lease
                self.host_manager.facts[HOST_LEASE] = msgpack.encode(timing.host_lease)

    async def _take_snapshots(self) -> None:
        """Snapshot the journal whenever the stream has grown enough, so that it can be trimmed."""
        while True:
            await asyncio.sleep(_SNAPSHOT_INTERVAL)
            try:
                if self._lease.is_held and await self._replica.wants_snapshot():
                    await self._replica.take_snapshot(self._write_record)
            except (XceError, OSError) as error:
                log.warning("No snapshot was taken: %s", error)

    async def _write_record(self) -> None:
        self.host_manager.facts[LEADER_LEVEL] = msgpack.encode(LEVEL)
        await self.engine.committed()

    # Messages from the nodes

    def on_message(self, channel: NodeChannel, message: Up) -> None:
        match message:
            case Reports(reports):
                reports = self.engine.controller.report_usage(channel.name, reports)
                # Mere usage waits for the next tick's turn, or each host's message would cause a session.
                if any(isinstance(report, Ended) or report.is_urgent for report in reports):
                    self.engine.current()
                self.host_manager.take_reports(channel, reports)
            case NodeState():
                self.host_manager.take_state(channel, message)
                self.engine.wake()
            case NodeStopping():
                channel.is_stopping = True
                channel.tunnels.expect_close()
                self.on_change(channel.name)
            case _:
                channel.tunnels.take(message)

    def on_open(self, channel: NodeChannel, opening: OpenTunnel, connection: Connection) -> None:
        """Serve a user's connection that a node has tunnelled to the leader."""
        conf_dir = channel.state.conf_dir if channel.state else ""
        caller = Caller(opening.user, channel.name, conf_dir, opening.is_daemon, is_outdated=channel.level == 0)
        task = asyncio.create_task(serve_connection(self, connection, caller, self._handlers))
        self._clients.add(task)
        task.add_done_callback(self._clients.discard)

    def on_heartbeat(self, name: str, heartbeat: Heartbeat) -> None:
        self.host_manager.take_heartbeat(name, heartbeat)

    def on_change(self, name: str) -> None:
        self.host_manager.note_change(name)
        self.engine.wake()

    # For commands and requests

    def call(self, host: str, service: str) -> Connection:
        """Open a connection to one of a node's `xce.cluster.agent.agent.SERVICES`."""
        member = self.members.by_name.get(host)
        if member is None:
            raise XceError(f"Host {host} is not in the cluster")
        node = self.heartbeats.of(member)
        if not (node.channel and node.is_reachable):
            raise XceError(f"Host {host} does not answer")
        return node.channel.tunnels.open(service=service)

    async def peek(self, client: Connection, effect: Peek) -> str | None:
        if effect.is_resumed and not self.is_reachable(host := first_host(effect.job)):
            raise RetryLater(f"Host {host} does not answer")
        try:
            reader = self.call(first_host(effect.job), PEEK_SERVICE)
        except XceError as error:
            return str(error)
        return await peek.relay(self.engine, effect, reader, client)

    def start_task(self, job: Job, order: StartTask) -> None:
        self.host_manager.multi_host.start_task(job, order)
        self.engine.wake()

    async def reconfigure(self, by: str, comment: str = "") -> str | None:
        edit = await find_edit(self.node, self.members, self.call)
        if edit is None:
            reachable = (each for each in self.members.by_name.values() if self.heartbeats.of(each).is_reachable)
            checked = sorted({self.node.name, *(each.name for each in reachable if "controller" in each.roles)})
            return f"Nothing has changed: xce.toml in the node's folder has not been edited on {' or '.join(checked)}"
        self.engine.reconfigure(self.members.config(self.user, edit.text, edit.source))
        differences = describe_differences(checksums(self.members.text), checksums(edit.text))
        self.engine.controller.audit(by, CONFIGURATION, edit.source, "reloaded", comment, differences)
        self.members.set_text(edit.text)
        self.members.host_tables(self.engine.controller.config)
        await self.engine.committed()
        update_config_file(self.node, edit.text)
        log.info("Loaded the configuration from %s", edit.source)
        return None

    async def check_config(self) -> str | None:
        edit = await find_edit(self.node, self.members, self.call)
        if edit is None:
            return "xce.toml has not been edited on any reachable controller"
        self.engine.controller.check_config(self.members.config(self.user, edit.text, edit.source))
        return None

    async def issue_token(self, names: Sequence[str], seconds: float) -> tuple[str, str]:
        """Make and commit a join token for machines that XCE requests, and return its id and text. Raises XceError."""
        id, token = self.requests.issuer.create_token("", names, seconds)
        if failure := await self.engine.committed():
            raise failure
        return id, token.text

    def elim_problems(self) -> list[str]:
        return self.host_manager.elims.problems()

    def is_reachable(self, host: str) -> bool:
        member = self.members.by_name.get(host)
        if member is None:  # it will never answer, so nothing waits for it
            return True
        node = self.heartbeats.of(member)
        return bool(node.channel and node.is_reachable)

    def client_hosts(self) -> int:
        members = self.members.by_name.values()
        return sum("host" not in member.roles and self.heartbeats.of(member).is_reachable for member in members)

    def apply_members(self) -> None:
        """Rebuild the configuration after a change in the members or their hardware."""
        self.engine.reconfigure(self.members.config(self.user))

    def membership(self) -> Membership:
        return self.members.membership(self.user)

    def describe(self) -> dict[str, object]:
        return {"leader": self.node.name, "config": "xce.toml, in each controller's folder"}
