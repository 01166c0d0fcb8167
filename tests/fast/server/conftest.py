import os

import pytest

from xce import testing


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An XCE_HOME in which nothing runs yet, under a path too long for a socket's address."""
    folder = tmp_path / ("long and späcious " * 7) / "home"
    monkeypatch.setenv("XCE_HOME", str(folder))
    monkeypatch.delenv("XCE_SERVER", raising=False)
    monkeypatch.setenv("PATH", str(testing._commands_folder()), prepend=os.pathsep)
    yield folder
    testing._remove(folder)
