"""`xce why` and `xce rerun` on an array whose elements have all failed, beside `bjobs`, `brequeue -e` and `bkill`.

The records are copies of one real failure, with four exit codes and messages that all differ. Times are the daemon's
CPU seconds.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from itertools import pairwise

import psutil
from harness import BIN, XCE, add_folder_option, bsub, bwait, machine, private_cluster, run, status
from msgspec.structs import replace

from xce.api.connection import Connection
from xce.client.wire import JOURNAL_NAME
from xce.journal import Journal
from xce.model.changes import Changes
from xce.model.indices import Indices


def multiply(journal, job_id, count):
    (model,) = journal.records(job_id)
    spec = replace(model.spec, array=Indices(((1, count, 1),)))
    outcomes = (
        replace(model.outcome, exit_code=1 + n % 4, stderr=b"a line of a traceback\n" * 9 + b"no sample %d" % n)
        for n in range(count)
    )
    copies = [replace(model, spec=spec, indices=Indices.one(n), outcome=each) for n, each in enumerate(outcomes, 1)]
    journal.commit(Changes(copies))


def cpu_seconds(daemon, *words):
    """The daemon's CPU time for a command, and the most of it that passed between two answers to another client."""
    used = [sum(daemon.cpu_times()[:4])]
    connection = Connection(600)
    with ThreadPoolExecutor() as pool:
        command = pool.submit(run, *words)
        while not command.done():
            connection.ask("host_status")
            used.append(sum(daemon.cpu_times()[:4]))
            wait([command], 0.05)
        command.result()
    used.append(sum(daemon.cpu_times()[:4]))
    return used[-1] - used[0], max(after - before for before, after in pairwise(used))


def measure(folder, count):
    with private_cluster(folder) as home:
        jobs = [bsub("-J", "part[1]", "false") for _ in range(2)]
        for job in jobs:
            bwait(job, "ended")
        run(BIN / "badmin", "qinact", "all")
        run(XCE, "down")
        with closing(Journal(home / JOURNAL_NAME, synced=False)) as journal:
            for job in jobs:
                multiply(journal, job, count)
        run(XCE, "up")
        daemon, (first, second) = psutil.Process(status()["pid"]), map(str, jobs)
        commands = {
            "bjobs": (BIN / "bjobs", first),
            "xce why": (XCE, "why", first),
            "brequeue -e": (BIN / "brequeue", "-e", second),
            "xce rerun": (XCE, "rerun", first, "--mem", "10M"),
        }
        times = {name: cpu_seconds(daemon, *words) for name, words in commands.items()}
        assert status()["jobs"]["PEND"] == 2 * count
        times["bkill"] = cpu_seconds(daemon, BIN / "bkill", first)
        assert status()["jobs"]["PEND"] == count
        run(XCE, "down")
        (home / JOURNAL_NAME).unlink()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=int, nargs="+", default=[10_000, 100_000])
    add_folder_option(parser)
    arguments = parser.parse_args()
    print(machine())
    for count in arguments.elements:
        print(f"{count:,} failed elements")
        for name, (total, longest) in measure(arguments.folder, count).items():
            print(f"  {name:12} {total:6.2f} s, of which at most {longest:.2f} s without an answer to others")


if __name__ == "__main__":
    main()
