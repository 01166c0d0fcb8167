"""Joining by token, through a real enrolment port and journal, up to a real NATS server that admits the host."""

import asyncio
import base64
import dataclasses
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from tests.fast.cluster.nats_site import Site
from tests.fast.cluster.test_allocations import configured
from tests.slow.cluster.harness import free_port
from tests.waiting import until
from xce.cluster.admin import join
from xce.cluster.admin.nats.status import survey
from xce.cluster.admin.plan import Address, Member, Plan
from xce.cluster.enrolment import client, listener
from xce.cluster.enrolment.issuer import Issuer
from xce.cluster.enrolment.token import PREFIX, JoinToken
from xce.cluster.leader.membership import Members
from xce.cluster.leader.requests import LeaderRequests
from xce.journal import Journal
from xce.model.changes import Changes
from xce.model.errors import NotPermitted, XceError
from xce.protocol import requests
from xce.server.clients.connection import Caller
from xce.server.rpc.context import Context, handlers_in


class Leader:
    """An issuer and its journal, behind the enrolment port of a site's server."""

    def __init__(self, site):
        self.site, self.events, self.secrets_seen, self.clock_offset = site, [], [], 0
        self.address = site.plan.servers["s0"]
        self.port = listener.EnrolmentPort(site.head, self.address.enrolment)
        self.loses_replies, self._lock = 0, threading.Lock()
        self.members = None
        self.take_over()
        self.members.add(site.head.token, "s0", site.head.roles)

    def take_over(self):
        with closing(Journal(self.site.head.journal)) as journal:
            if self.members:
                journal.stage(Changes(), self.members.drain())
                journal.commit_staged()
            self.members = Members(journal, "test")
        self.issuer = Issuer(self.site.head, self.members, self, lambda: time.time() + self.clock_offset)

    def audit(self, by, kind, name, action, detail=""):
        self.events.append((by, name, action))

    def require_upgraded(self, roles, to):
        pass

    def add_member(self, by, token, name, roles, how=""):
        self.members.add(token, name, roles)

    def token(self, *names, seconds=3600):
        return self.issuer.create_token("ann", names or ["*"], seconds)[1]

    def ask(self, node, request, timeout, *, secret, name, public_key, present, source):
        with self._lock:
            self.secrets_seen.append(secret := base64.b64decode(secret))
            try:
                result = msgspec.to_builtins(self.issuer.enrol(secret, name, public_key, present, source))
            except XceError as error:
                return {"refusal": str(error)}
            if self.loses_replies:
                self.loses_replies -= 1
                self.take_over()
                raise XceError("No controller has answered")
            return result

    def reload(self):
        self.site.users.trust(self.issuer.for_servers()["signers"])
        self.site.users.follow(Member(*msgspec.structs.astuple(each)[:4]) for each in self.members.by_token.values())
        self.site._reload()


@pytest.fixture
def leader(tmp_path, monkeypatch):
    with closing(Site(tmp_path)) as site:
        leader = Leader(site)
        monkeypatch.setattr(listener, "ask", leader.ask)
        leader.port.set_open(True)
        yield leader
        leader.port.set_open(False)


def is_admitted(node):
    return not survey(node, settings=False).failures


def refusal(token, name, folder):
    with pytest.raises(XceError) as raised:
        join.enrol(token, name, folder)
    return str(raised.value)


def test_many_hosts_join_at_once_each_with_its_own_key_and_nothing_secret_is_stored(leader, tmp_path):
    token, names = leader.token("n[01-20]"), [f"n{number:02}" for number in range(1, 21)]
    with ThreadPoolExecutor(20) as pool:
        nodes = list(pool.map(lambda name: join.enrol(token, name, tmp_path / name), names))
    assert [(node.name, node.roles) for node in nodes] == [(name, ("host",)) for name in names]
    assert len({node.key.read_bytes() for node in nodes}) == 20
    assert {node.key.stat().st_mode & 0o777 for node in nodes} == {0o600}
    assert not is_admitted(nodes[0])
    leader.reload()
    assert is_admitted(nodes[0]) and is_admitted(nodes[-1])
    leader.take_over()
    assert [each["joined"] for each in leader.issuer.list_tokens()] == [20]
    stored = b"".join(path.read_bytes() for path in leader.site.head.folder.glob("journal.db*"))
    assert b"n20" in stored
    assert not any(secret in stored for secret in (token.secret, token.secret.hex().encode(), b"PRIVATE KEY"))


