"""The scheduling core at scale: 10,000 mixed hosts with 1,000,000 pending jobs in 1,000 classes, and a tenth of that.

The real controller does all of the work, from admission to the launch order, with default settings. There is no journal
and no process. Times are CPU times, and each size runs in a process of its own.
"""

import argparse
import gc
import json
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from xce.config import read_config
from xce.core import Controller
from xce.model.job import Outcome, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, Program, Request
from xce.sim.history import MemoryHistory

HOSTS, JOBS, CLASSES, WIDE = 10_000, 1_000_000, 1_000, 4096
ENDS = 200

KINDS_OF_HOST = {  # by name: its part of the cluster, and its table
    "small": (0.3, 'slots = 16\nmem = "64G"\nmodel = "A"'),
    "plain": (0.4, 'slots = 32\nmem = "128G"\nmodel = "B"\ncpuf = 1.2'),
    "large": (0.2, 'slots = 64\nmem = "512G"\nmodel = "C"\ncpuf = 1.5\nresources.bigmem = true'),
    "gpu": (0.1, 'slots = 32\nmem = "256G"\nmodel = "D"\ngpus = 4'),
}
KINDS_OF_JOB = [  # tasks and requirement; {} is an amount of memory
    *[(1, "rusage[mem={}]")] * 11,
    *[(1, "select[model==B] rusage[mem={}]")] * 2,
    (1, "select[bigmem] rusage[mem={}0]"),
    (1, "rusage[mem={},ngpus_physical=1]"),
    (1, "rusage[mem={},solver=1]"),
    *[(4, "span[hosts=1] rusage[mem={}/task]")] * 2,
    (8, "rusage[mem={}]"),
    (16, "span[ptile=8] rusage[mem={}]"),
]
WIDE_REQUIREMENTS = {
    "anywhere": "rusage[mem=1G/task]",
    "ptile": "span[ptile=16] same[model]",
    "striped": "span[stripe]",
    "compound": "1*{bigmem rusage[mem=300G]} + {span[ptile=16]}",
    "too few GPUs": "rusage[ngpus_physical=2/task]",
    "no such layout": "span[ptile=48] rusage[mem=12G/task]",
}

PREEMPTING_QUEUES = """
[queues]
normal.when_preempted = "requeue"
idle = { priority = 10, when_preempted = "suspend" }
kept = {}
urgent = { priority = 90, preempts = ["normal", "idle"] }
"""


def make_controller(hosts, queues=""):
    toml = f'{queues}[resources]\nbigmem.type = "boolean"\nsolver.shared = 500\n' + "".join(
        f'[hosts."{name}[1-{round(hosts * part)}]"]\n{table}\n' for name, (part, table) in KINDS_OF_HOST.items()
    )
    return Controller(read_config(toml.encode(), "benchmark"), MemoryHistory(), now=0)


def submit(controller, request, command=b"work"):
    return controller.submit(JobSpec(request, Program(command)), {})


def milliseconds(action):
    began = time.process_time()
    action()
    return (time.process_time() - began) * 1000


def decide_wide(controller, requirement):
    """The slowest of three sessions that find only this job waiting, and whether it started."""
    times = []
    for _ in range(3):
        job = submit(controller, Request("wide", tasks=(WIDE, WIDE), requirements=(requirement,)))
        times.append(milliseconds(controller.schedule))
        started = job.run is not None
        controller.kill("wide", JobRef(job.id))
        if started:
            end(controller, job)
        controller.drain()
    return max(times), started


def end(controller, job):
    controller.report(Ended(AttemptId.of(job), Outcome(controller.now, 0), Usage()))


