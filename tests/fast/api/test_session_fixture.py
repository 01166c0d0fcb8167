"""The `xce_session_cluster` fixture, as another project's test suite uses it."""

import json
import sys
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, run
from tests.waiting import until
from xce.client.stop import is_running

CONFTEST = """
import pytest

@pytest.fixture(scope="session")
def xce_session_cluster_options():
    return {"hosts": 2, "slots": 1}
"""

TESTS = """
import os, pathlib, signal, pytest, xce

def test_first(xce_session_cluster, worker_id):
    assert xce.Client().submit(f"echo $$ > {worker_id}.pid; sleep 1000") == 1
    xce_session_cluster.run("sh", "-c", f"until [ -s {worker_id}.pid ]; do sleep 0.02; done")
    pathlib.Path(f"{worker_id}.json").write_text(xce_session_cluster.run("xce", "status", "--json").stdout)

def test_second(xce_session_cluster):
    assert xce.Client().job(1).state == "RUN"
    assert [host.name for host in xce.Client().hosts()] == ["host1", "host2"]

def test_killed(xce_session_cluster):
    os.kill(os.getpid(), signal.SIGKILL)
"""

PYTEST = (sys.executable, "-m", "pytest", "--basetemp=base")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("conftest.py").write_text(CONFTEST)
    Path("test_theirs.py").write_text(TESTS)


def leftovers(worker):
    facts = json.loads(Path(f"{worker}.json").read_text())
    pids = (int(Path(f"{worker}.pid").read_text()), facts["pid"], facts["launcher_pid"])
    return [*filter(is_running, pids), *filter(Path.exists, [Path(facts["home"])])]


def test_each_xdist_worker_has_one_cluster_for_all_its_tests():
    run(*PYTEST, "-n2", "--dist=each", "-k", "not killed", env={"PATH": "/usr/bin:/bin"})
    assert leftovers("gw0") == leftovers("gw1") == []


def test_the_cluster_is_removed_when_pytest_is_killed():
    assert attempt(*PYTEST, env={"PATH": "/usr/bin:/bin"}).returncode == -9
    until(lambda: not leftovers("master"))
