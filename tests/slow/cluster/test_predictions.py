"""What the predictor has learned outlives the leader."""

import json
import signal

from tests.waiting import until


def test_a_new_leader_makes_the_same_prediction(start_failover_cluster, tmp_path):
    cluster, worker = start_failover_cluster("[hosts.w]\nslots = 4\n")
    worker.run("bsub", "-J", "align[1-5]", "true", cwd=tmp_path)
    worker.run("bwait", "-w", "done(1)")
    worker.run("bsub", "-H", "-J", "align_7", "true", cwd=tmp_path)
    before = json.loads(worker.run("xce", "why", "2", "--json"))["prediction"]
    assert "from your last 5 `align` jobs" in before["text"]
    first = worker.leader()
    cluster[first].stop("controller", how=signal.SIGKILL)
    until(lambda: worker.leader() not in (None, first))
    assert json.loads(worker.run("xce", "why", "2", "--json"))["prediction"] == before
