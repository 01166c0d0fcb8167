"""Elims on a real cluster, through the loss of its leader."""

import signal

from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

CONFIG = """
[cluster]
server_dir = "{}"
[resources]
lead = {{ shared = 0, elim = true }}
pair = {{ shared = 0, elim = true, elim_hosts = ["c1", "c2"] }}
own = {{ type = "number", elim = true }}
"""
# Each node reports the digit in its name, and `lead` only as the master.
ELIM = """#!/bin/sh
case $XCE_SERVER in */c1/*) n=1;; */c2/*) n=2;; *) n=3;; esac
for name in $LSF_RESOURCES; do [ $name$LSF_MASTER = leadN ] || echo 1 $name $n; done
exec sleep 600
"""


def test_shared_values_move_to_the_next_host_and_the_next_leader(tmp_path):
    (folder := tmp_path / "etc").mkdir()
    (folder / "elim.site").write_text(ELIM)
    (folder / "elim.site").chmod(0o755)
    (tmp_path / "cluster").mkdir()
    founders = [Machine("hub", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
    with Cluster(tmp_path / "cluster", founders, config=CONFIG.format(folder)) as cluster:
        hub = cluster.start()["hub"]

        def shared():
            return [line.split()[1] for line in hub.attempt("lsload", "-s").stdout.splitlines()[1:]]

        leader = until(hub.leader)
        other = "c2" if leader == "c1" else "c1"
        until(lambda: shared() == [leader[1], "1"])
        hub.run("badmin", "qinact", "-C", "before the failover", "normal")
        cluster[leader].stop(how=signal.SIGKILL)
        until(lambda: shared() == [other[1], other[1]])
        hub.run("badmin", "qact", "normal")
        requirement = f"select[own=={other[1]}] rusage[lead=1,pair=1]"
        assert f"Starting on {other}" in hub.attempt("bsub", "-K", "-R", requirement, "true", cwd=tmp_path).stderr
        log = hub.run("badmin", "hist")
        for words in ("<xce.toml> created", "before the failover", f"Daemon <{other}> became the leader"):
            assert words in log
