"""A pytest plugin. Its fixture `xce_cluster` gives a test a throw-away cluster, with bsub and the rest on PATH.

    @pytest.mark.xce_cluster(hosts=3, slots=8)
    def test_pipeline(xce_cluster):
        xce_cluster.run("bsub", "-K", "-n", "12", "true")

`xce_session_cluster` is one such cluster for all tests.

pytest loads this module wherever XCE is installed, so the rest of XCE is imported only when a fixture is used.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytest

__all__ = ["ThrowAwayCluster"]

_DEFAULT_SLOTS = 4
_HOST_MEMORY = "16G"


class ThrowAwayCluster:
    """A temporary private cluster, as the fixtures provide it."""

    def __init__(self, home: Path) -> None:
        self.home = home  # XCE_HOME

    def run(self, *words: str | bytes | os.PathLike[str], **options: Any) -> subprocess.CompletedProcess[str]:
        """`subprocess.run`, by default with text, captured output, no input and a failure if the command fails."""
        check = options.pop("check", True)
        no_input = {} if "input" in options else {"stdin": subprocess.DEVNULL}
        defaults = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **no_input}
        result = subprocess.run(words, check=False, **{**defaults, **options})
        if check and result.returncode:
            pytest.fail(f"{words} exited with {result.returncode}: {result.stderr or result.stdout}")
        return result


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"xce_cluster(slots={_DEFAULT_SLOTS}, hosts=None, config=''): shapes the xce_cluster fixture. `hosts` is a "
        "number of pretend hosts (host1, host2, ...) with `slots` each; `config` is TOML text or the Path of a file",
    )


@pytest.fixture
def xce_cluster(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[ThrowAwayCluster]:
    """A running XCE cluster that this test's commands use. Its jobs are killed and its files removed afterwards."""
    marker = request.node.get_closest_marker("xce_cluster")
    yield from _run_cluster(marker.kwargs if marker else {}, tmp_path_factory, monkeypatch)


@pytest.fixture(scope="session")
def xce_session_cluster_options() -> dict[str, Any]:
    """The `slots`, `hosts` and `config` of `xce_session_cluster`. Override this fixture in conftest.py to set them."""
    return {}


@pytest.fixture(scope="session")
def xce_session_cluster(
    xce_session_cluster_options: dict[str, Any], tmp_path_factory: pytest.TempPathFactory
) -> Iterator[ThrowAwayCluster]:
    """As `xce_cluster`, but one for the rest of the session, or of an xdist worker. Jobs stay from test to test."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield from _run_cluster(xce_session_cluster_options, tmp_path_factory, monkeypatch)


def _run_cluster(
    options: Mapping[str, Any], tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Iterator[ThrowAwayCluster]:
    import json

    from xce.client.requests import request as ask
    from xce.client.site import FIXTURE_FILE
    from xce.client.start import start

    config, slots = _config_and_slots(**options)
    home = tmp_path_factory.mktemp("xce")
    (home / FIXTURE_FILE).touch()
    if config:
        (home / "xce.toml").write_bytes(config)
    watchdog = _start_watchdog(home)
    try:
        variables = ask("environment", start(str(home), json.dumps({"slots": slots})))
        monkeypatch.delenv("XCE_SERVER", raising=False)
        monkeypatch.setenv("PATH", str(_commands_folder()), prepend=os.pathsep)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield ThrowAwayCluster(home)
    finally:
        _remove(home)
        watchdog.communicate(b"removed\n")


def _start_watchdog(home: Path) -> subprocess.Popen[bytes]:
    """Start a process that removes the cluster if its input closes without a line, as when pytest is killed."""
    code = "import pathlib, sys, xce.testing; xce.testing._remove(pathlib.Path(sys.argv[1]))"
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r line || exec "$@"', "xce-watchdog", sys.executable, "-P", "-c", code, home],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _config_and_slots(
    *, slots: int | None = None, hosts: int | None = None, config: str | Path = ""
) -> tuple[bytes, int | None]:
    """The configuration file, and the value of --slots."""
    text = config.encode() if isinstance(config, str) else config.read_bytes()
    if hosts is None:
        return text, slots or (None if text else _DEFAULT_SLOTS)
    for number in range(1, hosts + 1):
        text += f'\n[hosts.host{number}]\nslots = {slots or _DEFAULT_SLOTS}\nmem = "{_HOST_MEMORY}"\n'.encode()
    return text, None


def _commands_folder() -> Path:
    from importlib.metadata import files

    installed = (Path(file.locate()).resolve().parent for file in files("xce") or () if file.name == "bsub")
    return next(installed, Path(sys.executable).parent)


def _remove(home: Path) -> None:
    from xce.client.start import start
    from xce.client.stop import stop
    from xce.client.wire import JOURNAL_NAME, LOG_NAME

    (home / "xce.toml").unlink(missing_ok=True)
    if (home / JOURNAL_NAME).exists():
        stop(start(str(home), "{}"), kill=True)  # the test may have stopped the daemon and left jobs running
        print((home / LOG_NAME).read_text(errors="replace"), file=sys.stderr)  # shown only if the test failed
    shutil.rmtree(home, ignore_errors=True)
