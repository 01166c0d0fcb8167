"""A seed's machines, with XCE's real daemons running on them."""

import asyncio
import gc
import json
import logging
import os
import random
import select
import signal
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from contextvars import Context
from functools import cache, partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from tests.slow.faults.simulation import host, interactive, kernel, network
from tests.slow.faults.simulation.checks import Checks
from tests.slow.faults.simulation.kernel import Machine, here
from tests.slow.faults.simulation.loop import CURRENT, Killed, Loop, in_thread
from xce.cluster import tasks
from xce.cluster.agent import agent, controller_monitor
from xce.cluster.leader import failover
from xce.cluster.leader.node_channel import NodeChannel
from xce.cluster.node import Node, Settings, Timing
from xce.cluster.replication import hedged_log, leader_lease, replica
from xce.cluster.transport.bus import Bus
from xce.server.clients import connection
from xce.server.clients.acceptor import Acceptor
from xce.server.clients.listener import serve
from xce.server.process.home import Home, Options
from xce.standalone.service import PrivateService
from xce.worker import client
from xce.worker.launcher import cleanup, log, pool
from xce.worker.os import linux, sockets
from xce.worker.probes import hardware
from xce.worker.shepherd import connection as line
from xce.worker.shepherd import main as shepherd

TIMING = Timing(heartbeat=2, leader_lease=4, host_lease=10)
SLOWER_POLLS = (  # which save most of a cluster's steps
    (failover, "_POLL_INTERVAL", 1),
    (failover, "_PROBE_INTERVAL", 5),
    (hedged_log, "_HEDGE_AFTER", 0.5),
    (leader_lease, "_WATCH_INTERVAL", 1.5),
    (controller_monitor, "_POLL_INTERVAL", 0.5),
)
SCRATCH = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # where syncing costs nothing


class World:
    def __init__(self, seed, folder, tell):
        self.random, self.folder = random.Random(seed), folder
        self.folder_fd = os.open(folder, os.O_RDONLY)
        self.story, self._tell = [], tell
        self.checks = Checks(self)
        self.loop = Loop(self.checks.unexpected)
        self.outside = Context()  # of what no process does
        self.network = network.Network(self)
        self.machines, self.roles = [], {}
        self.crashes = {}  # by process: at which of its next calls on the kernel it dies
        self.down_until = {}  # by machine and role

    def note(self, text):
        self.story.append(entry := f"{self.loop.now:8.3f}  {text}")
        if self._tell:
            self._tell(entry)

    def may_crash(self, where):
        process = here()
        if process in self.crashes:
            self.crashes[process] -= 1
            if self.crashes[process] < 0:
                self.crash(process, where)
                raise Killed

    def crash(self, process, where="between two steps"):
        self.note(f"{process} is killed {where}")
        if process.name in ("launcher", "shepherd"):
            self.checks.harmed_hosts.add(process.machine.name)
        process.kill()
        self.down_until[process.machine, process.name] = self.loop.now + self.random.choice([0, 0, 3, 8, 20])

    def build_one_machine(self, toml):
        machine = self._add("h1", 3, {"daemon": _private_daemon})
        (machine.folder / "xce.toml").write_text(toml)

    def build_cluster(self, toml, timing=TIMING):
        self._timing = timing
        members = {"h1": ("controller", "host"), "h2": ("host",), "c3": ("controller",)}
        for name, roles in members.items():
            self.add_node(name, roles)
        seed = self.machines[0].folder / "seed"
        seed.mkdir()
        (seed / "xce.toml").write_text(toml)
        (seed / "roster.json").write_text(json.dumps([{"token": n, "name": n, "roles": r} for n, r in members.items()]))

    def add_node(self, name, roles):
        node = Node(self.folder / name, Settings("sim", name, name, roles, ("nats",), timing=self._timing))
        mains = {"agent": lambda _: agent.run(node)}
        if "controller" in roles:
            mains["controller"] = lambda _: failover.run(node)
        return self._add(name, 2, mains)

    def _add(self, name, slots, mains):
        self.machines.append(machine := Machine(self, name, slots))
        self.roles[machine] = mains
        return machine

    def run_for(self, seconds):
        """Each second, what has died is started again, as a supervisor or a user would."""
        for _ in range(seconds):
            for machine, mains in self.roles.items():
                for role, main in mains.items():
                    if self.down_until.get((machine, role), 0) <= self.loop.now and not machine.living(role):
                        process = machine.spawn(role)
                        process.start(self._live(process, main))
            self.loop.run_until(self.loop.now + 1)
            self.checks.raise_first()

    async def _live(self, process, main):
        try:
            await main(process.machine)
        except (Exception, SystemExit) as error:
            if process.is_alive and not process.machine.disk_is_full:
                self.checks.unexpected(f"{process} ended", error)
        finally:
            process.kill()


