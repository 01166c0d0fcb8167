"""`python -m tests.slow.faults.simulation FIRST LAST` plays those seeds. One seed alone is played with its story."""

import os
import sys
import time
import warnings

from tests.slow.faults.simulation.checks import Broken
from tests.slow.faults.simulation.scenario import play


def main(first, last=None):
    seeds, failed, began = range(first, (last or first) + 1), 0, time.process_time()
    for seed in seeds:
        try:
            play(seed, None if last else print)
        except Broken as broken:
            failed += 1
            print(f"Seed {seed}: {broken}", flush=True)
    print(f"{len(seeds):,} seeds, {failed:,} failed, {time.process_time() - began:.0f} s of CPU")
    return bool(failed)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # or sets of strings would have another order in each run
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # of a process that was killed
    sys.exit(main(*map(int, sys.argv[1:])))
