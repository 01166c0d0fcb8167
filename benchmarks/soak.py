"""Runs many real jobs through one daemon with retention on, and fails if anything grows that should stay level."""

import argparse
import glob
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import xce

BIN = Path(sys.executable).parent
SLOTS = 16
ROUND = 1000  # jobs
KEPT = 60  # seconds, of history and of output
OVERDUE = 30  # seconds that pruning may lag
LINES = 10
MEMORY_SLACK = 1.15


class Sample(NamedTuple):
    jobs: int
    seconds: int
    daemon_mb: int
    launcher_mb: int
    descriptors: int  # of both, less the launcher's one for each shepherd
    shepherds: int
    cgroups: int
    spool_files: int
    journal_mb: int
    overdue: int  # files and records


def run(*words):
    return subprocess.run((BIN / words[0], *words[1:]), check=True, stdout=subprocess.PIPE, text=True).stdout


def one_round(client, number):
    """A thousand jobs of many kinds, with a script and an environment that no other round has."""
    script = Path("script.sh")
    script.write_text(f"#!/bin/sh\necho round {number}\n")
    own = {"env": {"ROUND": str(number)}, "name": f"round{number}"}
    plain = client.submit_many([["echo", str(n)] for n in range(400)], **own)
    last = [
        client.submit(script=script, array=500, **own),
        *client.submit_many(["exit 3"] * 30 + ["no-such-command"] * 5, **own),
        *client.submit_many([{"command": "true", "after": job} for job in plain[:40]], **own),
        *client.submit_many(["true"] * 15, mem_limit="100MB", run_limit=600, requirement="rusage[mem=10]", **own),
        *client.submit_many(["sleep 600 & true"] * 4, **own),
        client.submit_sweep(["echo", "{}"], range(20)),
    ]
    doomed = client.submit_many(["sleep 600"] * 5, **own)
    client.wait([*plain, *last])
    client.kill(doomed)
    client.wait(doomed)


class Gauges:
    def __init__(self, home):
        status = json.loads(run("xce", "status", "--json"))
        self.tracking = status["tracking"]
        self._home, self._began = home, time.time()
        self._daemon, self._launcher = psutil.Process(status["pid"]), psutil.Process(status["launcher_pid"])
        self._groups = set()  # patterns for this launcher's

    def sample(self, jobs):
        for link in self._files("worker/keepers/*/cgroup"):
            with suppress(OSError):
                self._groups.add(os.readlink(link).rpartition("-")[0] + "-*")
        both, shepherds = (self._daemon, self._launcher), len(self._launcher.children())
        limit, ages = time.time() - KEPT - OVERDUE, []
        for path in self._files("spool/*/*"):
            with suppress(FileNotFoundError):
                ages.append(path.stat().st_mtime)
        return Sample(
            jobs,
            round(time.time() - self._began),
            *(process.memory_info().rss >> 20 for process in both),
            sum(process.num_fds() for process in both) - shepherds,
            shepherds,
            sum(len(glob.glob(pattern)) for pattern in self._groups),
            len(ages),
            (self._home / "journal.db").stat().st_size >> 20,
            sum(age < limit for age in ages)
            + self.rows(f"(SELECT 1 FROM history GROUP BY id HAVING max(ended) < {limit})"),
        )

    def _files(self, pattern):
        """Unlike Path.glob, it does not mind a folder that goes meanwhile."""
        return [self._home / name for name in glob.glob(pattern, root_dir=self._home)]

    def rows(self, table):
        with closing(sqlite3.connect(self._home / "journal.db")) as database:
            return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

    def remains(self):
        counts = {table: self.rows(table) for table in ("live", "history", "contents", "submissions")}
        return {name: count for name, count in {**counts, "spool": self.sample(0).spool_files}.items() if count}


def show(values):
    print("".join(f"{value:>13}" for value in values), flush=True)


def soak(home, jobs):
    client, gauges, samples, rounds = xce.Client(), Gauges(home), [], max(1, jobs // ROUND)
    print(f"{len(os.sched_getaffinity(0))} cores, {SLOTS} slots, {gauges.tracking}, all kept for {KEPT} s\n")
    show(Sample._fields)
    for number in range(1, rounds + 1):
        one_round(client, number)
        samples.append(gauges.sample(number * ROUND))
        if number % max(1, rounds // LINES) == 0:
            show(samples[-1])
    deadline = time.time() + KEPT + OVERDUE
    while (remains := gauges.remains()) and time.time() < deadline:
        time.sleep(2)
    print("\nOnce the last job is old enough:")
    show(gauges.sample(rounds * ROUND))
    return [*faults_in(samples), *(f"{count} left in {name}" for name, count in remains.items())]


def faults_in(samples):
    """Memory is judged from the middle third to the last, when caches have filled."""
    third = len(samples) // 3
    for name, slack in (("daemon_mb", MEMORY_SLACK), ("launcher_mb", MEMORY_SLACK), ("descriptors", 1.5)):
        values = [getattr(sample, name) for sample in samples]
        if third and max(values[2 * third :]) > slack * max(values[: 2 * third]):
            yield f"{name} grows"
    for name, most in (("shepherds", 2 * SLOTS), ("cgroups", 2 * SLOTS), ("overdue", 0)):
        if (peak := max(getattr(sample, name) for sample in samples)) > most:
            yield f"{name} reached {peak}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="?", default=200_000)
    parser.add_argument("--folder", default="/var/tmp", help="where the cluster's folder goes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.chdir(folder)
        home = Path(folder, "cluster")
        home.mkdir()
        (home / "xce.toml").write_text(f"[cluster]\nkeep_history = {KEPT}\n")
        os.environ["XCE_HOME"] = str(home)
        os.environ.pop("XCE_SERVER", None)
        run("xce", "up", "--slots", str(SLOTS))
        try:
            faults = soak(home, arguments.jobs)
        finally:
            run("xce", "down", "--kill")
    sys.exit("\n".join(faults) if faults else print("\nAll is level, and nothing is left."))


if __name__ == "__main__":
    main()
