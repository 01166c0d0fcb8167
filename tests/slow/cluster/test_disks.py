"""Nodes whose disk fills or whose files are damaged."""

import errno
import json
import subprocess
from contextlib import contextmanager

import pytest

from tests.fast.server.helpers import job_id
from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until
from xce.cluster.node import LEAST_ROOM
from xce.journal import set_aside


@pytest.fixture
def small_disk(tmp_path):
    """Mounts one where a node's folder will be."""
    mounted = []

    def mount(name):
        (disk := tmp_path / name).mkdir()
        words = ["mount", "-t", "tmpfs", "-o", f"size={LEAST_ROOM + 2**24}", "none", disk]
        if subprocess.run(words, capture_output=True).returncode:
            pytest.skip("mounting a small disk needs root")
        mounted.append(disk)

    yield mount
    for disk in mounted:
        subprocess.run(["umount", "--lazy", disk], check=True)


@contextmanager
def full(folder):
    with (folder / "filler").open("wb", buffering=0) as file, pytest.raises(OSError) as failure:
        while True:
            file.write(bytes(2**20))
    assert failure.value.errno == errno.ENOSPC
    yield
    (folder / "filler").unlink()


def note(host, name):
    return host.roster().get(name, {"problem": "no leader"})["problem"]


def test_a_full_host_gets_no_jobs_and_a_full_server_goes_on_once_there_is_room(tmp_path, small_disk):
    for name in ("s", "n1"):
        small_disk(name)
    with Cluster(tmp_path, [Machine("s", server=True), Machine("c", controller=True)], jobs=False) as cluster:
        user = cluster.start()["c"]
        host = cluster.add("n1")
        cluster.start()
        with full(host.folder):
            until(lambda: note(user, "n1") == "The disk of its folder is full")
            job = job_id(user.run("bsub", "echo kept"))
            assert "PEND" in user.run("bjobs", job)
        user.run("bwait", "-w", f"done({job})")

        with full(cluster["s"].folder):
            until(lambda: "Waiting to write" in user.log.read_text())
        user.run("bsub", "-K", "true")
        assert user.run("bpeek", job).endswith("kept\n")


def test_a_standby_that_could_not_take_over_is_told_of_everywhere(tmp_path):
    with Cluster(tmp_path) as cluster:
        head = cluster.start()["head"]
        standby = cluster.add("standby", "--controller", "--no-jobs")
        standby.node.journal.write_bytes(b"not a journal" * 100)
        standby.start()
        until(lambda: "is damaged" in (note(head, "standby") or ""))
        findings = json.loads(head.attempt("xce", "doctor", "--json").stdout)
        assert "Reporting a problem: standby" in [each["detail"] for each in findings]
        set_aside(standby.node.journal, None)
        until(lambda: note(head, "standby") is None)
