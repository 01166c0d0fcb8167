"""The Python API on a login machine, while the leader changes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import xce
from tests.fast.server.helpers import gated, release, started
from tests.slow.cluster.harness import Cluster, Machine


def test_waiting_events_and_output_outlast_the_leader(tmp_path, monkeypatch):
    founders = [Machine("s", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
    with Cluster(tmp_path, founders, jobs=False) as cluster, ThreadPoolExecutor() as pool:
        cluster.start().add("n1").start()
        cluster.await_hosts()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XCE_SERVER", cluster["s"].variables["XCE_SERVER"])
        client = xce.Client()
        stream = client.events()
        job = client.submit(gated("work", "echo before and after"))
        waiting = pool.submit(client.wait, job)
        started("work")
        assert [next(stream).state, next(stream).state] == ["PEND", "RUN"]

        cursor = stream.cursor
        cluster[cluster["s"].leader()].stop(how=signal.SIGKILL)
        release("work")
        last = next(stream)
        assert (last.state, waiting.result().hosts) == ("DONE", {"n1": 1})
        assert list(client.events(after=cursor, timeout=0)) == [last]
        assert (client.output(job), client.output(job, last=6)) == ("before and after\n", "after\n")
        assert 'xce_hosts{state="open"} 1.0' in cluster["s"].run("xce", "metrics")
