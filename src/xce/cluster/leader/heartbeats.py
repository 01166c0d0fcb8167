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
from xce.cluster.leader.node_channel import NodeChannel
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.messages import (
    PROTOCOL,
    VERSION,
    Connect,
    Connected,
    ConnectRefused,
    Heartbeat,
    HostLeaseGrant,
    OpenTunnel,
    Packet,
    SessionId,
    UnknownSession,
    Up,
    decode_up_envelope,
)
from xce.protocol.launcher import encode
from xce.server.clients.connection import Connection
from xce.worker.host_lease import uptime

log = logging.getLogger("xce")

MISSED_HEARTBEATS = 3
# A shepherd looks at the lease every two seconds, a kill takes a moment, and two machines' clocks run apart a little.
_KILL_MARGIN = 5
_DRIFT = 1.01


@dataclass
class NodeConnection:
    """What this leader has seen of a member. Times on `HeartbeatTracker.clock` start at its takeover."""

    channel: NodeChannel | None = None
    last_heard: float = 0.0
    is_silent: bool = False
    lease_is_over: bool = False  # its rerunnable jobs have certainly been stopped
    refusal: str = ""
    is_full: bool = False
    standby_problem: str = ""
    version: str | None = None
    last_seen: float | None = None
    clock_offset: float | None = None

    @property
    def is_reachable(self) -> bool:
        return self.channel is not None and not (self.is_silent or self.channel.is_stopping)


class Listener(Protocol):
    def on_message(self, channel: NodeChannel, message: Up) -> None: ...

    def on_open(self, channel: NodeChannel, opening: OpenTunnel, connection: Connection) -> None: ...

    def on_heartbeat(self, name: str, heartbeat: Heartbeat) -> None: ...

    def on_change(self, name: str) -> None:
        """The member has come, gone, or fallen silent."""


