"""`xce why`, `xce rerun` and the Python API's requeue, hosts and queues, while the leader changes."""

import json
import signal

import pytest

import xce
from tests.slow.cluster.harness import Cluster, Machine
from xce.api.connection import Connection


def test_failures_and_reruns_outlast_the_leader(tmp_path, monkeypatch):
    founders = [Machine("s", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
    with Cluster(tmp_path, founders, jobs=False) as cluster:
        cluster.start().add("n1").start()
        cluster.await_hosts()
        login = cluster["s"]
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XCE_SERVER", login.variables["XCE_SERVER"])
        client = xce.Client()
        script = "[ $LSB_JOBINDEX = 1 ] || [ -e fixed ] || { echo no input >&2; exit 2; }"
        array = client.submit(script, name="part[1-3]", mem="10MB", stderr="err.%J.%I")
        once = client.submit("echo . >> runs; false")
        held = client.submit("true", hold=True)
        client.wait([array, once])
        reply = Connection(60).ask("rerun", job=str(once), key="a")
        client.wait(once)
        queues = client.queues()

        cluster[login.leader()].stop(how=signal.SIGKILL)
        assert Connection(60).ask("rerun", job=str(once), key="a") == reply
        assert (client.job(once).state, (tmp_path / "runs").read_text()) == ("EXIT", ".\n.\n")
        assert (client.queues(), [host.name for host in client.hosts()]) == (queues, ["n1"])
        with pytest.raises(TimeoutError, match="on hold"):
            client.wait(held, timeout=0)
        why = json.loads(login.run("xce", "why", "part", "--json"))
        assert [(each["indices"], each["stderr"]) for each in why["failures"]] == [("2-3", ["no input"])]
        (tmp_path / "fixed").touch()
        login.run("xce", "rerun", "part[2]")
        client.requeue(f"{array}[3]", state="EXIT")
        assert client.wait(array).elements == {"DONE": 3}
