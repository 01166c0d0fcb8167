"""The leader lease, which decides which controller leads.

It decides only when to attempt a takeover, and for how long a leader may grant host leases. Fencing on the journal's
stream is what prevents two writers. Clocks of different machines are never compared: each measures only durations.
"""

import asyncio
from contextlib import suppress

from msgspec import Struct, msgpack

from xce.cluster.replication.streams import TIMEOUT, Fenced, FencedLog
from xce.cluster.transport.bus import Bus
from xce.worker.host_lease import uptime

_RENEWALS = 6  # per lease period
_DRIFT = 0.99  # the fraction of its lease that a leader relies on, allowing for clock drift


class _Claim(Struct, frozen=True):
    token: str
    seconds: float  # 0: released


class LeaderLease:
    """One controller's handle on the lease, which is the latest claim in a stream of its own."""

    def __init__(self, bus: Bus) -> None:
        self._log = FencedLog(bus, bus.node.subjects.lease)
        self._claim = _Claim(bus.node.token, bus.node.timing.leader_lease)
        self._sequence = 0
        self._valid_until = 0.0
        self._seen_at = self._looked_at = self._watching_since = 0.0

    @property
    def is_held(self) -> bool:
        """Whether the lease is still valid. While it is, no other controller can have taken over."""
        return uptime() < self._valid_until

    async def try_acquire(self) -> bool:
        """Take the lease if it has expired. Poll this: a claim expires once it is seen unchanged for its duration."""
        if not await self._has_expired():
            return False
        try:
            await self._write(self._claim)
        except Fenced:
            return False
        return True

    async def _has_expired(self) -> bool:
        latest, now = await self._log.latest(), uptime()
        if latest is None:
            extent = await self._log.extent()
            self._sequence = extent.last
            return extent.last < extent.first  # unless someone has claimed it this instant
        if latest.sequence != self._sequence:
            self._sequence, self._seen_at = latest.sequence, now
        if now - self._looked_at > TIMEOUT:
            self._watching_since = now
        self._looked_at = now
        claim = msgpack.decode(latest.data, type=_Claim)
        # After an outage of NATS, a leader that is alive gets its chance to renew.
        is_stale = now - self._seen_at >= claim.seconds and now - self._watching_since >= claim.seconds / 3
        # This node's own old claim is taken at once, since a lock file allows one controller on each node.
        return is_stale or claim.token == self._claim.token

    async def renew_forever(self) -> None:
        """Renew the lease until another controller takes it, which raises Fenced."""
        while True:
            await asyncio.sleep(self._claim.seconds / _RENEWALS if self.is_held else 0)
            await self._write(self._claim)

    async def release(self) -> None:
        """Release the lease, so that a standby need not wait for it to expire."""
        self._valid_until = 0.0
        with suppress(Exception):
            async with asyncio.timeout(TIMEOUT):
                latest = await self._log.latest()  # a renewal may have been cut short
                if latest and msgpack.decode(latest.data, type=_Claim) == self._claim:
                    await self._log.append(latest.sequence, msgpack.encode(_Claim(self._claim.token, 0)))

    async def _write(self, claim: _Claim) -> None:
        sent = uptime()
        self._sequence = await self._log.append(self._sequence, msgpack.encode(claim))
        self._valid_until = sent + claim.seconds * _DRIFT
