"""A server's enrolment port, which passes the requests of machines that have no certificate on to the leader.

It speaks lines of JSON over TLS: the authority's certificate, then one `JoinRequest` and its `Answer`.
"""

import asyncio
import logging
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
from msgspec import Struct

from xce.cluster.admin.local_node import ask
from xce.cluster.admin.plan import Address, Member, Plan
from xce.cluster.node import Node
from xce.cluster.tasks import first_of
from xce.model.errors import XceError

log = logging.getLogger("xce")

MAX_LINE = 64 * 1024
LEADER_TIMEOUT = 20
_MAX_CONNECTIONS = 256  # others wait in the kernel's queue
_CLIENT_TIMEOUT = 10
_CHECK_INTERVAL = 0.25


class JoinRequest(Struct, frozen=True):
    """A machine's request to join."""

    secret: bytes
    name: str
    public_key: str
    present: str = ""  # the member's token, if the machine has joined before


class Answer(Struct, frozen=True):
    """A certificate, a refusal, or a reason to try again."""

    member: Member | None = None
    certificate: str = ""
    plan: Plan | None = None
    refusal: str = ""
    problem: str = ""


class EnrolmentPort:
    """Listens, in a thread of its own, only while the cluster has a token that has not expired."""

    def __init__(self, node: Node, address: Address) -> None:
        self._node, self._address = node, address
        self._is_wanted = False
        self._thread: threading.Thread | None = None
        self._problem = ""

    def set_open(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        if is_wanted and not (self._thread and self._thread.is_alive()):
            family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
            try:
                listener = socket.create_server((self._address.host, self._address.port), family=family, backlog=4096)
            except OSError as error:
                if str(error) != self._problem:
                    self._problem = str(error)
                    log.error("Hosts cannot join by token through this server: %s", error)
                return
            self._thread = threading.Thread(target=asyncio.run, args=(self._run(listener),), daemon=True)
            self._thread.start()

    async def _run(self, listener: socket.socket) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32, "enrol"))
        with listener:
            listener.setblocking(False)
            await first_of(self._accept(listener), self._until_unwanted())

    async def _until_unwanted(self) -> None:
        while self._is_wanted:
            await asyncio.sleep(_CHECK_INTERVAL)

    async def _accept(self, listener: socket.socket) -> None:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self._node.folder / "server.pem", self._node.folder / "server.key")
        greeting = msgspec.json.encode(self._node.ca.read_text()) + b"\n"
        serving: set[asyncio.Task[None]] = set()
        while True:
            if len(serving) >= _MAX_CONNECTIONS:
                await asyncio.wait(serving, return_when=asyncio.FIRST_COMPLETED)
            with suppress(ConnectionError):
                client, (source, *_) = await asyncio.get_running_loop().sock_accept(listener)
                serving.add(task := asyncio.create_task(self._serve(client, source, context, greeting)))
                task.add_done_callback(serving.discard)

    async def _serve(self, client: socket.socket, source: str, context: ssl.SSLContext, greeting: bytes) -> None:
        loop, reader, transport = asyncio.get_running_loop(), asyncio.StreamReader(MAX_LINE), None
        try:
            async with asyncio.timeout(_CLIENT_TIMEOUT):
                protocol = asyncio.StreamReaderProtocol(reader)
                transport, _ = await loop.connect_accepted_socket(lambda: protocol, client, ssl=context)
                transport.write(greeting)
                request = msgspec.json.decode(await reader.readline(), type=JoinRequest)
            answer = await asyncio.to_thread(self._ask_leader, request, source)
            transport.write(msgspec.json.encode(answer) + b"\n")
            async with asyncio.timeout(_CLIENT_TIMEOUT):
                await reader.read(1)  # until the client hangs up
        except (OSError, ValueError, RecursionError):
            pass  # not XCE, or a client that wanted only the greeting
        finally:
            if transport:
                transport.abort()

    def _ask_leader(self, request: JoinRequest, source: str) -> Answer:
        try:
            reply = ask(self._node, "enrol", LEADER_TIMEOUT, source=source, **msgspec.to_builtins(request))
        except XceError as error:
            return Answer(problem=str(error))
        answer = msgspec.convert(reply, Answer)
        return answer if answer.refusal else msgspec.structs.replace(answer, plan=Plan.read(self._node.folder))
