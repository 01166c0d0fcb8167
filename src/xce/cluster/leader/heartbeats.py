"""The leader's side of its session with one node.

The leader's touch with the nodes: sessions, heartbeats, and how long each node has been silent.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

from xce.cluster.leader.membership import Member, Members
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import (
    PROTOCOL,
    VERSION,
    Connect,
    Connected,
    ConnectRefused,
    Heartbeat,
    HostLeaseGrant,
    NodeState,
    OpenTunnel,
    Packet,
    SessionId,
    UnknownSession,
    Up,
    decode_up,
    decode_up_envelope,
)
from xce.cluster.transport.multiplexer import Multiplexer
from xce.model.orders import AttemptId, Launch
from xce.protocol.launcher import Environment, Script, encode, frame
from xce.server.clients.connection import Connection
from xce.worker.host_lease import uptime


class NodeChannel:
    def __init__(
        self,
        name: str,
        session: SessionId,
        knock: Connect,
        transmit: Callable[[Packet], None],
        on_open: Callable[["NodeChannel", OpenTunnel, Connection], None],
    ) -> None:
        self.name = name
        self.knock = knock
        self.link = ReliableChannel(session, transmit, decode_up)
        self.tunnels = Multiplexer(self.link, partial(on_open, self), is_leader=True)
        self.arrival: NodeState | None = None
        self.is_adopted = False  # its jobs have been squared with the journal, so it may be given orders
        self.is_leaving = False
        self.misfit = ""  # why the configuration cannot be applied to what the host has
        self.known: set[AttemptId] = set()
        """What it held on arrival and has yet to report on. After adoption: only what should not be running."""
        self.held = bytearray()  # messages that may leave only when all that came before them is durable
        self._contents: tuple[bytes | None, bytes | None] = (None, None)

    def hold(self, message: object) -> None:
        self.held += frame(message)

    def hold_launch(self, order: Launch, content: Callable[[bytes], bytes]) -> None:
        """An array's script and environment are sent once."""
        program = order.job.spec.program
        context: list[object] = []
        if program.environment != self._contents[0]:
            context.append(Environment(content(program.environment) if program.environment else b""))
        if program.script != self._contents[1]:
            context.append(Script(content(program.script) if program.script else None))
        self._contents = (program.environment, program.script)
        for message in (*context, order):
            self.hold(message)

    def close(self) -> None:
        self.link.close()
        self.tunnels.close()


log = logging.getLogger("xce")

MISSED_BEATS = 3
# A shepherd looks at the lease every two seconds, a kill takes a moment, and two machines' clocks run apart a little.
_KILL_MARGIN = 5
_DRIFT = 1.01


@dataclass
class NodeConnection:
    """What this leader has seen of a member. Times on `HeartbeatTracker.clock` start at its takeover."""

    session: NodeChannel | None = None
    heard: float = 0.0
    is_silent: bool = False
    lease_is_over: bool = False  # its rerunnable jobs have certainly been stopped
    refusal: str = ""
    is_full: bool = False
    standby_problem: str = ""
    version: str | None = None
    last_seen: float | None = None
    clock_offset: float | None = None

    @property
    def is_in_touch(self) -> bool:
        return self.session is not None and not (self.is_silent or self.session.is_leaving)


class Listener(Protocol):
    def on_message(self, session: NodeChannel, message: Up) -> None: ...

    def on_open(self, session: NodeChannel, opening: OpenTunnel, connection: Connection) -> None: ...

    def on_beat(self, name: str, beat: Heartbeat) -> None: ...

    def on_change(self, name: str) -> None:
        """The member has come, gone, or fallen silent."""


