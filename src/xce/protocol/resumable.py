"""The protocol between blaunch, battach or `bsub -I` and a job's shepherd, which survives reconnects.

Frames arrive once and in order over any number of connections. The daemons between the two only relay bytes, so a
task outlives a failover. A frame is a type byte, a length in four bytes, and a payload.
"""

from collections import deque
from socket import MSG_NOSIGNAL, SocketType

# From blaunch.
START = b"s"  # joined by NUL: the task's number, its directory, its command, its environment
INPUT = b"i"  # one for each MORE; empty at the end of input
SIGNAL = b"k"

# From battach, which also sends INPUT and SIGNAL.
ATTACH = b"a"  # in place of START, joined by NUL: the shell, the terminal's size or nothing for pipes, and TERM
WINDOW = b"w"  # the terminal's size: rows and columns

# From the shepherd.
OUT = b"o"
ERR = b"e"
MORE = b"m"
EXIT = b"x"
FAILED = b"f"  # in place of EXIT: why the task did not start

# An interactive job uses INPUT, WINDOW, OUT, ERR and MORE. The daemon joins its two ends if both can resume.
RESUMABLE = b"resumable"  # then this is in the daemon's ATTACH to each
INPUT_WINDOW = 8  # the INPUT frames that `bsub -I` may send before the first MORE

CHUNK = 2**16

RECEIVED = b"n"  # the count of frames received so far. Each side opens each connection with it
_HEADER = 5
_WINDOW = 2**19
_MAX_FRAME = 2**23

Frame = tuple[bytes, bytes]


class PeerStateLost(Exception):
    """The other side has lost the stream's state, so the stream cannot be resumed."""


class Stream:
    """One end of a resumable stream. It keeps each frame until the other side confirms it.

    No method blocks: the owner polls `socket`.
    """

    def __init__(self) -> None:
        self.socket: SocketType | None = None
        self.is_joined = False  # the other side's opening frame has arrived on this connection
        self.is_plain = False  # the other side is an older XCE, which confirms nothing and never reconnects
        self.is_paused = False  # confirm nothing more on this connection, so that the other side stops at its window
        self.received = 0
        self._acknowledged: int | None = None
        self._confirmed = 0
        self._unconfirmed: deque[bytes] = deque()
        self._unconfirmed_size = 0
        self._unsent = bytearray()
        self._unread = bytearray()

    @property
    def has_room(self) -> bool:
        return (len(self._unsent) if self.is_plain else self._unconfirmed_size) < _WINDOW

    @property
    def is_delivered(self) -> bool:
        return not (self._unsent if self.is_plain else self._unconfirmed)

    def make_plain(self) -> None:
        """Send frames without confirmations from now on. Call it before the first `flush`."""
        self.is_plain = True
        self._unsent += b"".join(self._unconfirmed)
        self._unconfirmed.clear()

    def attach(self, socket: SocketType) -> None:
        self.detach()
        socket.setblocking(False)
        self.socket = socket

    def detach(self) -> None:
        if self.socket:
            self.socket.close()
        self.socket, self.is_joined, self._acknowledged = None, False, None
        self._unsent.clear()
        self._unread.clear()

    def put(self, kind: bytes, payload: bytes = b"") -> None:
        whole = frame(kind, payload)
        if not self.is_plain:
            self._unconfirmed.append(whole)
            self._unconfirmed_size += len(whole)
        if self.is_joined or self.is_plain:
            self._unsent += whole

    def flush(self) -> bool:
        """Send what the socket takes, and say whether that was all. `receive` is what notices a dead connection."""
        while self.socket and (self._unsent or self._owes_confirmation()):
            if self._owes_confirmation() and (self._acknowledged is None or not self._unsent):
                self._acknowledged = self.received
                self._unsent[:0] = frame(RECEIVED, b"%d" % self.received)
            try:
                del self._unsent[: self.socket.send(self._unsent, MSG_NOSIGNAL)]
            except BlockingIOError:
                return False
            except ConnectionError:
                self._unsent.clear()
        return True

    def receive(self) -> list[Frame] | None:
        """Return the complete frames, or None if the connection closed. Before `is_joined`, they come from a daemon."""
        assert self.socket
        try:
            data = self.socket.recv(4 * CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            return None
        unread, frames = self._unread, []
        unread += data
        while len(unread) >= (end := _HEADER + int.from_bytes(unread[1:_HEADER])):
            kind, payload = bytes(unread[:1]), bytes(unread[_HEADER:end])
            del unread[:end]
            if self.take(kind, payload):
                frames.append((kind, payload))
        return frames if data and len(unread) <= _MAX_FRAME else None

    def take(self, kind: bytes, payload: bytes) -> bool:
        """Count a frame that has been read from the socket. Return whether it is for the owner."""
        if kind == RECEIVED:
            self._confirm(payload)
            return False
        self.received += self.is_joined
        return True

    def _owes_confirmation(self) -> bool:
        if self.is_plain or self._acknowledged is None:
            return not self.is_plain
        return self._acknowledged != self.received and not self.is_paused

    def _confirm(self, payload: bytes) -> None:
        count = int(payload[:20]) - self._confirmed if payload.isdigit() else -1
        if not 0 <= count <= len(self._unconfirmed):
            raise PeerStateLost
        self._confirmed += count
        self._unconfirmed_size -= sum(len(self._unconfirmed.popleft()) for _ in range(count))
        if not self.is_joined:
            self.is_joined = True
            self._unsent += b"".join(self._unconfirmed)


def frame(kind: bytes, payload: bytes) -> bytes:
    return kind + len(payload).to_bytes(4) + payload
