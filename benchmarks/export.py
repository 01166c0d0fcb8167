"""The time that `xce export acct` takes, beside `bacct -b` on the same history, and how long other clients wait."""

import argparse
import time
from contextlib import closing

from api import longest_stall
from harness import BIN, XCE, add_folder_option, bsub, bwait, machine, private_cluster, run, seconds
from msgspec.structs import replace

from xce.journal import Journal
from xce.model.changes import Changes, ClusterState


def fill_history(path, count):
    """Add varied copies of job 1."""
    with closing(Journal(path)) as journal:
        job, now = next(journal.records(1)), time.time()
        jobs = [
            replace(
                job,
                id=number,
                spec=replace(job.spec, name=f"case-{number}", request=replace(job.spec.request, run_limit=number)),
                outcome=replace(job.outcome, ended=now - number / count),
            )
            for number in range(2, count + 1)
        ]
        journal.commit(Changes(jobs, cluster_state=ClusterState(count + 1)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000])
    add_folder_option(parser)
    arguments = parser.parse_args()
    print(machine())
    for count in arguments.jobs:
        with private_cluster(arguments.folder) as home:
            bwait(bsub("true"))
            run(XCE, "down")
            fill_history(home / "journal.db", count)
            run(XCE, "up")
            baseline = seconds(BIN / "bacct", "-b")
            with longest_stall() as stall:
                took = seconds(XCE, "export", "acct")
            print(f"{count:>9,} jobs: {took:.2f} s, {took / baseline:.2f} of bacct; stall {stall() * 1000:.0f} ms")


if __name__ == "__main__":
    main()
