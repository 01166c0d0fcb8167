"""The library's NATS client, with shorter paths for the messages and requests that every job causes.

The library passes each one through queues and tasks, which costs several iterations of the event loop. It still does
the rest: connecting, TLS, pings, parsing and JetStream's API. This file alone uses its private attributes, so
pyproject.toml allows only the minor version that the tests run with.
"""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError
from nats.js import JetStreamContext
from nats.protocol import command

log = logging.getLogger("xce")

Listener = Callable[[str, bytes], None]  # of a subject and a payload

_FIRST_SUBSCRIPTION = 2**30  # the library numbers its own from 1


class DirectClient(Client):
    """Writes all that is sent in one iteration of the event loop at once, and calls listeners from the parser."""

    def __init__(self) -> None:
        super().__init__()
        self._unwritten: list[bytes] = []
        self._numbers = count(_FIRST_SUBSCRIPTION)
        self._subscriptions: dict[str, int] = {}
        self._listeners: dict[int, Listener] = {}
        self._answers: dict[str, asyncio.Future[bytes]] = {}  # by reply subject
        self._is_abandoned = False

    @property
    def server_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._server_info.get("version", ""))[:3]))

    @cached_property
    def streams(self) -> JetStreamContext:
        """JetStream's API, without a timeout."""
        return self.jetstream(timeout=None)

    def listen(self, subject: str, listener: Listener | None) -> None:
        """Subscribe, or with None unsubscribe."""
        if number := self._subscriptions.pop(subject, None):
            del self._listeners[number]
            self._write_soon(command.unsub_cmd(number, 0))
        if listener:
            number = self._subscriptions[subject] = next(self._numbers)
            self._listeners[number] = listener
            self._write_soon(command.sub_cmd(subject, "", number))

    def send(self, subject: str, payload: bytes) -> None:
        self._write_soon(command.pub_cmd(subject, "", payload))

    async def request(
        self,
        subject: str,
        payload: bytes = b"",
        timeout: float | None = 0.5,
        old_style: bool = False,
        headers: dict[str, Any] | None = None,
    ) -> Msg:
        """As the library's, for services whose answers are never empty. Their headers are dropped."""
        reply = f"{self._inbox}.{next(self._numbers)}"
        if headers:
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            self._write_soon(command.hpub_cmd(subject, reply, f"NATS/1.0\r\n{lines}\r\n".encode(), payload))
        else:
            self._write_soon(command.pub_cmd(subject, reply, payload))
        answer = self._answers[reply] = asyncio.Future()
        try:
            data = await (answer if timeout is None else asyncio.wait_for(answer, timeout))
        finally:
            del self._answers[reply]
        if not data:  # the server's own answer, which has only a status
            raise NoRespondersError
        return Msg(self, reply, data=data)

    def abandon(self) -> None:
        """Abort the socket without a TLS shutdown, which a silent server would never answer. The library cleans up."""
        self._is_abandoned = True
        if writer := getattr(self._transport, "_io_writer", None):
            with suppress(AttributeError):  # of a transport that was closed twice, in Debian 12's Python 3.11.2
                writer.transport.abort()

    @cached_property
    def _inbox(self) -> str:
        """Subscribed to at the first request, since only controllers may."""
        inbox = self.new_inbox()
        self.listen(f"{inbox}.*", self._take_answer)
        return inbox

    def _take_answer(self, subject: str, data: bytes) -> None:
        if (answer := self._answers.get(subject)) and not answer.done():
            answer.set_result(data)

    def _write_soon(self, data: bytes) -> None:
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._write)
        self._unwritten.append(data)

    def _write(self) -> None:
        data, self._unwritten = b"".join(self._unwritten), []
        if self._transport and self.is_connected and not self._is_abandoned:
            self._transport.write(data)

    async def _process_msg(self, sid: int, subject: bytes, reply: bytes, data: bytes, headers: bytes) -> None:
        """Called by the library's parser for each message."""
        if sid < _FIRST_SUBSCRIPTION:
            await super()._process_msg(sid, subject, reply, data, headers)
        elif (listener := self._listeners.get(sid)) and not self._is_abandoned:
            try:
                listener(subject.decode(), data)
            except Exception:
                log.exception("A message on %a could not be handled", subject)

    async def _close(self, status: int, do_cbs: bool = True) -> None:
        """Drop what is unsent. The library would write it to a broken connection, and fail before it has cleaned up."""
        self._pending, self._pending_data_size = [], 0
        await super()._close(status, do_cbs)