class HeartbeatTracker:
    def __init__(
        self,
        bus: Bus,
        members: Members,
        epoch: int,
        leads: Callable[[], bool],
        earlier_lease: float,
        listener: Listener,
    ) -> None:
        self._bus, self._members, self._epoch, self._leads, self._listener = bus, members, epoch, leads, listener
        self._subjects, self._timing = bus.node.subjects, bus.node.timing
        self._earlier_leases_end = _with_margin(earlier_lease)
        self._nodes: dict[str, NodeConnection] = {}
        self._warnings: dict[str, str] = {}
        self._serials = count(1)
        self._ticked_at = uptime()
        self.clock = 0.0
        """Runs only while this leader could hear the nodes, so that its own troubles are not counted against them."""

    def of(self, member: Member) -> NodeConnection:
        if member.token not in self._nodes:
            self._nodes[member.token] = NodeConnection()
        return self._nodes[member.token]

    def channel(self, name: str) -> NodeChannel | None:
        member = self._members.by_name.get(name)
        return self.of(member).channel if member else None

    def channels(self) -> list[NodeChannel]:
        return [node.channel for node in self._nodes.values() if node.channel]

    @property
    def has_outlived_earlier_leases(self) -> bool:
        return self.clock > self._earlier_leases_end

    def open(self) -> None:
        self._bus.listen(self._subjects.up("*"), self._receive)
        self.tick()

    def close(self) -> None:
        self._bus.listen(self._subjects.up("*"), None)
        for channel in self.channels():
            channel.close()

    def tick(self) -> None:
        now = uptime()
        passed, self._ticked_at = now - self._ticked_at, now
        if not self._leads() or self._bus.problem:
            return
        self.clock += min(passed, self._timing.heartbeat)
        if self.clock < self._timing.heartbeat:  # after that, each node learns of it from the answer to its beat
            self._bus.send(self._subjects.everyone, encode(UnknownSession(SessionId(0, 0), self._epoch)))
        lease = _with_margin(self._timing.host_lease)
        for member in list(self._members.by_token.values()):
            node = self.of(member)
            silence = self._now() - node.last_heard
            if not node.lease_is_over and self.clock - node.last_heard > lease and self.has_outlived_earlier_leases:
                node.lease_is_over = True
                self.disconnect(member)
            elif node.channel and not node.is_silent and silence > MISSED_HEARTBEATS * node.channel.request.heartbeat:
                log.warning("Host %s has fallen silent", member.name, extra={"host": member.name})
                node.is_silent = True
                node.channel.tunnels.hang_up()  # or bpeek would wait for the end of the lease
                self._listener.on_change(member.name)

    def disconnect(self, member: Member) -> None:
        """The node must knock again, and have its jobs squared, before its lease is renewed."""
        node = self.of(member)
        channel, node.channel = node.channel, None
        if channel:
            channel.close()
            self._send(member.token, UnknownSession(channel.link.session, self._epoch))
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
        member = self._members.by_token.get(token)
        if isinstance(envelope, Connect):
            self._answer_connect(token, member, envelope)
            return
        channel = member and self.of(member).channel
        if not member or not channel or channel.link.session != envelope.session:
            self._send(token, UnknownSession(envelope.session, self._epoch))
        elif isinstance(envelope, Packet):
            self._take_packet(member, channel, envelope)
        else:
            self._take_heartbeat(member, envelope)

    def _answer_connect(self, token: str, member: Member | None, request: Connect) -> None:
        if member is None or member.revoked:
            why = "This host has been revoked" if member else "This host is not in the cluster's roster"
            self._send(
                token, ConnectRefused(request.nonce, f"{why}. Add it with 'xce cluster add-host'", member is not None)
            )
            return
        node = self.of(member)
        channel = node.channel
        if channel is None or channel.request.nonce != request.nonce:
            if reason := _reason_to_refuse(request, node):
                self._warn_once(token, reason)
                self._send(token, ConnectRefused(request.nonce, reason))
                if not node.is_reachable and reason != node.refusal:
                    node.refusal = reason
                    self._listener.on_change(member.name)
                return
            if channel:
                channel.close()
            identity = SessionId(self._epoch, next(self._serials))
            channel = NodeChannel(member.name, identity, request, partial(self._send, token), self._listener.on_open)
            node.channel, node.version, node.refusal = channel, request.version[:40], ""
            self._listener.on_change(member.name)
        self._send(token, Connected(request.nonce, self._grant(member, channel.link.session, request.uptime)))

    def _take_packet(self, member: Member, channel: NodeChannel, packet: Packet) -> None:
        try:
            messages = channel.link.take(packet)
        except (ValueError, RecursionError) as error:
            log.warning("Host %s sent what cannot be read: %s", member.name, error)
            self.disconnect(member)
            return
        for message in messages:
            self._listener.on_message(channel, message)

    def _take_heartbeat(self, member: Member, heartbeat: Heartbeat) -> None:
        self._send(member.token, self._grant(member, heartbeat.session, heartbeat.uptime))
        node = self.of(member)
        node.clock_offset, node.standby_problem = heartbeat.time - time.time(), heartbeat.standby_problem[:500]
        if node.is_full != heartbeat.is_full:
            node.is_full = heartbeat.is_full
            self._listener.on_change(member.name)
        self._listener.on_heartbeat(member.name, heartbeat)

    def _grant(self, member: Member, identity: SessionId, asked_at: float) -> HostLeaseGrant:
        node = self.of(member)
        if node.is_silent:
            log.info("Host %s is heard again", member.name, extra={"host": member.name})
            self._listener.on_change(member.name)
        node.last_heard, node.last_seen = self._now(), time.time()
        node.is_silent = node.lease_is_over = False
        return HostLeaseGrant(identity, asked_at, self._timing.host_lease)


def _with_margin(lease: float) -> float:
    return lease * _DRIFT + _KILL_MARGIN


def _reason_to_refuse(request: Connect, node: NodeConnection) -> str | None:
    if request.protocol != PROTOCOL or _series(request.version) != _series(VERSION):
        return f"The host has XCE {request.version[:40]} and the controller {VERSION}. Install the same version on both"
    if node.channel and node.is_reachable and node.channel.request.machine != request.machine:
        return "Another machine is in the cluster with the same certificate. Each host needs a bundle of its own"
    return None


def _series(version: str) -> list[str]:
    """Releases that differ only in their last number speak alike."""
    return version.split(".")[:2]
