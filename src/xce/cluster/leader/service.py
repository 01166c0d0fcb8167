"""One term of a leader: the wiring of its engine, its hosts and its clients, from takeover until it is deposed."""

import asyncio
import logging
from collections.abc import Iterable

from msgspec import msgpack

from xce.cluster.agent import peek
from xce.cluster.leader.config_file import edited_config, follow_config
from xce.cluster.leader.engine import LeaderEngine
from xce.cluster.leader.heartbeats import HeartbeatTracker, NodeChannel
from xce.cluster.leader.hosts import HostManager, first_host
from xce.cluster.leader.membership import Members
from xce.cluster.leader.requests import LeaderRequests
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.replica import Replica
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.messages import Heartbeat, NodeState, NodeStopping, OpenTunnel, Reports, Setup, Up
from xce.commands.conf_files import conf_environment, conf_files
from xce.commands.effects import Peek
from xce.config.membership import Membership
from xce.config.schema import Config
from xce.core import Controller
from xce.journal import Journal
from xce.model.errors import XceError
from xce.model.job import Job
from xce.protocol.launcher import StartTask
from xce.server.clients.connection import Caller, Connection
from xce.server.clients.listener import serve_connection
from xce.server.engine import utc_offset
from xce.server.notify import Notifier
from xce.server.process.home import Home, Options
from xce.server.rpc.context import handlers_in
from xce.server.rpc.dispatch import HANDLERS
from xce.server.service import Service, worker_settings

log = logging.getLogger("xce")

HOST_LEASE = "host_lease"  # the longest that any leader may still have to honour
_SNAPSHOT_INTERVAL = 10  # seconds between two looks at the stream's size


def longest_host_lease(journal: Journal) -> float:
    stored = journal.facts(HOST_LEASE).get(HOST_LEASE)
    return msgpack.decode(stored, type=float) if stored else 0.0


