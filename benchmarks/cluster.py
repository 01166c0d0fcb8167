"""Three NATS servers and two controllers on this machine, with the default timing: throughput."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.slow.cluster import harness
from tests.slow.cluster.harness import Cluster, Machine

WORKERS = {"w1": 6, "w2": 5, "w3": 5}  # as many slots as the single machine has
CONTROLLERS = ("c1", "c2")
SERVERS = ("s1", "s2", "s3")


@contextmanager
def running(folder):
    founders = [Machine(name, name in SERVERS, name in CONTROLLERS) for name in (*CONTROLLERS, *SERVERS)]
    config = "".join(f"[hosts.{name}]\nslots = {slots}\n" for name, slots in WORKERS.items())
    cluster = Cluster(folder / "cluster", founders, jobs=False, config=config, timing=None)
    try:
        for host in cluster.hosts.values():
            host.start("agent", "server" if host.name in SERVERS else "controller")
        cluster.await_hosts()
        for name in WORKERS:
            cluster.add(name).start("agent")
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


def throughput(cluster, folder, jobs, rounds):
    """The two take turns, so that other load on the machine hits both alike."""

    def alone(*words):
        return harness.run(*words, env={"XCE_HOME": str(folder / "private")}, cwd=folder)

    alone("xce", "up", "--slots", sum(WORKERS.values()))
    try:
        pairs = [(array_seconds(cluster["w1"].run, jobs), array_seconds(alone, jobs)) for _ in range(rounds)]
    finally:
        alone("xce", "down", "--kill")
    ours, theirs = (jobs / statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"array of {jobs:,} jobs on three workers: {ours:,.0f}/s; on one machine: {theirs:,.0f}/s", end="")
    print(f"; ratio {ours / theirs:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="elements of the array")
    parser.add_argument("--rounds", type=int, default=5, help="arrays on each side")
    parser.add_argument("--folder", default="/var/tmp", help="where the journals go: on a disk, not in memory")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder, running(Path(folder)) as cluster:
        print(f"{len(os.sched_getaffinity(0))} cores for all of it, load {os.getloadavg()[0]:.1f}")
        throughput(cluster, Path(folder), arguments.jobs, arguments.rounds)


if __name__ == "__main__":
    main()
