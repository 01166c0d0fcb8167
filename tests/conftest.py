import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import xce

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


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