def test_a_host_whose_answer_was_lost_with_the_leader_gets_its_name_from_the_next(leader, tmp_path):
    leader.loses_replies = 2
    node = join.enrol(token := leader.token(), "n1", tmp_path / "n1")
    leader.reload()
    assert is_admitted(node)
    assert [each["joined"] for each in leader.issuer.list_tokens()] == [1]
    certificate = node.certificate.read_bytes()
    assert join.enrol(token, None, node.folder).certificate.read_bytes() == certificate


def test_a_revoked_host_is_shut_out_with_its_signer_and_may_join_as_a_new_member(leader, tmp_path):
    old = join.enrol(token := leader.token(), "n1", tmp_path / "n1")
    leader.members.update(replace(leader.members.by_name["n1"], revoked=True))
    assert leader.issuer.for_servers()["signers"] == []
    leader.reload()
    assert not is_admitted(old)
    new = join.enrol(token, "n1", old.folder)
    leader.reload()
    assert new.token != old.token and is_admitted(new)


def test_a_token_gives_only_free_names_that_match(leader, tmp_path):
    token = leader.token("n[1-3]", "s*", "S*")
    join.enrol(token, "n1", tmp_path / "n1")
    for name in ("n1", "s0", "S0"):
        assert f"has a host {name.lower()} already" in refusal(token, name, tmp_path / "other")
    assert "only hosts named n[1-3] s* S*, and this one is n4" in refusal(token, "n4", tmp_path / "other")
    assert "not a valid host name" in refusal(token, "s 1", tmp_path / "other")
    assert "holds the node n1, not n2" in refusal(token, "n2", tmp_path / "n1")
    assert set(leader.members.by_name) == {"s0", "n1"}
    assert join.enrol(token, "n2", tmp_path / "other").name == "n2"


def test_a_wrong_revoked_or_expired_token_says_so(leader, tmp_path):
    (id, revoked), short = leader.issuer.create_token("ann", ["*"], 3600), leader.token(seconds=600)
    leader.issuer.revoke_token("bob", id)
    leader.take_over()
    assert ("bob", id, "revoked") in leader.events
    assert f"The token {id} has been revoked" in refusal(revoked, "n1", tmp_path / "n1")
    assert "it is wrong" in refusal(dataclasses.replace(short, secret=bytes(16)), "n1", tmp_path / "n1")
    leader.clock_offset = 601
    assert "expired at" in refusal(short, "n1", tmp_path / "n1")
    assert [each["status"] for each in leader.issuer.list_tokens()] == ["expired", "revoked"]
    assert set(leader.members.by_name) == {"s0"}


def test_expired_tokens_close_the_port_and_are_forgotten(leader, tmp_path):
    leader.clock_offset = -2 * 86400
    token = leader.token()
    assert leader.issuer.for_servers()["enrolling"]
    leader.clock_offset = 0
    leader.port.set_open(leader.issuer.for_servers()["enrolling"])
    until(lambda: not join._is_open(leader.address.enrolment))
    assert "The token expired at" in refusal(token, "n1", tmp_path / "n1")
    leader.token()
    leader.take_over()
    assert len(leader.members.enrolment.tokens) == 1


def test_the_secret_goes_to_no_server_of_another_authority_or_address(leader, tmp_path):
    token = leader.token()
    assert "another cluster" in refusal(dataclasses.replace(token, authority=bytes(20)), "n1", tmp_path / "n1")
    misnamed = dataclasses.replace(token, servers=(Address("localhost", leader.address.port),))
    assert "no valid certificate from the token's authority" in refusal(misnamed, "n1", tmp_path / "n1")
    assert leader.secrets_seen == []


def test_a_dead_server_is_skipped_or_named_and_a_stray_client_does_no_harm(leader, tmp_path):
    token, dead = leader.token(), Address("127.0.0.1", free_port())
    with pytest.raises(XceError, match=f"{dead.enrolment}: Connection refused.*firewall"):
        client.apply(dataclasses.replace(token, servers=(dead,)), listener.JoinRequest(token.secret, "n1", ""), 0)
    with socket.create_connection(("127.0.0.1", leader.address.enrolment.port)) as stray:
        stray.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with pytest.raises(XceError, match="must be a P-256 key"):
            client.apply(token, listener.JoinRequest(token.secret, "n1", "no key"))
        assert join.enrol(dataclasses.replace(token, servers=(dead, leader.address)), "n1", tmp_path / "n1")


@pytest.mark.parametrize(
    ("names", "seconds", "cause"),
    [
        ([], 60, "Name the hosts"),
        (["n[2-1]"], 60, "not a pattern"),
        (["n[1-2]*"], 60, "not both"),
        (["a b"], 60, "not a pattern"),
        (["n*"], 0, "A token lasts"),
        (["n*"], float("nan"), "A token lasts"),
    ],
)
def test_bad_patterns_and_lifetimes_are_refused(leader, names, seconds, cause):
    with pytest.raises(XceError, match=cause):
        leader.issuer.create_token("ann", names, seconds)


