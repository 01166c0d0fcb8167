"""What a real NATS server, with the configuration that XCE writes, lets each certificate do."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager, closing
from socket import create_connection

import pytest
from msgspec.structs import replace
from nats.aio.client import Client

from tests.fast.cluster.nats_site import A, B, Site
from xce.cluster.admin import certificates
from xce.cluster.admin.nats import config
from xce.cluster.admin.nats.server import Users
from xce.cluster.admin.nats.status import survey
from xce.cluster.admin.plan import Member
from xce.cluster.transport import bus


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path)) as site:
        yield site


@asynccontextmanager
async def connected(node):
    client = Client()
    client.refusals = []

    async def note(error):
        client.refusals.append(str(error))

    options = {"inbox_prefix": node.subjects.inbox(node.token), "allow_reconnect": False, "error_cb": note}
    await client.connect(node.settings.servers[0], tls=bus.tls_context(node), **options)
    try:
        yield client
    finally:
        await client.close()


async def settle(client):
    """Until the server has dealt with all that was sent. The library's first ping may overtake what it has buffered."""
    await client.flush()
    await client.flush()


def refusal(node):
    (cause,) = survey(node, settings=False).failures.values() or [None]
    return cause


def test_a_host_speaks_and_listens_only_as_itself(site):
    names = site.a.subjects

    async def scene():
        async with connected(site.head) as leader, connected(site.a) as a:
            heard = await leader.subscribe(names.up("*"))
            others = [names.down(B.token), names.up(B.token), names.down("*"), f"{names.inbox(site.head.token)}.>", ">"]
            overheard = [await a.subscribe(subject) for subject in others]
            own = await a.subscribe(names.down(A.token))
            await settle(leader)
            forbidden = [names.up(B.token), names.down(B.token), names.everyone, config.survey_subject("test")]
            for subject in [*forbidden, names.up(A.token)]:
                await a.publish(subject, b"from a")
            assert (await heard.next_msg(20)).subject == names.up(A.token)
            for token in (B.token, A.token):
                await leader.publish(names.down(token), b"order")
            assert (await own.next_msg(20)).data == b"order"
            assert [subscription.pending_msgs for subscription in overheard] == [0] * len(others)
            assert len(a.refusals) == len(others) + len(forbidden)

    asyncio.run(scene())


def test_a_host_can_neither_write_nor_read_the_journal(site):
    stream, subject = site.a.subjects.journal

    async def scene():
        async with connected(site.head) as leader, connected(site.a) as a:
            await leader.jetstream().add_stream(name=stream, subjects=[f"{subject}.*"])
            await leader.jetstream().publish(f"{subject}.1", b"true")
            calls = [f"$JS.API.STREAM.{verb}.{stream}" for verb in ("PURGE", "DELETE", "MSG.GET")]
            for target in (f"{subject}.1", *calls, f"$JS.API.CONSUMER.CREATE.{stream}"):
                await a.publish(target, b"{}", reply=site.a.subjects.down(A.token))
            await settle(a)
            assert len(a.refusals) == 5
            state = json.loads((await leader.request(f"$JS.API.STREAM.INFO.{stream}", timeout=20)).data)["state"]
            assert (state["messages"], state["last_seq"]) == (1, 1)

    asyncio.run(scene())


def test_a_reply_address_is_no_way_into_the_journal(site):
    """The server itself answers a request that nobody listens to, at the address that the sender names."""
    stream, subject = site.a.subjects.journal

    async def scene():
        async with connected(site.head) as leader, connected(site.a) as a:
            await leader.jetstream().add_stream(name=stream, subjects=[f"{subject}.*"])
            await a.publish(site.a.subjects.up(A.token), b"", reply=f"{subject}.1")
            await settle(a)
            assert (await leader.jetstream().publish(f"{subject}.1", b"true")).seq == 1

    asyncio.run(scene())


def test_a_revoked_host_is_cut_off_and_stays_out(site):
    async def scene():
        async with connected(site.a) as a, connected(site.b) as b:
            site.follow([replace(A, revoked=True), B])
            async with asyncio.timeout(20):
                while a.is_connected:
                    await asyncio.sleep(0.01)
            await b.flush()

    asyncio.run(scene())
    assert "authorization" in refusal(site.a).lower()

    again = Member.new(A.name, A.roles)
    site.follow([A, B, again])  # as after the journal is restored to before the revocation
    assert refusal(site.node(again)) is None
    assert "authorization" in refusal(site.a).lower()
    assert Users(site.head.folder, site.plan).members[A.token].revoked


def test_only_the_clusters_own_authority_admits(site, tmp_path):
    forged = certificates.for_node(certificates.new_authority("XCE test"), A.token)
    for name, content in forged.files("node").items():
        (site.a.folder / name).write_bytes(content)
    assert refusal(site.a)
    assert "authorization" in refusal(site.node(Member.new("unlisted", ["host"]))).lower()
    assert refusal(site.b) is None


def test_servers_sync_every_write_and_say_so(site):
    found = survey(site.head, settings=True)
    assert found.settings["s0"].syncs_always
    assert found.has_journal is False

    site.close()
    site.start(config.server(site.plan, "s0", site.head.folder).replace('"always"', '"2m"'))
    assert not survey(site.head, settings=True).settings["s0"].syncs_always


def test_a_hosts_certificate_opens_no_route(tmp_path):
    def greeting(certificate, key):
        context = ssl.create_default_context(cafile=site.head.folder / "route-ca.pem")
        context.load_cert_chain(certificate, key)
        plain = create_connection(("127.0.0.1", site.plan.servers["s0"].route.port), timeout=20)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            return secure.recv(4)

    with closing(Site(tmp_path, servers=3)) as site:
        peer = site.node(site.plan.founders[1]).folder
        assert greeting(peer / "route.pem", peer / "route.key") == b"INFO"
        with pytest.raises((ssl.SSLError, ConnectionError)):
            greeting(site.a.certificate, site.a.key)


def test_a_server_that_is_down_is_told_from_one_that_is_silent(site):
    site.close()
    assert "does not answer" not in refusal(site.a)


def test_a_connection_that_was_closed_twice_can_be_abandoned(site, monkeypatch):
    def abort_as_in_python_3_11_2(transport):
        transport._ssl_protocol._abort()

    async def scenario():
        client = await bus.connect(site.a, site.a.settings.servers[0])
        await client.close()
        transport = client._transport._io_writer.transport
        transport._ssl_protocol = None  # what a second close does there
        monkeypatch.setattr(type(transport), "abort", abort_as_in_python_3_11_2)
        client.abandon()
        assert not client.is_connected

    asyncio.run(scenario())
