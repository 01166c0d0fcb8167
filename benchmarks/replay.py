"""Replays each SWF log of a folder with `xce sim run` and with a reference simulator, and compares the two.

The reference is run as `python REFERENCE LOG fcfs|easy --starts FILE`. CPU times are of whole processes, start-up
included: the least of some rounds, taken in turn.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import xce

XCE = Path(sys.executable).parent / "xce"


class Run(NamedTuple):
    facts: dict
    cpu: float
    megabytes: float


def measure(*words):
    with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, words))} failed")
    return Run(json.loads(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def replay(log, picker, backfill, *more):
    return measure(XCE, "sim", "run", log, "--json", "--picker", picker, "--backfill", backfill, *more)


def starts_that_differ(log, reference, policy, backfill):
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        replay(log, "fcfs", backfill, "--starts", ours)
        measure(sys.executable, reference, log, policy, "--starts", theirs)
        got, wanted = ours.read_text().splitlines(), theirs.read_text().splitlines()
    return sum(a != b for a, b in zip(got, wanted, strict=False)) + abs(len(got) - len(wanted))


def report(log, reference, rounds):
    pairs = [(replay(log, "fcfs", "easy"), measure(sys.executable, reference, log, "easy")) for _ in range(rounds)]
    easy, theirs = (min(runs, key=lambda run: run.cpu) for runs in zip(*pairs, strict=True))
    differ = [starts_that_differ(log, reference, *names) for names in (("fcfs", "none"), ("easy", "easy"))]
    smallest = replay(log, "smallest", "easy").facts
    print(f"{log.name}: {easy.facts['jobs']:,} jobs")
    print(f"  starts that differ from the reference: {differ[0]} under FCFS, {differ[1]} under EASY")
    print(f"  CPU under EASY: {easy.cpu:.2f} s, reference {theirs.cpu:.2f} s, ratio {easy.cpu / theirs.cpu:.1f}")
    print(f"  peak memory: {easy.megabytes:.0f} MB")
    for name, key in (("mean bounded slowdown", "mean_bsld"), ("longest wait in seconds", "max_wait")):
        before, after = easy.facts[key], smallest[key]
        print(f"  {name}: EASY {before:,}, smallest {after:,} ({after / before - 1 if before else 0:+.0%})", flush=True)
    return not any(differ)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="a folder of *.swf or *.swf.gz files")
    parser.add_argument("reference", type=Path, help="the reference simulator")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    logs = sorted(arguments.logs.glob("*.swf*"))
    if not logs:
        parser.error(f"{arguments.logs} holds no SWF log")
    compileall.compile_dir(Path(xce.__file__).parent, quiet=1)  # as installing it does
    agreed = [report(log, arguments.reference, arguments.rounds) for log in logs]
    sys.exit(0 if all(agreed) else 1)


if __name__ == "__main__":
    main()
