"""A node whose socket or lock is deleted, or that runs out of descriptors."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.slow.cluster.harness import Cluster, Machine, environment
from tests.waiting import until
from xce.cluster.admin.local_node import lock_holder


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    founders = [Machine("a", server=True, controller=True)]
    with Cluster(tmp_path_factory.mktemp("limits"), founders, jobs=False, config="[hosts.n1]\nslots = 50\n") as cluster:
        cluster.start()
        node = cluster.add("n1")
        node.prefix = ("prlimit", "--nofile=64")
        node.start()
        node.prefix = ()
        cluster.await_hosts()
        yield node


def test_a_deleted_socket_and_lock_come_back(host):
    pid, mode = lock_holder(host.node.lock), host.node.socket.stat().st_mode
    host.node.socket.unlink()
    host.node.lock.unlink()
    until(lambda: host.node.socket.exists() and lock_holder(host.node.lock) == pid)
    host.run("lsid")
    assert host.node.socket.stat().st_mode == mode


def test_clients_and_jobs_wait_for_descriptors(host, tmp_path):
    host.run("bsub", "-H", "-J", "a[1-50]", "sleep 1", cwd=tmp_path)
    with ExitStack() as stack:
        waiting = []
        for _ in range(24):
            process = subprocess.Popen(["bwait", "-w", "done(a)"], env=environment(**host.variables))
            waiting.append(stack.enter_context(process))
            stack.callback(process.kill)
        until(lambda: "only 64 files" in host.attempt("xce", "doctor").stdout)
        host.run("bresume", "-J", "a")
        assert [process.wait(120) for process in waiting] == [0] * 24
    assert "only 64 files" in (host.folder / "worker/log").read_text()
    assert "Traceback" not in host.log.read_text()
