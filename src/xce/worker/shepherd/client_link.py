"""A shepherd's connection to an interactive job's client, through whichever daemon or leader there is."""

from contextlib import suppress
from socket import MSG_NOSIGNAL, SocketType

from xce.model.job import Term
from xce.model.orders import AttemptId
from xce.protocol.resumable import RESUMABLE, Frame, PeerStateLost, Stream, frame

# The daemon's frames, as in `xce.client.wire`.
_JOB, _ATTACH, _ERROR, _DENIED = b"J", b"a", b"!", b"D"

_CLOSED = (Term.OWNER, "The interactive client was closed, or cut off by a restart of XCE.")
_OLDER_LEADER = (Term.LOST, "A leader that runs an older XCE took over, and could not reconnect the job's bsub.")


class ClientLink:
    """Agrees with each daemon on whether the stream can be resumed. No method blocks, and the owner reconnects."""

    def __init__(self, attempt: AttemptId) -> None:
        self.stream = Stream()
        self.gone: tuple[Term, str] | None = None  # why the client will not come back
        self.is_answered = False  # a daemon has joined this connection to the client's
        self._attempt = attempt
        self._is_resumable = False

    @property
    def is_delivered(self) -> bool:
        """Whether the job's result can no longer overtake its output."""
        return bool(self.gone) or ((self._is_resumable or self.is_answered) and self.stream.is_delivered)

    def connect(self, socket: SocketType) -> None:
        self.stream.attach(socket)
        with suppress(OSError):  # the final newline says that this shepherd can resume
            socket.send(frame(_JOB, b"%d %d %d\n" % self._attempt), MSG_NOSIGNAL)

    def flush(self) -> bool:
        """Send what the socket takes, and say whether there is nothing more to send for now."""
        return not self.is_answered or self.stream.flush()

    def receive(self) -> list[Frame]:
        """Return the client's frames. If the connection has ended, `stream.socket` becomes None."""
        try:
            frames = self.stream.receive()
        except PeerStateLost:
            frames = None
        for place, (kind, payload) in enumerate(frames or ()):
            if kind == _DENIED:
                term, _, detail = payload.decode(errors="replace").partition(" ")
                self.gone = (Term(term), detail)
            elif kind != _ERROR and not self.is_answered:
                self._on_answer(is_resumable=(kind, payload) == (_ATTACH, RESUMABLE))
            if self.gone or kind == _ERROR:
                self.stream.received -= self.stream.is_joined  # the daemon's frame is no part of the stream
                self.disconnect()
                return (frames or [])[:place]
        if frames is None:
            self.disconnect()
        return frames or []

    def disconnect(self) -> None:
        self.stream.detach()
        self.is_answered = False
        if self.stream.is_plain:
            self.gone = self.gone or _CLOSED

    def _on_answer(self, *, is_resumable: bool) -> None:
        self.is_answered = True
        if is_resumable:
            self._is_resumable = True
        elif self._is_resumable:
            self.gone = _OLDER_LEADER
        else:
            self.stream.make_plain()
