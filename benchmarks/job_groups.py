"""The core's CPU time for jobs behind the limits of job groups, as a ratio to the same jobs without a group.

In each case 100 jobs run at a time, the oldest ends before each session, and no two jobs in a row are equal.
"""

import argparse
import gc
from time import process_time

from harness import machine

from xce.config import read_config
from xce.core import Controller
from xce.model.job import Outcome, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.spec import JobSpec, Program, Request
from xce.sim.history import NoHistory

RUNNING, ENDS, SLICE = 100, 1000, 0.02


class Run:
    """A controller whose sessions are cut into slices, as the daemon's are."""

    def __init__(self, slots):
        config = read_config(f"[hosts.h1]\nslots = {slots}".encode(), "xce.toml")
        self.controller, self.longest = Controller(config, NoHistory(), 0), 0.0

    def timed(self, step, *arguments):
        began = process_time()
        step(*arguments)
        self.controller.drain()
        self.longest = max(self.longest, process_time() - began)

    def schedule(self):
        while self.controller.needs_session:
            until = process_time() + SLICE
            self.timed(self.controller.schedule, lambda until=until: process_time() > until)


def measure(jobs, groups, requests):
    """CPU seconds to submit and start, for each end, and to remove and restore the limit; and the longest step."""
    run = Run(10 * RUNNING if groups else RUNNING)
    controller, marks = run.controller, [process_time()]
    if groups:
        controller.add_job_group("ann", "/all", RUNNING)
    for number in range(groups):
        run.timed(controller.add_job_group, "ann", f"/all/{number}", max(1, RUNNING // groups))
    for number in range(jobs):
        request, group = Request("ann", run_limit=3600 + number % requests), f"/all/{number % groups}" if groups else ""
        run.timed(controller.submit, JobSpec(request, Program(b"work"), job_group=group), {})
    run.schedule()
    marks.append(process_time())
    for _ in range(ENDS):
        run.timed(controller.report, Ended(AttemptId.of(controller.started()[0]), Outcome(0, 0), Usage()))
        run.schedule()
    marks.append(process_time())
    assert len(controller.started()) == RUNNING
    for limit in (None, RUNNING) if groups else ():
        run.timed(controller.set_job_group_limit, "ann", "/all", limit)
    run.schedule()
    return marks[1] - marks[0], (marks[2] - marks[1]) / ENDS, process_time() - marks[2], run.longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000])
    print(machine())
    gc.disable()  # the daemon tunes its collections, which would otherwise be the longest steps
    for jobs in parser.parse_args().jobs:
        for requests in (10, jobs):
            baseline = measure(jobs, 0, requests)
            for groups in (1, jobs // 10):
                gc.collect()
                submit, end, relimit, longest = measure(jobs, groups, requests)
                print(
                    f"{jobs:,} jobs, {requests:,} requests, {groups:,} groups: "
                    f"{submit / jobs * 1e6:.0f} us a job ({submit / baseline[0]:.1f}x), "
                    f"{end * 1e3:.2f} ms an end ({end / baseline[1]:.1f}x), "
                    f"new limit {relimit:.2f} s, longest step {longest * 1e3:.0f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    main()
