"""`python -m tests.slow.faults.simulation FIRST LAST` runs those seeds on all cores. A single seed prints its log."""

import os
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from tests.slow.faults.simulation.checks import Broken
from tests.slow.faults.simulation.scenario import play


def failure(seed, log=None):
    try:
        play(seed, log)
    except Broken as broken:
        return f"Seed {seed}: {broken}"
    return None


def main(first, last=None):
    seeds, failed, began = range(first, (last or first) + 1), 0, time.monotonic()
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("fork")) as pool:
        for message in filter(None, pool.map(failure, seeds) if last else [failure(first, print)]):
            failed += 1
            print(message, flush=True)
    print(f"{len(seeds):,} seeds, {failed:,} failed, {time.monotonic() - began:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # or sets of strings would have another order in each run
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # of a process that was killed
    sys.exit(main(*map(int, sys.argv[1:])))
