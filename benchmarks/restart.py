"""From kill -9 of a daemon with a million pending and a million finished jobs, until a new job is accepted.

To spare the minutes that running them would take, the records are copies of those that a few real jobs have left.
"""

import argparse
import os
import signal
import statistics
from contextlib import closing, suppress
from itertools import cycle

import psutil
from harness import BIN, SLOTS, XCE, add_folder_option, bsub, bwait, machine, private_cluster, run, status, timed
from msgspec.structs import replace

import xce
from xce.client.wire import JOURNAL_NAME
from xce.journal import Journal
from xce.model.changes import Changes
from xce.model.job import State

JOBS = 1_000_000
CLASSES = 1000
_JOBS_IN_COMMIT = 20_000


def copy_of(job, number):
    program = replace(job.spec.program, command=b"./simulate --case %d" % number)
    return replace(job, id=number, spec=replace(job.spec, name=f"case-{number}", program=program))


def multiply(journal, finished, jobs):
    snapshot = journal.snapshot()
    standing, waiting = snapshot.cluster_state, [job for job in snapshot.jobs if job.state is State.PEND]
    for models in (list(journal.records(finished)), waiting):
        end, turns = standing.next_id + jobs - len(models), cycle(models)
        while numbers := range(standing.next_id, min(end, standing.next_id + _JOBS_IN_COMMIT)):
            standing.next_id = numbers.stop
            copies = [copy_of(next(turns), number) for number in numbers]
            keys = {f"user:{number:032x}": number for number in numbers}
            journal.commit(Changes(copies, submissions=keys, cluster_state=standing))


def crash():
    daemon = psutil.Process(status()["pid"])
    daemon.send_signal(signal.SIGKILL)
    with suppress(psutil.NoSuchProcess):
        daemon.wait()


def restart():
    run(XCE, "up")
    bsub("true")


def measure(folder, jobs, rounds):
    """The median seconds, and the daemon's bytes."""
    with private_cluster(folder) as home:
        bwait(finished := bsub("true"))
        bwait(blocker := bsub("-n", str(SLOTS), "sleep 3600"), "started")
        kinds = range(1, min(jobs, CLASSES) + 1)
        xce.Client().submit_many({"command": "true", "requirement": f"rusage[mem={kind}M]"} for kind in kinds)
        run(XCE, "down")
        with closing(Journal(home / JOURNAL_NAME, synced=False)) as journal:
            multiply(journal, finished, jobs)
        os.sync()
        run(XCE, "up")
        times = []
        for _ in range(rounds):
            crash()
            times.append(timed(restart))
        facts = status()
        assert facts["jobs"]["PEND"] == jobs + rounds and facts["jobs"]["RUN"] == 1
        memory = psutil.Process(facts["pid"]).memory_info().rss
        # Killing a million jobs would take longer than all the rest.
        run(BIN / "badmin", "qinact", "all")
        run(BIN / "bkill", str(blocker))
        bwait(blocker, "ended")
        run(XCE, "down")
        (home / JOURNAL_NAME).unlink()
    return statistics.median(times), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=JOBS, help="pending ones; as many more are finished")
    parser.add_argument("--rounds", type=int, default=3)
    add_folder_option(parser)
    arguments = parser.parse_args()
    print(machine())
    median, memory = measure(arguments.folder, arguments.jobs, arguments.rounds)
    print(f"{arguments.jobs:,} pending and as many finished: {median:.1f} s, {memory / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
