"""A command that meets a shared cluster's socket while the node behind it is restarting."""

import socket
import time
from contextlib import closing

import pytest

from xce.client import connect, wire


@pytest.fixture
def stopped_node(tmp_path, monkeypatch):
    """A socket on which nothing listens yet, like the one that a stopped node leaves."""
    with socket.socket(socket.AF_UNIX) as server:
        monkeypatch.chdir(tmp_path)
        server.bind("daemon.sock")
        monkeypatch.setenv("XCE_SERVER", str(tmp_path / "daemon.sock"))
        yield server


def test_a_command_connects_once_the_node_listens_again(stopped_node, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: stopped_node.listen())
    with closing(connect()) as channel, stopped_node.accept()[0] as accepted:
        channel.send(wire.REQUEST, b"{}")
        assert accepted.recv(100) == wire.frame(wire.REQUEST, b"{}")


def test_a_node_that_stays_down_is_reported(stopped_node):
    with pytest.raises(wire.ClientError, match=r"Connection refused\. Start it with 'xce cluster start'"):
        connect(timeout=0.1)


def test_a_path_without_a_socket_is_reported_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XCE_SERVER", str(tmp_path / "typo.sock"))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with pytest.raises(wire.ClientError, match="No such file"):
        connect()
