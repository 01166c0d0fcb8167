"""A socket on which a test plays the daemon, frame by frame."""

import os
import select
from contextlib import chdir, contextmanager

from tests.fast.server.helpers import background
from xce.client import wire

DONE = wire.EXIT, b"0"
HAND_OVER = wire.RESUME_POINT, b""  # changes nothing, but only the Python client knows it


class MockDaemon:
    def __init__(self, server, home):
        self.server, self.home, self.socket = server, home, home / wire.SOCKET_NAME
        home.mkdir(parents=True)
        (home / wire.LOCK_NAME).touch()
        with chdir(home):
            server.bind(wire.SOCKET_NAME)
        server.listen()
        server.settimeout(60)

    @contextmanager
    def accept(self):
        with self.server.accept()[0] as accepted:
            accepted.settimeout(60)
            yield Peer(accepted)

    @contextmanager
    def serve(self, *words, **options):
        """Start a command, and yield it and its connection."""
        with background(*words, text=False, **options) as command, self.accept() as peer:
            yield command, peer

    @property
    def has_caller(self):
        return bool(select.select([self.server], [], [], 0)[0])


class Peer:
    """One connection, after its CALL."""

    def __init__(self, accepted):
        self.socket, self._channel = accepted, wire.Channel(accepted)
        kind, self.call = self._channel.receive()
        assert kind == wire.CALL

    def send(self, *frames):
        self.socket.sendall(b"".join(wire.frame(*frame) for frame in frames))

    def read(self, limit, path=None):
        self.send((wire.READ, os.fsencode(f"{limit}" if path is None else f"{limit} {path}")))
        return self.answer()

    def answer(self):
        try:
            return self._channel.receive()
        except wire.ConnectionLost:
            raise
        except wire.ClientError as error:
            return wire.ERROR, str(error).encode()


def outcome(command):
    out, err = command.communicate(timeout=60)
    return command.returncode, out, err
