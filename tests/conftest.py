import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import xce
from xce import testing
from xce.worker.os import cgroups

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# A shell's background job ignores these, and so would the commands to which tests send them.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)

# `make test-front-ends` names other b* commands than the installed ones.
if commands := os.environ.get("XCE_TEST_COMMANDS"):
    testing._commands_folder = lambda: Path(commands)
    os.environ["PATH"] = commands + os.pathsep + os.environ["PATH"]


def shepherds_groups():
    return {group for own, *_ in cgroups.own_groups().values() for group in Path(own).glob("xce-*")}


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    """A test that kills a whole host leaves nobody to remove its empty control groups."""
    before = shepherds_groups()
    try:
        return (yield)
    finally:
        if not hasattr(session.config, "workerinput"):  # under xdist, only once every worker has finished
            for group in shepherds_groups() - before:
                cgroups.remove(str(group))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real-world samples, which is not part of the repository."""
    folder = os.environ.get("XCE_TEST_DATA")
    if not folder:
        pytest.skip("set XCE_TEST_DATA to the folder of real-world samples")
    return Path(folder)


@pytest.fixture
def client(xce_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return xce.Client()
