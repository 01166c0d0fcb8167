"""Three NATS servers, two controllers and three workers, each killed, frozen and cut off in turn while jobs pour in."""

import itertools
import json
import signal
import sqlite3
import sys
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from tests.fast.server.helpers import job_id
from tests.slow.cluster.harness import Cluster, Machine, attempt
from tests.slow.cluster.network import Network
from tests.waiting import until

pytestmark = pytest.mark.timeout(1500)

SERVERS, CONTROLLERS, WORKERS = ("s1", "s2", "s3"), ("c1", "c2"), ("w1", "w2", "w3")
SLOTS, LICENCES = 4, 5
TIMEOUT = 120
CONFIG = f"""
[cluster]
kill_grace = "1s"
[resources.licence]
shared = {LICENCES}
[hosts."w[1-3]"]
slots = {SLOTS}
[queues.normal]
max_requeues = 1000
"""
# The lock is held for as long as any process of the run lives, so two runs at once cannot go unseen.
JOB = """
exec 9>> locks/$LSB_JOBID
flock -n 9 || echo $LSB_JOBID >> overlaps
echo $LSB_JOBID $LSB_HOSTS >> starts
{work}
"""
WAIT_FOR_THE_END = "until [ -e the-end ]; do sleep 0.5; done"
# It prints the leader of the journal's stream, if every server's copy of every stream is up to date.
ASK_FOR_THE_STREAM_LEADER = """
import asyncio, pathlib, sys
from xce.cluster.transport.bus import connect
from xce.cluster.node import Node

async def ask(node):
    client = await connect(node, node.settings.servers[0])
    groups = [(await client.jetstream().stream_info(stream.name)).cluster for stream in node.subjects.streams]
    if all(group.leader and sum(bool(each.current) for each in group.replicas) == 2 for group in groups):
        print(groups[0].leader)

asyncio.run(ask(Node.read(pathlib.Path(sys.argv[1]))))
"""


class Load:
    """A user on each worker who submits without pause, with a bounded number of jobs unfinished."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.acknowledged = {}  # whether it is rerunnable, by job id
        self.receipts = []
        self._stopping = threading.Event()
        self._users = [threading.Thread(target=self._keep_submitting, args=(cluster[name],)) for name in WORKERS]
        (cluster.folder / "locks").mkdir()
        (cluster.folder / "starts").touch()

    def __enter__(self):
        for user in self._users:
            user.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for user in self._users:
            user.join()

    def submit(self, host, work, *options):
        result = host.attempt("bsub", "-o", "/dev/null", *options, input=JOB.format(work=work))
        if result.returncode:
            return None
        job = int(job_id(result.stdout))
        self.receipts.append(job)
        self.acknowledged[job] = "-r" in options
        return job

    def _keep_submitting(self, host):
        for options in itertools.cycle([(), ("-r",), ("-R", "rusage[licence=1]"), ("-r", "-n", "2")]):
            if self._stopping.wait(0.4):
                return
            if len(self.acknowledged) < len({job for job, _ in self.starts()}) + 20:
                self.submit(host, "sleep 0.3", *options)

    def starts(self):
        lines = (self.cluster.folder / "starts").read_text().split("\n")[:-1]
        return [(int(line.split()[0]), line.split()[1]) for line in lines]

    def await_progress(self):
        """Until jobs that are submitted from now on have started."""
        latest = max(self.acknowledged.copy(), default=0) + len(WORKERS)
        until(lambda: sum(job > latest for job, _ in self.starts()) >= 3, TIMEOUT)


class Faults:
    def __init__(self, cluster, network):
        self.cluster, self.network = cluster, network

    def _process(self, role, name):
        host = self.cluster[name]
        return psutil.Process(host.nats_pid() if role == "server" else host.processes[role].pid)

    @contextmanager
    def killed(self, role, *names):
        for name in names:
            self._process(role, name).kill()
            self.cluster[name].stop(role, how=signal.SIGKILL)
        yield
        for name in names:
            self.cluster[name].start(role)

    @contextmanager
    def frozen(self, role, name):
        process = self._process(role, name)
        process.suspend()
        yield
        process.resume()

    @contextmanager
    def cut_off(self, *names):
        self.network.cut_off(*names)
        yield
        self.network.heal()

    def each(self, role, choose):
        """The three kinds of fault, each on the machine that `choose` names when its turn comes."""
        yield (name := choose()), self.killed(role, name)
        yield (name := choose()), self.frozen(role, name)
        yield (name := choose()), self.cut_off(name)


@pytest.fixture
def faults(tmp_path):
    with Network() as network:
        for name in (*SERVERS, *CONTROLLERS, *WORKERS):
            network.add(name)
        founders = [
            Machine(name, name in SERVERS, name in CONTROLLERS, network.addresses[name], network.prefix(name))
            for name in (*CONTROLLERS, *SERVERS)
        ]
        with Cluster(tmp_path, founders, jobs=False, config=CONFIG) as cluster:
            for host in cluster.hosts.values():
                host.start("agent", "server" if host.name in SERVERS else "controller")
            cluster.await_hosts()
            for name in WORKERS:
                cluster.add(name, prefix=network.prefix(name)).start("agent")
            cluster.await_hosts()
            yield Faults(cluster, network)


def leader(cluster, asking="s1"):
    return until(cluster[asking].leader, TIMEOUT)


def answer(host, *words):
    """The output of a command that only reads. On a loaded machine, the leader may lose its short lease at any time."""
    return until(lambda: (result := host.attempt(*words)).returncode == 0 and result.stdout, TIMEOUT)


def host_states(host):
    status = json.loads(answer(host, "xce", "status", "--json"))
    return [(each["status"], each["free_slots"]) for each in status["hosts"]]


def jobs(host):
    rows = answer(host, "bjobs", "-a", "-u", "all", "-noheader", "-o", "jobid stat exit_reason").splitlines()
    return {int(job): (state, " ".join(why)) for job, state, *why in map(str.split, rows)}


def launcher(host):
    def is_ours(process):
        return process.info["name"] == "xce-launcher" and str(host.folder) in (process.info["cmdline"] or ())

    return until(lambda: next(filter(is_ours, psutil.process_iter(["name", "cmdline"])), None))


def journal_server(cluster):
    """The server that leads the journal's stream, whose loss hurts most. It waits until the others have caught up."""
    controller = cluster["c1"]
    ask = (*controller.prefix, sys.executable, "-c", ASK_FOR_THE_STREAM_LEADER, controller.folder)
    return until(lambda: attempt(*ask).stdout.strip(), TIMEOUT)


