"""The leader's host manager: it routes orders to hosts, applies their reports, and reconciles them on connection."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from xce.cluster.elastic.stored import changed_facts
from xce.cluster.leader.elims import ElimAssignments
from xce.cluster.leader.heartbeats import HeartbeatTracker
from xce.cluster.leader.membership import Member, Members
from xce.cluster.leader.multi_host import MultiHostJobs
from xce.cluster.leader.node_channel import NodeChannel
from xce.cluster.transport.messages import Heartbeat, NodeState, Setup
from xce.commands.conf_files import conf_environment, conf_files
from xce.config.schema import Config, Host
from xce.config.values import Invalid
from xce.core import Controller
from xce.journal import JournalError
from xce.model.errors import ConfigError
from xce.model.job import WAITING, Job, Term
from xce.model.orders import AttemptId, Ended, Launch, Order, Report, Terminate
from xce.protocol.launcher import Acknowledge
from xce.server.host_reports import is_plausible, read_site_values, valid_load
from xce.server.reconcile import reconcile
from xce.server.service import launcher_settings

log = logging.getLogger("xce")

FULL = "The disk of its folder is full"
# So many hosts are changed one by one in a turn, and one more for each so many jobs that a rebuild would charge again.
_FEW_HOSTS, _JOBS_PER_HOST_CHANGE = 32, 200


def first_host(job: Job) -> str:
    """Return the host on which a started job's command runs."""
    assert job.run
    return job.run.allocation.buckets[0].host


