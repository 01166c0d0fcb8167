"""Elastic hosts from a stand-in resource connector plugin, whose machines are nodes on this machine."""

import json
import signal
import sqlite3
from contextlib import closing

from msgspec import msgpack

from tests.fast.elastic import stand_in
from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

CONFIG = """
[queues.normal]
templates = "small"
[queues.local]
[providers.cloud]
type = "resource_connector"
script_path = "{folder}/plugin"
data_path = "{folder}/data"
environment = {{ NODES = "{folder}/cluster" }}
interval = "0.5s"
[templates.small]
provider = "cloud"
max_hosts = 1
slots = 2
mem = "256M"
idle_time = "1s"
"""


def stored_members(controller):
    with closing(sqlite3.connect(f"file:{controller.node.journal}?mode=ro", uri=True)) as database:
        rows = database.execute("SELECT value FROM facts WHERE name LIKE 'member:%'")
        return {msgpack.decode(value)["name"] for (value,) in rows}


def test_a_machine_outlives_its_leader_is_replaced_when_taken_back_and_is_returned_when_idle(tmp_path):
    stand_in.install(tmp_path / "plugin")
    (data := tmp_path / "data").mkdir()
    (data / "requestMachines.sh.instead").write_text(
        "touch began; timeout 120 sh -c 'until [ -e go ]; do sleep 0.1; done'"
    )
    founders = [Machine("hub", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
    with Cluster(tmp_path / "cluster", founders, jobs=False, config=CONFIG.format(folder=tmp_path)) as cluster:
        hub = cluster.start()["hub"]
        leader = until(hub.leader)
        hub.run("bsub", "-q", "local", "true")  # a new host must not take it, even before it is matched to its request
        job = "echo $LSB_HOSTS >> ran; until [ -e finish ]; do sleep 0.1; done"
        hub.run("bsub", job)
        until((data / "began").exists)
        assert "A host of template small is on its way" in hub.run("xce", "why", "2")

        cluster[leader].stop(how=signal.SIGKILL)  # before the provider has answered
        until(lambda: hub.leader() not in (None, leader))
        (data / "go").touch()
        ran = cluster.folder / "ran"
        until(lambda: ran.exists() and "vm1  i-vm1  joined" in hub.run("badmin", "rc", "view"), 120)
        assert stand_in.machines(data) == {"vm1": "running"}

        (data / "vm1.status").write_text("reclaimed")
        until(lambda: ran.read_text().split() == ["vm1", "vm2"], 120)
        (cluster.folder / "finish").touch()
        hub.run("bwait", "-w", "done(2)")
        until(lambda: "Request" not in hub.run("badmin", "rc", "view"))
        assert stand_in.machines(data) == {"vm1": "terminated", "vm2": "terminated"}
        assert "vm" not in hub.attempt("bhosts").stdout
        assert "vm" not in hub.run("xce", "cluster", "hosts")
        until(
            lambda: all(stored_members(cluster[name]) == {"hub", "c1", "c2"} for name in {"c1", "c2"} - {leader}), 120
        )
        token = json.loads((data / "last.json").read_text())["environment"]["XCE_JOIN_TOKEN"]
        late = hub.attempt("xce", "join", token, "--name", "late", "--dir", str(tmp_path / "late"), "--no-start")
        assert "a request for elastic hosts that has ended" in late.stderr
        assert "it was idle" in hub.run("badmin", "hhist", "vm2")
        assert hub.run("bjobs", "-noheader", "-o", "stat", "1").strip() == "PEND"
