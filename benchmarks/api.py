"""Submitting through the Python API, and serving the dashboard of a large cluster, against a real daemon."""

import argparse
import http.client
import os
import sqlite3
import statistics
import subprocess
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import psutil
from harness import XCE, add_folder_option, machine, private_cluster, timed

import xce
from xce.client.requests import request

HEADER = f"{'median':>10}{'worst':>10}{'CPU':>10}"
CONFIG = """
[resources]
solver = {{ shared = 1 }}
[hosts."n[00001-{hosts:05}]"]
slots = 32
mem = "256G"
"""


def cpu_seconds():
    """Of this process, the dashboard, and the daemon with its copies. Other load on the machine hardly changes it."""
    own, daemon = psutil.Process(), psutil.Process(request("options")["pid"])
    return sum(sum(each.cpu_times()[:4]) for each in (own, *own.children(), daemon))


def measured(work, rounds):
    """The median and the worst seconds, and the mean CPU seconds."""
    before = cpu_seconds()
    times = [timed(work) for _ in range(rounds)]
    return statistics.median(times), max(times), (cpu_seconds() - before) / rounds


def jobs(count):
    """Each has its own name and command. There are 200 kinds of request, and all wait for a licence."""
    return [
        {
            "command": f"./simulate --case {number}",
            "name": f"case-{number}",
            "requirement": f"rusage[mem={1 + number % 200}G,solver=1]",
        }
        for number in range(count)
    ]


def insert_rows(count):
    """The baseline: as many rows into SQLite, in as many synced commits."""
    with closing(sqlite3.connect(f"baseline-{time.time_ns()}.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (record)")
        for _ in range(count // 500):
            database.execute("BEGIN")
            database.executemany("INSERT INTO t VALUES (?)", [(os.urandom(250),) for _ in range(500)])
            database.execute("COMMIT")


def show(name, figures):
    print(f"{name:<50}" + "".join(f"{1000 * each:>7,.0f} ms" for each in figures), flush=True)


def submissions(client, rounds):
    batch = jobs(10_000)
    print(f"{'submitting':<50}{HEADER}")
    show("10,000 jobs in one call", measured(lambda: client.submit_many(batch), rounds))
    show("baseline: as many rows into bare SQLite", measured(lambda: insert_rows(10_000), rounds))
    show("one job in a call", measured(lambda: client.submit(**batch[0]), 100 * rounds))


@contextmanager
def dashboard():
    with subprocess.Popen([XCE, "web", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline().strip())
            assert address.netloc, "the dashboard did not start"
            with closing(http.client.HTTPConnection(address.netloc)) as connection:

                def get(path):
                    connection.request("GET", address.path + path)
                    response = connection.getresponse()
                    response.read()  # empty for the memory chart of a pending job
                    assert response.status == 200, path

                yield get
        finally:
            server.terminate()


@contextmanager
def longest_stall():
    """Of the daemon's answers to a trivial request, while it does other work."""
    times, is_over = [], threading.Event()

    def keep_asking():
        while not is_over.wait(0.01):
            times.append(timed(lambda: request("cluster")))

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield lambda: max(times)
    finally:
        is_over.set()
        thread.join()


def pages(last, rounds):
    paths = [
        *("static/base.css", "", "jobs", f"jobs?before={last // 2}.0", "jobs?state=failed", "jobs?q=case-77"),
        *("jobs?q=no-such-name", "jobs?host=n00007", f"jobs/{last}", "hosts", "hosts?q=n099", "shares", "metrics"),
        *(f"parts/why/{last}", f"parts/memory/{last}", "parts/usage"),
    ]
    with dashboard() as get:
        print(f"{'page (the first is the baseline)':<50}{HEADER}")
        for path in paths:
            show(f"/{path}", measured(lambda path=path: get(path), rounds))
        with longest_stall() as stall:
            for path in paths:
                get(path)
        print(f"longest wait of another client while each is served: {stall() * 1000:.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000, help="waiting jobs; as many more are in the history")
    parser.add_argument("--hosts", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    add_folder_option(parser)
    arguments = parser.parse_args()
    with private_cluster(arguments.folder, CONFIG.format(hosts=arguments.hosts)):
        client = xce.Client()
        print(f"{machine()}, {arguments.hosts:,} hosts\n")
        holder = client.submit("sleep 3600", requirement="rusage[solver=1]")
        submissions(client, arguments.rounds)
        first = client.submit("true", hold=True)
        client.submit_many(jobs(max(0, arguments.jobs - (first - holder))))
        client.kill(range(holder + 1, holder + 1 + arguments.jobs))
        last = client.submit_many(jobs(arguments.jobs))[-1]
        print(f"\n{arguments.jobs:,} jobs waiting, and as many finished")
        pages(last, arguments.rounds)


if __name__ == "__main__":
    main()
