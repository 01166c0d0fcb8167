"""What a real NATS server, with the configuration that XCE writes, lets each certificate do."""

import asyncio
import json
import shutil
import ssl
import subprocess
from contextlib import asynccontextmanager, closing
from signal import SIGHUP
from socket import create_connection

import pytest
from msgspec.structs import replace
from nats.aio.client import Client

from tests.cluster.harness import free_port, require_nats, until
from xce.cluster import bus
from xce.cluster.node import Node
from xce.cluster.setup import certificates, natsconf
from xce.cluster.setup.authority import Authority
from xce.cluster.setup.plan import Member, Plan
from xce.cluster.setup.server import Users
from xce.cluster.setup.survey import survey

A, B = Member.new("a.example.org", ["host"]), Member.new("b", ["host"])


class Site:
    """A NATS server with no controller behind it."""

    def __init__(self, folder, servers=1):
        self.folder = folder / 'a "quoted" $földer'
        self.folder.mkdir()
        words = [f"s{number}=127.0.0.1:{free_port()}" for number in range(servers)]
        self.plan = Plan.make("test", words, (), (), jobs=True)
        self.authority = Authority.create(self.folder, self.plan, None)
        self.head, self.a, self.b = map(self.node, (self.plan.first_controller, A, B))
        self.users = Users(self.head.folder, self.plan)
        self.users.follow([A, B])
        self.start(natsconf.server(self.plan, "s0", self.head.folder))

    def start(self, configuration):
        path, self.log = self.head.folder / "nats.conf", self.folder / "log"
        path.write_text(configuration)
        with self.log.open("w") as log:
            self.server = subprocess.Popen([require_nats(), "-c", path], stderr=log)
        until(lambda: self.server.poll() is not None or "Server is ready" in self.log.read_text())
        assert self.server.poll() is None, self.log.read_text()

    def node(self, member, authority=None):
        folder = self.folder / member.token
        folder.mkdir()
        for name, content in (authority or self.authority).issue(member).items():
            (folder / name).write_bytes(content)
        return Node.read(folder)

    def reload(self, roster):
        before = self.log.read_text().count("Reloaded server configuration")
        assert self.users.follow(roster)
        self.server.send_signal(SIGHUP)
        until(lambda: self.log.read_text().count("Reloaded server configuration") > before)

    def close(self):
        self.server.kill()
        self.server.wait()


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
            forbidden = [names.up(B.token), names.down(B.token), names.everyone, natsconf.survey_subject("test")]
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
            site.reload([replace(A, revoked=True), B])
            async with asyncio.timeout(20):
                while a.is_connected:
                    await asyncio.sleep(0.01)
            await b.flush()

    asyncio.run(scene())
    assert "authorization" in refusal(site.a).lower()

    again = Member.new(A.name, A.roles)
    site.reload([A, B, again])  # as after the journal is restored to before the revocation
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
    site.start(natsconf.server(site.plan, "s0", site.head.folder).replace('"always"', '"2m"'))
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


def test_the_snippet_makes_a_sites_own_server_serve_the_cluster(site, tmp_path):
    site.close()
    own, address = site.head.folder, site.plan.servers["s0"]  # stands for the site's server, with its authority
    plan = Plan.make("guest", (), [str(address)], ["c1"], jobs=True)
    (keys := tmp_path / "keys").mkdir()
    authority = Authority.create(keys, plan, (own / "ca.pem").read_bytes())
    shutil.copy(keys / natsconf.ACCOUNT_FILE, own)
    (tmp_path / "both.pem").write_bytes((own / "ca.pem").read_bytes() + (keys / "ca.pem").read_bytes())
    present = f"cert_file: {json.dumps(str(own / 'server.pem'), ensure_ascii=False)}\n"
    present += present.replace("cert_", "key_").replace(".pem", ".key")
    snippet = natsconf.for_site("guest").replace("clients-ca.pem", str(tmp_path / "both.pem"))
    snippet = snippet.replace("tls {\n", f"tls {{\n{present}").replace(
        "jetstream {", f'jetstream {{\nstore_dir: "{keys}"'
    )
    site.start(f'listen: "{address}"\n{snippet}')
    assert survey(site.node(plan.first_controller, authority), settings=False).has_journal is False
