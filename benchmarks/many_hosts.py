"""One leader with many simulated hosts that are full of jobs, over three NATS servers, with the default settings.

It measures the leader's share of a core, and what a reload and a takeover do, at a size and at a tenth of it.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from io import StringIO
from itertools import islice
from pathlib import Path

import psutil
import simulated_hosts
from harness import add_folder_option, machine, timed
from msgspec import msgpack
from msgspec.structs import replace
from simulated_hosts import GB, SLOTS, STEP, name_of

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until
from xce.client import wire
from xce.cluster.admin import plan
from xce.cluster.admin.authority import Authority
from xce.cluster.admin.nats.config import ACCOUNT_FILE
from xce.cluster.agent.job_reports import USAGE_INTERVAL
from xce.cluster.leader.heartbeats import NODES_PER_USAGE_FACTOR
from xce.cluster.leader.membership import Member, Members
from xce.cluster.replication.chain import Position
from xce.cluster.replication.replica import POSITION
from xce.core import Controller
from xce.journal import Journal
from xce.model.changes import Changes, ClusterState
from xce.model.job import Allocation, Bucket, Hold, Job, Run, State
from xce.model.spec import JobSpec, Program, Request
from xce.sim.history import MemoryHistory

CONTROLLERS, SERVERS = ("c1", "c2"), ("s1", "s2", "s3")
SIMULATOR = plan.Member("simulator", "simulator", ())  # whose certificate all simulated hosts use
CONFIG = "[queues.normal]\n"
USERS, PROCESSES, TIMEOUT = 200, 2, 600
SILENCE = 16  # seconds, after which a host that has missed its heartbeats counts as lost


def jobs(controller, hosts):
    """A job in each slot, and a tenth as many that wait. Half reserve memory, and each ends at a time of its own."""
    kinds = [
        (controller.admitted(JobSpec(request, Program(b"true"))), (Hold("mem", 2 * GB),) if requirements else ())
        for user in range(USERS)
        for requirements in ((), ("rusage[mem=2048]",))
        for request in [Request(f"user{user}", requirements=requirements, run_limit=(12 + user % 12) * 3600)]
    ]
    now, draw = time.time(), random.Random(1)
    for id in range(1, hosts * SLOTS * 11 // 10 + 1):
        spec, holds = draw.choice(kinds)
        spec = replace(spec, name=f"case{id}", program=replace(spec.program, command=b"simulate --seed %d" % id))
        job = Job(id, spec, now - 7200)
        if (host := (id - 1) // SLOTS) < hosts:
            job.state, job.attempt = State.RUN, 1
            job.run = Run(now - draw.uniform(0, 7200), Allocation((Bucket(name_of(host), 1, 1, holds),)))
        yield job


def write_seed(cluster, hosts):
    """Have the cluster start from a journal with its hosts and jobs, as after a restore."""
    seed = next(host.node.seed for host in cluster.hosts.values() if host.node.seed.exists())
    (seed / "roster.json").unlink()
    with closing(Journal(seed / "journal.db", synced=False)) as journal:
        members = Members(journal, "test")
        members.set_text(CONFIG.encode())
        for member in (*Authority(cluster.authority).plan.founders, SIMULATOR):
            members.add(member.token, member.name, member.roles)
        for number in range(hosts):
            members.update(Member(name_of(number), name_of(number), ("host",), machine=simulated_hosts.machine(number)))
        journal.stage(Changes(), {**members.drain(), POSITION: msgpack.encode(Position(1, 0, b""))})
        remaining = jobs(Controller(members.config("root"), MemoryHistory(), time.time()), hosts)
        while batch := list(islice(remaining, 10_000)):
            journal.stage(Changes(jobs=batch, cluster_state=ClusterState(next_id=batch[-1].id + 1)), {})
        journal.commit_staged()


def admit_simulator(cluster):
    """Let its certificate use every host's subjects on this cluster's servers, and return the folder that has it."""
    for name in SERVERS:
        path = cluster[name].folder / ACCOUNT_FILE
        until(lambda path=path: (path.exists() and SIMULATOR.token in path.read_text()) or time.sleep(0.5), TIMEOUT)
        subjects, text = cluster[name].node.subjects, path.read_text()
        for subject in (subjects.up, subjects.down):
            text = text.replace(subject(SIMULATOR.token), subject("*"))
        path.write_text(text)
        os.kill(cluster[name].nats_pid(), signal.SIGHUP)
    (folder := cluster.folder / SIMULATOR.name).mkdir()
    for name, content in Authority(cluster.authority).issue(SIMULATOR).items():
        (folder / name).write_bytes(content)
    return folder


class Site:
    """The running cluster, with the processes that simulate its hosts."""

    def __init__(self, cluster, hosts, simulators):
        self.cluster, self.hosts, self._simulators = cluster, hosts, simulators
        self.login = cluster[SERVERS[0]]

    def counts(self, order="count"):
        total = Counter()
        for simulator in self._simulators:
            print(order, file=simulator.stdin, flush=True)
            total.update(json.loads(simulator.stdout.readline()))
        return total

    def logged(self, text):
        return sum(self.cluster[name].log.read_text().count(text) for name in CONTROLLERS)

    def await_hosts(self):
        def available():
            members = self.login.roster(60).values()
            return sum(member["status"] == "ok" and "host" in member["roles"] for member in members)

        until(lambda: available() == self.hosts or time.sleep(self.hosts / 5000), TIMEOUT)

    def bsub(self):
        until(lambda: self.login.attempt("bsub", "-H", "true").returncode == 0, TIMEOUT)


@contextmanager
def running(parent, hosts):
    founders = [Machine(name, name in SERVERS, name in CONTROLLERS) for name in (*CONTROLLERS, *SERVERS)]
    with tempfile.TemporaryDirectory(dir=parent) as folder, ExitStack() as stack:
        cluster = stack.enter_context(Cluster(Path(folder), founders, jobs=False, config=CONFIG, timing=None))
        write_seed(cluster, hosts)
        for host in cluster.hosts.values():
            host.start("agent", "server" if host.name in SERVERS else "controller")
        words = [sys.executable, simulated_hosts.__file__, admit_simulator(cluster)]
        simulators, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        for first in range(PROCESSES):
            simulators.append(subprocess.Popen([*words, *map(str, (first, hosts, PROCESSES))], **pipes))
            stack.enter_context(simulators[-1])
            stack.callback(simulators[-1].kill)
        site = Site(cluster, hosts, simulators)
        site.await_hosts()
        yield site
        with redirect_stdout(StringIO()):  # after a failure, the logs are printed
            stack.close()


@contextmanager
def watching_pauses(controller):
    """Yield a list of the times that a controller's event loop takes to answer on its own status socket."""
    pauses, done = [], threading.Event()

    def ask():
        with closing(wire.Channel(f"{controller.node.socket}{wire.CONTROLLER_SUFFIX}")) as channel:
            channel.receive()

    def watch():
        while not done.wait(0.05):
            pauses.append(timed(ask))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield pauses
    finally:
        done.set()
        thread.join()


