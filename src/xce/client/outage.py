"""How a command that waits for jobs passes the time while the cluster cannot be reached."""

import select
import time
from contextlib import suppress

from xce.client import write
from xce.client.wire import Channel, ClientError, WaitTimedOut
from xce.util.backoff import Backoff

TYPE_CHECKING = False  # importing `typing` is slow
if TYPE_CHECKING:
    from xce.client.attachment import Attachment

_QUIET = 2.0  # seconds; a shorter outage is not reported
_LONGEST_PAUSE = 2.0


class Outage:
    """One outage, from a lost connection until a daemon serves the command again. It is reported once on stderr."""

    def __init__(self, command: str, deadline: float, attachment: "Attachment | None") -> None:
        self.why = "The connection to the daemon was lost"
        self._command, self._deadline, self._attachment = command, deadline, attachment
        self._report_at: float | None = time.monotonic() + _QUIET
        self._backoff = Backoff(0.05, _LONGEST_PAUSE, factor=1.3)

    def pause(self) -> None:
        """Sleep before the next try to connect."""
        until = time.monotonic() + self._backoff.next_delay()
        while (left := until - time.monotonic()) > 0:
            self._poll(None, left)

    def await_frame(self, channel: Channel) -> None:
        """Wait for a reply. A node holds a call while it has no leader."""
        while not channel.has_frame():
            if self._poll(channel, _QUIET / 4):
                channel.fill()

    def _poll(self, channel: Channel | None, seconds: float) -> bool:
        if time.monotonic() > self._deadline:
            raise WaitTimedOut
        if self._report_at is not None and time.monotonic() > self._report_at:
            self._report_at = None
            self._report()
        if self._attachment:
            return self._attachment.poll(channel, select.POLLIN, seconds)
        return bool(select.select([channel.socket] if channel else [], [], [], seconds)[0])

    def _report(self) -> None:
        why = self.why.partition(". ")[0]  # without the advice on how to start a cluster
        if self._attachment:
            self._attachment.report_outage(why)
            return
        with suppress(ClientError, BrokenPipeError):
            write(2, f"{self._command}: {why}. Waiting for the cluster ...\n".encode(errors="backslashreplace"))
