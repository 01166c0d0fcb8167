"""XCE beside Slurm, HyperQueue and xargs on the same work, as the Markdown table of docs/reference/performance.md.

It runs in namespaces of its own: the network has only loopback, and no process outlives the run.
"""

import argparse
import os
import random
import select
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
from contenders import NotInstalled
from contenders.hq import HyperQueue
from contenders.own import Xce
from contenders.slurm import BackloggedSlurm, Slurm
from contenders.xargs import Xargs
from harness import SLOTS, add_folder_option, machine, timed

COLUMNS = ("XCE", "Slurm", "HyperQueue", "xargs")
# The shell stays, to reap the daemons. Slurm resolves no name while 127.0.0.1 is the only address.
FIRST_PROCESS = """
hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit
trap : INT
"$@"
exit
"""
TIMEOUT = 30  # seconds for a job to start


def run_isolated():
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise SystemExit("This needs the commands unshare and ip: on Debian, install util-linux and iproute2")
    as_root = ["--map-root-user"] if os.geteuid() else []
    unshare = ["unshare", *as_root, "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    os.execvp("unshare", [*unshare, "sh", "-c", FIRST_PROCESS, "sh", sys.executable, *sys.argv, "--is-isolated"])


def tell(text):
    print(text, file=sys.stderr, flush=True)


def start_all(stack, folder, kinds):
    started = {}
    for name, kind in zip(COLUMNS, kinds, strict=False):
        try:
            started[name] = stack.enter_context(kind.running(folder))
        except NotInstalled as reason:
            tell(reason)
    return started


def in_turns(contenders, method, rounds, measure):
    """Each one's results. They take turns, so that other load on the machine hits all alike."""
    tell(f"Measuring {method} ({machine()})")
    able = {name: getattr(each, method) for name, each in contenders.items() if hasattr(each, method)}
    turns = [{name: measure(work) for name, work in able.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in able}


def medians(results):
    return {name: statistics.median(values) for name, values in results.items()}


def start_delay(start, pipe):
    """In milliseconds, until the time that the job's command reads."""
    time.sleep(random.uniform(0.1, 1.1))  # so that a scheduler is idle, and met at any point between its ticks
    with open(pipe, "r+b", buffering=0) as said:
        began = start(f"date +%s.%N > {pipe}")
        if not select.select([said], [], [], TIMEOUT)[0]:
            raise SystemExit(f"A job did not start within {TIMEOUT} s")
        return 1000 * (float(said.read(64)) - began)


def short_jobs(folder, sizes):
    pipe = Path(folder, "started")
    os.mkfifo(pipe)
    with ExitStack() as stack:
        every = start_all(stack, folder, (Xce, Slurm, HyperQueue, Xargs))
        tell(", ".join(each.title for each in every.values()))
        rates = in_turns(every, "array", sizes.rounds, lambda array: sizes.array / array(sizes.array))
        yield row(f"Array of {sizes.array:,} jobs", medians(rates), "{:,.0f} jobs/s")
        delays = in_turns(every, "start", sizes.starts, lambda start: start_delay(start, pipe))
        yield row("Submit to start, by a command", medians(delays), "{:,.1f} ms")
        delays = in_turns(every, "start_from_program", sizes.starts, lambda start: start_delay(start, pipe))
        yield row("Submit to start, from a running program", medians(delays), "{:,.1f} ms")
        times = in_turns(every, "loop", sizes.rounds, lambda loop: loop(sizes.loop))
        yield row(f"{sizes.loop:,} submit commands, until all finish", medians(times), "{:.1f} s")


def list_all(words, jobs):
    assert subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout.count(b"\n") > jobs


def submissions_meanwhile(contender, jobs, rounds):
    """Milliseconds for each of the submit commands that run while the queue is listed."""
    with ThreadPoolExecutor(1) as pool:
        for _ in range(rounds):
            listing = pool.submit(list_all, contender.listing, jobs)
            while not listing.done():
                yield 1000 * timed(contender.start, "true")
                time.sleep(0.01)
            listing.result()


def long_queue(folder, sizes):
    jobs = sizes.pending
    with ExitStack() as stack:
        every = start_all(stack, folder, (Xce, BackloggedSlurm))
        in_turns(every, "fill", 1, lambda fill: fill(jobs))
        os.sync()
        times = in_turns(every, "listing", sizes.listings, lambda words: timed(list_all, words, jobs))
        yield row(f"List {jobs:,} pending jobs", medians(times), "{:.2f} s")
        memory = {name: psutil.Process(each.pid).memory_info().rss / 1e6 for name, each in every.items()}
        yield row("The daemon's memory with them", memory, "{:,.0f} MB")
        slowest = {name: max(submissions_meanwhile(each, jobs, sizes.listings)) for name, each in every.items()}
        yield row("Slowest submit command during those listings", slowest, "{:,.0f} ms")


def row(name, figures, form):
    """A table's row: each scheduler's figure, then XCE's as a ratio to each of the others'."""
    ratios = [f"{figures['XCE'] / figure:#.3g} of {peer}'s" for peer, figure in figures.items() if peer != "XCE"]
    return [name, *(form.format(figures[column]) if column in figures else "" for column in COLUMNS), "; ".join(ratios)]


PARTS = {part.__name__: part for part in (short_jobs, long_queue)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS), help="parts to run")
    parser.add_argument("--array", type=int, default=2000, help="elements")
    parser.add_argument("--loop", type=int, default=500, help="submit commands")
    parser.add_argument("--pending", type=int, default=100_000, help="jobs to list")
    parser.add_argument("--rounds", type=int, default=3, help="of the array and the loop")
    parser.add_argument("--starts", type=int, default=15, help="jobs whose start is timed")
    parser.add_argument("--listings", type=int, default=5, help="runs of bjobs and squeue")
    add_folder_option(parser)
    parser.add_argument("--is-isolated", action="store_true", help=argparse.SUPPRESS)
    sizes = parser.parse_args()
    if not sizes.is_isolated:
        run_isolated()
    print(f"{machine()}, {SLOTS} slots; medians\n")
    print(f"| | {' | '.join(COLUMNS)} | XCE's figure |\n|---|{'--:|' * len(COLUMNS)}---|", flush=True)
    with tempfile.TemporaryDirectory(dir=os.path.abspath(sizes.folder)) as folder:
        for part in sizes.only:
            for cells in PARTS[part](folder, sizes):
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
