import os
import socket

import pytest

from tests.fast.client.mock_daemon import MockDaemon
from xce import testing


@pytest.fixture
def listen(tmp_path, monkeypatch):
    """Makes mock daemons, to which nothing leads yet. HOME is the test's folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(testing._commands_folder()), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XCE_SERVER", "XCE_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket(socket.AF_UNIX) as server:
        yield lambda home: MockDaemon(server, home)


@pytest.fixture
def daemon(listen, tmp_path, monkeypatch):
    """A mock of a private cluster's daemon."""
    monkeypatch.setenv("XCE_HOME", str(tmp_path / "home"))
    return listen(tmp_path / "home")
