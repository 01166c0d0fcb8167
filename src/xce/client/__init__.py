"""The client side of the b* commands: it sends argv to the daemon, and prints what comes back.

`command` is the entry point, and `wire` the connection. Starting Python is most of a command's time, so those two and
this module import only what is built in or already loaded. The other modules are imported when they are needed. The
helpers that all clients share are here, where they cost no further import.
"""

import os

from xce.client import wire
from xce.client.wire import Channel, ClientError

FAILED = 255  # the exit code
NODE_RESTART_TIMEOUT = 5.0  # seconds; systemd starts a node again 2 s after a crash


def connect(*, create: bool = True, timeout: float = NODE_RESTART_TIMEOUT) -> Channel:
    """Connect to the cluster that the environment selects, starting it if it is private.

    Without `create`, a private cluster that does not exist is not created, and a temporary empty one answers.
    `timeout` is how long to wait for a shared cluster's node that may be restarting.
    """
    channel = wire.connect_if_running(timeout)
    if channel is None:
        from xce.client.start import start_or_await

        channel = start_or_await(wire.private_home(), create=create)
    return channel


def write(descriptor: int, data: bytes) -> None:
    """Write all of `data`, even to a non-blocking descriptor."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            import select

            select.select([], [descriptor], [])
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ClientError(f"Cannot write the output: {error.strerror}") from None


def current_directory() -> bytes:
    try:
        return os.getcwdb()
    except OSError:
        return os.environb.get(b"PWD", b"/")


def caller_environment() -> bytes:
    """The environment exactly as the caller passed it. In the C locale Python adds LC_CTYPE to `os.environ`."""
    try:
        with open("/proc/self/environ", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b"\0".join([name + b"=" + value for name, value in os.environb.items()])
