"""A node's connection to the leader: it connects, sends heartbeats, and follows a failover."""

import asyncio
import logging
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec import DecodeError

from xce.cluster.agent.schedule import Schedule
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import (
    LEVEL,
    PROTOCOL,
    VERSION,
    Connect,
    Connected,
    ConnectRefused,
    Down,
    Heartbeat,
    HostLeaseGrant,
    Packet,
    UnknownSession,
    decode_down,
    decode_down_envelope,
)
from xce.protocol.elims import ElimReport
from xce.protocol.launcher import encode
from xce.util.backoff import Backoff
from xce.worker.host_lease import uptime

log = logging.getLogger("xce")

_FIRST_RETRY = 1.0  # seconds. Later ones wait longer, or they would multiply the work of a leader that is behind
_TIMER_SLACK = 0.001
_MISSED_HEARTBEATS = 3

Sample = tuple[dict[str, float], dict[str, str], ElimReport | None]  # from the kernel, report script and elims


class Listener(Protocol):
    """Receives the leader's messages from an `Uplink`."""

    def on_channel(self, link: ReliableChannel[Down] | None) -> None:
        """Called with a new channel, whose first message must be a `NodeState`, or with None when it has closed."""

    def on_message(self, message: Down) -> None: ...

    def on_lease(self, until: float, usage_factor: int) -> None: ...

    def on_revoked(self) -> None: ...


class Uplink:
    """Keeps a reliable channel to the current leader, and renews the host lease with each heartbeat."""

    def __init__(self, bus: Bus, machine: str, listener: Listener, sample: Callable[[], Sample]) -> None:
        self.link: ReliableChannel[Down] | None = None
        self.refusal: str | None = None
        self.leader_level = 0  # what the leader at the other end of `link` can decode: see `messages.LEVEL`
        self._bus, self._machine, self._listener, self._sample = bus, machine, listener, sample
        self._timing = bus.node.timing
        self._subject = bus.node.subjects.up(bus.node.token)
        self._epoch = 0  # the highest so far: a leader with a lower one has been replaced
        self._nonce = os.urandom(8)
        self._heartbeat_at = self._next_heartbeat = self._granted_at = self._lease_until = 0.0
        self._schedule = Schedule(self._timing.heartbeat)
        self._retries = Backoff(_FIRST_RETRY, max(_FIRST_RETRY, self._timing.heartbeat / 2))
        self._wake = asyncio.Event()

    @property
    def is_live(self) -> bool:
        """Whether the leader has answered one of the last few heartbeats."""
        return self.link is not None and uptime() - self._granted_at < _MISSED_HEARTBEATS * self._timing.heartbeat

    @property
    def problem(self) -> str:
        """Why the leader cannot be reached, for error messages."""
        return self.refusal or self._bus.problem or "No controller answers"

    async def run(self) -> None:
        subjects, heartbeat = self._bus.node.subjects, self._timing.heartbeat
        self._bus.listen(subjects.down(self._bus.node.token), self._receive)
        self._bus.listen(subjects.everyone, self._receive)
        # Longer than a failover, and different for each node, so that thousands do not reconnect at once.
        timeout = self._timing.leader_lease + random.uniform(2, 4) * heartbeat
        while True:
            self._wake.clear()
            now = uptime()
            if self.link and now > self._lease_until:
                log.warning("The controller has been silent for too long")
                self.reconnect()
            self._bus.expect_answer(timeout)
            if self.link is None:
                self._send(Connect(self._nonce, PROTOCOL, VERSION, self._machine, heartbeat, now, LEVEL))
            elif self._granted_at < self._heartbeat_at or now > self._next_heartbeat - _TIMER_SLACK:
                self._heartbeat_at, self._next_heartbeat = now, now + self._schedule.delay()
                load, site, elims = self._sample()
                load = {name: float(load[name]) for name in load}
                self._send(Heartbeat(self.link.session, now, time.time(), {**load}, site, *self._health(), elims))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._delay()):
                    await self._wake.wait()

    def _health(self) -> tuple[bool, str]:
        """Return whether the disk is full, and why this node's standby could not take over."""
        node, is_full, problem = self._bus.node, False, ""
        with suppress(OSError):
            is_full = not node.has_room
            if "controller" in node.roles:
                problem = node.standby_problem.read_text(errors="replace")
        return is_full, problem

    def _delay(self) -> float:
        """Return the seconds until the next heartbeat or attempt to connect."""
        heartbeat = self._timing.heartbeat
        if self._bus.problem:
            self._retries.reset()
            return min(heartbeat, 0.2)
        if self.link and self._granted_at >= self._heartbeat_at:
            return self._next_heartbeat - uptime()
        return heartbeat if self.refusal else min(heartbeat, self._retries.next_delay())

    def reconnect(self) -> None:
        """Close the channel and open a new one, which makes the leader reconcile this node."""
        link, self.link = self.link, None
        if link:
            link.close()
            self._nonce = os.urandom(8)
            self._listener.on_channel(None)
        self._retries.reset()
        self._wake.set()

    def _send(self, envelope: object) -> None:
        self._bus.send(self._subject, encode(envelope))

    def _receive(self, subject: str, payload: bytes) -> None:
        try:
            envelope = decode_down_envelope(payload)
        except DecodeError:
            return
        link = self.link
        match envelope:
            case Packet() if link and envelope.session == link.session:
                for message in link.take(envelope):
                    if not link.is_closed:
                        self._listener.on_message(message)
            case HostLeaseGrant() if link and envelope.session == link.session and envelope.uptime > self._granted_at:
                self._take_grant(envelope)
            case UnknownSession() if envelope.epoch > self._epoch:
                self._epoch = envelope.epoch
                self._bus.note_answer()
                self.reconnect()
            case UnknownSession() if link and envelope.session == link.session and envelope.epoch == self._epoch:
                self.reconnect()
            case Connected(nonce, grant) if not link and nonce == self._nonce and grant.session.epoch >= self._epoch:
                self.leader_level = envelope.level
                self._on_connected(grant)
            case ConnectRefused() if not link and envelope.nonce == self._nonce:
                if envelope.why != self.refusal:
                    log.error("The controller refuses this node: %s", envelope.why)
                self.refusal = envelope.why
                self._bus.note_answer()
                if envelope.revoked:
                    self._listener.on_revoked()

    def _on_connected(self, grant: HostLeaseGrant) -> None:
        log.info("Connected to the leader of epoch %d", grant.session.epoch)
        self._epoch, self.refusal = grant.session.epoch, None
        self._heartbeat_at = self._next_heartbeat = 0.0
        self.link = ReliableChannel(grant.session, self._send, decode_down)
        self._take_grant(grant)
        self._listener.on_channel(self.link)
        self._wake.set()

    def _take_grant(self, grant: HostLeaseGrant) -> None:
        self._granted_at, self._lease_until = grant.uptime, grant.uptime + grant.seconds
        self._bus.note_answer()
        self._retries.reset()
        self._listener.on_lease(self._lease_until, grant.usage_factor)
