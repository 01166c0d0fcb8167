"""A grown reservation, and the predictions behind it, outlive the leader."""

import signal
import sys

from tests.waiting import until

CONFIG = '[queues.normal]\nright_size = "apply"\n[hosts.w]\nslots = 4\nmem = "2G"\n'
WORK = f'{sys.executable} -c \'import os, time; held = b"x" * int(os.environ["MB"]) * 2**20; time.sleep(TIME)\''


def test_a_reservation_stays_grown_through_a_failover(start_failover_cluster, tmp_path):
    cluster, worker = start_failover_cluster(CONFIG)

    def submit(name, megabytes, seconds):
        command = f"MB={megabytes} {WORK.replace('TIME', str(seconds))}"
        worker.run("bsub", "-J", name, "-R", "rusage[mem=500]", command, cwd=tmp_path)

    def reserved():
        return worker.attempt("bhosts", "-noheader", "-o", "reserved_mem", "w").stdout.strip()

    submit("align[1-2]", 1, 0.5)
    worker.run("bwait", "-w", "done(1)")
    submit("align", 300, 300)
    until(lambda: "so its reservation grew to 320 MB" in " ".join(worker.run("xce", "why", "2").split()))
    grown, first = reserved(), worker.leader()
    assert grown.startswith("320")
    cluster[first].stop("controller", how=signal.SIGKILL)
    until(lambda: worker.leader() not in (None, first))
    assert until(reserved) == grown
    worker.run("bkill", "-r", "0")
