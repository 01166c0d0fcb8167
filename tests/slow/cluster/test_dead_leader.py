"""A leader whose process dies is replaced without waiting for its lease."""

import signal

import psutil

from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

NEVER_EXPIRING = {"heartbeat": 0.5, "leader_lease": 3000, "host_lease": 6000}


def test_the_lease_of_a_killed_leader_is_released_and_that_of_a_paused_one_is_not(tmp_path):
    founders = [Machine("a", server=True, controller=True), Machine("b", controller=True)]
    with Cluster(tmp_path, founders, timing=NEVER_EXPIRING) as cluster:
        leader, standby = cluster["a"].start("agent", "server", "controller"), cluster["b"]
        assert until(leader.leader) == "a"
        standby.start("agent", "controller")
        cluster.await_hosts()
        until(lambda: "Standing by" in standby.log.read_text())

        process = psutil.Process(leader.processes["controller"].pid)
        process.suspend()
        assert standby.leader(timeout=2) is None
        process.resume()
        assert until(standby.leader) == "a"

        leader.stop("controller", how=signal.SIGKILL)
        assert until(standby.leader) == "b"
        standby.run("bsub", "-K", "-m", "a", "true")
