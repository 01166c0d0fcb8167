"""Advance reservations on a real cluster."""

import signal
import time

from tests.waiting import until


def test_a_reservation_holds_through_a_failover(start_failover_cluster, tmp_path):
    cluster, worker = start_failover_cluster("[hosts.w]\nslots = 2\n")

    def state(job):
        return worker.attempt("bjobs", "-noheader", "-o", "stat", job).stdout.strip()

    begin, end = (time.strftime("%Y:%m:%d:%H:%M", time.localtime(time.time() + n)) for n in (1800, 7200))
    worker.run("brsvadd", "-s", "-m", "w", "-b", begin, "-e", end)
    worker.run("bsub", "-W", "60", "true", cwd=tmp_path)
    first = worker.leader()
    cluster[first].stop("controller", how=signal.SIGKILL)
    until(lambda: worker.leader() not in (None, first))
    worker.run("bsub", "-K", "-W", "5", "true", cwd=tmp_path)
    assert "advance reservation (system#0)" in worker.run("bjobs", "-p", "1")
    worker.run("brsvdel", "system#0")
    until(lambda: state("1") == "DONE")
    assert worker.run("badmin", "hist").count("Reservation <system#0>") == 2
