"""The hosts of many_hosts.py, in a process of their own: a real agent's uplink and job reporter, and no launcher.

Each has its own subjects, session, heartbeats and reliable channel. A hundred share a TLS connection, and all share one
certificate. Of a shepherd's reports, one every 2 s, only about those that the reporter would send on are made up.
"""

import asyncio
import gc
import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from xce.cluster.agent.job_reports import USAGE_INTERVAL, JobReporter
from xce.cluster.agent.uplink import Uplink
from xce.cluster.node import Node
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.messages import NodeState, Reports
from xce.config.schema import Cpu, Host
from xce.model.job import MemorySeries, Outcome, Usage
from xce.model.orders import AttemptId, Ended, Launch, Running, Terminate
from xce.protocol.launcher import Acknowledge

SLOTS, GB = 64, 2**30
HOSTS_PER_CONNECTION = 100
STEP = 5  # seconds. In each, one job of every host changes its memory by more than a tenth
MEAN_RUN_TIME = 3600  # once jobs end
_CPUS = tuple(Cpu(number, number, number // 32, number // 32) for number in range(SLOTS))
_SERIES = MemorySeries(32, 3600.0, 2 * GB, bytes(range(100, 220)))

counts = Counter()


def name_of(number):
    return f"sim{number:05}"


def machine(number):
    measured = frozenset({"mem", "swp", "tmp"})
    return Host(name_of(number), SLOTS, 512 * GB, 8 * GB, 900 * GB, cpus=_CPUS, measured=measured)


def job_ids(number):
    """The jobs that a host runs at first."""
    return range(number * SLOTS + 1, (number + 1) * SLOTS + 1)


class Connection:
    """A `Bus` for many hosts, each of which has a `HostBus`."""

    def __init__(self, node):
        self.bus, self.broadcast_listeners = Bus(node), []
        self.bus.listen(node.subjects.everyone, self._broadcast)

    def _broadcast(self, subject, payload):
        for listener in self.broadcast_listeners:
            listener(subject, payload)


class HostBus:
    def __init__(self, connection, name):
        self._connection, self._bus, shared = connection, connection.bus, connection.bus.node
        self.node = Node(shared.folder, replace(shared.settings, name=name, token=name))
        self.send = self._bus.send

    @property
    def problem(self):
        return self._bus.problem

    def listen(self, subject, listener):
        if subject == self.node.subjects.everyone:
            self._connection.broadcast_listeners.append(listener)
        else:
            self._bus.listen(subject, listener)

    def expect_answer(self, timeout):
        """One host may not take the others to another server."""

    def note_answer(self):
        pass


class CountingReporter(JobReporter):
    def _send(self, reports):
        counts["reports"] += len(reports)
        super()._send(reports)


class SimulatedHost:
    def __init__(self, connection, number):
        bus = HostBus(connection, name_of(number))
        self.uplink = Uplink(bus, bus.node.name, self, self._sample)
        self.reporter = CountingReporter(bus.node.timing.heartbeat)
        self._machine, self._steps = machine(number), 0
        self._memory = {AttemptId(job, 0, 1): random.randrange(GB, 2 * GB) for job in job_ids(number)}
        self._results = {}
        self._report(self._memory)

    def step(self, jobs_end):
        """Give each job new usage once in `USAGE_INTERVAL`, make one jump, and perhaps end one."""
        attempts, parts = [*self._memory], USAGE_INTERVAL // STEP
        self._steps += 1
        if attempts:
            chosen = random.choice(attempts)
            self._memory[chosen] = int(self._memory[chosen] * (0.7 if self._memory[chosen] > 2 * GB else 1.3))
            self._report([*attempts[self._steps % parts :: parts], chosen] if self._steps else attempts)
            if jobs_end and random.random() < len(attempts) * STEP / MEAN_RUN_TIME:
                self._end(chosen, 0)

    def _report(self, attempts):
        cpu_time, drift = time.monotonic(), random.randrange(GB // 100)
        usages = ((attempt, self._memory[attempt] + drift) for attempt in attempts)
        self.reporter.take(
            [
                Running(attempt, Usage(cpu_time, mem, 3 * GB, 3, 1000 + attempt.job, mem - GB // 9, 0, 0, 7, _SERIES))
                for attempt, mem in usages
            ]
        )

    def _end(self, attempt, exit_code):
        usage = Usage(3600.0, peak_mem=self._memory.pop(attempt), mem_series=_SERIES)
        self._results[attempt] = result = Ended(attempt, Outcome(time.time(), exit_code), usage)
        self.reporter.take([result])

    def _sample(self):
        counts["heartbeats"] += 1
        noise = random.random()
        load = {"r15s": 63 + noise, "r1m": 63.5 + noise, "r15m": 63.8, "ut": 0.9 + noise / 10, "other_ut": noise / 100}
        load |= {"pg": 0, "io": 900 * noise, "ls": 0, "it": 9000, "on_battery": 0, "swp": 8 * GB}
        return load | {"mem": (500 - noise) * GB - sum(self._memory.values()), "tmp": (800 + noise) * GB}, {}, None

    def on_channel(self, link):
        if link:
            link.put(NodeState("/conf", self._machine, "lineage", [*self._memory, *self._results], amended=[]))
            for result in self._results.values():
                link.put(Reports([result]))
            self.reporter.on_connected(link, self._memory)
            self._steps = -1  # the next one gives every job new usage, as its shepherd would

    def on_message(self, message):
        match message:
            case Launch(attempt) if attempt not in self._memory and attempt not in self._results:
                counts["started" if attempt.attempt == 1 else "requeued"] += 1
                self._memory[attempt] = random.randrange(GB, 2 * GB)
                self._report([attempt])
            case Terminate(attempt) if attempt in self._memory:
                counts["killed"] += 1
                self._end(attempt, 137)
            case Acknowledge(attempts):
                for attempt in attempts:
                    self._results.pop(attempt, None)

    def on_lease(self, until, usage_factor):
        self.reporter.usage_factor = usage_factor

    def on_revoked(self):
        pass


async def simulate(node, numbers):
    """Answer each line of input with the counts so far. After the line `end jobs`, jobs end and others start."""
    connections = [Connection(node) for _ in numbers[::HOSTS_PER_CONNECTION]]
    hosts = [SimulatedHost(connections[place // HOSTS_PER_CONNECTION], number) for place, number in enumerate(numbers)]
    orders = set()

    def answer():
        orders.add(sys.stdin.readline().strip() or sys.exit())
        print(json.dumps(counts), flush=True)

    asyncio.get_running_loop().add_reader(sys.stdin, answer)
    async with asyncio.TaskGroup() as tasks:
        for connection in connections:
            tasks.create_task(connection.bus.run())
        for host in hosts:
            tasks.create_task(host.uplink.run())
            tasks.create_task(host.reporter.run())
        gc.freeze()
        gc.set_threshold(100_000)  # each real host has a collector of its own
        due, groups = time.monotonic(), 50
        while True:
            for group in range(groups):
                for host in hosts[group::groups]:
                    host.step("end jobs" in orders)
                due += STEP / groups
                await asyncio.sleep(due - time.monotonic())


if __name__ == "__main__":
    folder, *bounds = sys.argv[1:]
    asyncio.run(simulate(Node.read(Path(folder)), range(*map(int, bounds))))
