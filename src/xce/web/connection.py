"""The dashboard's connection to the daemon."""

from typing import Any

from xce.api.connection import Connection, Unreachable
from xce.client.wire import Channel

TIMEOUT = 15  # seconds; less than the page's own, so that the page can say what is wrong


class TimeoutConnection(Connection):
    """A connection that times out, so that a hung daemon cannot block every server thread. It starts no daemon."""

    def __init__(self, timeout: float = TIMEOUT) -> None:
        super().__init__(may_start=False)
        self._timeout = timeout

    def ask(self, name: str, /, **arguments: Any) -> Any:
        try:
            return super().ask(name, **arguments)
        except TimeoutError:
            raise self.timed_out() from None

    def connect(self, **options: Any) -> Channel:
        channel = super().connect(**options)
        channel.socket.settimeout(self._timeout)
        return channel

    def timed_out(self) -> Unreachable:
        return Unreachable(
            f"The daemon has not answered for {self._timeout:g} seconds. It may be stopped or overloaded"
        )
