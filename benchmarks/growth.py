"""Queues of requests that all differ, against a real daemon: how its CPU time grows, and how long others wait."""

import argparse
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
from harness import BIN, XCE, add_folder_option, machine, private_cluster, run, timed

from xce.client.command import Command
from xce.client.requests import request

CONFIG = """
[cluster]
picker = "{picker}"
backfill = "{backfill}"
[resources]
solver = {{ shared = 1 }}
[hosts."n[01-16]"]
slots = 32
mem = "256G"
"""
# Each leaves slots free and the other jobs pending: by the memory that is left, or by the licence.
BLOCKERS = ["-R 'rusage[solver=1]'", *["-R 'rusage[mem=200G]'"] * 16]
BASE = 140_000  # MB: one such job fits on a host
SHAPES = {
    "mem": lambda n: f"-R 'rusage[mem={BASE + n}]'",
    "select": lambda n: f"-R 'select[mem>{BASE + n}] rusage[mem={BASE + n}]'",
    "licence": lambda n: f"-R 'rusage[mem={1 + n},solver=1]'",
    "never": lambda n: f"-R 'rusage[mem={2 * BASE + n}]'",
    "limits": lambda n: f"-R 'rusage[mem={BASE}]' -W {10 + n} -M {BASE + n}",
    "tasks": lambda n: f"-n {1 + n % 32} -R 'rusage[mem={BASE + n}/host] span[hosts=1]'",
    "projects": lambda n: f"-R 'rusage[mem={BASE}]' -P p{n} -sp {1 + n % 100}",
}
PACK = 50_000  # lines in one file


def daemon_cpu():
    return sum(psutil.Process(request("options")["pid"]).cpu_times()[:2])


def cpu_of(work):
    before = daemon_cpu()
    work()
    return daemon_cpu() - before


def submit(options, command="true"):
    for start in range(0, len(options), PACK):
        Path("pack").write_text("".join(f"{each} {command}\n" for each in options[start : start + PACK]))
        run(BIN / "bsub", "-pack", "pack")


@contextmanager
def blocked_cluster(arguments):
    with private_cluster(arguments.folder, CONFIG.format(**vars(arguments))):
        submit(BLOCKERS, "sleep 3600")
        yield


def await_next_job():
    """Returns when a session has reached the end of the queue."""
    run(BIN / "bsub", "-K", "-W", "1", "true", stderr=subprocess.DEVNULL)


def drain(shape, count):
    """Until as many jobs as a tenth of the queue have run."""
    run(BIN / "bkill", *map(str, range(1, len(BLOCKERS) + 1)))
    while shape != "never" and request("status")["jobs"]["PEND"] > count - count // 10:
        time.sleep(count / 10_000)


def kill_all():
    """bkill fails for each job that ends by itself meanwhile."""
    errors = subprocess.run([BIN / "bkill", "0"], capture_output=True, text=True, check=False).stderr
    assert all("already finished" in line for line in errors.splitlines()), errors


def costs(arguments, shape, count):
    options = [SHAPES[shape](number) for number in range(count)]
    with blocked_cluster(arguments):
        return {
            "submit": cpu_of(lambda: submit(options)),
            "bjobs -p": cpu_of(lambda: run(BIN / "bjobs", "-p")),
            "reload": cpu_of(lambda: (run(BIN / "badmin", "reconfig"), await_next_job())),
            "run a tenth": cpu_of(lambda: drain(shape, count)),
            "bkill 0": cpu_of(kill_all),
        }


def growth(arguments):
    print(f"{'CPU seconds of the daemon':<30}{arguments.jobs:>10,}{10 * arguments.jobs:>10,}{'ratio':>8}")
    for shape in arguments.shapes:
        small, large = (costs(arguments, shape, count) for count in (arguments.jobs, 10 * arguments.jobs))
        for step, seconds in small.items():
            ratio = f"{large[step] / seconds:.1f}" if seconds >= 0.05 else "-"  # the clock counts hundredths
            print(f"{shape + ': ' + step:<30}{seconds:>10.2f}{large[step]:>10.2f}{ratio:>8}", flush=True)


def bsub_times(work):
    """The seconds that each bsub of another client took meanwhile, the start of its process included.

    Also the daemon's most CPU seconds while one was connected, which a loaded machine changes far less.
    """
    times, cpu_times, is_over = [], [], threading.Event()
    daemon = psutil.Process(request("options")["pid"])

    def keep_submitting():
        while not (times and is_over.wait(0.05)):
            words = ["-R", f"rusage[mem={BASE - 1 - len(times)}]", "true"]
            times.append(timed(run, BIN / "bsub", *words))
            before = sum(daemon.cpu_times()[:2])
            with patch("xce.client.command.write"):
                Command("bsub", words).run()
            cpu_times.append(sum(daemon.cpu_times()[:2]) - before)

    thread = threading.Thread(target=keep_submitting)
    thread.start()
    try:
        work()
    finally:
        is_over.set()
        thread.join()
    return sorted(times), max(cpu_times)


def latency(arguments):
    count = arguments.pending
    columns = "".join(f"{column:>10}" for column in ("median", "worst", "worst CPU", "the step"))
    print(f"\n{f'bsub of another client, {count:,} pending':<40}{columns}")
    with blocked_cluster(arguments):
        steps = {
            "baseline: none pending": lambda: time.sleep(2),
            "bsub -pack": lambda: submit([SHAPES["mem"](number) for number in range(count)]),
            "nothing else": lambda: time.sleep(2),
            "bjobs": lambda: run(BIN / "bjobs"),
            "bjobs -p": lambda: run(BIN / "bjobs", "-p"),
            "bqueues": lambda: run(BIN / "bqueues"),
            "xce status": lambda: run(XCE, "status"),
            "xce why": lambda: run(XCE, "why", str(count)),
            "the dashboard's totals": lambda: request("census"),
            "closing a host": lambda: (run(BIN / "badmin", "hclose", "n01"), await_next_job()),
            "reload": lambda: (run(BIN / "badmin", "reconfig"), await_next_job()),
            "bkill 0": kill_all,
        }
        for name, work in steps.items():
            began = time.monotonic()
            times, cpu = bsub_times(work)
            figures = "".join(f"{1000 * each:>7.0f} ms" for each in (times[len(times) // 2], times[-1], cpu))
            print(f"{name:<40}{figures}{time.monotonic() - began:>8.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000, help="the smaller of the two queues")
    parser.add_argument("--pending", type=int, default=100_000, help="the queue behind the waits; 0 leaves them out")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--picker", default="fairshare")
    parser.add_argument("--backfill", default="easy")
    add_folder_option(parser)
    arguments = parser.parse_args()
    print(f"{machine()}\n")
    growth(arguments)
    if arguments.pending:
        latency(arguments)


if __name__ == "__main__":
    main()
