"""A HyperQueue server, a worker and a client. It answers each line of JSON with one, until its input ends."""

import importlib.metadata
import json
import os
import sys
import time
from pathlib import Path

from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig

QUIET = {"stdout": None, "stderr": None}


def version(client):
    return importlib.metadata.version("hyperqueue")


def array(client, jobs):
    """The client's own wait looks once a second, so a last task tells the time. Building the job is not counted."""
    job = Job()
    tasks = [job.program(["true"], **QUIET) for _ in range(jobs)]
    job.program(["sh", "-c", "date +%s.%N > ended"], deps=tasks, **QUIET)
    began = time.time()
    client.wait_for_jobs([client.submit(job)])
    return float(Path("ended").read_text()) - began


def start(client, text):
    job = Job()
    job.program(["sh", "-c", f"exec {text}"], **QUIET)  # unlike XCE, it takes no shell text
    began = time.time()
    client.submit(job)
    return began


def main(home, slots):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the server prints a table as it starts
    calls = {call.__name__: call for call in (version, array, start)}
    with LocalCluster(home, WorkerConfig(cores=int(slots))) as cluster:
        client = cluster.client()
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(calls[name](client, *arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
