"""How a real daemon's CPU time grows with the number of jobs, for each shape of dependency.

The awaited jobs are submitted on hold. Then `bjobs -p` lists their dependants, and all run while `bwait` waits.
"""

import argparse
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
from api import longest_stall
from harness import BIN, add_folder_option, machine, private_cluster, run, status


def array(count):
    return [f"-H -J 'a[1-{count}]' true"]


def named(count):
    return [f"-H -J w{number} true" for number in range(count)]


def waiter(condition, options=""):
    return [f"-J z {options} -w '{condition}' true"]


def each(count, lines):
    return [line for k in range(1, count + 1) for line in lines(k)]


# The lines of a pack file.
SHAPES = {
    "baseline: done(a)": lambda n: array(n) + waiter("done(a)"),
    "done(a[1-N])": lambda n: array(n) + waiter(f"done(a[1-{n}])"),
    "exit(a,>1) || ended(a)": lambda n: array(n) + waiter("exit(a,>1) || ended(a)"),
    "-ti done(w*)": lambda n: named(n) + waiter("done(w*)", "-ti"),
    "-ti 1 && 2 && ...": lambda n: named(n) + waiter(" && ".join(map(str, range(1, n + 1))), "-ti"),
    "done(a[*]) && started(a)": lambda n: array(n) + waiter("done(a[*]) && started(a)", f"-J 'z[1-{n}]%8'"),
    "N on done(w*)": lambda n: named(n) + n * waiter("done(w*)"),
    "N on a growing done(w*)": lambda n: each(n, lambda k: [f"-H -J w{k} true", *waiter("done(w*)", "-ti")]),
    "N on done(a[1-k])": lambda n: array(n) + each(n, lambda k: waiter(f"done(a[1-{k}])", "-ti")),
    "N on numdone(a,>=k)": lambda n: array(n) + each(n, lambda k: waiter(f"numdone(a,>={k})")),
    "a chain of N, -ti": lambda n: ["-H -J w false", *each(n, lambda k: waiter(k, "-ti"))],
    "N with -ti on one failure": lambda n: ["-H -J w false", *n * waiter(1, "-ti")],
    "only bwait, on N jobs": named,
}


def measure(lines, folder):
    """The daemon's CPU seconds, the longest wait of another client, and the bytes of the records once all are in."""
    with private_cluster(folder) as home:
        daemon = psutil.Process(status()["pid"])
        Path("pack").write_text("".join(f"-o /dev/null {line}\n" for line in lines))
        with longest_stall() as stall:
            before = sum(daemon.cpu_times()[:2])
            run(BIN / "bsub", "-pack", "pack")
            with closing(sqlite3.connect(f"file:{home}/journal.db?mode=ro", uri=True)) as journal:
                (stored,) = journal.execute("SELECT sum(length(record)) FROM live").fetchone()
            run(BIN / "bjobs", "-p")
            run(BIN / "bresume", "-J", "a" if "'a[" in lines[0] else "w*", "0")
            run(BIN / "bwait", "-w", "ended(*)")
            cpu = sum(daemon.cpu_times()[:2]) - before
        return cpu, stall(), stored


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="the smaller N; the larger is ten times that")
    parser.add_argument("shapes", nargs="*", help="only those with one of these texts in their names")
    add_folder_option(parser)
    arguments = parser.parse_args()
    sizes = arguments.jobs, 10 * arguments.jobs
    columns = (*(f"N = {size:,}" for size in sizes), "CPU ratio", "bytes ratio", "longest wait")
    print(f"{machine()}\n\n{'':<28}" + "".join(f"{column:>14}" for column in columns))
    for name, shape in SHAPES.items():
        if not arguments.shapes or any(text in name for text in arguments.shapes):
            (few, _, few_bytes), (cpu, stall, stored) = (measure(shape(size), arguments.folder) for size in sizes)
            cells = f"{few:.2f} s", f"{cpu:.2f} s", f"{cpu / few:.1f}", f"{stored / few_bytes:.1f}", f"{stall:.2f} s"
            print(f"{name:<28}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
