"""A cluster with several made-up users and a day behind it, which one account could not otherwise have.

Its hosts are virtual, but its controller, journal and requests are the daemon's. Each user has a socket.
"""

import asyncio
import random
import threading
import time
from contextlib import contextmanager

from xce.client import wire
from xce.commands import registry
from xce.commands.effects import Call, Err
from xce.config import read_config
from xce.journal import Journal
from xce.model.changes import UtilisationSample
from xce.model.job import Usage
from xce.model.orders import AttemptId, Running
from xce.server.clients.connection import Caller, Connection
from xce.server.clients.interactive import InteractiveRelay
from xce.server.clients.listener import serve_connection
from xce.server.engine import Engine
from xce.server.unix_groups import UnixGroups
from xce.sim.virtual import VirtualCluster
from xce.standalone.ports import JournalLog
from xce.worker.os.sockets import listen

CONFIG = """
[cluster]
name = "lab"
picker = "fairshare"
admins = ["admin"]

[resources]
solver = { shared = 12 }
synthesis = { shared = 40 }
simulator = { shared = 200 }

[hosts."cpu[001-120]"]
slots = 32
mem = "256G"

[hosts."gpu[01-12]"]
slots = 32
mem = "512G"
gpus = 4

[queues.urgent]
priority = 70
[queues.normal]
[queues.gpu]
[queues.night]
priority = 10
active = false

[projects.chip]
shares = 3
[projects.climate]
shares = 2

[limits.each_user]
per = "user"
slots = 1600
"""
USERS = ("admin", "user1", "user2", "user3", "user4", "user5")
WORK = [  # user, jobs an hour, minutes, options
    ("user1", 70, 70, "-P chip -J regress -n 8 -R span[hosts=1]rusage[mem=32G,simulator=1] -W 4:00"),
    ("user1", 9, 95, "-P chip -J route -n 16 -R span[hosts=1]rusage[mem=96G,solver=1] -W 6:00"),
    ("user2", 18, 80, "-P chip -J synth -n 16 -R span[hosts=1]rusage[mem=128G,synthesis=1] -W 5:00"),
    ("user3", 5, 140, "-P climate -J ocean -n 128 -R span[ptile=32]rusage[mem=180G] -W 8:00"),
    ("user4", 9, 170, "-P climate -q gpu -J train -n 8 -gpu num=2 -R span[hosts=1]rusage[mem=200G] -W 12:00"),
    ("user5", 100, 40, "-J align -n 8 -R span[hosts=1]rusage[mem=24G] -W 2:00"),
    ("user5", 4, 10, "-q urgent -J hotfix -n 4 -W 30"),
    ("user2", 0.7, 10, "-q night -J backup"),
]


class Stage:
    def __init__(self, folder, config=CONFIG, hours=0):
        self.journal = Journal(folder / "journal.db", synced=False)
        self._random = random.Random(1)
        self.cluster = VirtualCluster(
            read_config(config.encode(), "xce.toml"), result_of=self._result, now=time.time() - hours * 3600
        )
        self.cluster.on_commit = self._commit

    def run(self, user, command, *words):
        effects = registry.run(Call(command, list(words), user, "login", f"/home/{user}/work"), self.cluster.controller)
        answer = None
        while True:
            try:
                effect = effects.send(answer)
            except StopIteration:
                break
            assert not isinstance(effect, Err), effect
            answer = "no such file"
        self.cluster.session()

    def _result(self, job):
        reserved = sum(hold.amount for hold in job.run.allocation.buckets[0].holds if hold.resource == "mem")
        return int(self._random.random() < 0.06), int(reserved * self._random.uniform(0.1, 0.9))

    def _commit(self, changes):
        if changes:
            controller = self.cluster.controller
            changes.level = UtilisationSample(
                controller.now, controller.inspector.in_use("slots")[0], controller.pending
            )
            self.journal.commit(changes)

    def live_a_day(self):
        dice, end = self._random, time.time()
        for host in ("cpu037", "cpu038"):
            self.run("admin", "badmin", "hclose", host)
        self.cluster.controller.set_unavailable("cpu091", "it has not been heard for 3 h")
        rates = [rate for _, rate, _, _ in WORK]
        while (left := end - self.cluster.now) > 0:
            pace = 0.35 + 0.8 * abs(left / 3600 % 17 / 8.5 - 1)
            self.cluster.advance(min(left, dice.expovariate(pace * sum(rates) / 3600)))
            ((user, _, minutes, options),) = dice.choices(WORK, rates)
            words = options.replace("]r", "]\tr").split(" ")
            words[words.index("-J") + 1] += f"-{dice.randrange(100, 999)}"
            self.run(user, "bsub", *words, f"sleep {round(60 * minutes * dice.uniform(0.3, 1.5))}")
        for job in self.cluster.controller.started():
            cpu_time, (_, peak) = job.run_time(end) * job.run.allocation.buckets[0].tasks * 0.8, self._result(job)
            self.cluster.controller.report(Running(AttemptId.of(job), Usage(cpu_time, peak, peak)))


class _Engine(Engine):
    def __init__(self, stage):
        super().__init__(stage.cluster.controller, JournalLog(stage.journal), hosts=None)
        self._cluster = stage.cluster

    def wake(self):
        self._loop.call_soon(self._turn)

    def _turn(self):
        self._cluster.flush()
        waiters, self._waiters = self._waiters, []
        for future in waiters:
            future.set_result(None)


class _Service:
    """As much of one as the requests use."""

    leader = private_config_file = None

    def __init__(self, stage):
        self.engine, self.requests, self.stopping = _Engine(stage), {}, asyncio.Event()
        self.unix_groups = UnixGroups(self.engine)
        self.interactive_relay = InteractiveRelay(self.engine, lambda host: True, is_one_machine=True)

    async def peek(self, client, effect):
        await client.send(wire.OUT, b"step 1: converged\n")


@contextmanager
def staged(folder, prepare, **options):
    """Gives each user's socket, for XCE_SERVER, once `prepare` has been called with the Stage."""
    sockets, ready, stopping = {user: folder / f"{user}.sock" for user in USERS}, threading.Event(), threading.Event()

    async def serve():
        try:
            stage = Stage(folder, **options)
            prepare(stage)
            service, tasks, servers = _Service(stage), [], []
            for user, path in sockets.items():

                def on_open(connection, caller=Caller(user, "login", "", False)):  # noqa: B008
                    tasks.append(asyncio.create_task(serve_connection(service, connection, caller)))

                loop = asyncio.get_running_loop()
                servers.append(await loop.create_unix_server(lambda f=on_open: Connection(f), sock=listen(path)))
        finally:
            ready.set()
        await asyncio.to_thread(stopping.wait)
        for server in servers:
            server.close()
        stage.journal.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()))
    thread.start()
    ready.wait()
    try:
        yield sockets
    finally:
        stopping.set()
        thread.join()
