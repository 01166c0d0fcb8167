"""A licence on a shared cluster, whose nodes are not named as their machine is."""

import re
import signal

from tests.fast.licences.farm import stand_in
from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until


def test_a_new_leader_polls_and_pairs_the_running_jobs_checkouts(tmp_path):
    programs, server = stand_in(tmp_path, 2)
    config = f'[resources.sim.flexlm]\ncommand = "{programs}/lmutil lmstat -a"\ninterval = "1s"\n'
    founders = [Machine("hub", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
    (tmp_path / "cluster").mkdir()
    with Cluster(tmp_path / "cluster", founders, config=config) as cluster:
        hub = cluster.start()["hub"]
        leader = until(hub.leader)
        standby = cluster["c2" if leader == "c1" else "c1"]

        def split():
            return re.findall(r"(?:TOTAL_\w+|OTHERS): (\d+)", hub.attempt("blstat").stdout)

        hub.run("bsub", "-m", "hub", "-R", "rusage[sim=1]", f"{programs}/lmrun sim sleep 600")
        until(lambda: split() == ["1", "0", "1", "0"])
        (server / "down").touch()
        cluster[leader].stop(how=signal.SIGTERM)
        until(lambda: standby.leader() == standby.name)
        hub.run("bsub", "-m", "hub", "-R", "rusage[sim=1]", f"{programs}/lmrun sim true")
        until(lambda: "Cannot connect" in hub.run("xce", "why", "2"))
        assert "No job that needs sim starts" in standby.attempt("xce", "doctor").stdout
        (server / "down").unlink()
        hub.run("bwait", "-w", "done(2)")
        until(lambda: split() == ["1", "0", "1", "0"])
        hub.run("bkill", "1")
