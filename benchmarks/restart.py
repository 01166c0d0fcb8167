"""From kill -9 of a daemon with a million pending and a million finished jobs, until it accepts and starts jobs.

The baseline is the first release, which is installed from the git history and a package index. The two take turns.
To spare the minutes that running them would take, the records are copies of those that a few real jobs have left.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from itertools import cycle
from pathlib import Path

import psutil
from harness import BIN, SLOTS, add_folder_option, machine, run
from msgspec.structs import replace

from xce.client.wire import JOURNAL_NAME
from xce.journal import Journal
from xce.model.changes import Changes
from xce.model.job import State

JOBS = 1_000_000
CLASSES = 1000
BASELINE = "8077eb8"
CHECKOUT = Path(__file__).parents[1]
_JOBS_IN_COMMIT = 20_000
_SUBMIT_CLASSES = """
import xce
xce.Client().submit_many({"command": "true", "requirement": f"rusage[mem={kind + 1}M]"} for kind in range(%d))
"""


def copy_of(job, number):
    program = replace(job.spec.program, command=b"./simulate --case %d" % number)
    return replace(job, id=number, spec=replace(job.spec, name=f"case-{number}", program=program))


def multiply(journal, finished, jobs):
    snapshot = journal.snapshot()
    state = snapshot.cluster_state
    waiting = [job for job in snapshot.jobs if job.state is State.PEND and job.spec.request.requirements]
    for models in (list(journal.records(finished)), waiting):
        end, turns = state.next_id + jobs - len(models), cycle(models)
        while numbers := range(state.next_id, min(end, state.next_id + _JOBS_IN_COMMIT)):
            state.next_id = numbers.stop
            copies = [copy_of(next(turns), number) for number in numbers]
            keys = {f"user:{number:032x}": number for number in numbers}
            journal.commit(Changes(copies, submissions=keys, cluster_state=state))


def install_baseline(folder):
    """The folder of its commands, or None if it cannot be installed."""
    git = ("git", "-C", CHECKOUT)
    if not shutil.which("git") or subprocess.run([*git, "cat-file", "-e", BASELINE], capture_output=True).returncode:
        print(f"No baseline: it needs the git history, with commit {BASELINE}", file=sys.stderr)
        return None
    archive, venv = Path(folder, "baseline.tar.gz"), Path(folder, "baseline")
    run(*git, "archive", "--prefix=xce/", "-o", archive, BASELINE)
    run(sys.executable, "-m", "venv", venv)
    install = [venv / "bin/pip", "install", "--disable-pip-version-check", "-c", CHECKOUT / "constraints.txt", archive]
    if (pip := subprocess.run(install, capture_output=True, text=True)).returncode:
        print(f"No baseline: pip cannot install it\n{pip.stderr}", file=sys.stderr)
        return None
    return venv / "bin"


class Cluster:
    """A private cluster of one installation. First in its queue are blockers: jobs that each take all of the slots."""

    def __init__(self, commands, folder):
        self._commands, self._folder = commands, Path(folder)
        self._environment = {**os.environ, "XCE_HOME": f"{folder}/cluster"}
        self._environment.pop("XCE_SERVER", None)
        self._journal = self._folder / "cluster" / JOURNAL_NAME
        self._blockers = []

    def run(self, command, *words):
        return run(self._commands / command, *words, env=self._environment, cwd=self._folder)

    def bsub(self, *words):
        return int(self.run("bsub", *words).split("<")[1].split(">")[0])

    def status(self):
        return json.loads(self.run("xce", "status", "--json"))

    def fill(self, jobs, rounds):
        self.run("xce", "up", "--slots", str(SLOTS))
        self.run("bwait", "-w", f"done({(finished := self.bsub('true'))})")
        for number in range(rounds + 1):
            os.mkfifo(self._folder / f"gate.{number}")
            self._blockers.append(self.bsub("-n", str(SLOTS), f"date +%s.%N > began.{number}; cat gate.{number}"))
        self.run("bwait", "-w", f"started({self._blockers[0]})")
        self.run("python", "-c", _SUBMIT_CLASSES % min(jobs, CLASSES))
        self.run("xce", "down")
        with closing(Journal(self._journal, synced=False)) as journal:
            multiply(journal, finished, jobs)
        os.sync()
        self.run("xce", "up")

    def restart(self, number):
        """Seconds until bsub has answered and until the next blocker runs, and then the daemon's megabytes."""
        daemon = psutil.Process(self.status()["pid"])
        daemon.send_signal(signal.SIGKILL)
        with suppress(psutil.NoSuchProcess):
            daemon.wait()
        (self._folder / f"gate.{number}").write_text("")  # this blocker ends while the daemon is down
        began = time.time()
        self.run("xce", "up")
        self.bsub("true")
        accepted, stamp = time.time(), self._folder / f"began.{number + 1}"
        self.run("bwait", "-w", f"started({self._blockers[number + 1]})")
        while not (stamp.exists() and stamp.read_text()):
            time.sleep(0.01)
        megabytes = psutil.Process(self.status()["pid"]).memory_info().rss / 1e6
        return accepted - began, float(stamp.read_text()) - began, megabytes

    def close(self):
        """Kill only the blockers. Killing a million jobs would take longer than all the rest."""
        self.run("badmin", "qinact", "all")
        for blocker in self._blockers:
            if self.run("bjobs", "-noheader", "-o", "stat", str(blocker)).strip() != "DONE":
                self.run("bkill", str(blocker))
                self.run("bwait", "-w", f"ended({blocker})")
        self.run("xce", "down")
        self._journal.unlink()
        self.run("xce", "up")
        self.run("xce", "down", "--kill")  # which also ends the launcher


def measure(parent, jobs, rounds, baseline=None):
    """Rows of a name, the medians of XCE and of the baseline, and their format."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.path.abspath(parent)))
        clusters = {}
        for name, commands in (("XCE", BIN), (BASELINE, baseline or install_baseline(folder))):
            if commands:
                clusters[name] = stack.enter_context(closing(Cluster(commands, tempfile.mkdtemp(dir=folder))))
                clusters[name].fill(jobs, rounds)
        turns = [{name: cluster.restart(number) for name, cluster in clusters.items()} for number in range(rounds)]
        for cluster in clusters.values():
            counts = cluster.status()["jobs"]
            assert (counts["PEND"], counts["RUN"]) == (jobs + rounds, 1)
    rows = (
        (f"Restart with {jobs:,} pending and as many finished", "{:.1f} s"),
        ("The same, until a waiting job runs", "{:.1f} s"),
        ("The daemon's memory after it", "{:,.0f} MB"),
    )
    return [
        (title, {name: statistics.median(turn[name][place] for turn in turns) for name in clusters}, form)
        for place, (title, form) in enumerate(rows)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS, help="pending ones; as many more are finished")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baseline", type=lambda text: Path(text).absolute(), help="the bin folder of one installed")
    add_folder_option(parser)
    arguments = parser.parse_args()
    print(machine())
    for title, figures, form in measure(arguments.folder, arguments.jobs, arguments.rounds, arguments.baseline):
        own, baseline = figures["XCE"], figures.get(BASELINE)
        ratio = f", {own / baseline:.2f} of {BASELINE}'s {form.format(baseline)}" if baseline else ""
        print(f"{title}: {form.format(own)}{ratio}")


if __name__ == "__main__":
    main()