class HeartbeatTracker:
    def __init__(
        self, bus: Bus, roster: Members, epoch: int, leads: Callable[[], bool], earlier_lease: float, listener: Listener
    ) -> None:
        self._bus, self._roster, self._epoch, self._leads, self._listener = bus, roster, epoch, leads, listener
        self._subjects, self._timing = bus.node.subjects, bus.node.timing
        self._earlier_leases_end = _safely_over(earlier_lease)
        self._contacts: dict[str, NodeConnection] = {}
        self._warnings: dict[str, str] = {}
        self._serials = count(1)
        self._ticked_at = uptime()
        self.clock = 0.0
        """Runs only while this leader could hear the nodes, so that its own troubles are not counted against them."""

    def of(self, member: Member) -> NodeConnection:
        if member.token not in self._contacts:
            self._contacts[member.token] = NodeConnection()
        return self._contacts[member.token]

    def session(self, name: str) -> NodeChannel | None:
        member = self._roster.by_name.get(name)
        return self.of(member).session if member else None

    def sessions(self) -> list[NodeChannel]:
        return [contact.session for contact in self._contacts.values() if contact.session]

    @property
    def has_outlived_earlier_leases(self) -> bool:
        return self.clock > self._earlier_leases_end

    def open(self) -> None:
        self._bus.listen(self._subjects.up("*"), self._receive)
        self.tick()

    def close(self) -> None:
        self._bus.listen(self._subjects.up("*"), None)
        for session in self.sessions():
            session.close()

    def tick(self) -> None:
        now = uptime()
        passed, self._ticked_at = now - self._ticked_at, now
        if not self._leads() or self._bus.problem:
            return
        self.clock += min(passed, self._timing.heartbeat)
        if self.clock < self._timing.heartbeat:  # after that, each node learns of it from the answer to its beat
            self._bus.send(self._subjects.everyone, encode(UnknownSession(SessionId(0, 0), self._epoch)))
        lease = _safely_over(self._timing.host_lease)
        for member in list(self._roster.members.values()):
            contact = self.of(member)
            silence = self._now() - contact.heard
            if not contact.lease_is_over and self.clock - contact.heard > lease and self.has_outlived_earlier_leases:
                contact.lease_is_over = True
                self.dismiss(member)
            elif contact.session and not contact.is_silent and silence > MISSED_BEATS * contact.session.knock.heartbeat:
                log.warning("Host %s has fallen silent", member.name, extra={"host": member.name})
                contact.is_silent = True
                contact.session.tunnels.hang_up()  # or bpeek would wait for the end of the lease
                self._listener.on_change(member.name)

    def dismiss(self, member: Member) -> None:
        """The node must knock again, and have its jobs squared, before its lease is renewed."""
        contact = self.of(member)
        session, contact.session = contact.session, None
        if session:
            session.close()
            self._send(member.token, UnknownSession(session.link.session, self._epoch))
        self._listener.on_change(member.name)

    def _now(self) -> float:
        """Never behind the next tick's share of `clock`, so that a silence is never taken for longer than it was."""
        return self.clock + min(uptime() - self._ticked_at, self._timing.heartbeat)

    def _warn_once(self, token: str, why: str) -> None:
        if self._warnings.get(token) != why:
            self._warnings[token] = why
            log.warning("Refusing the node %s: %s", token, why)

    def _send(self, token: str, envelope: object) -> None:
        if self._leads():
            self._bus.send(self._subjects.down(token), encode(envelope))

    def _receive(self, subject: str, payload: bytes) -> None:
        token = subject.rpartition(".")[2]
        try:
            envelope = decode_up_envelope(payload)
        except (ValueError, RecursionError) as error:
            self._warn_once(token, f"it sends what cannot be read ({error})")
            return
        member = self._roster.members.get(token)
        if isinstance(envelope, Connect):
            self._answer_knock(token, member, envelope)
            return
        session = member and self.of(member).session
        if not member or not session or session.link.session != envelope.session:
            self._send(token, UnknownSession(envelope.session, self._epoch))
        elif isinstance(envelope, Packet):
            self._take_packet(member, session, envelope)
        else:
            self._take_beat(member, envelope)

    def _answer_knock(self, token: str, member: Member | None, knock: Connect) -> None:
        if member is None or member.revoked:
            why = "This host has been revoked" if member else "This host is not in the cluster's roster"
            self._send(
                token, ConnectRefused(knock.nonce, f"{why}. Add it with 'xce cluster add-host'", member is not None)
            )
            return
        contact = self.of(member)
        session = contact.session
        if session is None or session.knock.nonce != knock.nonce:
            if objection := _objection(knock, contact):
                self._warn_once(token, objection)
                self._send(token, ConnectRefused(knock.nonce, objection))
                if not contact.is_in_touch and objection != contact.refusal:
                    contact.refusal = objection
                    self._listener.on_change(member.name)
                return
            if session:
                session.close()
            identity = SessionId(self._epoch, next(self._serials))
            session = NodeChannel(member.name, identity, knock, partial(self._send, token), self._listener.on_open)
            contact.session, contact.version, contact.refusal = session, knock.version[:40], ""
            self._listener.on_change(member.name)
        self._send(token, Connected(knock.nonce, self._grant(member, session.link.session, knock.uptime)))

    def _take_packet(self, member: Member, session: NodeChannel, packet: Packet) -> None:
        try:
            messages = session.link.take(packet)
        except (ValueError, RecursionError) as error:
            log.warning("Host %s sent what cannot be read: %s", member.name, error)
            self.dismiss(member)
            return
        for message in messages:
            self._listener.on_message(session, message)

    def _take_beat(self, member: Member, beat: Heartbeat) -> None:
        self._send(member.token, self._grant(member, beat.session, beat.uptime))
        contact = self.of(member)
        contact.clock_offset, contact.standby_problem = beat.time - time.time(), beat.standby_problem[:500]
        if contact.is_full != beat.is_full:
            contact.is_full = beat.is_full
            self._listener.on_change(member.name)
        self._listener.on_beat(member.name, beat)

    def _grant(self, member: Member, session: SessionId, asked_at: float) -> HostLeaseGrant:
        contact = self.of(member)
        if contact.is_silent:
            log.info("Host %s is heard again", member.name, extra={"host": member.name})
            self._listener.on_change(member.name)
        contact.heard, contact.last_seen = self._now(), time.time()
        contact.is_silent = contact.lease_is_over = False
        return HostLeaseGrant(session, asked_at, self._timing.host_lease)


def _safely_over(lease: float) -> float:
    return lease * _DRIFT + _KILL_MARGIN


def _objection(knock: Connect, contact: NodeConnection) -> str | None:
    if knock.protocol != PROTOCOL or _series(knock.version) != _series(VERSION):
        return f"The host has XCE {knock.version[:40]} and the controller {VERSION}. Install the same version on both"
    if contact.session and contact.is_in_touch and contact.session.knock.machine != knock.machine:
        return "Another machine is in the cluster with the same certificate. Each host needs a bundle of its own"
    return None


def _series(version: str) -> list[str]:
    """Releases that differ only in their last number speak alike."""
    return version.split(".")[:2]
