"""Restoring a shared cluster from a backup: the documented order, and what is said of the jobs that are lost."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fast.server.helpers import gated, job_id, started
from tests.slow.cluster.harness import Cluster, Machine, attempt, run
from tests.waiting import until
from xce.admin.backup import restore_node
from xce.client.stop import is_running


def test_replace_counts_and_lists_the_jobs_that_it_kills(tmp_path):
    with Cluster(tmp_path, config="[hosts.head]\nslots = 4\n[hosts.haed]\nslots = 4\n") as cluster:
        head = cluster.start()["head"]
        (phantom,) = (
            each for each in json.loads(head.attempt("xce", "doctor", "--json").stdout) if "haed" in str(each)
        )
        assert (phantom["status"], phantom["fix"].endswith("Is haed meant to be head?")) == ("warn", True)

        head.run("bsub", gated("older"))
        older = started(tmp_path / "older")
        head.run("xce", "backup", "backup.db")
        running = job_id(head.run("bsub", "-J", "newer", gated("newer")))
        held = job_id(head.run("bsub", "-H", "true"))
        newer = started(tmp_path / "newer")

        said = head.run("xce", "restore", "backup.db", "--replace")
        assert "Lost: 2 jobs submitted after the backup" in said
        assert "Killed: 1 job that started after the backup" in said
        rows = [line.split() for line in Path(said.split()[-1]).read_text().splitlines()[1:]]
        assert [(row[0], *row[2:4], row[5]) for row in rows] == [
            (running, "RUN", "head", "newer"),
            (held, "PSUSP", "-", "-"),
        ]
        until(lambda: not is_running(newer))
        assert is_running(older)
        assert int(job_id(head.run("bsub", "-H", "true"))) > int(held)


def test_ids_that_a_standby_gives_out_during_a_restore_stay_used(tmp_path):
    with Cluster(tmp_path, [Machine("a", True, True), Machine("b", controller=True)], jobs=False) as cluster:
        a, b = cluster.start().hosts.values()
        until(lambda: b.attempt("xce", "backup", "backup.db").returncode == 0)
        restore_node(b.node, tmp_path / "backup.db", replacing=True)  # b is stopped, with the backup as its seed
        meanwhile = job_id(a.run("bsub", "-H", "true"))
        b.start()
        until(lambda: not b.node.seed.exists())
        assert int(job_id(a.run("bsub", "-H", "true"))) > int(meanwhile)


@pytest.mark.parametrize("names", ["a", "abc"])
def test_every_server_and_controller_is_rebuilt_from_the_keys_and_a_backup(tmp_path, names):
    with Cluster(tmp_path, [Machine(name, True, True) for name in names], jobs=False) as cluster:
        first, *others = cluster.start().hosts.values()
        worker = cluster.add("n1").start()
        cluster.await_hosts()
        held = job_id(worker.run("bsub", "-H", "true"))
        first.run("xce", "backup", "backup.db")
        lost = job_id(worker.run("bsub", gated("lost")))
        process = started(tmp_path / "lost")
        for host in (first, *others):
            host.stop()
            shutil.rmtree(host.folder)

        private = {"XCE_HOME": str(tmp_path / "private")}
        too_early = attempt("xce", "restore", "backup.db", cwd=tmp_path, env=private)
        assert (too_early.returncode, "backup of a shared cluster" in too_early.stderr) == (1, True)
        assert not (tmp_path / "private").exists()
        assert "the private cluster in" in run("xce", "restore", "backup.db", "--private", cwd=tmp_path, env=private)

        run("xce", "cluster", "renew", *names, "--authority", cluster.authority, cwd=tmp_path, env=private)
        for name in names:
            cluster.join(name)
        for host in others:
            host.run("xce", "cluster", "start")
        said = first.run("xce", "restore", "backup.db")
        assert "Changes after the backup are unknown" in said
        assert "kept as" not in said

        cluster.await_hosts(*names, "n1")
        assert not is_running(process)
        assert any(f"Killing job {lost} on n1" in host.log.read_text() for host in (first, *others))
        assert worker.run("bjobs", "-a", "-noheader", "-o", "jobid").split() == [held]
        assert int(job_id(worker.run("bsub", "-K", "true"))) > int(lost)
