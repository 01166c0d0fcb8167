"""A command that meets a shared cluster's socket while the node behind it is restarting."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

import xce
from xce.api import connection
from xce.client import command, connect, outage, wire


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


def answer(node, replies):
    """Give each connection its frames, and close it."""
    node.settimeout(60)
    for frames in replies:
        with node.accept()[0] as accepted:
            wire.Channel(accepted).receive()
            accepted.sendall(b"".join(wire.frame(*frame) for frame in frames))


NO_LEADER = [(wire.ERROR, b"Cannot reach the cluster from n1: No controller answers")]
REVOKED = [(wire.ERROR, b"Cannot reach the cluster from n1: This host has been revoked")]


@pytest.fixture
def hurried(monkeypatch):
    for module, name in ((outage, "_QUIET"), (connection, "_QUIET"), (connection, "_WAIT_INTERVAL")):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(outage, "Backoff", lambda *_, **__: SimpleNamespace(next_delay=lambda: 0.001))


def run_against(node, replies, work):
    node.listen()
    with ThreadPoolExecutor() as pool:
        pool.submit(answer, node, replies)
        return work()


def test_a_wait_outlasts_any_number_of_failures_and_says_so_once(stopped_node, hurried, capfd):
    replies = [[(wire.RESUME_POINT, b"inf submitted")], *[[], NO_LEADER] * 20, [(wire.EXIT, b"3")]]
    assert run_against(stopped_node, replies, command.Command("bsub", ["-K", "true"]).run) == 3
    assert capfd.readouterr().err.count("Waiting for the cluster") == 1


def test_bwait_times_out_during_an_outage(stopped_node, hurried, capfd):
    waiting = command.Command("bwait", ["-w", "done(1)", "-t", "1"])
    assert run_against(stopped_node, [[(wire.RESUME_POINT, b"0.2 waiting")]], waiting.run) == 1
    assert "The timeout passed" in capfd.readouterr().err


def test_waits_end_when_their_host_is_revoked(stopped_node, hurried, capfd):
    with pytest.raises(wire.ClientError, match="revoked"):
        run_against(stopped_node, [NO_LEADER, REVOKED], command.Command("bwait", ["-w", "done(1)"]).run)
    with pytest.raises(xce.Unreachable, match="revoked"):
        run_against(stopped_node, [*[NO_LEADER] * 20, REVOKED], lambda: xce.Client().wait(1))
    assert capfd.readouterr().err.count("Waiting for the cluster") == 2


def test_the_apis_wait_times_out_during_an_outage(stopped_node, hurried):
    with pytest.raises(TimeoutError, match="Cannot reach the cluster"):
        xce.Client().wait(1, timeout=0.2)
