"""A node's side of its session with the leader: knocking, heartbeats and the link."""

import asyncio
import logging
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from msgspec import DecodeError

from xce.cluster.transport.bus import Bus
from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import (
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
from xce.protocol.launcher import encode
from xce.worker.host_lease import uptime

log = logging.getLogger("xce")

_RETRY_INTERVAL = 1.0
_MISSED_BEATS = 3

Sample = tuple[dict[str, float], dict[str, str]]  # the load, and what the site's script printed


class Listener(Protocol):
    def on_session(self, link: ReliableChannel[Down] | None) -> None:
        """A session has begun, and wants an `Arrival`; or it has ended."""

    def on_message(self, message: Down) -> None: ...

    def on_lease(self, until: float) -> None: ...

    def on_revoked(self) -> None: ...


class Uplink:
    def __init__(self, bus: Bus, machine: str, listener: Listener, sample: Callable[[], Sample]) -> None:
        self.link: ReliableChannel[Down] | None = None
        self.refusal: str | None = None
        self._bus, self._machine, self._listener, self._sample = bus, machine, listener, sample
        self._timing = bus.node.timing
        self._subject = bus.node.subjects.up(bus.node.token)
        self._epoch = 0  # the highest so far: a leader of a lower one has been deposed
        self._nonce = os.urandom(8)
        self._beat_at = self._granted_at = self._lease_until = 0.0
        self._hurry = asyncio.Event()

    @property
    def is_live(self) -> bool:
        return self.link is not None and uptime() - self._granted_at < _MISSED_BEATS * self._timing.heartbeat

    @property
    def problem(self) -> str:
        return self.refusal or self._bus.problem or "No controller answers"

    async def run(self) -> None:
        subjects, heartbeat = self._bus.node.subjects, self._timing.heartbeat
        self._bus.listen(subjects.down(self._bus.node.token), self._receive)
        self._bus.listen(subjects.everyone, self._receive)
        # Longer than a failover, and different for each node, so that thousands do not reconnect at once.
        timeout = self._timing.leader_lease + random.uniform(2, 4) * heartbeat
        while True:
            self._hurry.clear()
            now = uptime()
            if self.link and now > self._lease_until:
                log.warning("The controller has been silent for too long")
                self.start_over()
            self._bus.expect_answer(timeout)
            if self.link is None:
                self._send(Connect(self._nonce, PROTOCOL, VERSION, self._machine, heartbeat, now))
            elif self._granted_at < self._beat_at or now - self._beat_at >= 0.9 * heartbeat:
                self._beat_at = now
                load, site = self._sample()
                load = {name: float(load[name]) for name in load}
                self._send(Heartbeat(self.link.session, now, time.time(), {**load}, site, *self._health()))
            with suppress(TimeoutError):
                async with asyncio.timeout(self._pause()):
                    await self._hurry.wait()

    def _health(self) -> tuple[bool, str]:
        node, is_full, problem = self._bus.node, False, ""
        with suppress(OSError):
            is_full = not node.has_room
            if "controller" in node.roles:
                problem = node.standby_problem.read_text(errors="replace")
        return is_full, problem

    def _pause(self) -> float:
        heartbeat = self._timing.heartbeat
        if self._bus.problem:
            return min(heartbeat, 0.2)
        if self.link and self._granted_at >= self._beat_at:
            return self._beat_at + heartbeat - uptime()
        return heartbeat if self.refusal else min(heartbeat, _RETRY_INTERVAL)

    def start_over(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()
            self._nonce = os.urandom(8)
            self._listener.on_session(None)
        self._hurry.set()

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
                self.start_over()
            case UnknownSession() if link and envelope.session == link.session and envelope.epoch == self._epoch:
                self.start_over()
            case Connected(nonce, grant) if not link and nonce == self._nonce and grant.session.epoch >= self._epoch:
                self._begin(grant)
            case ConnectRefused() if not link and envelope.nonce == self._nonce:
                if envelope.why != self.refusal:
                    log.error("The controller refuses this node: %s", envelope.why)
                self.refusal = envelope.why
                self._bus.note_answer()
                if envelope.revoked:
                    self._listener.on_revoked()

    def _begin(self, grant: HostLeaseGrant) -> None:
        log.info("In session with the leader of epoch %d", grant.session.epoch)
        self._epoch, self.refusal, self._beat_at = grant.session.epoch, None, 0.0
        self.link = ReliableChannel(grant.session, self._send, decode_down)
        self._take_grant(grant)
        self._listener.on_session(self.link)
        self._hurry.set()

    def _take_grant(self, grant: HostLeaseGrant) -> None:
        self._granted_at, self._lease_until = grant.uptime, grant.uptime + grant.seconds
        self._bus.note_answer()
        self._listener.on_lease(self._lease_until)