def is_locked(cluster, job):
    inode = (cluster.folder / "locks" / str(job)).stat().st_ino
    return f":{inode} " in Path("/proc/locks").read_text()  # taking the lock to see would look like an overlap


def contents(host):
    with closing(sqlite3.connect(f"file:{host.node.journal}?mode=ro", uri=True)) as database:
        return list(database.iterdump())


def test_no_job_is_lost_or_run_twice_and_nothing_leaks(faults):
    cluster, began = faults.cluster, time.monotonic()
    load = Load(cluster)

    def recovered(what):
        cluster.await_hosts()
        load.await_progress()
        print(f"{time.monotonic() - began:4.0f} s, {len(load.acknowledged)} jobs: recovered from {what}")

    def runs_of(job):
        return [host for each, host in load.starts() if each == job]

    pinned = [load.submit(cluster[name], WAIT_FOR_THE_END, "-m", name) for name in WORKERS]
    roaming = load.submit(cluster["w1"], WAIT_FOR_THE_END, "-r")
    until(lambda: all(map(runs_of, [*pinned, roaming])))

    with load:
        for name, fault in faults.each("controller", lambda: leader(cluster)):
            with fault:
                until(lambda name=name: leader(cluster) != name, TIMEOUT)
                load.await_progress()
            recovered(f"the leader {name}")

        for name, fault in faults.each("controller", lambda: next(iter(set(CONTROLLERS) - {leader(cluster)}))):
            with fault:
                load.await_progress()
            recovered(f"the standby {name}")

        for name, fault in faults.each("server", lambda: journal_server(cluster)):
            with fault:
                load.await_progress()
            recovered(f"the server {name}")

        with faults.killed("server", *SERVERS):
            until(lambda: not cluster["w1"].leader(1))
        recovered("all servers")
        journal_server(cluster)  # a server that is still behind does not count towards the quorum

        # The old leader keeps a server and a worker, to which it could still give orders.
        deposed = leader(cluster)
        with faults.cut_off(deposed, "s3", "w3"):
            until(lambda: leader(cluster) != deposed, TIMEOUT)
            load.await_progress()
        recovered(f"an island with the leader {deposed}")

        def host_of_roaming():
            until(lambda: jobs(cluster["s1"])[roaming][0] == "RUN" and is_locked(cluster, roaming), TIMEOUT)
            return runs_of(roaming)[-1]

        for name, fault in faults.each("agent", host_of_roaming):
            with fault:
                until(lambda name=name: runs_of(roaming)[-1] != name, TIMEOUT)
                expected = ["UNKWN" if worker == name else "RUN" for worker in WORKERS]
                until(lambda states=expected: [jobs(cluster["s1"])[job][0] for job in pinned] == states, TIMEOUT)
                load.await_progress()
            recovered(f"the worker {name}")

        launcher(cluster["w2"]).kill()
        recovered("a launcher")

    (cluster.folder / "the-end").touch()
    until(lambda: {state for state, _ in jobs(cluster["s1"]).values()} <= {"DONE", "EXIT"}, TIMEOUT)

    ended, starts = jobs(cluster["s1"]), Counter(job for job, _ in load.starts())
    assert len(load.receipts) == len(load.acknowledged)
    assert load.acknowledged.keys() <= ended.keys()
    assert not (cluster.folder / "overlaps").exists()
    assert [job for job, rerunnable in load.acknowledged.items() if not rerunnable and starts[job] > 1] == []
    assert [job for job, (state, _) in ended.items() if state == "DONE" and not starts[job]] == []
    failed = {job: why for job, (state, why) in ended.items() if state != "DONE"}
    assert len(failed) < SLOTS, failed  # only those that the launcher was taking on when it was killed
    assert all("TERM_ZOMBIE" in why and not starts[job] for job, why in failed.items()), failed
    assert starts[roaming] >= 4
    logs = "".join(host.log.read_text() for host in cluster.hosts.values())
    assert "Traceback" not in logs
    assert "cannot be read" not in logs

    until(lambda: host_states(cluster["s1"]) == [("ok", SLOTS)] * len(WORKERS), TIMEOUT)
    assert answer(cluster["s1"], "bhosts", "-s").split()[-3:-1] == [str(LICENCES), "0"]
    assert not any(is_locked(cluster, job) for job in starts)
    until(lambda: contents(cluster["c1"]) == contents(cluster["c2"]))
