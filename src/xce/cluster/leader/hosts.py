"""The hosts as the leader sees them: orders go out, reports come in, and each arrival is squared with the journal."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from xce.cluster.leader.heartbeats import HeartbeatTracker, NodeChannel
from xce.cluster.leader.host_reports import is_plausible, read_beat
from xce.cluster.leader.membership import Member, Members
from xce.cluster.leader.multi_host import MultiHostJobs
from xce.cluster.transport.messages import Heartbeat, NodeState, Reports
from xce.config.schema import Host
from xce.core import Controller
from xce.journal import JournalError
from xce.model.errors import ConfigError
from xce.model.job import WAITING, Job, Term
from xce.model.orders import AttemptId, Ended, Launch, Order, Terminate
from xce.protocol.launcher import Acknowledge
from xce.server.reconcile import adopt, reserve_reported_ids

log = logging.getLogger("xce")

FULL = "The disk of its folder is full"

Parcels = list[tuple[NodeChannel, bytearray]]


def first_host(job: Job) -> str:
    """Where its command runs."""
    assert job.run
    return job.run.allocation.buckets[0].host


class HostManager:
    def __init__(
        self, controller: Controller, roster: Members, contacts: HeartbeatTracker, refit: Callable[[], None]
    ) -> None:
        self._controller, self._roster, self._contacts = controller, roster, contacts
        self._refit = refit  # makes the configuration follow the roster
        self.parts = MultiHostJobs(controller, self)
        self._arrived: list[NodeChannel] = []
        self._changed: set[str] = set()
        self._beats: dict[str, Heartbeat] = {}
        self._holding: set[NodeChannel] = set()
        self._roster_changed = False
        self._earlier_machines: dict[str, Host | None] = {}  # by token, since the configuration was last made

    # What the hosts say

    def take_arrival(self, session: NodeChannel, arrival: NodeState) -> None:
        if session.arrival:
            return
        if arrival.machine and not is_plausible(arrival.machine):
            arrival = replace(arrival, machine=None, lineage=None, problem="What it says of its hardware cannot be")
        session.arrival, session.known = arrival, set(arrival.known)
        self._arrived.append(session)

    def take_reports(self, session: NodeChannel, message: Reports) -> None:
        controller, ended = self._controller, []
        for report in message.reports:
            job = controller.running(report.attempt)
            if job and self.parts.take(session.name, job, report):
                continue
            if job and first_host(job) == session.name:
                controller.report(report)
            if isinstance(report, Ended):
                ended.append(report.attempt)
        if ended:
            self.acknowledge(session.name, ended)

    def acknowledge(self, name: str, ended: list[AttemptId]) -> None:
        """A host that has no session sends its results again in the next."""
        if session := self._contacts.session(name):
            self.hold(session, Acknowledge(ended))
            if session.known:
                session.known.difference_update(ended)
                self.note_change(session.name)

    def take_beat(self, name: str, beat: Heartbeat) -> None:
        self._beats[name] = beat

    def note_change(self, name: str) -> None:
        self._changed.add(name)

    def note_roster(self) -> None:
        self._roster_changed = True

    def apply_beats(self) -> None:
        """Together, so that a thousand of them cause one session."""
        beats, self._beats = self._beats, {}
        for name in beats:
            self._apply_beat(name, beats[name])

    def _apply_beat(self, name: str, beat: Heartbeat) -> None:
        member = self._roster.by_name.get(name)
        if member and member.machine:
            load, machine = read_beat(beat, member.machine, self._controller.config)
            self._set_machine(member, machine)
            self._controller.report_load(name, load)

    def _set_machine(self, member: Member, machine: Host) -> None:
        if machine != member.machine:
            self._earlier_machines.setdefault(member.token, member.machine)
            self._roster.update(replace(member, machine=machine))
            self._roster_changed = True

    # Before a session

    def review(self) -> None:
        arrived, self._arrived = [session for session in self._arrived if not session.link.is_closed], []
        changed, self._changed = self._changed, set()
        absent = [name for name in changed if self._contacts.session(name) is None]
        jobs = self.jobs_by_host() if arrived or absent else {}
        for session in arrived:
            self._adopt(session, jobs.get(session.name, []))
            changed.add(session.name)
        for name in jobs.keys() & absent:
            self._give_up(name, jobs[name])
        if self._roster_changed:
            self._roster_changed = False
            self._follow_roster()
        self.show_health(changed)

    def _follow_roster(self) -> None:
        """A host's table may prove wrong only once its hardware is known. That must keep out this host and no other."""
        earlier, self._earlier_machines = self._earlier_machines, {}
        with suppress(ConfigError):
            return self._refit()
        members = [self._roster.members[token] for token in earlier]
        for member in members:
            self._roster.update(replace(member, machine=earlier[member.token]))
        for member in members:
            self._roster.update(member)
            try:
                self._roster.config("")
            except ConfigError as error:
                self._roster.update(replace(member, machine=earlier[member.token]))
                if session := self._contacts.session(member.name):
                    session.misfit = f"Mend the configuration, then restart the host's daemon: {error}"
        return self._refit()

    def jobs_by_host(self) -> dict[str, list[Job]]:
        jobs = defaultdict(list)
        for job in self._controller.started():
            jobs[first_host(job)].append(job)
        return jobs

    def show_health(self, names: Iterable[str]) -> None:
        for name in names:
            member = self._roster.by_name.get(name)
            why = self.trouble(name) if name in self._controller.config.hosts else None
            for_long = member is not None and self._contacts.of(member).lease_is_over
            self._controller.set_unavailable(name, why, for_long=for_long)

    def trouble(self, name: str) -> str | None:
        """Why the host cannot be given jobs."""
        member = self._roster.by_name.get(name)
        if member is None:
            return "It is in the configuration, and has not been added with 'xce cluster add-host'"
        if not member.runs_jobs:
            return "It is in the configuration, and was added with --no-jobs"
        contact = self._contacts.of(member)
        session = contact.session
        if session and session.is_leaving:
            return contact.refusal or "Its daemon was stopped"
        if session is None or contact.is_silent:
            return contact.refusal or ("It does not answer" if member.machine else "It has not joined yet")
        if session.misfit:
            return session.misfit
        if contact.is_full:  # each job would fail at its first line of output, and the queue would soon be empty
            return FULL
        if not session.is_adopted:
            return (session.arrival and session.arrival.problem[:500]) or "It is joining"
        return "It is ending jobs that it should no longer have" if session.known else None

    def in_touch(self, name: str) -> NodeChannel | None:
        session = self._contacts.session(name)
        return session if session and session.is_adopted and not session.is_leaving else None

    def _adopt(self, session: NodeChannel, jobs: list[Job]) -> None:
        """The lineage is committed with the losses, or a failover between the two would run lost jobs again."""
        member, arrival = self._roster.by_name.get(session.name), session.arrival
        if not (member and member.runs_jobs and arrival and arrival.lineage and arrival.machine):
            return
        reserve_reported_ids(self._controller, session.known)
        orders = adopt(self._controller, jobs, session.known, same_lineage=arrival.lineage == member.lineage)
        session.known.difference_update(map(AttemptId.of, jobs))
        self.parts.adopt(session)
        strays = [Terminate(attempt, Term.LOST, "The cluster has given the job up.") for attempt in session.known]
        session.is_adopted = True
        self.route(orders)
        for order in strays:
            label = f"{order.attempt.job}[{order.attempt.element}]".removesuffix("[0]")
            log.warning("Killing job %s on %s: the journal has no such run", label, member.name, extra={"job": label})
            self.hold(session, order)
        self._roster.update(member := replace(member, lineage=arrival.lineage))
        features = member.machine.resources if member.machine else {}
        self._set_machine(member, replace(arrival.machine, name=member.name, resources=features, closed=False))
        if beat := self._beats.pop(member.name, None):
            self._apply_beat(member.name, beat)

    def _give_up(self, name: str, jobs: list[Job]) -> None:
        """Unreachable is not dead: a job that must not run twice stays with its host, unless it is to end anyway."""
        is_member = name in self._roster.by_name
        holders = [self._roster.by_name[name]] if is_member else self._roster.members.values()
        lease_is_over = all(self._contacts.of(member).lease_is_over for member in holders if member.name == name)
        why = f"Host {name} {'does not answer' if is_member else 'is no longer in the cluster'}."
        for job in jobs:
            is_doomed = job.ending is not None and job.ending.then not in WAITING
            if (lease_is_over and (job.spec.rerunnable or is_doomed)) or not (is_member or job.spec.rerunnable):
                log.warning("Gave up job %s: %s", job.label, why, extra={"job": job.label})
                self._controller.lost(job, why)

    # After a session

    def route(self, orders: Iterable[Order]) -> None:
        """An order that finds no session is not kept: the host's next adoption repeats what still matters."""
        for order in orders:
            job = self._controller.running(order.attempt)
            if job is None:
                for host in order.hosts if isinstance(order, Terminate) else ():
                    if session := self.in_touch(host):
                        self.hold(session, order)
                continue
            if not isinstance(order, Launch):
                self.parts.relay(order)
            session = self._contacts.session(first_host(job))
            if session is None:
                self.note_change(first_host(job))
            elif session.is_adopted and isinstance(order, Launch):
                self.launch(session, order)
            elif session.is_adopted:
                self.hold(session, order)

    def launch(self, session: NodeChannel, order: Launch) -> None:
        try:
            session.hold_launch(order, self._controller.content)
        except JournalError as error:
            self._controller.lost(order.job, str(error))
        self._holding.add(session)

    def hold(self, session: NodeChannel, message: object) -> None:
        session.hold(message)
        self._holding.add(session)

    def take_held(self) -> Parcels:
        parcels = [(session, session.held) for session in self._holding]
        for session in self._holding:
            session.held = bytearray()
        self._holding.clear()
        return parcels

    @property
    def needs_review(self) -> bool:
        return bool(self._arrived or self._changed or self._roster_changed)
