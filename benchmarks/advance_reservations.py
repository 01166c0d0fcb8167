"""The cost of advance reservations to the scheduling core, on the cluster and the jobs of `scale.py`.

Each case runs in a process of its own. Times are CPU times, and ratios are to the case without reservations.
"""

import argparse
import random
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from msgspec.structs import replace
from scale import CLASSES, HOSTS, JOBS, end, fill_queue, make_controller, milliseconds

from xce.config.times import DAY, HOUR
from xce.model.advance_reservation import WHOLE_HOST, AdvanceReservation

ENDS = 50
CASES = ("none", "maintenance", "10", "100")


def reservations(case, hosts, dice):
    """Maintenance takes every host in 6 hours. The others take 40% of them: half daily, and each one host in part."""
    if case == "maintenance":
        yield AdvanceReservation("", dict.fromkeys(hosts, WHOLE_HOST), begin=6 * HOUR, end=10 * HOUR)
    count, hosts = int(case) if case.isdigit() else 0, dice.sample(hosts, len(hosts) * 2 // 5)
    for number in range(count):
        own, begin = hosts[number::count], dice.randrange(HOUR, 20 * HOUR, 600)
        wanted = AdvanceReservation("", dict.fromkeys(own, WHOLE_HOST) | {own[0]: 8}, (f"user{number}",))
        daily = tuple((day * DAY + begin, day * DAY + begin + 2 * HOUR) for day in range(7))
        yield replace(wanted, windows=daily) if number % 2 else replace(wanted, begin=begin, end=begin + 2 * HOUR)


def measure(case, fraction, all_differ):
    hosts, jobs, classes = (round(full * fraction) for full in (HOSTS, JOBS, CLASSES))
    dice, controller = random.Random(1), make_controller(hosts)
    controller.reconfigure(replace(controller.config, admins=("boss",)))
    for wanted in reservations(case, list(controller.config.hosts), random.Random(2)):
        controller.add_advance_reservation("boss", wanted)
    fill_queue(controller, jobs, jobs if all_differ else classes, dice)
    cost = milliseconds(controller.schedule)
    running, times = controller.started(), []
    for job in dice.sample(running, ENDS):
        controller.drain()
        controller.advance(controller.now + 1)
        end(controller, job)
        times.append(milliseconds(controller.schedule))
    return 1000 * cost / len(running), statistics.median(times), max(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=float, default=0.1, help="a fraction of the full size")
    parser.add_argument("--all-differ", action="store_true", help="give nearly every job a request of its own")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = list(pool.map(partial(measure, fraction=arguments.size, all_differ=arguments.all_differ), CASES))
    print(f"{'reservations':<14}{'a placement (us)':>22}{'median session (ms)':>22}{'longest session (ms)':>22}")
    for case, figures in zip(CASES, results, strict=True):
        cells = (f"{figure:,.1f} ({figure / base:.1f}x)" for figure, base in zip(figures, results[0], strict=True))
        print(f"{case:<14}" + "".join(f"{cell:>22}" for cell in cells))


if __name__ == "__main__":
    main()