def watch_leader(site, process, seconds):
    """Return the leader's share of a core, the hosts' counts for each second, and the times of one bsub a second."""
    before, used, began, latencies = site.counts(), sum(process.cpu_times()[:2]), time.monotonic(), []
    while time.monotonic() < began + seconds:
        latencies.append(timed(site.bsub))
        time.sleep(1)
    elapsed, used = time.monotonic() - began, sum(process.cpu_times()[:2]) - used
    rates = Counter({name: count / elapsed for name, count in (site.counts() - before).items()})
    return used / elapsed, rates, latencies


def measure(site, seconds):
    """Yield each row's title, figure and format."""
    leader = site.cluster[site.login.leader(60)]
    standby = next(site.cluster[name] for name in CONTROLLERS if name != leader.name)
    process = psutil.Process(leader.processes["controller"].pid)
    # Hosts report in bursts, so a shorter time than their interval would leave out some of the work.
    seconds = seconds or USAGE_INTERVAL * (1 + site.hosts // NODES_PER_USAGE_FACTOR)
    time.sleep(STEP)
    share, rates, latencies = watch_leader(site, process, seconds)
    yield "Heartbeats a second", rates["heartbeats"], ",.0f"
    yield "Usage reports a second", rates["reports"], ",.0f"
    yield "The leader's share of a core", share, ".1%"
    yield "Its memory, MB", process.memory_info().rss / 1e6, ",.0f"
    yield "A bsub meanwhile: median, ms", statistics.median(latencies) * 1000, ",.0f"
    yield "  slowest, ms", max(latencies) * 1000, ",.0f"
    assert "bytes" in site.login.run("bjobs", "-noheader", "-o", "mem", site.hosts * SLOTS)

    site.counts("end jobs")
    share, rates, _ = watch_leader(site, process, seconds)
    yield "From now on, jobs that end and start a second", rates["started"], ",.0f"
    yield "  the leader's share of a core", share, ".1%"

    with leader.node.config_file.open("a") as file:
        file.write("[queues.night]\n")
    with watching_pauses(leader) as pauses:
        yield "A reload, s", timed(leader.run, "xce", "config", "reload"), ".1f"
        time.sleep(SILENCE)
    yield "  the leader's longest pause, s", max(pauses), ".1f"

    with watching_pauses(standby) as pauses:
        began = time.monotonic()
        leader.stop("controller", how=signal.SIGKILL)
        site.bsub()
        yield "A takeover, from kill -9 until bsub answers, s", time.monotonic() - began, ".1f"
        site.await_hosts()
        yield "  until all hosts are available, s", time.monotonic() - began, ".1f"
        time.sleep(SILENCE)
    yield "  the new leader's longest pause, s", max(pauses), ".1f"

    counts = site.counts()
    yield "Other failovers", site.logged("Leading from") - 2 + site.logged("Lost the leadership"), "d"
    yield "Hosts lost", site.logged("fallen silent"), "d"
    yield "Jobs killed, requeued or given up", counts["killed"] + counts["requeued"] + site.logged("Gave up job"), "d"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000, help=f"of {SLOTS} slots")
    parser.add_argument("--seconds", type=float, help="to watch the leader; by default, until each job has reported")
    parser.add_argument("--only", action="store_true", help="leave out the tenth")
    add_folder_option(parser)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    smaller = {}
    for hosts in [arguments.hosts] if arguments.only else [arguments.hosts // 10, arguments.hosts]:
        with running(arguments.folder, hosts) as site:
            print(f"{hosts:,} hosts with {hosts * SLOTS:,} running jobs; all on {machine()}")
            for title, figure, form in measure(site, arguments.seconds):
                ratio = f"{figure / smaller[title]:8.1f} times the tenth's" if smaller.get(title) else ""
                print(f"  {title:<48}{figure:>8{form}}{ratio}")
                smaller[title] = figure


if __name__ == "__main__":
    main()
