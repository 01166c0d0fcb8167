"""The leader lease, which decides which controller leads.

It decides only when to attempt a takeover, and for how long a leader may grant host leases. Fencing on the journal's
stream is what prevents two writers. Clocks of different machines are never compared: each measures only durations.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, msgpack
from msgspec.structs import replace

from xce.cluster.replication.hedged_log import HedgedLog, ServerConnections
from xce.cluster.replication.streams import TIMEOUT, Fenced, FencedLog
from xce.cluster.tasks import first_of, in_thread
from xce.model.errors import XceError
from xce.worker.host_lease import uptime

log = logging.getLogger("xce")

_RENEWALS = 6  # per lease period
_DRIFT = 0.99  # the fraction of its lease that a leader relies on, allowing for clock drift
_GRACE = 1 / 3  # the fraction of its lease that a leader gets to renew it in, after an outage of NATS
_STUCK_AFTER = 5  # lease periods for which a leader's event loop may be blocked
_WATCH_INTERVAL = 0.5


class _Claim(Struct, frozen=True):
    token: str
    seconds: float  # 0: released
    nonce: bytes = b""  # so that an earlier, abandoned write is never taken for this one


class LeaderLease:
    """One controller's handle on the lease, which is the latest claim in a stream of its own."""

    def __init__(self, servers: ServerConnections) -> None:
        self._node = node = servers.node
        self._log = HedgedLog(servers, node.subjects.lease)
        self._claim = _Claim(node.token, node.timing.leader_lease)
        self._written = self._seen = 0  # sequence numbers
        self._valid_until = self._responsive_at = 0.0
        self._seen_at = self._looked_at = self._watching_since = 0.0

    @property
    def is_held(self) -> bool:
        """Whether the lease is still valid. While it is, no other controller can have taken over."""
        return uptime() < self._valid_until

    # As a standby

    async def watch(self) -> None:
        """Keep reading the lease, so that it also runs out while the standby waits for the journal's stream."""
        while True:
            with suppress(XceError):
                await self._look()
            await asyncio.sleep(_WATCH_INTERVAL)

    async def try_acquire(self) -> bool:
        """Take the lease if it has expired. Poll this: a claim expires once it is seen unchanged for its duration."""
        sequence, claim = await self._look()
        # This node's own old claim is taken at once, since a lock file allows one controller on each node.
        is_free = claim is None or claim.token == self._claim.token
        if claim and not is_free:
            now = uptime()
            if now - self._seen_at < claim.seconds or now - self._watching_since < claim.seconds * _GRACE:
                return False
        try:
            # A claim that waited through an outage of NATS could get ahead of a live leader's renewal.
            await self._write(self._log, sequence, None if is_free else TIMEOUT)
        except Fenced:
            return False
        return True

    async def _look(self) -> tuple[int, _Claim | None]:
        sequence, claim = await self._log.ask(_read, TIMEOUT)
        now = uptime()
        if sequence != self._seen:
            self._seen, self._seen_at = sequence, now
        if now - self._looked_at > TIMEOUT:
            self._watching_since = now
        self._looked_at = now
        return sequence, claim

    # As the leader

    async def renew_forever(self) -> None:
        """Renew the lease until another controller takes it, which raises Fenced.

        A thread does that, so that a busy event loop keeps the lease. It stops while the loop seems stuck for good.
        """
        self._responsive_at = uptime()
        await first_of(in_thread(self._renew_in_thread), self._note_responsiveness())

    async def _note_responsiveness(self) -> None:
        while True:
            await asyncio.sleep(self._claim.seconds / _RENEWALS)
            self._responsive_at = uptime()

    async def _renew_in_thread(self) -> None:
        servers = ServerConnections(self._node)  # connections belong to one event loop
        await first_of(servers.run(), self._renew(HedgedLog(servers, self._node.subjects.lease)))

    async def _renew(self, stream: HedgedLog) -> None:
        seconds = self._claim.seconds
        interval, limit = seconds / _RENEWALS, seconds * _STUCK_AFTER
        while True:
            await asyncio.sleep(max(0, self._valid_until - seconds * _DRIFT + interval - uptime()))
            if uptime() - self._responsive_at > limit:
                log.error("The leader has been stuck for %g s, so its lease is no longer renewed", limit)
                while uptime() - self._responsive_at > limit:
                    await asyncio.sleep(interval)
            await self._write(stream, self._written, None)

    async def _write(self, stream: HedgedLog, after: int, timeout: float | None) -> None:
        sent, data = uptime(), msgpack.encode(replace(self._claim, nonce=os.urandom(8)))
        self._written = await stream.ask(lambda each: each.append_once(after, data), timeout)
        self._valid_until = sent + self._claim.seconds * _DRIFT

    async def release(self) -> None:
        """Release the lease, so that a standby need not wait for it to expire."""
        self._valid_until = 0.0
        with suppress(Exception):
            await self.release_if(lambda: True)

    async def release_if(self, has_stopped: Callable[[], bool]) -> bool:
        """Release this node's claim if its writer has stopped leading, and return whether that was done.

        `has_stopped` is called after the claim is read, and only that claim is replaced. So the claim of a controller
        that starts meanwhile is never released: that raises Fenced.
        """
        sequence, claim = await self._log.ask(_read, TIMEOUT)
        if not (claim and claim.token == self._claim.token and claim.seconds and has_stopped()):
            return False
        data = msgpack.encode(_Claim(claim.token, 0))
        await self._log.ask(lambda each: each.append_once(sequence, data), TIMEOUT)
        return True


async def _read(stream: FencedLog) -> tuple[int, _Claim | None]:
    """Return the stream's last sequence number, and its claim unless it is empty."""
    while (latest := await stream.latest()) is None:
        extent = await stream.extent()
        if extent.last < extent.first:  # or else someone has claimed it this instant
            return extent.last, None
    return latest.sequence, msgpack.decode(latest.data, type=_Claim)
