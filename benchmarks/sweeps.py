"""Sweeps: small items beside xargs and GNU parallel, the start of a huge one, and simulated finishes."""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import SLOTS, XCE, add_folder_option, machine, private_cluster, run, seconds

from xce.config import read_config
from xce.model.items import parse_ranges
from xce.model.job import FINISHED
from xce.protocol.sweeps import SweepSubmission
from xce.sim.virtual import VirtualCluster


def cpu_seconds(daemon, launcher):
    """Of the cluster's processes, their ended children, and the commands that have been run."""
    total = sum(os.times()[2:4])
    for process in (daemon, launcher, *launcher.children()):
        with suppress(psutil.NoSuchProcess):  # an idle shepherd has just left
            total += sum(process.cpu_times()[:4])
    return total


def measure(words, lines, cluster):
    used = cpu_seconds(*cluster)
    return seconds(*words, input=lines), cpu_seconds(*cluster) - used


def throughput(items, rounds):
    """On a loaded machine only the CPU time is fair: Linux shares CPU by session, and each item has its own."""
    commands = {"xce map": (XCE, "map", "--", "true"), "xargs": ("xargs", f"-P{SLOTS}", "-n1", "true")}
    if shutil.which("parallel") and "GNU" in run("parallel", "--version"):
        commands["GNU parallel"] = ("parallel", f"-j{SLOTS}", "true")
    else:
        print("GNU parallel is not installed, so it is left out")
    lines = "".join(f"{number}\n" for number in range(items))
    status = json.loads(run(XCE, "status", "--json"))
    cluster = [psutil.Process(status[name]) for name in ("pid", "launcher_pid")]
    turns = [{name: measure(words, lines, cluster) for name, words in commands.items()} for _ in range(rounds)]
    medians = {name: [statistics.median(turn[name][at] for turn in turns) for at in (0, 1)] for name in commands}
    our_time, our_cpu = medians.pop("xce map")
    print(f"{items:,} items of `true`: {items / our_time:,.0f}/s, {our_cpu:.1f} s of CPU")
    for name, (elapsed, cpu) in medians.items():
        print(
            f"  {name}: {items / elapsed:,.0f}/s, {cpu:.1f} s of CPU; speed ratio {elapsed / our_time:.2f}, "
            f"by CPU time {cpu / our_cpu:.2f}",
            flush=True,
        )


def start_delay(*source):
    """From before the command's process exists to the time that the first item reads."""
    mark, began = Path("started"), time.time()
    script = "[ {#} != 1 ] || date +%s.%N > started; exec sleep 60"
    job = run(XCE, "map", "--detach", *source, "--", "sh", "-c", script).strip()
    while not (mark.exists() and mark.read_text()):
        time.sleep(0.01)
    delay = float(mark.read_text()) - began
    mark.unlink()
    run(XCE.with_name("bkill"), job)
    run(XCE.with_name("bwait"), "-w", f"ended({job})")
    return delay


def starts(rounds):
    with open("list", "w") as file:
        subprocess.run(["seq", "10000000"], stdout=file, check=True)
    subprocess.run(["shuf", "-o", "shuffled", "list"], check=True)
    for name, source in (
        ("a range", ("--items", "1-10000000")),
        ("a 79 MB file", ("-a", "list")),
        ("that file shuffled, which compresses worse", ("-a", "shuffled")),
    ):
        delay = statistics.median(start_delay(*source) for _ in range(rounds))
        print(f"First of 10,000,000 items, from {name}: {delay:.2f} s")


def simulated(hosts, items, seed):
    """Speeds from 1 to 10, items of 1 to 3 s at speed 1, and the fastest host lost halfway.

    The ideal keeps every slot busy to the last moment, and loses no work with the host.
    """
    dice, slots = random.Random(seed), 4
    config = read_config(f'[hosts."h[1-{hosts}]"]\nslots = {slots}'.encode(), "xce.toml")
    speeds = {name: 10 ** (place / (hosts - 1)) for place, name in enumerate(config.hosts)}
    work = [dice.uniform(1, 3) for _ in range(items)]

    def length(job):
        span = job.chunk.items
        return sum(work[span.first - 1 : span.end - 1]) / speeds[job.run.allocation.buckets[0].host]

    cluster = VirtualCluster(config, length, now=0)
    sweep = SweepSubmission((b"work",), b"/", b"", pieces=parse_ranges(f"1-{items}").pieces())
    job = cluster.controller.submit(sweep.spec("user", ""), {})
    lost, whole = f"h{hosts}", slots * sum(speeds.values())
    halfway = sum(work) / whole / 2
    began = time.process_time()
    cluster.advance(halfway)
    cluster.controller.set_unavailable(lost, "lost")
    cluster.lose_jobs_on(lost)
    cluster.session()
    while job.state not in FINISHED:
        cluster.step()
    assert job.progress.done == items
    ideal = halfway + sum(work) / 2 / (whole - slots * speeds[lost])
    print(
        f"Simulated, {hosts:,} hosts, {items:,} items: {cluster.now:,.1f} s, ideal {ideal:,.1f} s, "
        f"ratio {cluster.now / ideal:.3f}; {job.progress.chunks:,} chunks, "
        f"{(time.process_time() - began) / job.progress.chunks * 1e6:,.0f} microseconds of CPU each"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each command; 0 only simulates")
    add_folder_option(parser)
    arguments = parser.parse_args()
    for hosts, items in ((3, 10_000), (20, 100_000), (200, 200_000)):
        simulated(hosts, items, seed=1)
    if not arguments.rounds:
        return
    with private_cluster(arguments.folder):
        os.environ["PARALLEL_HOME"] = os.getcwd()
        print(f"{machine()}, {SLOTS} slots; medians of {arguments.rounds}")
        starts(arguments.rounds)
        throughput(arguments.items, arguments.rounds)


if __name__ == "__main__":
    main()
