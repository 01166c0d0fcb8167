"""A JetStream stream as an append-only log with a fence. It is all that XCE asks of JetStream."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import blake2b
from typing import NamedTuple

from nats.errors import Error as NatsError
from nats.js import JetStreamContext, api
from nats.js.errors import APIError

from xce.cluster.bus import Bus, Unreachable
from xce.cluster.subjects import Stream
from xce.cluster.tasks import heeding_cancellation
from xce.model.errors import XceError

log = logging.getLogger("xce")

PATIENCE = 2  # seconds for one answer
_SERVER_PATIENCE = 3.5  # seconds without any, after which another server is tried
_RETRY_PAUSE = 0.1
_NO_MESSAGE, _NO_STREAM = 10037, 10059
_WRONG_SEQUENCE = (10071, 10164)


class Fenced(XceError):
    """Someone else has written to the stream since."""


class NoStream(XceError):
    pass


class Message(NamedTuple):
    sequence: int
    data: bytes


class Extent(NamedTuple):
    first: int
    last: int  # first - 1 while it is empty
    size: int


class Log:
    def __init__(self, bus: Bus, stream: Stream) -> None:
        self._bus = bus
        self.name, self._subject = stream

    async def create(self, first: int, keep: int = -1) -> None:
        config = api.StreamConfig(
            name=self.name,
            subjects=[f"{self._subject}.*"],
            storage=api.StorageType.FILE,
            num_replicas=self._bus.node.settings.replicas,
            max_msgs=keep,
            first_seq=first,
            allow_direct=False,  # a direct read may come from a replica that lags
        )
        async with self._asking() as jetstream:
            await jetstream.add_stream(config)

    async def delete(self) -> None:
        async with self._asking() as jetstream:
            await jetstream.delete_stream(self.name)

    async def purge(self, before: int) -> None:
        async with self._asking() as jetstream:
            await jetstream.purge_stream(self.name, seq=before)

    async def extent(self) -> Extent:
        async with self._asking() as jetstream:
            state = (await jetstream.stream_info(self.name)).state
        return Extent(state.first_seq if state.messages else state.last_seq + 1, state.last_seq, state.bytes)

    async def read(self, sequence: int) -> bytes | None:
        found = await self._get(sequence, None)
        return found.data if found else None

    async def latest(self, topic: str = "data") -> Message | None:
        return await self._get(None, f"{self._subject}.{topic}")

    async def append(self, after: int, data: bytes, topic: str = "data") -> int:
        """Put `data` right behind message `after`, and return its sequence. It waits for as long as NATS is away.

        Never have two of these under way: behind a refused one, the next may find its expectation met by a rival.
        """
        headers = {
            api.Header.EXPECTED_LAST_SEQUENCE.value: str(after),
            api.Header.MSG_ID.value: f"{after}-{blake2b(data, digest_size=16).hexdigest()}",
        }
        complaint = None
        while True:
            try:
                if await self._try_append(after, data, topic, headers):
                    return after + 1
            except Unreachable as error:  # it may have been stored all the same, so the very same is sent again
                if complaint is None:
                    log.warning("Waiting to write %s: %s", self.name, complaint := error)
            await asyncio.sleep(_RETRY_PAUSE)

    async def _try_append(self, after: int, data: bytes, topic: str, headers: dict[str, str]) -> bool:
        async with self._asking() as jetstream:
            try:
                if (await jetstream.publish(f"{self._subject}.{topic}", data, headers=headers)).seq == after + 1:
                    return True
            except APIError as error:
                if error.err_code not in _WRONG_SEQUENCE:
                    raise
        last = (await self.extent()).last
        if last == after:  # an earlier try is still on its way
            return False
        if await self.read(after + 1) != data:
            raise Fenced(f"{self.name} has moved on from message {after} to {last}")
        return True

    async def _get(self, sequence: int | None, subject: str | None) -> Message | None:
        async with self._asking() as jetstream:
            try:
                found = await jetstream.get_msg(self.name, sequence, subject)
            except APIError as error:
                if error.err_code == _NO_MESSAGE:
                    return None
                raise
        return Message(found.seq or 0, found.data or b"")

    @asynccontextmanager
    async def _asking(self) -> AsyncIterator[JetStreamContext]:
        self._bus.expect_answer(_SERVER_PATIENCE)
        try:
            with heeding_cancellation():
                async with asyncio.timeout(PATIENCE):
                    yield self._bus.client.jetstream(timeout=2 * PATIENCE)
            self._bus.note_answer()
        except APIError as error:
            if error.err_code == _NO_STREAM:
                self._bus.note_answer()
                raise NoStream(f"NATS has no stream {self.name}") from None
            raise Unreachable(f"JetStream cannot serve {self.name}: {error.description or 'it is not ready'}") from None
        except (NatsError, OSError, TimeoutError) as error:
            raise Unreachable(f"JetStream does not answer for {self.name} ({str(error) or 'timeout'})") from None
