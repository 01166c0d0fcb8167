"""A job group and its limit outlive the leader."""

import signal

from tests.waiting import until


def test_a_limit_holds_through_a_failover(start_failover_cluster, tmp_path):
    cluster, worker = start_failover_cluster("[hosts.w]\nslots = 4\n")

    def running():
        return worker.attempt("bjobs", "-r", "-noheader", "-o", "jobindex").stdout.split()

    worker.run("bgadd", "-L", "1", "/a/b")
    worker.run("bgadd", "/gone")
    worker.run("bgdel", "/gone")
    worker.run("bsub", "-g", "/a/b/c", "-J", "x[1-3]", "sleep 300", cwd=tmp_path)
    until(lambda: running() == ["1"])
    first = worker.leader()
    cluster[first].stop("controller", how=signal.SIGKILL)
    until(lambda: worker.leader() not in (None, first))
    worker.run("bgmod", "-L", "2", "/a/b")
    until(lambda: running() == ["1", "2"])
    rows = [line.split() for line in worker.run("bjgroup", "-s").splitlines()[1:]]
    assert [(row[0], row[8]) for row in rows] == [("/a", "2/-"), ("/a/b", "2/2"), ("/a/b/c", "2/-")]
    worker.run("bkill", "-r", "0")
