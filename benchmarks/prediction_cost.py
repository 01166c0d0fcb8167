"""What learning costs: the core's CPU for each job, the journal's writes for an array, and a restart.

Each figure is taken with and without learning. Every job has its own name, command and request.
"""

import random
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
from harness import machine

from xce.config import read_config
from xce.core import Controller
from xce.journal.store import Journal
from xce.model.changes import ClusterState, Snapshot
from xce.model.indices import Indices
from xce.model.job import Outcome, Usage
from xce.model.orders import Ended
from xce.model.spec import JobSpec, Program, Request
from xce.sim.history import NoHistory

SLOTS = 16
USERS = 100
ELEMENTS = 10_000
CONFIG = read_config(f"[hosts.h1]\nslots = {SLOTS}".encode(), "xce.toml")


def distinct_jobs(count):
    dice = random.Random(1)
    for number in range(count):
        word = "".join(dice.choices("ghijklmnopqrstuvwxyz", k=8))
        program = Program(f"/opt/bin/{word} --in /data/{word}/S{number}.fq --seed {number}".encode())
        yield JobSpec(Request(f"user{number % USERS}", run_limit=60 + number), program, f"{word}_S{number}")


def controller_on(history, learns):
    controller = Controller(CONFIG, history, 0)
    if not learns:
        controller.stop_learning()
    return controller


def end(controller, launches):
    for launch in launches:
        controller.report(Ended(launch.attempt, Outcome(controller.now + 5, 0), Usage(peak_mem=2**30)))


def core(count, learns):
    """CPU microseconds to submit a job and to finish it, and what was learned."""
    controller, specs, submitting, finishing = controller_on(NoHistory(), learns), list(distinct_jobs(count)), 0, 0
    for first in range(0, count, SLOTS):
        began = time.process_time()
        for spec in specs[first : first + SLOTS]:
            controller.submit(spec, {})
        submitting += time.process_time() - began
        controller.schedule()
        launches = controller.drain()[1]
        began = time.process_time()
        end(controller, launches)
        controller.drain()
        finishing += time.process_time() - began
    return 1e6 * submitting / count, 1e6 * finishing / count, controller.snapshot().predictions


def array(learns, batch):
    """CPU microseconds and bytes written for each element, with `batch` ends in each commit."""
    with tempfile.TemporaryDirectory() as folder, closing(Journal(Path(folder, "journal.db"), synced=False)) as journal:
        controller, running = controller_on(journal, learns), []
        controller.submit(JobSpec(Request("ann"), Program(b"work"), "part", Indices(((1, ELEMENTS, 1),))), {})
        began, written = time.process_time(), psutil.Process().io_counters().write_chars
        while running or controller.pending:
            end(controller, running[:batch])
            controller.schedule()
            changes, launches = controller.drain()
            journal.commit(changes)
            running = running[batch:] + launches
        written = psutil.Process().io_counters().write_chars - written
        return 1e6 * (time.process_time() - began) / ELEMENTS, written / ELEMENTS


def main():
    print(machine())
    for count in (10_000, 100_000):
        (submit, finish, _), (submit_on, finish_on, groups) = core(count, False), core(count, True)
        began = time.process_time()
        Controller(CONFIG, NoHistory(), 0, Snapshot(ClusterState(), (), predictions=groups))
        print(
            f"{count:,} jobs, without and with learning: submit {submit:.0f} and {submit_on:.0f} us, "
            f"finish {finish:.0f} and {finish_on:.0f} us; {len(groups):,} groups load in "
            f"{time.process_time() - began:.2f} s"
        )
    for batch in (1, 8):
        (cpu, written), (cpu_on, written_on) = array(False, batch), array(True, batch)
        print(
            f"An array with {batch} ends in each commit: {cpu:.0f} and {cpu_on:.0f} us, "
            f"{written / 1024:.1f} and {written_on / 1024:.1f} KB written for each element"
        )


if __name__ == "__main__":
    main()
