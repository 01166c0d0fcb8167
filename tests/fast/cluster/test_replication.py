"""The replicated journal and the lease, against a real NATS server."""

import asyncio
import os
import random
import signal
import sqlite3
import threading
from contextlib import ExitStack, closing, suppress

import pytest
from msgspec.structs import replace
from nats.js import JetStreamContext
from nats.js.errors import NoStreamResponseError

from tests.slow.cluster.harness import Cluster
from tests.waiting import until
from xce.cluster.agent import controller_monitor
from xce.cluster.node import Node, Timing
from xce.cluster.replication import bootstrap, chain, leader_lease, streams
from xce.cluster.replication.chain import BrokenChain, Record
from xce.cluster.replication.hedged_log import ServerConnections
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.replica import Replica
from xce.cluster.replication.streams import Fenced, FencedLog, NoStream
from xce.cluster.transport.bus import Bus, Unreachable
from xce.model.changes import Changes, PastUse
from xce.model.job import Job, State
from xce.model.prediction import StoredGroup
from xce.model.spec import JobSpec, Program, Request
from xce.worker.os.locks import LockFile


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("replication")) as cluster:
        until(cluster.first.start("server").nats_pid)
        yield cluster.first


class Bench:
    def __init__(self, bus, folder, stack):
        self.bus, self._folder, self._stack = bus, folder, stack
        self.tasks = []
        self.log = FencedLog(bus, bus.node.subjects.journal)

    async def replica(self, name):
        replica = self._stack.enter_context(closing(Replica(self.bus, self._folder / f"{name}.db")))
        await replica.catch_up()
        return replica

    async def leader(self, name):
        replica = await self.replica(name)
        replica.stage(Record(Changes()), taking_over=True)
        await replica.commit()
        return replica

    async def create_streams(self):
        self.bus.node.seed.mkdir(exist_ok=True)
        (self.bus.node.seed / "roster.json").unlink(missing_ok=True)
        (self.bus.node.seed / "replace").touch()
        while True:
            try:
                return await bootstrap.create_streams(self.bus)
            except Unreachable:
                await asyncio.sleep(0.05)


@pytest.fixture
def on_new_streams(host, tmp_path):
    async def play(scenario):
        bus = Bus(host.node)
        connection = asyncio.create_task(bus.run())
        with ExitStack() as stack:
            bench = Bench(bus, tmp_path, stack)
            await bench.create_streams()
            await scenario(bench)
        connection.cancel()

    return lambda scenario: asyncio.run(play(scenario))


async def write(replica, name, value=b"1"):
    replica.stage(Record(Changes(), {f"test:{name}": value}))
    await replica.commit()


def written(replica):
    return [name.removeprefix("test:") for name in replica.journal.facts("test:")]


def test_a_deposed_leader_commits_nothing_and_forgets_what_it_had_staged(on_new_streams):
    async def scenario(bench):
        old = await bench.leader("old")
        await write(old, "a", random.Random(1).randbytes(1_500_000))
        new = await bench.leader("new")
        with pytest.raises(Fenced):
            await write(old, "stale")
        await write(new, "b")
        old.close()
        assert written(await bench.replica("old")) == written(new) == ["a", "b"]

    on_new_streams(scenario)


