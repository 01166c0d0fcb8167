"""Tracks node connections, heartbeats and host leases on the leader."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

from xce.client import wire
from xce.cluster.leader.membership import Member, Members
from xce.cluster.leader.node_channel import NodeChannel
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.messages import (
    LEVEL,
    PROTOCOL,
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
    release_of,
)
from xce.protocol.launcher import encode
from xce.server.clients.connection import Connection
from xce.util.version import __version__
from xce.worker.host_lease import uptime

log = logging.getLogger("xce")

MISSED_HEARTBEATS = 3
# A shepherd checks the host lease every two seconds, a kill takes a moment, and clocks drift.
_KILL_MARGIN = 5
_DRIFT = 1.01
_LONGEST_TICK = 2.0  # seconds. A leader that takes longer was too busy to read heartbeats
_CATCH_UP_FACTOR, _LONGEST_CATCH_UP = 3, 90  # after such a pause, it needs time to read what has piled up
_GRANT_DELAY = 0.02  # of the heartbeat interval: how long an answer may wait, to be written together with others
NODES_PER_USAGE_FACTOR = 4000  # so that the leader reads no more usage than this many hosts send at the usual rate
MAX_JOINING = 64  # hosts that may be sending their state at once, so that NATS never has to hold that of thousands


@dataclass
class NodeConnection:
    """What this leader knows of one node's connection. `last_heard` is on `HeartbeatTracker.clock`."""

    channel: NodeChannel | None = None
    last_heard: float = 0.0
    longest_silence: float = 0.0  # by its own heartbeat interval
    is_silent: bool = False
    lease_is_over: bool = False  # its rerunnable jobs have certainly been stopped
    refusal: str = ""  # why its last attempt to connect was refused
    is_full: bool = False  # its disk
    standby_problem: str = ""
    version: str | None = None
    last_seen: float | None = None
    clock_offset: float | None = None

    @property
    def is_reachable(self) -> bool:
        return self.channel is not None and not (self.is_silent or self.channel.is_stopping)


class Listener(Protocol):
    """Receives the nodes' messages from a `HeartbeatTracker`."""

    def on_message(self, channel: NodeChannel, message: Up) -> None: ...

    def on_open(self, channel: NodeChannel, opening: OpenTunnel, connection: Connection) -> None: ...

    def on_heartbeat(self, name: str, heartbeat: Heartbeat) -> None: ...

    def on_change(self, name: str) -> None:
        """Called when a node has connected or disconnected, or its health has changed."""


