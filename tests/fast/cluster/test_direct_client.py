"""The short paths of the NATS client, against a real server."""

import asyncio
import signal
from contextlib import closing

import pytest
from nats.errors import NoRespondersError

from tests.fast.cluster.nats_site import Site
from xce.cluster.transport import bus


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with closing(Site(tmp_path_factory.mktemp("client"))) as site:
        yield site


@pytest.fixture
def head(site):
    return site.head


@pytest.fixture
def with_client(head):
    async def play(scenario):
        client = await bus.connect(head, head.settings.servers[0], ping_interval=60)
        await asyncio.wait_for(scenario(client, head.subjects.down(head.token), head.subjects.everyone), 60)
        await client.close()

    return lambda scenario: asyncio.run(play(scenario))


def queue_on(client, subject):
    arrived = asyncio.Queue()
    client.listen(subject, lambda _, data: arrived.put_nowait(data))
    return arrived


def test_subscriptions_and_messages_take_effect_in_order(with_client):
    async def scenario(client, one, other):
        client.send(one, b"before")
        replaced, dropped = queue_on(client, one), queue_on(client, other)
        arrived = queue_on(client, one)
        client.listen(other, None)
        client.send(other, b"after")
        sent = [b"", b"\r\nPING\r\n", bytes(bus.MAX_PAYLOAD), b"last"]
        for data in sent:
            client.send(one, data)
        assert [await arrived.get() for _ in sent] == sent
        assert replaced.empty() and dropped.empty()

    with_client(scenario)


def test_a_listener_that_fails_is_logged_and_stops_no_other(with_client, caplog):
    async def scenario(client, one, other):
        client.listen(one, lambda *_: 1 / 0)
        arrived = queue_on(client, other)
        client.send(one, b"first")
        client.send(other, b"second")
        assert await arrived.get() == b"second"
        assert "ZeroDivisionError" in caplog.text

    with_client(scenario)


def test_a_request_fails_if_nobody_listens_or_answers(with_client):
    async def scenario(client, one, _):
        with pytest.raises(NoRespondersError):
            await client.request(one, timeout=None)
        queue_on(client, one)
        with pytest.raises(TimeoutError):
            await client.request(one, timeout=0.01)

    with_client(scenario)


def test_an_abandoned_connection_delivers_nothing_that_it_has_read(with_client):
    async def scenario(client, one, _):
        arrived = []
        client.listen(one, lambda _, data: arrived.append(data) or client.abandon())
        for data in (b"first", b"stale"):
            client.send(one, data)
        while client.is_connected:
            await asyncio.sleep(0.01)
        assert arrived == [b"first"]

    with_client(scenario)


def test_a_connection_that_breaks_with_unsent_data_is_reported_as_lost(head):
    async def scenario():
        lost = asyncio.Event()
        client = await bus.connect(head, head.settings.servers[0], lost.set, ping_interval=600)
        await client.flush(60)
        client._transport._io_reader.set_exception(BrokenPipeError())
        await client.publish(head.subjects.everyone, b"unsent")  # through the library's buffer, like its pings
        await lost.wait()

    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_server_that_stops_reading_is_given_up_so_that_unsent_data_cannot_pile_up(site, head):
    async def scenario():
        client = await bus.connect(head, head.settings.servers[0], ping_interval=0.2)
        site.server.send_signal(signal.SIGSTOP)
        try:
            while client.is_connected:
                client.send(head.subjects.everyone, bytes(bus.MAX_PAYLOAD))
                await asyncio.sleep(0.02)
        finally:
            client.abandon()
            site.server.send_signal(signal.SIGCONT)

    asyncio.run(asyncio.wait_for(scenario(), 20))
