"""A NATS connection that fails over quickly, and never delivers a stale message.

The library's own reconnection waits half a minute for a silent server, and then sends what was published meanwhile. So
it is turned off: a failed connection is discarded with its unsent messages, and a new one is made.
"""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle

from nats.errors import Error as NatsError

from xce.cluster.node import Node
from xce.cluster.tasks import heeding_cancellation
from xce.cluster.transport.direct_client import DirectClient, Listener
from xce.model.errors import ConfigError, XceError
from xce.util.backoff import Backoff

log = logging.getLogger("xce")
log.addHandler(logging.NullHandler())  # or a command such as `xce backup` would print each server that it skips
# asyncio warns of this whenever a server closes a connection that was upgraded to TLS, as each of NATS's is.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))

OLDEST_SERVER = (2, 10, 27)
MAX_PAYLOAD = 512 * 1024  # well under the server's limit, which counts headers although the library does not
LEAST_MAX_PAYLOAD = MAX_PAYLOAD + 4096  # for a server's `max_payload`: a message, its hash and its headers
_CONNECT_TIMEOUT = 3
_PING_INTERVAL = 1
_MISSED_PINGS = 3


class Unreachable(XceError):
    """NATS did not answer. The operation may or may not have taken effect."""


def tls_context(node: Node) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=node.ca)
        context.load_cert_chain(node.certificate, node.key)
    except OSError as error:
        raise ConfigError(f"Cannot load the certificates in {node.folder}: {error}") from None
    return context


async def connect(
    node: Node, url: str, on_lost: Callable[[], None] = lambda: None, ping_interval: float = _PING_INTERVAL
) -> DirectClient:
    """Connect to one server, without retrying. Raises Unreachable with the cause."""
    client, context, connecting = DirectClient(), tls_context(node), True

    async def on_error(error: Exception) -> None:
        if connecting:  # the library would hide the cause, and dial again
            raise error
        if "permissions violation" in str(error).lower():  # a refused publication raises nothing
            log.error("%s", error)

    async def on_closed() -> None:
        on_lost()

    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            await client.connect(
                url,
                name=node.name,
                tls=context,
                inbox_prefix=node.subjects.inbox(node.token),
                allow_reconnect=False,
                ping_interval=ping_interval,  # type: ignore[arg-type]
                max_outstanding_pings=_MISSED_PINGS,
                error_cb=on_error,
                closed_cb=on_closed,
            )
    except BaseException as error:
        client.abandon()
        if isinstance(error, (NatsError, OSError, TimeoutError, EOFError)):
            raise Unreachable(f"Cannot connect to NATS at {url}: {str(error) or 'it does not answer'}") from None
        raise
    finally:
        connecting = False
    if (version := client.server_version) < OLDEST_SERVER:
        client.abandon()
        found, oldest = (".".join(map(str, numbers)) for numbers in (version, OLDEST_SERVER))
        raise Unreachable(f"NATS at {url} is version {found}, and XCE needs {oldest} or later")
    if client.max_payload < LEAST_MAX_PAYLOAD:
        client.abandon()
        raise Unreachable(
            f"NATS at {url} has a max_payload of {client.max_payload:,} bytes, and XCE needs {LEAST_MAX_PAYLOAD:,}"
        )
    return client


class Bus:
    """Publishes and subscribes with at-most-once delivery. Messages sent while it is disconnected are dropped."""

    def __init__(self, node: Node, ping_interval: float = _PING_INTERVAL) -> None:
        self.node = node
        self.problem: str | None = "Not yet connected to NATS"
        self._ping_interval = ping_interval
        self._client: DirectClient | None = None
        self._listeners: dict[str, Listener] = {}
        self._waiting_since: float | None = None

    @property
    def client(self) -> DirectClient:
        if self._client is None or not self._client.is_connected:
            raise Unreachable(self.problem or "The connection to NATS was lost")
        return self._client

    def listen(self, subject: str, listener: Listener | None) -> None:
        """Subscribe, or with None unsubscribe. Listeners never see the reply subject, which a sender could forge."""
        if listener:
            self._listeners[subject] = listener
        else:
            self._listeners.pop(subject, None)
        if self._client:
            self._client.listen(subject, listener)

    def send(self, subject: str, payload: bytes) -> None:
        if self._client:
            self._client.send(subject, payload)

    def expect_answer(self, timeout: float) -> None:
        """Note that an answer is due, and change servers if it is overdue: a partitioned one still answers pings."""
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        if now - self._waiting_since > timeout:
            self.change_server()

    def change_server(self) -> None:
        if self._client and len(self.node.settings.servers) > 1:
            log.info("No answer through this NATS server; trying another")
            self._client.abandon()
            self._client = None

    def note_answer(self) -> None:
        self._waiting_since = None

    async def run(self) -> None:
        """Stay connected, trying the servers in turn."""
        backoff, logged = Backoff(0.05, 1, factor=1.2), set()
        for url in self._servers_in_turn():
            lost = asyncio.Event()
            try:
                with heeding_cancellation():
                    client = await connect(self.node, url, lost.set, self._ping_interval)
            except Unreachable as error:
                self.problem = str(error)
                if self.problem not in logged:
                    logged.add(self.problem)
                    log.warning("%s", error)
                await asyncio.sleep(random.uniform(0.5, 1) * backoff.next_delay())
                continue
            log.info("Connected to NATS at %s", url)
            self._client, self.problem, logged = client, None, set()
            backoff.reset()
            self.note_answer()
            try:
                await self._serve(client, lost)
            finally:
                self._client, self.problem = None, f"The connection to NATS at {url} was lost"
                client.abandon()
            log.warning("%s", self.problem)

    def _servers_in_turn(self) -> Iterator[str]:
        """The servers in a random order, again and again. The node's settings may change them meanwhile."""
        while True:
            servers = self.node.settings.servers
            for url in cycle(random.sample(servers, len(servers))):
                if servers != self.node.settings.servers:
                    break
                yield url

    async def _serve(self, client: DirectClient, lost: asyncio.Event) -> None:
        for subject, listener in self._listeners.items():
            client.listen(subject, listener)
        while client.is_connected:  # the library reports a loss only after a shutdown, which may hang
            with suppress(TimeoutError):
                async with asyncio.timeout(self._ping_interval / 2):
                    await lost.wait()
