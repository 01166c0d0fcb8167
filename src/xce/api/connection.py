"""Sends requests to the daemon, retries them across its restarts, and raises its errors as typed exceptions."""

import json
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

from xce.api.idle_channels import IdleChannels
from xce.client import wire
from xce.client.esub import HookRunner
from xce.client.requests import ABOUT_JOBS
from xce.client.start import connect_empty_cluster, has_cluster, start
from xce.client.wire import Channel, ClientError, ConnectionLost
from xce.model.errors import ERROR_TYPES, XceError
from xce.protocol.requests import REQUESTS, Retry

_RETRY_INTERVAL = 0.1  # seconds between two tries to reach a daemon
_MAX_DISCONNECTS = 10
_QUIET = 2.0  # seconds; a wait does not report a shorter outage
_WAIT_INTERVAL = 0.5  # seconds between two tries in a longer one


class Unreachable(XceError):
    """No daemon answers."""


class Connection:
    """The route to one cluster. Each request has a socket to itself, so threads may share this object."""

    def __init__(
        self, timeout: float = 0, *, may_start: bool = True, outlasts_outages: bool = False, keep_alive: bool = False
    ) -> None:
        """Bind to the cluster that the environment names now. `may_start` allows starting a private cluster.

        With `keep_alive`, a socket to a private cluster stays open for the next request. One to a shared cluster never
        does: it would keep its user's rights after the process has given them up.
        """
        self._outlasts_outages = outlasts_outages  # in `wait`
        self._timeout, self._may_start = timeout, may_start
        self._birthmark: tuple[int, int] | None = None
        with _as_unreachable():
            self._site, self._home = wire.site_socket(), wire.private_home()
        self._idle = IdleChannels(f"{self._home}/{wire.SOCKET_NAME}") if keep_alive and not self._site else None

    def close(self) -> None:
        """Close the idle sockets. A later request opens another."""
        if self._idle:
            self._idle.close()

    def wait(self, name: str, until: float = math.inf, /, *, is_waiting: bool, **arguments: object) -> Any:
        """As `ask`, for a request that waits for jobs. It outlasts a shared cluster's outage, and says so once.

        Raises Unreachable if the outage lasts past `until`, on the monotonic clock.
        """
        if not (self._outlasts_outages and self._site):
            return self.ask(name, is_waiting=is_waiting, **arguments)
        impatient, began, is_reported = copy(self), math.inf, False
        impatient._timeout = 0
        while True:
            try:
                return impatient.ask(name, is_waiting=True, **arguments)
            except Unreachable as error:
                why, now = str(error), time.monotonic()
                is_refused = why.startswith(wire.NO_LEADER) and not wire.is_without_leader(why)
                has_no_node = not (is_waiting or os.path.lexists(self._site))
                if now >= until or is_refused or has_no_node:
                    raise
            began, is_waiting = min(began, now), True
            if now > began + _QUIET and not is_reported:
                is_reported = True
                _show(f"xce: {why.partition('. ')[0]}. Waiting for the cluster ...\n".encode(errors="replace"))
            time.sleep(_WAIT_INTERVAL if is_reported else _RETRY_INTERVAL)

    def ask(self, name: str, /, *, is_waiting: bool = False, **arguments: object) -> Any:
        """Send a request and return its result.

        `is_waiting` marks the continuation of an earlier request, which must not restart a daemon after `xce down`.
        """
        envelope = {"name": name, "arguments": arguments, "typed": True, "hooks": True, "keep": bool(self._idle)}
        payload = json.dumps(envelope).encode()
        if len(payload) > wire.MAX_FRAME:
            raise XceError(f"A request may have {wire.MAX_FRAME // 2**20} MiB; this one has {len(payload):,} bytes")
        may_start, is_reconnecting, disconnects = not is_waiting, is_waiting, 0
        deadline, create = time.monotonic() + self._timeout, name not in ABOUT_JOBS
        hooks = HookRunner(_show)
        while disconnects < _MAX_DISCONNECTS:
            try:
                connect = partial(self.connect, may_start=may_start, is_reconnecting=is_reconnecting, create=create)
                reply = json.loads(self._exchange(payload, hooks, connect))
            except ClientError as error:
                if str(error).startswith(wire.NO_LEADER):
                    if not is_reconnecting or time.monotonic() >= deadline:
                        raise Unreachable(str(error)) from None
                    time.sleep(_RETRY_INTERVAL)
                    continue
                has_crashed = isinstance(error, ConnectionLost)
                if not has_crashed and str(error) != wire.SHUT_DOWN:
                    raise XceError(str(error)) from None
                if REQUESTS[name].retry is Retry.NEVER:
                    raise Unreachable(f"{error}. The request may or may not have taken effect") from None
                time.sleep(_RETRY_INTERVAL)
                # An orderly stop drops the connections that it has not accepted, but leaves no socket behind.
                may_start = has_crashed and os.path.exists(f"{self._home}/{wire.SOCKET_NAME}")
                is_reconnecting, disconnects = True, disconnects + 1
                deadline = time.monotonic() + self._timeout
            else:
                if "result" in reply:
                    if "pause" in reply:  # the daemon is short of descriptors, and did not wait
                        time.sleep(reply["pause"])
                    return reply["result"]
                raise error_from(reply["refusal"])
        raise Unreachable("The connection to the daemon was lost too many times")

    def _exchange(self, payload: bytes, hooks: HookRunner, connect: Callable[[], Channel]) -> bytes:
        """Send a request once, on an idle socket if the daemon still serves one, and return the reply."""
        idle = self._idle
        route = idle.route() if idle else None
        while True:
            kept = idle.take(route) if idle else None
            channel, kind = kept or connect(), wire.RETRY
            try:
                if _send(channel, payload) or not kept:  # a new socket may hold the reason for its refusal
                    kind, reply = _receive_reply(channel, hooks)
            finally:
                if kind == wire.KEPT_REPLY and idle and route:
                    idle.put(channel, route)
                else:
                    channel.close()
            if not (kept and kind == wire.RETRY):
                return reply

    def connect(self, *, may_start: bool = True, is_reconnecting: bool = False, create: bool = True) -> Channel:
        deadline = time.monotonic() + self._timeout * is_reconnecting
        while True:
            if is_reconnecting:
                with _as_unreachable():
                    wire.check_same_cluster(self._home, self._birthmark)
            try:
                channel = self._connect_once(may_start and self._may_start, create)
                if not self._site and not (is_reconnecting and self._birthmark):
                    self._birthmark = wire.cluster_identity(self._home)
                return channel
            except Unreachable:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_INTERVAL)

    def _connect_once(self, may_start: bool, create: bool) -> Channel:
        with _as_unreachable():
            if self._site:
                return wire.connect_site(self._site)
            if channel := wire.connect_private(self._home):
                return channel
            if not may_start:
                raise Unreachable("XCE is not running; start it with 'xce up'")
            return start(self._home) if create or has_cluster(self._home) else connect_empty_cluster()


def _send(channel: Channel, payload: bytes) -> bool:
    """Send a request. False if the daemon had closed the connection, and so cannot have served it."""
    try:
        channel.socket.sendall(wire.frame(wire.REQUEST, payload), socket.MSG_NOSIGNAL)
    except ConnectionError:
        return False
    return True


def _receive_reply(channel: Channel, hooks: HookRunner) -> tuple[bytes, bytes]:
    """Wait for a request's reply. Before it, the daemon may ask for the site's esubs to be run."""
    while True:
        kind, payload = channel.receive()
        if kind in (wire.LIST_HOOKS, wire.RUN_HOOKS):
            channel.send(*hooks.answer(kind, payload))
        elif kind == wire.ERR:
            _show(payload)
        else:
            return kind, payload


def _show(text: bytes) -> None:
    print(text.decode(errors="replace"), end="", file=sys.stderr, flush=True)


def error_from(encoded: list[str]) -> XceError:
    """The exception for an error in a reply."""
    kind, message = encoded
    return ERROR_TYPES.get(kind, XceError)(message)


@contextmanager
def _as_unreachable() -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        raise Unreachable(str(error)) from None
