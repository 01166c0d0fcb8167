import pytest

import xce


@pytest.fixture
def client(xce_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return xce.Client()
