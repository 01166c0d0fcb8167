"""One leader with many simulated hosts, over three NATS servers on this machine, with the default timing."""

import argparse
import asyncio
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until
from xce.cluster.admin.authority import Authority
from xce.cluster.admin.local_node import ask
from xce.cluster.admin.plan import Member
from xce.cluster.agent.uplink import Uplink
from xce.cluster.node import Node
from xce.cluster.transport.bus import Bus
from xce.cluster.transport.messages import NodeState, Reports
from xce.config.schema import Cpu, Host
from xce.model.job import Outcome, Usage
from xce.model.orders import Ended, Launch
from xce.worker.probes.hardware import LoadSampler

CONTROLLERS = ("c1", "c2")
SERVERS = ("s1", "s2", "s3")
SIMULATED_SLOTS = 64


@contextmanager
def running(folder):
    founders = [Machine(name, name in SERVERS, name in CONTROLLERS) for name in (*CONTROLLERS, *SERVERS)]
    cluster = Cluster(folder / "cluster", founders, jobs=False, timing=None)
    try:
        for host in cluster.hosts.values():
            host.start("agent", "server" if host.name in SERVERS else "controller")
        cluster.await_hosts()
        yield cluster
    except BaseException:
        cluster.close()  # prints the logs
        raise
    with redirect_stdout(StringIO()):
        cluster.close()


def array_seconds(run, jobs):
    began = time.perf_counter()
    job = run("bsub", "-J", f"array[1-{jobs}]", "/bin/true").split("<")[1].split(">")[0]
    run("bwait", "-w", f"done({job})")
    return time.perf_counter() - began


class SimulatedHost:
    """A real connection, certificate and session. Only its launcher is missing: a job ends as soon as it comes."""

    def __init__(self, node, load):
        self.bus = Bus(node)
        self.uplink = Uplink(self.bus, node.name, self, lambda: (load, {}, None))
        cpus = tuple(Cpu(number, number) for number in range(SIMULATED_SLOTS))
        self.machine = Host(node.name, SIMULATED_SLOTS, 2**38, cpus=cpus, measured=frozenset({"mem", "swp", "tmp"}))

    def on_channel(self, link):
        if link:
            link.put(NodeState("/conf", self.machine, "lineage"))

    def on_message(self, message):
        if isinstance(message, Launch):
            self.uplink.link.put(Reports([Ended(message.attempt, Outcome(time.time(), 0), Usage())]))

    def on_lease(self, until):
        pass

    def on_revoked(self):
        pass


async def simulate(folder):
    load, tasks = LoadSampler().sample(), []
    for path in folder.iterdir():
        host = SimulatedHost(Node.read(path), load)
        tasks += [asyncio.create_task(host.bus.run()), asyncio.create_task(host.uplink.run())]
        await asyncio.sleep(0.02)
    await asyncio.gather(*tasks)


def many_hosts(cluster, count, duration):
    authority, admin, folder = Authority(cluster.authority), cluster["s1"], cluster.folder / "simulated"
    for number in range(count):
        member = Member(token=f"sim{number}", name=f"sim{number:04}", roles=("host",))
        (folder / member.name).mkdir(parents=True)
        for name, content in authority.issue(member).items():
            (folder / member.name / name).write_bytes(content)
        ask(admin.node, "add_host", token=member.token, host=member.name, roles=member.roles)

    def available():
        return sum(each["status"] == "ok" for name, each in admin.roster(30).items() if name.startswith("sim"))

    def await_all():
        until(lambda: available() == count or time.sleep(1), 300)

    with subprocess.Popen([sys.executable, __file__, "--simulate", folder], stderr=subprocess.DEVNULL) as hosts:
        try:
            await_all()
            leader = cluster[admin.leader()]
            process, logged = psutil.Process(leader.processes["controller"].pid), leader.log.stat().st_size
            before = sum(process.cpu_times()[:2])
            time.sleep(duration)
            share = (sum(process.cpu_times()[:2]) - before) / duration
            lapses = leader.log.read_bytes()[logged:].count(b"fallen silent")
            print(
                f"{available():,} simulated hosts, idle for {duration:g} s: the leader takes {share:.1%} of a core",
                end="",
            )
            print(f" and {process.memory_info().rss / 1e6:.0f} MB; {lapses} fell silent")
            jobs, before = 20 * count, sum(process.cpu_times()[:2])
            rate = jobs / array_seconds(admin.run, jobs)
            cost = (sum(process.cpu_times()[:2]) - before) / jobs
            print(f"array of {jobs:,} jobs on them: {rate:,.0f}/s, each for {cost * 1e6:.0f} µs of the leader's time")
            began = time.perf_counter()
            leader.stop("controller", how=signal.SIGKILL)
            await_all()
            print(f"from kill -9 of the leader until all of them are available: {time.perf_counter() - began:.1f} s")
        finally:
            hosts.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=1000, help="simulated ones")
    parser.add_argument("--idle", type=float, default=30, help="seconds to watch the idle leader")
    parser.add_argument("--folder", default="/var/tmp", help="where the journals go: on a disk, not in memory")
    parser.add_argument("--simulate", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536),) * 2)
    if arguments.simulate:
        asyncio.run(simulate(arguments.simulate))
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, running(Path(folder)) as cluster:
        print(f"{len(os.sched_getaffinity(0))} cores for all of it, load {os.getloadavg()[0]:.1f}")
        many_hosts(cluster, arguments.hosts, arguments.idle)


if __name__ == "__main__":
    main()
