"""Three NATS servers and two controllers on this machine, with the default timing: throughput."""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.slow.cluster import harness
from tests.slow.cluster.harness import Cluster, Machine

WORKERS = {"w1": 6, "w2": 5, "w3": 5}  # as many slots as the single machine has
CONTROLLERS = ("c1", "c2")
SERVERS = ("s1", "s2", "s3")
KINDS = {  # of process, and a word of its command
    "launchers and jobs": re.compile("xce.worker.launcher"),
    "controllers": re.compile("^controller$"),
    "agents": re.compile("^agent$"),
    "NATS": re.compile("^server$|nats-server$"),
}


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


def cpu_seconds(folder):
    """Of the processes that work in `folder`, and their ended children, by kind."""
    seconds = Counter()
    for process in harness.processes_of(folder):
        words = process.info["cmdline"]
        kind = next((kind for kind, sign in KINDS.items() if any(map(sign.search, words))), "daemon")
        with suppress(psutil.Error):
            seconds[kind] += sum(process.cpu_times()[:4])
    return seconds


def throughput(cluster, folder, jobs, rounds):
    """The two take turns, so that other load on the machine hits both alike."""

    def alone(*words):
        return harness.run(*words, env={"XCE_HOME": str(folder / "private")}, cwd=folder)

    sides = {"three workers": (cluster["w1"].run, cluster.folder), "one machine": (alone, folder / "private")}
    times, cpu = {side: [] for side in sides}, {side: Counter() for side in sides}
    alone("xce", "up", "--slots", sum(WORKERS.values()))
    try:
        for _ in range(rounds):
            for side, (run, home) in sides.items():
                before = cpu_seconds(home)
                times[side].append(array_seconds(run, jobs))
                cpu[side] += cpu_seconds(home) - before
    finally:
        alone("xce", "down", "--kill")
    ours, theirs = (jobs / statistics.median(each) for each in times.values())
    print(f"array of {jobs:,} jobs on three workers: {ours:,.0f}/s; on one machine: {theirs:,.0f}/s", end="")
    print(f"; ratio {ours / theirs:.2f}")
    for side, seconds in cpu.items():
        parts = [("all", seconds.total()), *seconds.most_common()]
        print(
            f"µs of CPU for a job on {side}:", ", ".join(f"{kind} {s / jobs / rounds * 1e6:.0f}" for kind, s in parts)
        )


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