def test_a_standby_that_applies_many_records_at_once_has_the_leaders_rows(on_new_streams):
    dice, spec = random.Random(1), JobSpec(Request("ann", "normal"), Program(b"true", b"/"))

    def some(make):
        return [make(dice.randrange(1, 12)) for _ in range(dice.randrange(4))]

    def changes():
        return Changes(
            some(lambda id: Job(id, spec, dice.random(), state=dice.choice([State.PEND, State.RUN, State.DONE]))),
            revived=some(lambda id: (id, 0)),
            dropped=some(lambda id: (id, 0)),
            past_use=some(
                lambda number: PastUse(f"p{number % 2}", f"g{number % 3}", f"u{number // 6}", dice.random(), 0)
            ),
            predictions=some(
                lambda number: StoredGroup(f"u{number % 2}", number // 2, dice.choice([None, b"1", b"2"]))
            ),
        )

    def rows(replica):
        with closing(sqlite3.connect(replica.journal.path)) as database:
            return list(database.iterdump())

    async def scenario(bench):
        leader, standby = await bench.leader("leader"), await bench.replica("standby")
        for count in (1, 2, 3, 5, 8, 13, 21, 34):
            for _ in range(count):
                leader.stage(Record(changes()))
                await leader.commit()
            await standby.catch_up()
            assert rows(standby) == rows(leader)

    on_new_streams(scenario)


def test_an_append_whose_answer_was_lost_is_stored_once(on_new_streams, monkeypatch):
    async def scenario(bench):
        leader, honest = await bench.leader("leader"), FencedLog._try_append

        async def lose_the_answer(*arguments):
            monkeypatch.setattr(FencedLog, "_try_append", forget_the_id)
            await honest(*arguments)
            raise Unreachable("timeout")

        async def forget_the_id(log, after, data, topic, identity):  # as NATS does after two minutes
            return await honest(log, after, data, topic, "another")

        monkeypatch.setattr(FencedLog, "_try_append", lose_the_answer)
        await write(leader, "once")
        assert (await bench.log.extent()).last == leader.position.sequence == leader.position.epoch + 1

    on_new_streams(scenario)


def test_an_append_leaves_a_server_that_answers_but_stores_nothing(on_new_streams, monkeypatch):
    async def no_responders(*_, **__):
        raise NoStreamResponseError

    async def scenario(bench):
        leader = await bench.leader("leader")
        monkeypatch.setattr(streams, "_APPEND_TIMEOUT", 0.2)
        monkeypatch.setattr(JetStreamContext, "publish", no_responders)
        monkeypatch.setattr(bench.bus, "change_server", monkeypatch.undo)
        await asyncio.wait_for(write(leader, "stored"), 60)
        assert written(await bench.replica("new")) == ["stored"]

    on_new_streams(scenario)


def test_a_snapshot_is_followed_by_a_record_at_which_an_older_controller_stops(on_new_streams, monkeypatch):
    async def scenario(bench):
        leader = await bench.leader("leader")
        await leader.take_snapshot(lambda: write(leader, "after"))
        monkeypatch.setattr(chain, "FORMAT", chain.FORMAT - 1)
        with pytest.raises(BrokenChain, match="written by a later XCE"):
            await bench.replica("older")

    on_new_streams(scenario)


def test_a_snapshot_lets_records_go_and_starts_a_replica_that_fell_behind(on_new_streams):
    async def scenario(bench):
        leader, behind = await bench.leader("leader"), await bench.replica("behind")
        await write(leader, "a", random.Random(1).randbytes(1_500_000))
        await leader.take_snapshot()
        assert (await bench.log.extent()).size == 0
        await write(leader, "b")
        await behind.catch_up()
        assert behind.journal.facts("") == leader.journal.facts("")

    on_new_streams(scenario)


def test_all_that_was_acknowledged_outlives_a_killed_server(on_new_streams, host):
    async def scenario(bench):
        leader = await bench.leader("leader")
        await write(leader, "before")
        os.kill(host.nats_pid(), signal.SIGKILL)
        host.stop("server")
        host.start("server")
        await write(leader, "since")
        assert written(await bench.replica("new")) == ["before", "since"]

    on_new_streams(scenario)


def test_a_replica_stops_at_a_message_that_is_not_of_the_chain(on_new_streams):
    async def scenario(bench):
        leader, standby = await bench.leader("leader"), await bench.replica("standby")
        await bench.log.append(leader.position.sequence, b"x" * 100)
        with pytest.raises(BrokenChain, match="does not follow"):
            await standby.catch_up()
        assert standby.position == leader.position

    on_new_streams(scenario)


def test_a_lost_stream_is_not_made_again_and_a_restored_one_fences_the_old_leader(on_new_streams):
    async def scenario(bench):
        old = await bench.leader("old")
        await write(old, "since the backup")
        await bench.log.delete()
        with pytest.raises(NoStream):
            await bench.replica("standby")
        await bench.create_streams()
        with pytest.raises(Fenced):
            await write(old, "stale")
        old.close()
        assert written(await bench.replica("old")) == []

    on_new_streams(scenario)


def lease_of(bench, token, seconds=0.6):
    own = bench.bus.node
    servers = ServerConnections(Node(own.folder, replace(own.settings, timing=Timing(0.1, seconds, 100))))
    lease = LeaderLease(servers)
    lease._claim = replace(lease._claim, token=token)  # the certificate allows only the node's own inbox
    bench.tasks.append(asyncio.create_task(servers.run()))
    return lease


async def acquire(lease):
    while True:
        with suppress(Unreachable):
            if await lease.try_acquire():
                return
        await asyncio.sleep(0.01)


def test_the_lease_passes_on_only_after_its_holder_has_stopped_counting_on_it(on_new_streams):
    async def scenario(bench):
        first, second = lease_of(bench, "first"), lease_of(bench, "second", 50)
        await acquire(first)
        await acquire(second)
        assert not first.is_held
        with pytest.raises(Fenced):
            await first.renew_forever()
        assert not await first.try_acquire()
        await second.release()
        assert await first.try_acquire()

    on_new_streams(scenario)


def test_the_lease_is_renewed_while_the_event_loop_is_blocked(on_new_streams, monkeypatch):
    monkeypatch.setattr(leader_lease, "_STUCK_AFTER", 1000)

    async def scenario(bench):
        lease, stream = lease_of(bench, "leader"), FencedLog(bench.bus, bench.bus.node.subjects.lease)
        await acquire(lease)
        renewing = asyncio.create_task(lease.renew_forever())
        await asyncio.sleep(0.01)
        before, threads = lease._written, threading.active_count()
        until(lambda: lease._written >= before + 3)
        renewing.cancel()
        await asyncio.wait([renewing])
        assert threading.active_count() < threads
        assert (await stream.extent()).last >= before + 3

    on_new_streams(scenario)


def test_a_node_releases_the_lease_only_when_its_controllers_lock_is_free(on_new_streams):
    async def scenario(bench):
        node = bench.bus.node
        leader, standby, agent = (lease_of(bench, token, 50) for token in (node.token, "standby", node.token))
        await acquire(leader)
        lock = LockFile(node.controller_lock, b"999999999\n")  # as from another PID namespace
        await controller_monitor._release(node, agent)
        assert not await standby.try_acquire()
        node.controller_lock.rename(hidden := node.folder / "hidden")
        assert not await agent.release_if(lambda: controller_monitor._is_unlocked(node))
        hidden.rename(node.controller_lock)
        lock.release()
        await controller_monitor._release(node, agent)
        assert await standby.try_acquire()
        assert not await agent.release_if(lambda: True)

    on_new_streams(scenario)
