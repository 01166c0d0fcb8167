"""A controller's own status, for metrics. It is served on a local socket, and so needs no leader and no quorum."""

import asyncio
import json
import logging
import os
import time
from contextlib import closing, suppress

from nats.errors import Error as NatsError

from xce.client import wire
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.replica import Replica
from xce.cluster.transport.bus import Bus, Unreachable
from xce.server.clients.acceptor import Acceptor
from xce.server.clients.connection import Connection

log = logging.getLogger("xce")

_TIMEOUT = 2
_RETRY_INTERVAL = 60
_MAX_AGE = 1  # seconds for which one answer from NATS serves all clients


class StatusServer:
    """Answers each connection with one JSON reply: the controller's role, its lag, and the stream's quorum."""

    def __init__(self, bus: Bus) -> None:
        self._bus, self._node = bus, bus.node
        self._replica: Replica | None = None
        self._lease: LeaderLease | None = None
        self._clients: asyncio.Queue[Connection] = asyncio.Queue()

    def follow(self, replica: Replica, lease: LeaderLease) -> None:
        self._replica, self._lease = replica, lease

    async def run(self) -> None:
        """Serve until cancelled. A failure here must not stop the controller."""
        while True:
            try:
                await self._serve()
            except OSError as error:
                log.warning("Cannot serve the controller's metrics: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL)

    async def _serve(self) -> None:
        path = self._node.socket.with_name(self._node.socket.name + wire.CONTROLLER_SUFFIX)
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        mode = 0o666 if os.geteuid() == 0 else 0o600
        reply, expires = b"", 0.0
        with closing(Acceptor(self._node.folder, path, self._clients.put_nowait, mode)):
            while True:
                with closing(await self._clients.get()) as client:
                    if time.monotonic() >= expires:
                        reply, expires = json.dumps(await self._status()).encode(), time.monotonic() + _MAX_AGE
                    client.post(wire.REPLY, reply)

    async def _status(self) -> dict[str, object]:
        stream = await self._stream()
        position = self._replica.position if self._replica else None
        is_leader = bool(self._lease and self._lease.is_held)
        can_follow = bool(stream and position and position.sequence) and not self._node.standby_problem.exists()
        status: dict[str, object] = {"is_leader": is_leader, "is_standby": can_follow and not is_leader}
        status["quorum"] = stream is not None
        if stream:
            last, status["replicas"], status["current_replicas"] = stream
            if position and position.sequence:  # a new copy begins at a snapshot, so its lag is not known yet
                status["lag"] = max(0, last - position.sequence)
        return status

    async def _stream(self) -> tuple[int, int, int] | None:
        """Return the journal stream's last sequence, its copies, and the current ones. None without a quorum."""
        with suppress(Unreachable, NatsError, TimeoutError):
            subject = f"$JS.API.STREAM.INFO.{self._node.subjects.journal.name}"
            info = json.loads((await self._bus.client.request(subject, timeout=_TIMEOUT)).data)
            if "error" not in info:
                config, cluster = info["config"], info.get("cluster", {})
                current = 1 + sum(each["current"] and not each.get("offline") for each in cluster.get("replicas", ()))
                if config["num_replicas"] == 1 or cluster.get("leader"):
                    return int(config["description"]) + info["state"]["last_seq"], config["num_replicas"], current
        return None