async def _private_daemon(machine):
    service = PrivateService(Home(machine.folder), Options())
    await service.start()
    async with serve(service):
        await asyncio.Future()


@contextmanager
def simulated(seed, tell=None, polls=SLOWER_POLLS):
    with tempfile.TemporaryDirectory(prefix="xce-faults-", dir=SCRATCH) as folder, ExitStack() as stack:
        world = World(seed, Path(folder), tell)
        stack.callback(os.close, world.folder_fd)
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        for owner, name, stand_in in (*_stand_ins(world), *polls, *world.checks.probes()):
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(patch.multiple(logging.getLogger("xce"), handlers=[_Log(world)], propagate=False))
        asyncio._set_running_loop(world.loop)
        stack.callback(asyncio._set_running_loop, None)
        try:
            yield world
        finally:
            for machine in world.machines:
                for process in machine.living():
                    process.kill()
            world.loop.close()


class _Log(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        if (process := CURRENT.get()) and process.is_alive:
            self._world.note(f"{process} logs: {record.getMessage().replace(str(self._world.folder), '')}")
            if record.exc_info:
                self._world.checks.unexpected(record.getMessage(), record.exc_info[1])


def _stand_ins(world):
    """All that stands between XCE and the real machine."""
    loop, numbers, nothing = world.loop, count(1), lambda *_: None
    noise = random.Random(world.random.random())

    def wall_clock():
        process = CURRENT.get()
        return process.machine.time() if process else kernel.EPOCH + loop.now

    def hash_in_order(self):
        return self.__dict__.setdefault("_number", next(numbers))

    for original, stand_in in (
        (time.monotonic, loop.time),
        (Bus, network.Bus),
        (tasks.in_thread, in_thread),
        (sockets.listen, kernel.Listener),
        (Acceptor, kernel.Acceptor),
        (sockets.peer_pid, nothing),
        (sockets.connect, kernel.connect),
        (hardware.probe_host, lambda: here().machine.hardware),
        (hardware.LoadSampler, lambda: SimpleNamespace(sample=dict)),
        (linux.signal_pipe, lambda *_: kernel.Socket(here()).fd),
        (connection.allow_many_descriptors, nothing),
    ):
        yield from ((module, name, stand_in) for module, name in _names_for(original))
    yield from (
        (time, "time", wall_clock),
        (time, "time_ns", lambda: int(wall_clock() * 1e9)),
        (time, "monotonic", loop.time),
        (time, "clock_gettime", lambda _: here().machine.uptime()),
        *((gc, name, nothing) for name in ("collect", "freeze", "unfreeze")),  # which would take most of the time
        (os, "urandom", noise.randbytes),
        (os, "write", kernel.unless_disk_is_full(os.write)),
        (os, "replace", kernel.unless_disk_is_full(os.replace)),
        (sqlite3, "connect", partial(sqlite3.connect, factory=kernel.Database)),
        (select, "epoll", partial(kernel.Poll, 1)),
        (select, "poll", partial(kernel.Poll, 0.001)),
        (line, "signal", SimpleNamespace(**{**vars(signal), "signal": nothing})),
        (log, "_boot_id", lambda: str(here().machine.booted)),
        (client, "_start_launcher", host.start_launcher),
        (pool.resource, "setrlimit", nothing),
        (pool.Headroom, "take", lambda *_, **__: None),
        (pool.ShepherdPool, "_fork", host.fork_shepherd),
        (shepherd, "_run", partial(host.run_job, interactive.execution)),
        (cleanup, "kill_strays", host.kill_strays),
        (controller_monitor, "_dead_controller", host.dead_controller),
        (controller_monitor, "_is_unlocked", lambda _: not here().machine.living("controller")),
        (replica, "SNAPSHOT_AFTER", world.random.choice([0, replica.SNAPSHOT_AFTER])),
        *((kind, "__hash__", hash_in_order) for kind in (NodeChannel, asyncio.Event, pool.Shepherd)),
    )


@cache
def _names_for(value):
    modules = [module for name, module in sys.modules.items() if name.startswith("xce.")]
    return [(module, name) for module in modules for name, found in vars(module).items() if found is value]
