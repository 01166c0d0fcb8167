"""One machine, 16 slots, a durable journal: each figure beside a baseline that is measured in the same run."""

import argparse
import statistics
import sys
import time
from pathlib import Path

import psutil
from harness import BIN, SLOTS, add_folder_option, bsub, bwait, machine, private_cluster, run, seconds, status

EMPTY_PYTHON = (sys.executable, "-c", "pass")


def array_seconds(jobs):
    began = time.perf_counter()
    bwait(bsub("-J", f"array[1-{jobs}]", "/bin/true"))
    return time.perf_counter() - began


def throughput(jobs, rounds):
    xargs = ("xargs", f"-P{SLOTS}", "-n1", "sh", "-c", "/bin/true")
    pairs = [(array_seconds(jobs), seconds(*xargs, input="x\n" * jobs)) for _ in range(rounds)]
    ours, theirs = (jobs / statistics.median(times) for times in zip(*pairs, strict=True))
    return f"array of {jobs:,} jobs", f"{ours:,.0f} jobs/s", f"xargs {theirs:,.0f}/s", ours / theirs


def start_delay():
    """From before bsub's process exists to the time that the job's command reads."""
    began = time.time()
    bwait(bsub("date +%s.%N > started"))
    return float(Path("started").read_text()) - began


def bsub_seconds():
    began = time.perf_counter()
    job = bsub("/bin/true")
    elapsed = time.perf_counter() - began
    bwait(job)
    return elapsed


def beside_python(name, measure, rounds):
    """The two take turns, so that other load on the machine hits both alike."""
    pairs = [(measure(), seconds(*EMPTY_PYTHON)) for _ in range(rounds)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    return name, f"{ours * 1000:.1f} ms", f"python -c pass {theirs * 1000:.1f} ms", ours / theirs


def idle(duration):
    facts = status()
    processes = {"daemon": psutil.Process(facts["pid"]), "launcher": psutil.Process(facts["launcher_pid"])}
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    time.sleep(duration)
    for name, process in processes.items():
        share = (sum(process.cpu_times()[:2]) - before[name]) / duration
        print(f"idle {name}: {process.memory_info().rss / 1e6:.0f} MB resident, {share:.2%} of a core")


def report(name, ours, baseline, ratio):
    print(f"{name:<22}{ours:>14}   {baseline:<26}{ratio:>6.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2000, help="elements of the array")
    parser.add_argument("--rounds", type=int, default=100, help="runs of each command")
    parser.add_argument("--idle", type=float, default=20, help="seconds to watch the idle daemon")
    add_folder_option(parser)
    arguments = parser.parse_args()
    with private_cluster(arguments.folder):
        print(f"{machine()}, {SLOTS} slots, tracking by {status()['tracking']}; medians\n")
        print(f"{'':<22}{'XCE':>14}   {'baseline':<26}{'ratio':>6}")
        report(*throughput(arguments.jobs, rounds=3))
        report(*beside_python("bsub", bsub_seconds, arguments.rounds))
        held = bsub("-H", "true")
        report(*beside_python("bjobs", lambda: seconds(BIN / "bjobs"), arguments.rounds))
        run(BIN / "bkill", str(held))
        report(*beside_python("bsub to job's start", start_delay, arguments.rounds))
        print()
        idle(arguments.idle)


if __name__ == "__main__":
    main()
