"""Compares the `predicted` picker with EASY on each SWF log of a folder: whole, by halves and on other machine sizes.

CPU times are of whole `xce sim run` processes, start-up included. Under EASY a replay learns nothing.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

from replay import replay

SIZES = (0.95, 1.1)  # of the log's own machine


def halves(log, folder):
    data = log.read_bytes()
    lines = (gzip.decompress(data) if log.suffix == ".gz" else data).splitlines(keepends=True)
    header, jobs = ([line for line in lines if line.startswith(b";") == wanted] for wanted in (True, False))
    for name, half in (("first half", jobs[: len(jobs) // 2]), ("second half", jobs[len(jobs) // 2 :])):
        path = Path(folder, f"{name}.swf")
        path.write_bytes(b"".join(header + half))
        yield name, path


def compare(name, log, *more):
    easy, predicted = (replay(log, picker, "easy", *more) for picker in ("fcfs", "predicted"))
    cells = []
    for key, unit in (("mean_bsld", 1), ("max_wait", 3600), ("mean_wait", 60)):
        before, after = easy.facts[key] / unit, predicted.facts[key] / unit
        cells.append(f"{before:7.2f} {after:7.2f} {after / before - 1 if before else 0:+7.1%}")
    cells.append(f"{easy.cpu:5.1f} {predicted.cpu:5.1f} {predicted.cpu / easy.cpu:4.1f}x")
    print(f"  {name:<12}", *cells, sep=" | ", flush=True)
    return easy.facts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="a folder of *.swf or *.swf.gz files")
    parser.add_argument("--whole", action="store_true", help="leave out the halves and the other sizes")
    arguments = parser.parse_args()
    logs = sorted(arguments.logs.glob("*.swf*"))
    if not logs:
        parser.error(f"{arguments.logs} holds no SWF log")
    print("EASY, predicted and the change: mean bounded slowdown | longest wait (h) | mean wait (min) | CPU (s)")
    for log in logs:
        print(log.name, flush=True)
        procs = compare("whole", log)["procs"]
        if arguments.whole:
            continue
        with tempfile.TemporaryDirectory() as folder:
            for name, half in halves(log, folder):
                compare(name, half)
        for size in (round(procs * factor) for factor in SIZES):
            compare(f"{size} slots", log, "--procs", str(size))


if __name__ == "__main__":
    main()