class HostManager:
    """The engine's `HostTransport` in a shared cluster. It also tells the scheduler which hosts are available."""

    def __init__(
        self,
        controller: Controller,
        members: Members,
        heartbeats: HeartbeatTracker,
        rebuild_config: Callable[[], None],
        leader: str,
    ) -> None:
        self._controller, self._members, self._heartbeats = controller, members, heartbeats
        self._rebuild_config = rebuild_config
        self.facts: dict[str, bytes | None] = {}  # for the next commit
        self.multi_host = MultiHostJobs(controller, self)
        self.elims = ElimAssignments(controller, members, heartbeats, leader)
        self._connected: list[NodeChannel] = []
        self._changed: set[str] = set()
        self._new_heartbeats: dict[str, Heartbeat] = {}
        self._with_messages: set[NodeChannel] = set()
        self._members_changed = False
        members.host_tables(controller.config)  # so that no join has to read the file
        self._earlier_machines: dict[str, Host | None] = {}  # by token, since the configuration was last built

    @property
    def can_launch(self) -> bool:
        """Always true: the scheduler knows which hosts are unavailable."""
        return True

    @property
    def needs_turn(self) -> bool:
        return bool(self._connected or self._changed or self._members_changed)

    # Messages from the hosts

    def take_state(self, channel: NodeChannel, state: NodeState) -> None:
        """Accept a node's first message. The next turn reconciles it."""
        if channel.state:
            return
        if state.machine and not is_plausible(state.machine):
            state = replace(state, machine=None, lineage=None, problem="It reported invalid hardware values")
        channel.state, channel.known = replace(state, known=[]), set(state.known)
        self._connected.append(channel)
        self._send_setups({channel.name, *self.elims.review()})

    def take_reports(self, channel: NodeChannel, reports: Iterable[Report]) -> None:
        """Apply a host's job reports, and queue acknowledgements of its results."""
        controller, ended = self._controller, []
        for report in reports:
            job = controller.running(report.attempt)
            if job and self.multi_host.take(channel.name, job, report):
                continue
            if job and first_host(job) == channel.name:
                controller.report(report)
            if isinstance(report, Ended):
                ended.append(report.attempt)
        if ended:
            self.acknowledge(channel.name, ended)

    def acknowledge(self, name: str, ended: list[AttemptId]) -> None:
        """Queue an acknowledgement. A host that is not connected sends its results again when it reconnects."""
        if channel := self._heartbeats.channel(name):
            self.enqueue(channel, Acknowledge(ended))
            if channel.known:
                channel.known.difference_update(ended)
                self.note_change(channel.name)

    def take_heartbeat(self, name: str, heartbeat: Heartbeat) -> None:
        self._new_heartbeats[name] = heartbeat

    def note_change(self, name: str) -> None:
        """Have the next turn check a host's availability and its jobs."""
        self._changed.add(name)

    def note_members_changed(self) -> None:
        """Have the next turn bring the configuration up to date with the members."""
        self._members_changed = True

    def apply_heartbeats(self) -> None:
        """Apply the latest heartbeats together, so that a thousand of them cause only one scheduling session."""
        heartbeats, self._new_heartbeats = self._new_heartbeats, {}
        self._send_setups(self.elims.review())
        for name in heartbeats:
            self._apply_heartbeat(name, heartbeats[name])

    def _apply_heartbeat(self, name: str, heartbeat: Heartbeat) -> None:
        member = self._members.by_name.get(name)
        machine = member and self.elims.apply(name, heartbeat.elims, member.machine)
        if member and machine:
            free, machine = read_site_values(heartbeat.site, machine, self._controller.config)
            self.set_machine(member, machine)
            self._controller.report_load(name, valid_load(heartbeat.load) | free)

    def set_machine(self, member: Member, machine: Host) -> None:
        machine = self._controller.elastic.with_template(machine)
        if machine != member.machine:
            self._earlier_machines.setdefault(member.token, member.machine)
            self._members.update(replace(member, machine=machine))
            self._members_changed = True

    # Before a session

    def apply_reports(self, controller: Controller, *, is_degraded: bool) -> None:
        """Reconcile the hosts that have connected, and deal with those that have gone."""
        connected, self._connected = [channel for channel in self._connected if not channel.link.is_closed], []
        changed, self._changed = self._changed, set()
        absent = [name for name in changed if self._may_lose_jobs(name)]
        for channel in connected:
            self._reconcile(channel, self.jobs_of(channel.name))
            changed.add(channel.name)
        for name in absent:
            if jobs := self.jobs_of(name):
                self._handle_unreachable(name, jobs)
        if self._members_changed:
            self._members_changed = False
            self._apply_members()
        self.update_availability(changed)

    def _may_lose_jobs(self, name: str) -> bool:
        member = self._members.by_name.get(name)
        return member is None or self._heartbeats.of(member).lease_is_over

    def _apply_members(self) -> None:
        """Update the configuration. A host whose `[hosts]` table does not fit its hardware is left out, alone."""
        earlier, self._earlier_machines = self._earlier_machines, {}
        if self._apply_single_hosts():
            return None
        with suppress(ConfigError):
            return self._rebuild_config()
        members = [self._members.by_token[token] for token in earlier]
        for member in members:
            self._members.update(replace(member, machine=earlier[member.token]))
        for member in members:
            self._members.update(member)
            try:
                self._members.config("")
            except ConfigError as error:
                self._members.update(replace(member, machine=earlier[member.token]))
                if channel := self._heartbeats.channel(member.name):
                    channel.config_error = f"Fix the configuration, then restart the host's daemon: {error}"
        return self._rebuild_config()

    def _apply_single_hosts(self) -> bool:
        """Apply each changed host alone, unless a rebuild is needed or quicker. Return whether that is all done."""
        controller, names = self._controller, self._members.take_changed_hosts()
        if names is None or len(names) > _FEW_HOSTS + controller.started_count // _JOBS_PER_HOST_CHANGE:
            return False
        try:
            for name in sorted(names):
                controller.reconfigure_host(self._members.config_with(controller.config, name), name)
        except Invalid:
            return False
        self.update_availability(names)
        self._send_setups(self.elims.review() | self._with_new_elim_settings(map(self._heartbeats.channel, names)))
        return True

    def jobs_of(self, name: str) -> list[Job]:
        """Return the started jobs of which this is the first host."""
        return [job for job in self._controller.started_on(name) if first_host(job) == name]

    def note_former_members(self) -> None:
        """Have the next turn check the jobs of hosts that were revoked under an earlier leader."""
        self._changed |= self._controller.hosts_with_jobs() - self._members.by_name.keys()

    def update_availability(self, names: Iterable[str]) -> None:
        """Tell the scheduler whether these hosts can be given jobs."""
        for name in names:
            member = self._members.by_name.get(name)
            why = self.unavailable_reason(name) if name in self._controller.config.hosts else None
            for_long = member is not None and self._heartbeats.of(member).lease_is_over
            self._controller.set_unavailable(name, why, for_long=for_long)

    def unavailable_reason(self, name: str) -> str | None:
        """Return why the host cannot be given jobs, or None if it can."""
        member = self._members.by_name.get(name)
        if member is None:
            return "It is in the configuration, and has not been added with 'xce cluster add-host'"
        if not member.runs_jobs:
            return "It is in the configuration, and was added with --no-jobs"
        if why := self._controller.elastic.why_closed(name):
            return why
        node = self._heartbeats.of(member)
        channel = node.channel
        if channel and channel.is_stopping:
            return node.refusal or "Its daemon was stopped"
        if channel is None or node.is_silent:
            return node.refusal or ("It does not answer" if member.machine else "It has not joined yet")
        if channel.config_error:
            return channel.config_error
        if node.is_full:  # each job would fail at its first line of output, and the queue would soon be empty
            return FULL
        if not channel.is_reconciled:
            return (channel.state and channel.state.problem[:500]) or "It is joining"
        return "It is killing jobs that are no longer assigned to it" if channel.known else None

    def ready_channel(self, name: str) -> NodeChannel | None:
        """Return the host's channel if it may be sent orders."""
        channel = self._heartbeats.channel(name)
        return channel if channel and channel.is_reconciled and not channel.is_stopping else None

    def _reconcile(self, channel: NodeChannel, jobs: list[Job]) -> None:
        """Reconcile a newly connected host with the journal, and kill the jobs that it should not have."""
        member, state = self._members.by_name.get(channel.name), channel.state
        if not (member and member.runs_jobs and state and state.lineage and state.machine):
            return
        amended = None if state.amended is None else set(state.amended)
        is_same = state.lineage == member.lineage
        orders = reconcile(self._controller, jobs, channel.known, same_lineage=is_same, amended=amended)
        channel.known.difference_update(map(AttemptId.of, jobs))
        self.multi_host.reconcile(channel)
        orphans = [Terminate(attempt, Term.LOST, "The job is no longer assigned here.") for attempt in channel.known]
        channel.is_reconciled = True
        self._route(orders)
        for order in orphans:
            label = f"{order.attempt.job}[{order.attempt.element}]".removesuffix("[0]")
            log.warning("Killing job %s on %s: the journal has no such run", label, member.name, extra={"job": label})
            self.enqueue(channel, order)
        self._members.update(member := replace(member, lineage=state.lineage))
        features = member.machine.resources if member.machine else {}
        machine = replace(state.machine, name=member.name, resources=features, closed=False)
        self.set_machine(member, replace(machine, is_outdated=channel.level == 0))
        if heartbeat := self._new_heartbeats.pop(member.name, None):
            self._apply_heartbeat(member.name, heartbeat)

    def _handle_unreachable(self, name: str, jobs: list[Job]) -> None:
        """End or requeue the jobs of a host that is not connected, as far as that is safe.

        The host may still be running them. A rerunnable job is given up only after the host lease, by which time the
        host has killed it. Any other stays with its host, unless it is being killed or the host has been revoked.
        """
        is_member = name in self._members.by_name
        holders = [self._members.by_name[name]] if is_member else self._members.by_token.values()
        lease_is_over = all(self._heartbeats.of(member).lease_is_over for member in holders if member.name == name)
        why = f"Host {name} {'does not answer' if is_member else 'is no longer in the cluster'}."
        for job in jobs:
            is_being_killed = job.ending is not None and job.ending.then not in WAITING
            ends_with_lease = lease_is_over and (job.spec.rerunnable or is_being_killed)
            ends_with_revocation = not is_member and not job.spec.rerunnable
            if ends_with_lease or ends_with_revocation:
                log.warning("Gave up job %s: %s", job.label, why, extra={"job": job.label})
                self._controller.lost(job, why)

    # After a session

    def take_facts(self) -> Mapping[str, bytes | None]:
        facts, self.facts = self.facts | self._members.drain() | changed_facts(self._controller), {}
        return facts

    def on_commit_failed(self, orders: list[Order]) -> None:
        """Send nothing: this leader steps down, and the next one reconciles."""

    def route(self, controller: Controller, orders: list[Order]) -> Callable[[], None]:
        self._route(orders)
        batches = [(channel.link, b"".join(channel.outbox.take())) for channel in self._with_messages]
        self._with_messages.clear()

        def send() -> None:
            for link, frames in batches:
                link.write(frames)

        return send

    def _route(self, orders: Iterable[Order]) -> None:
        """Queue each order for its host. One for an absent host is dropped, and reconciling repeats it."""
        for order in orders:
            job = self._controller.running(order.attempt)
            if job is None:
                for host in order.hosts if isinstance(order, Terminate) else ():
                    if channel := self.ready_channel(host):
                        self.enqueue(channel, order)
                continue
            if not isinstance(order, Launch):
                self.multi_host.relay(order)
            channel = self._heartbeats.channel(first_host(job))
            if channel is None:
                self.note_change(first_host(job))
            elif channel.is_reconciled and isinstance(order, Launch):
                self.launch(channel, order)
            elif channel.is_reconciled:
                self.enqueue(channel, order)

    def launch(self, channel: NodeChannel, order: Launch) -> None:
        """Queue a launch, with the job's environment and script."""
        if order.job.condition:  # after brun. No host reads it, and an old one cannot decode every kind
            order = replace(order, job=replace(order.job, condition=None))
        try:
            channel.outbox.put_launch(order, self._controller.content)
        except JournalError as error:
            self._controller.lost(order.job, str(error))
        self._with_messages.add(channel)

    def enqueue(self, channel: NodeChannel, message: Any) -> None:
        """Queue a message, to be sent after the next commit."""
        channel.outbox.put(message)
        self._with_messages.add(channel)

    # Configuration

    def reconfigure(self, before: Config, config: Config) -> None:
        self.update_availability(config.hosts.keys() | before.hosts.keys())
        self.elims.review()
        is_same = _setup(config, "") == _setup(before, "")
        self._send_setups(self._with_new_elim_settings(self._heartbeats.channels()) if is_same else None)

    def _with_new_elim_settings(self, channels: Iterable[NodeChannel | None]) -> set[str]:
        return {
            channel.name
            for channel in filter(None, channels)
            if channel.state and channel.elim_settings != self.elims.settings(channel.name, channel.state.conf_dir)
        }

    def send_plan(self) -> None:
        """Tell every node of a change in the servers."""
        self._send_setups(None)

    def _send_setups(self, names: Iterable[str] | None) -> None:
        """Send these nodes their settings, or with None all nodes."""
        for channel in self._heartbeats.channels() if names is None else map(self._heartbeats.channel, names):
            if channel and channel.state:
                channel.elim_settings = self.elims.settings(channel.name, channel.state.conf_dir)
                setup = _setup(self._controller.config, channel.state.conf_dir)
                self.enqueue(channel, replace(setup, plan=self._members.plan, elims=channel.elim_settings))


def _setup(config: Config, conf_dir: str) -> Setup:
    return Setup(launcher_settings(config, conf_environment(conf_dir)), conf_files(config, conf_dir))
