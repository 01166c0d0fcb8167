"""A parallel job in containers, on a cluster that root runs."""

import json
import os
import sys
from pathlib import Path

import psutil

from tests.slow.cluster.harness import Cluster
from tests.slow.containers.conftest import HOG
from tests.waiting import until


def test_each_host_of_a_job_has_a_container_of_its_user(site, owner, monkeypatch):
    monkeypatch.setattr(sys, "executable", os.path.realpath(site.folder / "bin/python-for-all"))
    monkeypatch.setenv("PYTHONPATH", owner.account.variables["PYTHONPATH"])
    container = f'container = {{ runtime = "{owner.program}", image = "{owner.image}" }}'
    config = (
        f"[cluster]\nkill_grace = 1\n[hosts.head]\nslots = 2\n[hosts.n1]\nslots = 2\n[queues.normal]\n{container}\n"
    )
    folder = site.folder / f"cluster-{owner.runtime}"
    folder.mkdir()
    folder.chmod(0o755)
    with Cluster(folder, config=config, root_jobs=False) as cluster:
        cluster.start().add("n1").start()
        cluster.await_hosts()
        monkeypatch.setitem(owner.account.variables, "XCE_SERVER", cluster["head"].variables["XCE_SERVER"])
        task = "echo $(cat /etc/image) $(id -u) $(readlink /proc/self/ns/mnt)"
        printed = owner.output("-n", "4", "-M", "100", f"blaunch '{task}'").splitlines()
        assert [line.split()[:2] for line in printed] == [["inside", str(owner.account.uid)]] * 4
        assert len(set(printed)) == 2
        until(lambda: not owner.helpers())

        job = owner.finish("-M", "30", HOG)
        assert "TERM_MEMLIMIT" in owner.described(job)
        assert owner.helpers() == []

        # At the limit, the kernel may kill the runtime rather than one of the job's processes.
        go = owner.home / "go"
        job, shell = owner.start((":", f"until [ -e {go} ]; do sleep 0.05; done; {HOG}"), "-M", "30")
        shepherd = next(each for each in shell.parents() if each.uids().real == 0)
        runtime = min(shepherd.children(), key=psutil.Process.create_time)
        Path(f"/proc/{runtime.pid}/oom_score_adj").write_text("1000")
        go.touch()
        owner.wait(job)
        assert "TERM_MEMLIMIT" in owner.described(job)
        assert owner.helpers() == []

        findings = json.loads(cluster["n1"].attempt("xce", "doctor", "--json").stdout)
        assert [each["status"] for each in findings if each["check"] == "containers"] == ["ok"]
