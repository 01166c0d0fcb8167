"""A JetStream stream as an append-only log with fencing. This is XCE's only use of JetStream."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import blake2b
from typing import NamedTuple

from nats.errors import Error as NatsError
from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NoStreamResponseError

from xce.cluster.transport.bus import Bus, Unreachable
from xce.cluster.transport.subjects import Stream
from xce.model.errors import XceError

log = logging.getLogger("xce")

DATA, MARK = "data", "mark"  # a message's topic, by which the latest of a kind is found
TIMEOUT = 2  # seconds for one answer
_SERVER_TIMEOUT = 3.5  # seconds without any answer, after which another server is tried
_APPEND_TIMEOUT = 7  # the same for an append, since a server that has lost its peers may still answer other requests
RETRY_PAUSE = 0.1
_NO_MESSAGE, _NO_STREAM = 10037, 10059
_WRONG_SEQUENCE = (10071, 10164)


class Fenced(XceError):
    """An append failed because another writer has appended since."""


class NoStream(XceError):
    """The stream does not exist."""


class Message(NamedTuple):
    """A stored message and its sequence number."""

    sequence: int
    data: bytes


class Extent(NamedTuple):
    """A stream's range of sequence numbers, and its size in bytes."""

    first: int
    last: int  # first - 1 while it is empty
    size: int


def _identity(after: int, data: bytes) -> str:
    """Return a message id, by which NATS recognises a repeated append."""
    return f"{after}-{blake2b(data, digest_size=16).hexdigest()}"


class FencedLog:
    """A stream on which an append succeeds only if the writer knows the last sequence number.

    Sequence numbers are NATS's plus a base, which rises each time the stream is created and is part of its subjects. So
    a message for an earlier stream of the same name cannot be stored in this one. NATS's own `first_seq` would be
    simpler, but version 2.10 empties such a stream when it restarts.
    """

    def __init__(self, bus: Bus, stream: Stream) -> None:
        self._bus = bus
        self.name, self._subject = stream
        self._base: int | None = None  # as last seen

    async def create(self, first: int, keep: int = -1) -> None:
        config = api.StreamConfig(
            name=self.name,
            description=str(first - 1),
            subjects=[self._address(first - 1, topic) for topic in (DATA, MARK)],
            storage=api.StorageType.FILE,
            num_replicas=self._bus.node.settings.replicas,
            max_msgs=keep,
            allow_direct=False,  # a direct read may come from a replica that lags
        )
        async with self._jetstream() as jetstream:
            await jetstream.add_stream(config)
        self._base = first - 1

    async def delete(self) -> None:
        async with self._jetstream() as jetstream:
            await jetstream.delete_stream(self.name)

    async def purge(self, before: int) -> None:
        if (await self.extent()).first < before:
            base = await self._known_base()
            async with self._jetstream() as jetstream:
                await jetstream.purge_stream(self.name, seq=before - base)

    async def extent(self) -> Extent:
        async with self._jetstream() as jetstream:
            info = await jetstream.stream_info(self.name)
        if not (info.config.description or "").isdecimal():
            raise XceError(f"The stream {self.name} was not made by XCE")
        self._base = base = int(info.config.description or "")
        first = info.state.first_seq if info.state.messages else info.state.last_seq + 1
        return Extent(base + first, base + info.state.last_seq, info.state.bytes)

    async def read(self, sequence: int) -> bytes | None:
        base = await self._known_base()
        found = await self._get(base, sequence - base, None) if sequence > base else None
        return found.data if found else None

    async def latest(self, topic: str = DATA) -> Message | None:
        base = await self._known_base()
        if found := await self._get(base, None, self._address(base, topic)):
            return found
        await self.extent()
        return None if self._base == base else await self.latest(topic)

    async def append(self, after: int, data: bytes, topic: str = DATA) -> int:
        """Append `data` directly after message `after`, and return its sequence. Retries while NATS is unreachable.

        Never run two at once: if the first is refused, another writer's message could satisfy the second's condition.
        """
        identity, first_error = _identity(after, data), None
        deadline = time.monotonic() + _APPEND_TIMEOUT
        while True:
            try:
                if await self._try_append(after, data, topic, identity):
                    return after + 1
            except Unreachable as error:  # it may have been stored, so resend with the same message id
                if first_error is None:
                    log.warning("Waiting to write %s: %s", self.name, first_error := error)
            if time.monotonic() > deadline:
                self._bus.change_server()
                deadline = time.monotonic() + _APPEND_TIMEOUT
            await asyncio.sleep(RETRY_PAUSE)

    async def append_once(self, after: int, data: bytes) -> int:
        """As `append`, but raise Unreachable in place of retrying. Several may run at once if they are identical."""
        if not await self._try_append(after, data, DATA, _identity(after, data)):
            raise Unreachable(f"{self.name} has not stored the message yet")
        return after + 1

    async def _try_append(self, after: int, data: bytes, topic: str, identity: str) -> bool:
        base = await self._known_base()
        if after < base:
            raise Fenced(f"{self.name} was deleted and created again")
        headers = {api.Header.EXPECTED_LAST_SEQUENCE.value: str(after - base), api.Header.MSG_ID.value: identity}
        async with self._jetstream() as jetstream:
            try:
                if (await jetstream.publish(self._address(base, topic), data, headers=headers)).seq == after - base + 1:
                    return True
            except NoStreamResponseError:
                pass  # it has no leader, or it is gone: its extent tells which
            except APIError as error:
                if error.err_code not in _WRONG_SEQUENCE:
                    raise
        last = (await self.extent()).last
        if last == after:  # an earlier try may still be on its way
            return False
        if last < after:  # a lagging server answered, or messages were lost
            raise Unreachable(f"it ends at message {last}, although {after} was stored")
        if await self.read(after + 1) != data:
            raise Fenced(f"{self.name} has another writer: it ends at message {last}, not {after}")
        return True

    async def _known_base(self) -> int:
        while self._base is None:
            await self.extent()
        return self._base

    def _address(self, base: int, topic: str) -> str:
        return f"{self._subject}.{base}-{topic}"

    async def _get(self, base: int, number: int | None, subject: str | None) -> Message | None:
        async with self._jetstream() as jetstream:
            try:
                found = await jetstream.get_msg(self.name, number, subject)
            except APIError as error:
                if error.err_code == _NO_MESSAGE:
                    return None
                raise
        is_of_this_stream = (found.subject or "").startswith(self._address(base, ""))
        return Message(base + (found.seq or 0), found.data or b"") if is_of_this_stream else None

    @asynccontextmanager
    async def _jetstream(self) -> AsyncIterator[JetStreamContext]:
        self._bus.expect_answer(_SERVER_TIMEOUT)
        try:
            async with asyncio.timeout(TIMEOUT):
                yield self._bus.client.streams
            self._bus.note_answer()
        except APIError as error:
            if error.err_code == _NO_STREAM:
                self._bus.note_answer()
                raise NoStream(f"NATS has no stream {self.name}") from None
            raise Unreachable(f"JetStream cannot serve {self.name}: {error.description or 'it is not ready'}") from None
        except (NatsError, OSError, TimeoutError) as error:
            raise Unreachable(f"JetStream does not answer for {self.name} ({str(error) or 'timeout'})") from None