def test_a_sites_own_servers_allow_neither_tokens_nor_more_servers(leader):
    plan = Plan.make("test", (), ["mq1"], ["c1"], jobs=True)
    (leader.site.head.folder / "plan.json").write_bytes(plan.encode())
    with pytest.raises(XceError, match=r"site's NATS servers.*add-host"):
        leader.token()
    with pytest.raises(XceError, match="site's NATS servers"):
        plan.with_server("b", [])


TOKEN = JoinToken(bytes(range(20)), bytes(range(16)), 2**31, (Address("head1"), Address("2001:db8::1", 4300)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [TOKEN.text, f"{TOKEN.command}\r\n"])
def test_a_token_is_read_from_the_argument_or_a_file(tmp_path, content, encoding):
    (path := tmp_path / "token").write_text(content, encoding)
    assert client.find_token(path) == client.find_token(Path(TOKEN.text)) == TOKEN


def test_every_mistyped_or_truncated_token_is_recognised():
    end = TOKEN.text.index("@")
    for position in range(len(PREFIX) + 1, end):
        for text in (TOKEN.text[position:], f"{TOKEN.text[:position]}+{TOKEN.text[position + 1 :]}"):
            if text.replace("+", "-") != TOKEN.text:
                with pytest.raises(XceError, match="incomplete or mistyped"):
                    client.find_token(Path(text))
    with pytest.raises(XceError, match="incomplete or mistyped"):
        client.find_token(Path(TOKEN.text[:end]))


def test_servers_change_one_at_a_time():
    one = Plan.make("test", ["a"], (), (), jobs=True)
    two = one.with_server("b", [])
    three = two.with_server("c", [])
    assert three.urls == one.urls and three.is_standalone("a") and not three.is_standalone("b")
    assert three.grown().joins_others(three, "a") and len(three.grown().urls) == 3
    assert replace(three.without_server("b").without_server("c"), generation=0) == one
    four = three.grown().with_server("d", [])
    assert list(four.without_server("a").server_members) == ["b", "c", "d"]
    for change, cause in [
        (lambda: three.with_server("d", []), "from one server to three"),
        (lambda: four.with_server("e", []), "one at a time"),
        (lambda: two.with_server("c=b", []), "unique"),
        (lambda: two.without_server("a"), "replacement first"),
        (lambda: three.grown().without_server("b"), "replacement first"),
        (lambda: Plan.make("test", ["a"], (), ["c1"], jobs=True).with_server("b", []), "a is no controller"),
    ]:
        with pytest.raises(XceError, match=cause):
            change()


@pytest.mark.parametrize(
    "change",
    [
        requests.CreateToken(names=("*",), seconds=60),
        requests.RevokeToken("12345678"),
        requests.AddNode(token="n9-1", host="n9", roles=("controller",)),
        requests.RevokeNode("n2"),
        requests.SetServers(""),
    ],
    ids=lambda change: type(change).__name__,
)
def test_a_host_that_joined_by_token_cannot_change_hosts_tokens_or_servers(leader, tmp_path, change):
    join.enrol(leader.token("n1"), "n1", tmp_path / "n1")
    leader.take_over()
    handle = handlers_in(LeaderRequests(leader.site.head, leader.members, None, None, None))[type(change)]
    with pytest.raises(NotPermitted, match=r"n1 joined with a token.*such as s0"):
        asyncio.run(handle(Context(None, Caller("root", "n1", "", is_daemon=True)), change))


def test_a_node_that_joined_with_a_bundle_can_change_tokens(leader):
    handlers = LeaderRequests(leader.site.head, leader.members, None, None, None)
    context = Context(None, Caller("root", "s0", "", is_daemon=True))
    with pytest.raises(XceError, match="has no token"):
        asyncio.run(handlers.revoke_token(context, requests.RevokeToken("12345678")))


@pytest.mark.parametrize("count", [1, 12])
def test_the_token_of_a_request_for_allocations_admits_only_its_hosts(leader, tmp_path, count):
    request = replace(configured(), count=count)
    token = leader.token(*request.token_names)
    for name in request.allocation_names:
        assert join.enrol(token, name, tmp_path / name).name == name
    for name in ("login1", "cpu-8-1", f"cpu-7-{count + 1}"):
        assert "admits only hosts named cpu-7-" in refusal(token, name, tmp_path / name)
