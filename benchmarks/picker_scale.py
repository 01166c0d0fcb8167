"""What the `predicted` picker costs on a long queue of one user, beside `fcfs`. Times are CPU times of the core."""

import argparse
import random
import statistics

from scale import end, milliseconds

from xce.config import read_config
from xce.core import Controller
from xce.model.spec import JobSpec, Program, Request
from xce.sim.history import NoHistory

ENDS = 200
SHAPES = {  # the memory that each job asks for
    "one batch": lambda number: 4000,
    "requests all differ": lambda number: 4000 + number,
}


def configuration(picker):
    return read_config(f'[cluster]\npicker = "{picker}"\n[hosts."n[1-8]"]\nslots = 8\nmem = "1T"\n'.encode(), "")


def measure(picker, jobs, memory):
    dice, controller = random.Random(1), Controller(configuration(picker), NoHistory(), now=0)

    def submit():
        for number in range(jobs):
            request = Request("ann", requirements=(f"rusage[mem={memory(number)}]",), run_limit=86400)
            name = f"{dice.choice(['align', 'sort', 'call'])}_{number}"
            controller.submit(JobSpec(request, Program(b"./run %d" % number), name=name), {})
            controller.drain()

    submitting, times = milliseconds(submit), []
    controller.schedule()
    for _ in range(ENDS):
        controller.drain()
        controller.advance(controller.now + dice.expovariate(1 / 10))
        end(controller, dice.choice(controller.started()))
        times.append(milliseconds(controller.schedule))
    return (
        f"{submitting / jobs:.3f} ms a submission; session {statistics.median(times):.2f} ms, at most {max(times):.1f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000, 100_000])
    for jobs in parser.parse_args().jobs:
        for shape, memory in SHAPES.items():
            for picker in ("fcfs", "predicted"):
                print(f"{jobs:>7,} jobs, {shape}, {picker}: {measure(picker, jobs, memory)}", flush=True)


if __name__ == "__main__":
    main()
