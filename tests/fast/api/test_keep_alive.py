"""A client's connection, which stays open between its calls."""

import asyncio
import gc
import json
import os
import pickle
import select
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import xce
from tests.fast.server.conftest import home  # noqa: F401
from tests.fast.server.helpers import attempt, crash, run
from xce.api import idle_channels
from xce.api.connection import Connection, Unreachable
from xce.client import wire
from xce.protocol.requests import REQUESTS, Retry
from xce.server.clients import connection, keep_alive


def sockets():
    """The inodes of this process's idle connections."""
    return {os.fstat(channel.socket.fileno()).st_ino for channel in idle_channels._idle}


@pytest.fixture(autouse=True)
def _none_from_other_tests():
    idle_channels._close_all()


def test_a_connection_is_reused_until_it_is_closed(client):
    with xce.Client() as own:
        own.queues()
        first = sockets()
        with pytest.raises(xce.NoSuchJob):
            own.job(999_999)
        assert own.wait(own.submit("true")).state == "DONE"
        assert sockets() == first != set()
        assert pickle.loads(pickle.dumps(own)).queues()
    assert not sockets()
    assert own.queues()
    del own
    gc.collect()
    assert not sockets()


def test_many_clients_and_threads_keep_few_connections(client):
    def submit(number):
        return client.job(client.submit("true", name=f"n{number}", hold=True)).name

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(submit, range(60))) == [f"n{number}" for number in range(60)]
    clients = [xce.Client() for _ in range(20)]
    assert all(each.queues() for each in clients)
    assert len(sockets()) == idle_channels.MAX_IDLE


FORKING = """
import atexit, os, xce
atexit.register(lambda: client.queues())
client = xce.Client()
client.queues()
child = os.fork()
for number in range(30):
    name = f"{os.getpid()}-{number}"
    assert client.job(client.submit("true", name=name, hold=True)).name == name
assert not child or os.waitpid(child, 0)[1] == 0
"""


def test_a_program_may_fork_and_need_not_close(client):
    result = attempt(sys.executable, "-X", "dev", "-c", FORKING)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_another_user_does_not_get_the_connection(client):
    program = "import os, xce; client = xce.Client(); client.queues(); os.seteuid(65534); client.queues()"
    assert "Set XCE_HOME to a folder of your own" in attempt(sys.executable, "-c", program).stderr


def test_a_client_finds_the_next_daemon(home):  # noqa: F811
    client = xce.Client()
    jobs = [client.submit("true", hold=True)]
    for stop in (crash, lambda: run("xce", "down")):
        client.queues()
        (channel,) = idle_channels._idle
        stop()
        assert select.select([channel.socket], [], [], 60)[0]
        client.resume(jobs[-1])  # which would not be repeated after a lost connection
        jobs.append(client.submit("true", hold=True))
    assert jobs == [1, 2, 3]
    client.wait(jobs[:2])
    shutil.rmtree(home)  # the daemon runs on for a moment
    assert client.submit("true", hold=True) == 1


@pytest.mark.parametrize(
    ("first_kind", "then", "served"),
    [(wire.REPLY, None, 2), (wire.KEPT_REPLY, wire.frame(wire.RETRY), 2), (wire.KEPT_REPLY, b"", 1)],
    ids=["earlier release", "dropped", "crashed"],
)
def test_an_unsafe_request_is_sent_again_only_if_it_was_not_served(tmp_path, monkeypatch, first_kind, then, served):
    def daemon():
        for number in range(served):
            with listener.accept()[0] as accepted:
                channel = wire.Channel(accepted)
                channel.receive()
                channel.send(wire.REPLY if number else first_kind, json.dumps({"result": number}).encode())
                if not number and then is not None:
                    channel.receive()
                    accepted.sendall(then)

    assert REQUESTS["act"].retry is Retry.NEVER
    monkeypatch.setenv("XCE_HOME", str(tmp_path))
    monkeypatch.delenv("XCE_SERVER", raising=False)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(wire.SOCKET_NAME, family=socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(60)
        pool.submit(daemon)
        with closing(Connection(may_start=False, keep_alive=True)) as link:
            assert link.ask("act") == 0
            if served == 2:
                assert link.ask("act") == 1
            else:
                with pytest.raises(Unreachable, match="may or may not have taken effect"):
                    link.ask("act")


@pytest.mark.parametrize("cause", ["too many", "timeout", "stopping", "cancelled"])
def test_the_daemon_says_that_it_drops_an_idle_connection(monkeypatch, cause):
    async def idle(keeper):
        ours, theirs = socket.socketpair()
        accept = asyncio.get_running_loop().connect_accepted_socket
        _, accepted = await accept(lambda: connection.Connection(lambda _: None), theirs)
        waiting = asyncio.create_task(keeper.next_request(accepted))
        await asyncio.sleep(0)
        return wire.Channel(ours), accepted, waiting

    async def main():
        stopping = asyncio.Event()
        keeper = keep_alive.KeepAlive(stopping)
        channel, accepted, waiting = await idle(keeper)
        if cause == "too many":
            newer, kept, served = await idle(keeper)
            newer.send(wire.REQUEST, b"{}")
            assert await served == b"{}"
            newer.close()
            await kept.closed()
        elif cause == "stopping":
            stopping.set()
            channel.send(wire.REQUEST, b"{}")
        elif cause == "cancelled":
            waiting.cancel()
        assert await asyncio.gather(waiting, return_exceptions=True) != [b"{}"]
        await accepted.closed()
        with closing(channel):
            assert channel.receive() == (wire.RETRY, b"")

    monkeypatch.setattr(keep_alive, "MAX_IDLE", 1)
    monkeypatch.setattr(keep_alive, "IDLE_TIMEOUT", 0.01 if cause == "timeout" else 60)
    asyncio.run(main())