def fill_queue(controller, jobs, classes, dice):
    """Separate jobs, not arrays, each with a command of its own."""
    shapes = [
        {
            "user": f"user{number % 97}",
            "tasks": (tasks, tasks),
            "requirements": (requirement.format(1000 + number * 2000 // classes),),
            "run_limit": 3600 * dice.randint(1, 24),
        }
        for number in range(classes)
        for tasks, requirement in [KINDS_OF_JOB[number % len(KINDS_OF_JOB)]]
    ]
    for number in range(jobs):
        submit(controller, Request(**dice.choice(shapes)), b"./analyse --input sample-%d.dat" % number)
        if number % 1000 == 0:
            controller.drain()
    controller.drain()


def fill_with_victims(controller, hosts, slots):
    """Fill every slot. All jobs can be preempted, except one on each large host and a fifth of those with licences."""
    for queue, count, tasks, requirement in [
        ("kept", round(hosts * KINDS_OF_HOST["large"][0]), 1, "select[bigmem] rusage[mem=100G]"),
        ("kept", 100, 1, "rusage[solver=1]"),
        ("normal", 400, 1, "rusage[solver=1]"),
        ("idle", slots // 16, 4, "span[hosts=1] rusage[mem=1G/task]"),
        ("normal", slots // 8, 4, "span[hosts=1] rusage[mem=1G/task]"),
        ("normal", None, 1, "rusage[mem=1G]"),
    ]:
        request = Request("low", queue, tasks=(tasks, tasks), requirements=(requirement,), run_limit=3600)
        for _ in range(count or sum(status.free["slots"] for status in controller.hosts())):
            submit(controller, request)
        controller.schedule()
        controller.drain()


def fail_to_preempt(controller, tasks, requirement):
    """The session for a new job that an empty cluster could run, but for which no victims make room."""
    job = submit(controller, Request("high", "urgent", tasks=(tasks, tasks), requirements=(requirement,)))
    cost = milliseconds(controller.schedule)
    assert not controller.drain()[1] and not controller.never(job)
    return cost, job


def measure_preemption(fraction):
    hosts = round(HOSTS * fraction)
    controller = make_controller(hosts, PREEMPTING_QUEUES)
    slots = sum(host.slots for host in controller.config.hosts.values())
    fill_with_victims(controller, hosts, slots)
    gc.collect()
    figures = {"running jobs, nearly all preemptable": len(controller.started())}
    wide, licences = (slots, "rusage[mem=1G/task]"), (1, "rusage[solver=450]")
    # Each with the job, if any, that waits ahead of it with a reservation. {} makes each of five requests a new one.
    for name, ahead, tasks, requirement in [
        ("too wide", None, slots, "rusage[mem=100{}/task]"),
        ("too much memory", None, 1, "rusage[mem=45{}G]"),
        ("a licence", None, 1, "rusage[solver=45{}]"),
        ("a span", None, 128, "span[ptile=64] rusage[mem=100{}]"),
        ("a compound", None, 65, "1*{{rusage[mem=45{}G]}} + 64*{{span[ptile=16]}}"),
        ("hosts reserved", wide, 64, "rusage[mem=100{}]"),
        ("licences reserved", licences, 1, "rusage[solver=10{}]"),
    ]:
        first, times = ahead and fail_to_preempt(controller, *ahead)[1], []
        for number in range(5):
            cost, job = fail_to_preempt(controller, tasks, requirement.format(number))
            controller.kill("high", JobRef(job.id))
            times.append(cost)
        if first:
            controller.kill("high", JobRef(first.id))
        figures[f"failed preemption, {name} (ms)"] = round(statistics.median(times), 2)
    return figures


def measure(fraction):
    hosts, jobs, classes = (round(full * fraction) for full in (HOSTS, JOBS, CLASSES))
    dice, controller = random.Random(1), make_controller(hosts)
    figures = {"hosts": hosts, "pending jobs": jobs, "classes": classes}
    for name, requirement in WIDE_REQUIREMENTS.items():
        cost, started = decide_wide(controller, requirement)
        figures[f"-n {WIDE}, {name}, {'starts' if started else 'waits'} (ms)"] = round(cost, 1)

    gc.collect()
    before = psutil.Process().memory_info().rss
    cost = milliseconds(lambda: fill_queue(controller, jobs, classes, dice))
    figures["submissions a second"] = round(jobs / cost * 1000)
    figures["bytes for a pending job"] = (psutil.Process().memory_info().rss - before) // jobs

    cost = milliseconds(lambda: (controller.schedule(), gc.collect(0)))  # the session puts off the collection
    running = controller.started()
    figures["jobs placed to fill the cluster"] = len(running)
    figures["placements a second"] = round(len(running) / cost * 1000)

    times = []
    for job in dice.sample(running, ENDS):
        controller.drain()
        controller.advance(controller.now + 1)
        end(controller, job)
        times.append(milliseconds(controller.schedule))
    figures["session after one job ends, median (ms)"] = round(statistics.median(times), 2)
    figures["session after one job ends, 95th percentile (ms)"] = round(statistics.quantiles(times, n=20)[-1], 2)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.1, 1], help="fractions of the full size")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        results = list(pool.map(measure, arguments.sizes))
        for figures, more in zip(results, pool.map(measure_preemption, arguments.sizes), strict=True):
            figures |= more
    for figures in results[1:]:
        ratio = results[0]["placements a second"] / figures["placements a second"]
        figures["cost of a placement, against the first size"] = round(ratio, 2)
    if arguments.json:
        print(json.dumps(results))
        return
    for name in dict.fromkeys(name for figures in results for name in figures):
        print(f"{name:<52}" + "".join(f"{figures[name]:>12,}" if name in figures else " " * 12 for figures in results))


if __name__ == "__main__":
    main()
