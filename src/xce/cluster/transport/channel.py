"""A reliable, ordered channel for messages of any size, over packets that may be lost."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from xce.cluster.transport.messages import Packet, SessionId
from xce.protocol.launcher import frame, take_frames

T = TypeVar("T")

PACKET_BYTES = 128 * 1024
WINDOW_BYTES = 2**20  # in flight at once, so that NATS never drops the receiver as a slow consumer
MAX_MESSAGE = 64 * 2**20
RESEND_AFTER = 1.0  # seconds. It doubles twice, or thousands of hosts would flood a leader that is busy
_ACKNOWLEDGE_AFTER = 0.1  # seconds for which an acknowledgement waits to piggyback on data


class ReliableChannel(Generic[T]):
    """One end of a node's connection to the leader. It uses a sliding window with go-back-N resends."""

    def __init__(
        self, session: SessionId, transmit: Callable[[Packet], None], decode: Callable[[bytearray], T]
    ) -> None:
        self.session = session
        self.is_closed = False
        self._transmit = transmit
        self._decode = decode
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._unread = bytearray()
        self._in_flight: deque[bytes] = deque()
        self._bytes_in_flight = 0
        self._delivered = 0  # this end's packets that were acknowledged
        self._received = 0
        self._bytes_to_acknowledge = 0
        self._flush_is_due = False
        self._resend_timer: asyncio.TimerHandle | None = None
        self._acknowledge_timer: asyncio.TimerHandle | None = None
        self._progress_at = 0.0
        self._resend_after = RESEND_AFTER

    @property
    def backlog(self) -> int:
        """The bytes that the other end has not acknowledged."""
        return len(self._unsent) + self._bytes_in_flight

    @property
    def is_stalled(self) -> bool:
        """Whether packets have been resent, and none has been acknowledged since."""
        return self._resend_after > RESEND_AFTER

    def put(self, message: object) -> None:
        self.write(frame(message))

    def write(self, frames: bytes | bytearray) -> None:
        """Queue encoded messages. All that is written in one iteration of the event loop is sent together."""
        if not self.is_closed:
            self._unsent += frames
            if not self._flush_is_due:
                self._flush_is_due = True
                self._loop.call_soon(self._flush)

    def take(self, packet: Packet) -> list[T]:
        """Process a packet, and return the messages that it completes. ValueError means a protocol violation."""
        while self._delivered < packet.received and self._in_flight:
            self._bytes_in_flight -= len(self._in_flight.popleft())
            self._delivered += 1
            self._progress_at, self._resend_after = self._loop.time(), RESEND_AFTER
        is_next = packet.number == self._received + 1
        if is_next:
            self._received += 1
            self._bytes_to_acknowledge += len(packet.data)
            self._unread += packet.data
        if self._bytes_to_acknowledge >= WINDOW_BYTES // 2:
            self._send()
        elif packet.number and not self._acknowledge_timer:
            # At a round time, so that a leader acknowledges all its channels in one write.
            due = round(self._loop.time() / _ACKNOWLEDGE_AFTER + 1) * _ACKNOWLEDGE_AFTER
            self._acknowledge_timer = self._loop.call_at(due, self._send)
        if self._unsent:
            self._flush()
        if len(self._unread) > MAX_MESSAGE:
            raise ValueError(f"a message has more than {MAX_MESSAGE // 2**20} MiB")
        return [self._decode(body) for body in take_frames(self._unread)] if is_next else []

    def close(self) -> None:
        self.is_closed = True
        self._unsent.clear()
        for timer in (self._resend_timer, self._acknowledge_timer):
            if timer:
                timer.cancel()

    def _flush(self) -> None:
        self._flush_is_due = False
        while self._unsent and self._bytes_in_flight < WINDOW_BYTES:
            if not self._in_flight:
                self._progress_at = self._loop.time()
            data = bytes(self._unsent[:PACKET_BYTES])
            del self._unsent[:PACKET_BYTES]
            self._in_flight.append(data)
            self._bytes_in_flight += len(data)
            self._send(self._delivered + len(self._in_flight), data)
            self._resend_timer = self._resend_timer or self._loop.call_later(RESEND_AFTER, self._resend)

    def _resend(self) -> None:
        self._resend_timer = None
        if not self._in_flight:
            return
        now = self._loop.time()
        if now - self._progress_at >= self._resend_after:
            self._progress_at, self._resend_after = now, min(2 * self._resend_after, 4 * RESEND_AFTER)
            for number, data in enumerate(self._in_flight, self._delivered + 1):
                self._send(number, data)
        self._resend_timer = self._loop.call_at(self._progress_at + self._resend_after, self._resend)

    def _send(self, number: int = 0, data: bytes = b"") -> None:
        if self._acknowledge_timer:
            self._acknowledge_timer.cancel()
        self._acknowledge_timer, self._bytes_to_acknowledge = None, 0
        self._transmit(Packet(self.session, self._received, number, data))
