"""Seconds from the kill of the leader to the next start, with the default timing and 200 jobs running.

Three machines are each a controller and a NATS server, and two more run the jobs. Each has a network namespace, so that
a dead machine falls silent as a real one does. Needs root.
"""

import argparse
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.slow.cluster.harness import Cluster, Machine
from tests.slow.cluster.network import Network
from tests.waiting import until

HEADS, WORKERS = ("c1", "c2", "c3"), ("w1", "w2")
ROLES = ("agent", "controller", "server")
TIMEOUT = 120


def running_jobs(cluster):
    return len(cluster["w1"].run("bjobs", "-r", "-noheader", "-o", "jobid").split())


def failover_seconds(cluster, network, whole_machine, settle):
    """The job is submitted after the kill, and reads the clock itself."""
    time.sleep(settle + random.random())  # at any moment between two renewals
    user = cluster["w1"]
    leader = cluster[until(user.leader, TIMEOUT)]
    roles, started = ROLES if whole_machine else ("controller",), cluster.folder / "started"
    began = time.time()
    if whole_machine:
        network.cut_off(leader.name)
    leader.stop(*roles, how=signal.SIGKILL)
    user.run("bsub", "-K", "-m", "w2", "-o", "/dev/null", f"date +%s.%N > {started}")
    seconds = float(started.read_text()) - began
    network.heal()
    leader.start(*roles)
    cluster.await_hosts()
    return seconds


def measure(cluster, network, arguments):
    for name in HEADS:
        cluster[name].start(*ROLES)
    cluster.await_hosts()
    for name in WORKERS:
        cluster.add(name, prefix=network.prefix(name)).start("agent")
    cluster.await_hosts()
    cluster["w1"].run("bsub", "-J", f"running[1-{arguments.jobs}]", "-o", "/dev/null", "sleep 86400")
    until(lambda: running_jobs(cluster) == arguments.jobs or time.sleep(1), TIMEOUT)
    for what, whole_machine in (("process", False), ("machine", True)):
        settle = arguments.settle if whole_machine else 3
        times = [failover_seconds(cluster, network, whole_machine, settle) for _ in range(arguments.rounds)]
        each = ", ".join(f"{seconds:.1f}" for seconds in times)
        print(f"the leader's {what} dies: median {statistics.median(times):.1f} s ({each})", end="")
        print(f"; {running_jobs(cluster)} jobs still run; load {os.getloadavg()[0]:.1f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="kills of each kind")
    parser.add_argument("--jobs", type=int, default=200, help="that run throughout")
    parser.add_argument("--settle", type=float, default=15, help="seconds for a restarted NATS server to catch up")
    parser.add_argument("--folder", default="/var/tmp", help="where the journals go: on a disk, not in memory")
    parser.add_argument("--logs", action="store_true", help="print the nodes' logs at the end")
    arguments = parser.parse_args()
    config = f'[hosts."w[1-2]"]\nslots = {arguments.jobs + 1}\n'
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, Network() as network:
        for name in (*HEADS, *WORKERS):
            network.add(name)
        founders = [Machine(name, True, True, network.addresses[name], network.prefix(name)) for name in HEADS]
        cluster = Cluster(Path(folder), founders, jobs=False, config=config, timing=None)
        try:
            measure(cluster, network, arguments)
        finally:
            with redirect_stdout(sys.stdout if arguments.logs else StringIO()):
                cluster.close()


if __name__ == "__main__":
    main()
