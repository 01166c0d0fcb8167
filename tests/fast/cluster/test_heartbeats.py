"""When a leader may take a silent host's lease to be over, on a clock that the test turns."""

import asyncio
from pathlib import Path
from unittest.mock import Mock

import pytest

from xce.cluster.leader import heartbeats as module
from xce.cluster.leader.heartbeats import MAX_JOINING, HeartbeatTracker
from xce.cluster.leader.membership import Members
from xce.cluster.node import Node, Settings
from xce.cluster.transport.messages import (
    PROTOCOL,
    VERSION,
    Connect,
    Connected,
    Heartbeat,
    HostLeaseGrant,
    OpenTunnel,
    Packet,
    UnknownSession,
    decode_down_envelope,
)
from xce.journal import Journal
from xce.protocol.launcher import encode
from xce.worker.shepherd.monitor import REPORT_INTERVAL

LEASE = 120


class Leader:
    """Stands in for the bus, too."""

    problem = None

    def __init__(self, folder, earlier_lease=LEASE):
        self.node = Node(Path(folder), Settings("test", "c", "c", ("controller",), ("tls://nowhere",)))
        self.now, self.leads, self.sent = 0.0, True, []
        self.members = members = Members(Journal(folder / "journal.db"), "test")
        members.add("token", "n1", ["host"])
        module.uptime = lambda: self.now
        self.listener = Mock()
        self.heartbeats = HeartbeatTracker(self, members, 7, lambda: self.leads, earlier_lease, self.listener)
        self.heartbeats.open()
        self.host = self.heartbeats.of(members.by_name["n1"])

    def listen(self, subject, listener):
        self._listener = listener

    def send(self, subject, payload):
        self.sent.append(decode_down_envelope(payload))

    def hear(self, envelope, token="token"):
        self.sent.clear()
        self._listener(self.node.subjects.up(token), encode(envelope))
        return self.sent[0] if self.sent else None

    def join(self):
        welcome = self.hear(Connect(b"nonce", PROTOCOL, VERSION))
        assert isinstance(welcome, Connected)
        return welcome.grant.session

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.heartbeats.tick()

    def seconds_until_the_lease_is_over(self):
        began = self.now
        while not self.host.lease_is_over:
            self.wait(1)
        return self.now - began


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "uptime", module.uptime)

    async def on_a_loop(scenario, **options):
        scenario(Leader(tmp_path, **options))

    return lambda scenario, **options: asyncio.run(on_a_loop(scenario, **options))


def test_the_leader_waits_longer_than_the_host_and_then_renews_nothing_unseen(play):
    def scenario(leader):
        session = leader.join()
        leader.wait(100)
        leader.now += 0.9
        assert leader.hear(Heartbeat(session, 55.0, 0.0)) == HostLeaseGrant(session, 55.0, LEASE)
        assert LEASE + REPORT_INTERVAL < leader.seconds_until_the_lease_is_over() < LEASE + 10
        assert leader.hear(Heartbeat(session, 56.0, 0.0)) == UnknownSession(session, 7)

    play(scenario)


def test_the_leader_stops_waiting_for_a_silent_host_and_keeps_that_hosts_own_calls(play):
    def scenario(leader):
        leader.join()
        tunnels = leader.host.channel.tunnels
        ours = tunnels.open(service="peek")
        tunnels.take(OpenTunnel(1, "ann", False, ""))
        theirs = leader.listener.on_open.call_args.args[2]
        leader.wait(14)
        assert not ours.is_lost
        leader.wait(2)
        assert (ours.is_lost, theirs.is_lost) == (True, False)

    play(scenario)


def test_a_new_leader_honours_the_longer_lease_of_the_one_before(play):
    def scenario(leader):
        assert leader.seconds_until_the_lease_is_over() > 600 + REPORT_INTERVAL

    play(scenario, earlier_lease=600)


def test_a_leader_that_may_have_been_deposed_grants_nothing(play):
    def scenario(leader):
        session = leader.join()
        leader.leads = False
        assert leader.hear(Heartbeat(session, 1.0, 0.0)) is None
        assert leader.hear(Connect(b"again", PROTOCOL, VERSION)) is None

    play(scenario)


def test_the_leaders_own_outage_or_freeze_is_not_held_against_a_host(play):
    def scenario(leader):
        leader.join()
        leader.problem = "NATS is away"
        leader.wait(1000)
        leader.problem = None
        leader.now += 1000
        leader.wait(1)
        assert leader.host.is_reachable

    play(scenario)


def test_a_long_pause_of_the_leader_leaves_it_time_to_read_a_hosts_heartbeat(play):
    def scenario(leader):
        leader.join()
        leader.wait(5)
        leader.now += 20
        leader.wait(50)
        assert leader.host.is_reachable
        leader.wait(10)
        assert not leader.host.is_reachable

    play(scenario)


def test_hosts_that_connect_together_are_accepted_in_turn_and_other_nodes_at_once(play):
    def scenario(leader):
        def connect(name, roles):
            leader.members.add(name, name, roles)
            return leader.hear(Connect(name.encode(), PROTOCOL, VERSION), name)

        answers = [connect(f"h{number}", ["host"]) for number in range(MAX_JOINING + 3)]
        assert [answer is not None for answer in answers] == [True] * MAX_JOINING + [False] * 3
        assert leader.hear(Packet(answers[0].grant.session, 0), "h0").nonce == b"h%d" % MAX_JOINING
        assert connect("login", []).nonce == b"login"
        leader.sent.clear()
        leader.wait(1)  # those that were accepted and have died hold up nobody
        accepted = [each.nonce for each in leader.sent if isinstance(each, Connected)]
        assert accepted == [b"h%d" % (MAX_JOINING + 1), b"h%d" % (MAX_JOINING + 2)]

    play(scenario)


def test_the_hosts_of_a_large_cluster_are_told_to_send_usage_less_often(play, monkeypatch):
    monkeypatch.setattr(module, "NODES_PER_USAGE_FACTOR", 10)

    def scenario(leader):
        for number in range(25):
            leader.members.add(f"h{number}", f"h{number}", ["host"])
        assert leader.hear(Connect(b"nonce", PROTOCOL, VERSION), "h0").grant.usage_factor == 3

    play(scenario)


def test_heartbeats_that_follow_closely_are_answered_together(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "uptime", module.uptime)

    async def scenario():
        leader = Leader(tmp_path)
        session = leader.join()
        assert leader.hear(Heartbeat(session, 1.0, 0.0)) == HostLeaseGrant(session, 1.0, LEASE)
        assert leader.hear(Heartbeat(session, 2.0, 0.0)) is None
        async with asyncio.timeout(60):
            while not leader.sent:
                await asyncio.sleep(0.01)
        assert leader.sent == [HostLeaseGrant(session, 2.0, LEASE)]

    asyncio.run(scenario())