class HeartbeatTracker:
    """Accepts nodes' connections, answers each heartbeat with a host lease, and detects nodes that fall silent."""

    def __init__(
        self,
        bus: Bus,
        members: Members,
        epoch: int,
        is_leader: Callable[[], bool],
        earlier_lease: float,
        listener: Listener,
    ) -> None:
        self._bus, self._members, self.epoch = bus, members, epoch
        self._is_leader, self._listener = is_leader, listener
        self._subjects, self._timing = bus.node.subjects, bus.node.timing
        self._earlier_leases_end = _with_margin(earlier_lease)
        self._nodes: dict[str, NodeConnection] = {}
        self._warnings: dict[str, str] = {}
        self._serials = count(1)
        self._joining: set[str] = set()  # tokens that were accepted since the last tick, and have sent no packet yet
        self._waiting: dict[str, Connect] = {}  # by token, in order of arrival
        self._grants: dict[str, HostLeaseGrant] = {}  # by token, to be sent when the timer ends
        self._grant_timer: asyncio.TimerHandle | None = None
        self._grant_interval = self._timing.heartbeat * _GRANT_DELAY
        self._caught_up_at = 0.0  # on `clock`. Until then no host counts as silent, though leases still end
        self._longest_tick = min(self._timing.heartbeat, _LONGEST_TICK)
        self._ticked_at = uptime()
        self.clock = 0.0
        """Seconds since takeover. It stops during the leader's own outages, so that nodes are not blamed for them."""

    def of(self, member: Member) -> NodeConnection:
        """Return the member's connection state."""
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
        """Whether every host lease that an earlier leader granted has ended."""
        return self.clock > self._earlier_leases_end

    def open(self) -> None:
        """Start listening to the nodes, and announce this leader."""
        self._bus.listen(self._subjects.up("*"), self._receive)
        self.tick()

    def close(self) -> None:
        self._bus.listen(self._subjects.up("*"), None)
        self._grants.clear()
        for channel in self.channels():
            channel.close()

    def tick(self) -> None:
        """Advance the clock, and mark the nodes that have missed heartbeats or whose host lease has ended."""
        now = uptime()
        elapsed, self._ticked_at = now - self._ticked_at, now
        if not self._is_leader() or self._bus.problem:
            return
        self.clock += min(elapsed, self._longest_tick)
        if (pause := elapsed - self._longest_tick) > 0:
            self._caught_up_at = max(self._caught_up_at, self.clock + min(_CATCH_UP_FACTOR * pause, _LONGEST_CATCH_UP))
        has_caught_up = self.clock >= self._caught_up_at
        if self.clock < self._timing.heartbeat:  # later, the reply to a heartbeat announces the new leader
            self._bus.send(self._subjects.everyone, encode(UnknownSession(SessionId(0, 0), self.epoch)))
        self._joining.clear()
        self._accept_waiting()
        lease = _with_margin(self._timing.host_lease)
        for member in list(self._members.by_token.values()):
            node = self.of(member)
            silence = self.clock - node.last_heard
            if not node.lease_is_over and silence > lease and self.has_outlived_earlier_leases:
                node.lease_is_over = True
                self.disconnect(member)
            elif silence > node.longest_silence and has_caught_up and node.channel and not node.is_silent:
                log.warning("Host %s has fallen silent", member.name, extra={"host": member.name})
                node.is_silent = True
                node.channel.tunnels.hang_up()  # or bpeek would wait for the end of the lease
                self._listener.on_change(member.name)

    def disconnect(self, member: Member) -> None:
        """Close the node's channel. It gets no new host lease until it connects again, and is then reconciled."""
        node = self.of(member)
        channel, node.channel = node.channel, None
        if channel:
            channel.close()
            self._send(member.token, UnknownSession(channel.link.session, self.epoch))
        self._listener.on_change(member.name)

    def forget(self, member: Member) -> None:
        """Drop the connection state of a member that has been deleted."""
        self._nodes.pop(member.token, None)
        self._warnings.pop(member.token, None)

    def _now(self) -> float:
        """Return `clock` including the time since the last tick, so that a silence is never overestimated."""
        return self.clock + min(uptime() - self._ticked_at, self._longest_tick)

    def _warn_once(self, token: str, why: str) -> None:
        if self._warnings.get(token) != why:
            self._warnings[token] = why
            log.warning("Refusing the node %s: %s", token, why)

    def _send(self, token: str, envelope: object) -> None:
        if self._is_leader():
            self._bus.send(self._subjects.down(token), encode(envelope))

    def _receive(self, subject: str, payload: bytes) -> None:
        token = subject.rpartition(".")[2]
        try:
            envelope = decode_up_envelope(payload)
        except (ValueError, RecursionError) as error:
            self._warn_once(token, f"its message cannot be decoded ({error})")
            return
        member = self._members.by_token.get(token)
        if isinstance(envelope, Connect):
            if member and member.roles == ("host",):
                self._waiting[token] = envelope
                self._accept_waiting()
            else:  # controllers, servers and login nodes are few, and users wait for them
                self._answer_connect(token, member, envelope)
            return
        channel = member and self.of(member).channel
        if not member or not channel or channel.link.session != envelope.session:
            self._send(token, UnknownSession(envelope.session, self.epoch))
        elif isinstance(envelope, Packet):
            self._take_packet(member, channel, envelope)
        else:
            self._take_heartbeat(member, envelope)

    def _accept_waiting(self) -> None:
        while self._waiting and len(self._joining) < MAX_JOINING:
            token = next(iter(self._waiting))
            self._answer_connect(token, self._members.by_token.get(token), self._waiting.pop(token))

    def _answer_connect(self, token: str, member: Member | None, request: Connect) -> None:
        if member is None or member.revoked:
            why = wire.REVOKED if member else wire.NOT_A_MEMBER
            advice = "Join with a token from 'xce cluster token', or a bundle from 'xce cluster add-host'"
            self._send(token, ConnectRefused(request.nonce, f"{why}. {advice}", member is not None))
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
            identity = SessionId(self.epoch, next(self._serials))
            channel = NodeChannel(member.name, identity, request, partial(self._send, token), self._listener.on_open)
            node.channel, node.version, node.refusal = channel, release_of(request.version[:40]), ""
            node.longest_silence = MISSED_HEARTBEATS * request.heartbeat
            self._joining.add(token)
            self._listener.on_change(member.name)
        self._send(token, Connected(request.nonce, self._grant(member, channel.link.session, request.uptime), LEVEL))

    def _take_packet(self, member: Member, channel: NodeChannel, packet: Packet) -> None:
        if member.token in self._joining:
            self._joining.remove(member.token)
            self._accept_waiting()
        try:
            messages = channel.link.take(packet)
        except (ValueError, RecursionError) as error:
            log.warning("Host %s sent a message that cannot be decoded: %s", member.name, error)
            self.disconnect(member)
            return
        for message in messages:
            self._listener.on_message(channel, message)

    def _take_heartbeat(self, member: Member, heartbeat: Heartbeat) -> None:
        self._grants[member.token] = self._grant(member, heartbeat.session, heartbeat.uptime)
        if self._grant_timer is None:
            self._send_grants()
        node = self.of(member)
        node.clock_offset, node.standby_problem = heartbeat.time - time.time(), heartbeat.standby_problem[:500]
        if node.is_full != heartbeat.is_full:
            node.is_full = heartbeat.is_full
            self._listener.on_change(member.name)
        self._listener.on_heartbeat(member.name, heartbeat)

    def _send_grants(self) -> None:
        grants, self._grants = self._grants, {}
        for token, grant in grants.items():
            self._send(token, grant)
        loop = asyncio.get_running_loop()
        self._grant_timer = loop.call_later(self._grant_interval, self._send_grants) if grants else None

    def _grant(self, member: Member, identity: SessionId, asked_at: float) -> HostLeaseGrant:
        node = self.of(member)
        if node.is_silent:
            log.info("Host %s is sending heartbeats again", member.name, extra={"host": member.name})
            self._listener.on_change(member.name)
        node.last_heard, node.last_seen = self._now(), time.time()
        node.is_silent = node.lease_is_over = False
        usage_factor = 1 + len(self._members.by_token) // NODES_PER_USAGE_FACTOR
        return HostLeaseGrant(identity, asked_at, self._timing.host_lease, usage_factor)


def _with_margin(lease: float) -> float:
    """Return the seconds after which a host has certainly killed its rerunnable jobs."""
    return lease * _DRIFT + _KILL_MARGIN


def _reason_to_refuse(request: Connect, node: NodeConnection) -> str | None:
    if request.protocol != PROTOCOL:
        release = release_of(request.version[:40])
        return f"The host has XCE {release} and the controller {__version__}. Install the same version on both"
    if node.channel and node.is_reachable and node.channel.request.machine != request.machine:
        return "Another machine is in the cluster with the same certificate. Each host needs a bundle of its own"
    return None
