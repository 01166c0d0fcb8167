"""Runs the seeds FIRST to LAST on all cores, or from FIRST on for a given time. A single seed prints its log."""

import argparse
import math
import os
import sys
import time
import warnings
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from itertools import count, takewhile
from multiprocessing import get_context

from tests.slow.faults.simulation.checks import Broken
from tests.slow.faults.simulation.scenario import play


def failure(seed, log=None):
    try:
        play(seed, log)
    except Broken as broken:
        return f"Seed {seed}: {broken}"
    except Exception as error:  # one seed must not end a long run
        if log:
            raise
        return f"Seed {seed}: the simulation raised {error!r}"
    return None


def on_all_cores(seeds):
    """Yields each seed's failure or None, in order. It takes a seed only shortly before playing it."""
    cores, waiting = len(os.sched_getaffinity(0)), deque()
    with ProcessPoolExecutor(cores, get_context("fork")) as pool:
        for seed in seeds:
            waiting.append(pool.submit(failure, seed))
            if len(waiting) >= 8 * cores:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def main():
    parser = argparse.ArgumentParser("python -m tests.slow.faults.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?", default=math.inf)
    parser.add_argument("--seconds", type=float, default=math.inf, help="begin no seed after this long")
    arguments = parser.parse_args()
    first, last, seconds, began = arguments.first, arguments.last, arguments.seconds, time.monotonic()
    seeds = takewhile(lambda seed: seed <= last and time.monotonic() - began < seconds, count(first))
    played = failed = 0
    for message in [failure(first, print)] if last == seconds == math.inf else on_all_cores(seeds):
        played += 1
        if message:
            failed += 1
            print(message, flush=True)
    print(f"Seeds {first} to {first + played - 1}: {played - failed:,} passed, {failed:,} failed", end="")
    print(f", {time.monotonic() - began:.0f} s")
    return bool(failed) or not played


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # or sets of strings would have another order in each run
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # of a process that was killed
    sys.exit(main())