class Leader(Service):
    engine: LeaderEngine
    is_one_machine = False

    def __init__(self, bus: Bus, lease: LeaderLease, replica: Replica, roster: Members, controller: Controller) -> None:
        super().__init__(Home(bus.node.folder), Options())
        self.node, self.roster, self.leader = bus.node, roster, bus.node.name
        self._lease, self._replica = lease, replica
        self._earlier_lease = longest_host_lease(replica.journal)
        self.epoch = replica.position.epoch
        self.contacts = HeartbeatTracker(bus, roster, self.epoch, lambda: lease.is_held, self._earlier_lease, self)
        self.host_manager = HostManager(controller, roster, self.contacts, self.refit)
        self._notifier = Notifier(controller.config.notify_command)
        self.engine = LeaderEngine(replica, controller, roster, self.host_manager, self._notifier)
        self._handlers = {
            **HANDLERS,
            **handlers_in(LeaderRequests(self.node, roster, self.contacts, self.host_manager)),
        }
        self._attendants: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Ends only by an exception."""
        self.host_manager.show_health(self.engine.controller.config.hosts)
        for name in self.host_manager.jobs_by_host():
            self.host_manager.note_change(name)
        self.contacts.open()
        self.engine.wake()
        try:
            await first_of(self.engine.run(), self._keep_time(), self._keep_snapshots(), self.unix_groups.run())
        finally:
            self.contacts.close()
            for task in self._attendants:
                task.cancel()
            await asyncio.gather(*self._attendants, return_exceptions=True)

    async def _keep_time(self) -> None:
        timing = self.node.timing
        while True:
            await asyncio.sleep(min(1, timing.heartbeat / 2))
            self.contacts.tick()
            self.engine.current().utc_offset = utc_offset()
            self.host_manager.apply_beats()
            self.host_manager.parts.review()
            if self._earlier_lease > timing.host_lease and self.contacts.has_outlived_earlier_leases:
                self._earlier_lease = timing.host_lease
                self.engine.facts[HOST_LEASE] = msgpack.encode(timing.host_lease)

    async def _keep_snapshots(self) -> None:
        while True:
            await asyncio.sleep(_SNAPSHOT_INTERVAL)
            try:
                if self._lease.is_held and await self._replica.wants_snapshot():
                    await self._replica.take_snapshot()
            except (XceError, OSError) as error:
                log.warning("No snapshot was taken: %s", error)

    # What the nodes say

    def on_message(self, session: NodeChannel, message: Up) -> None:
        match message:
            case Reports():
                self.engine.current()
                self.host_manager.take_reports(session, message)
            case NodeState():
                self.host_manager.take_arrival(session, message)
                self._set_up([session])
            case NodeStopping():
                session.is_leaving = True
                self.on_change(session.name)
            case _:
                session.tunnels.take(message)

    def on_open(self, session: NodeChannel, opening: OpenTunnel, connection: Connection) -> None:
        conf_dir = session.arrival.conf_dir if session.arrival else ""
        caller = Caller(opening.user, session.name, conf_dir, opening.is_daemon)
        task = asyncio.create_task(serve_connection(self, connection, caller, self._handlers))
        self._attendants.add(task)
        task.add_done_callback(self._attendants.discard)

    def on_beat(self, name: str, beat: Heartbeat) -> None:
        self.host_manager.take_beat(name, beat)

    def on_change(self, name: str) -> None:
        self.host_manager.note_change(name)
        self.engine.wake()

    # What commands need

    def call(self, host: str, service: str) -> Connection:
        """A connection to one of a node's `xce.cluster.agent.agent.SERVICES`."""
        member = self.roster.by_name.get(host)
        if member is None:
            raise XceError(f"Host {host} is not in the cluster")
        contact = self.contacts.of(member)
        if not (contact.session and contact.is_in_touch):
            raise XceError(f"Host {host} does not answer")
        return contact.session.tunnels.open(service=service)

    async def peek(self, client: Connection, effect: Peek) -> str | None:
        try:
            reader = self.call(first_host(effect.job), peek.SERVICE)
        except XceError as error:
            return str(error)
        return await peek.relay(self.engine, effect, reader, client)

    def summon(self, job: Job, order: StartTask) -> None:
        self.host_manager.parts.summon(job, order)
        self.engine.wake()

    async def reconfigure(self) -> str | None:
        edit = await edited_config(self)
        if edit is None:
            controllers = [member for member in self.roster.by_name.values() if "controller" in member.roles]
            asked = sorted({self.node.name, *(each.name for each in controllers if self.contacts.of(each).is_in_touch)})
            return f"Nothing has changed: xce.toml in the node's folder has not been edited on {' or '.join(asked)}"
        self._install(self.roster.config(self.user, edit.text, edit.source))
        self.roster.set_text(edit.text)
        await self.engine.settled()
        follow_config(self.node, edit.text)
        log.info("Took the configuration from %s", edit.source)
        return None

    async def check_config(self) -> str | None:
        edit = await edited_config(self)
        if edit is None:
            return "xce.toml has not been edited on any controller in touch"
        self.engine.controller.scheduler.check_config(self.roster.config(self.user, edit.text, edit.source))
        return None

    def client_hosts(self) -> int:
        members = self.roster.by_name.values()
        return sum("host" not in member.roles and self.contacts.of(member).is_in_touch for member in members)

    def refit(self) -> None:
        """Follow a change in the roster."""
        self._install(self.roster.config(self.user))

    def _install(self, config: Config) -> None:
        controller = self.engine.current()
        before = controller.config
        controller.reconfigure(config)
        self.host_manager.show_health(config.hosts.keys() | before.hosts.keys())
        self._notifier.command = config.notify_command
        if _setup(config, "") != _setup(before, ""):
            self._set_up(self.contacts.sessions())

    def _set_up(self, sessions: Iterable[NodeChannel]) -> None:
        for session in sessions:
            if session.arrival:
                self.host_manager.hold(session, _setup(self.engine.controller.config, session.arrival.conf_dir))
        self.engine.wake()

    def membership(self) -> Membership:
        return self.roster.membership(self.user)

    def describe(self) -> dict[str, object]:
        return {"leader": self.node.name, "config": "xce.toml, in each controller's folder"}


def _setup(config: Config, conf_dir: str) -> Setup:
    return Setup(worker_settings(config, conf_environment(conf_dir)), conf_files(config, conf_dir))
