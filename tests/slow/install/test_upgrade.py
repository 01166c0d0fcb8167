"""An upgrade from each release, in place and with jobs running. It needs a package index: see `make test-install`."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, bsub, field, finish, gated, release, run, started, status
from xce.client.stop import is_running

CHECKOUT = Path(__file__).parents[3]
RELEASES = ["8077eb8"]


def install(source):
    run("venv/bin/pip", "install", "--constraint", CHECKOUT / "constraints.txt", source)


@pytest.fixture(params=RELEASES)
def released(request, tmp_path, monkeypatch):
    """A released XCE on PATH, with a cluster of its own."""
    if not shutil.which("git") or attempt("git", "-C", CHECKOUT, "cat-file", "-e", request.param).returncode:
        pytest.skip(f"needs the git history, with commit {request.param}")
    run("git", "-C", CHECKOUT, "archive", "--prefix=xce/", "-o", tmp_path / "released.tar.gz", request.param)
    run(sys.executable, "-m", "venv", "venv")
    install("released.tar.gz")
    monkeypatch.setenv("PATH", f"{tmp_path}/venv/bin:/usr/bin:/bin")
    monkeypatch.setenv("XCE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XCE_SERVER", raising=False)
    run("xce", "up", "--slots", "8")
    yield
    attempt("xce", "down", "--kill")


def test_jobs_and_history_survive_an_upgrade(released):
    failed = bsub("exit 3")
    finish(failed)
    ends_meanwhile, ends_later, killed = (bsub("-o", f"{name}.out", gated(name, f"echo {name}")) for name in "abc")
    pids = {name: started(name) for name in "abc"}
    literal = bsub("-H", "echo", "a", "|", "wc")
    waiting = bsub("-w", f"done({ends_later})", "-J", "after[1-3]", "touch after.$LSB_JOBINDEX")
    old_launcher = status()["launcher_pid"]

    install(CHECKOUT)
    # The old daemon and its launcher serve the new commands until the restart.
    assert run("bsub", "-I", "echo served").endswith("served\n")
    run("xce", "down")
    release("a")
    run("xce", "up")

    finish(ends_meanwhile)
    assert field("stat", failed, ends_meanwhile, ends_later, killed) == ["EXIT", "DONE", "RUN", "RUN"]
    assert is_running(pids["b"])
    run("bkill", killed)
    release("b")
    run("bresume", literal)
    finish(killed, literal, waiting)
    assert field("stat exit_code", failed) == ["EXIT", "3"]
    assert field("stat", ends_later, killed) == ["DONE", "EXIT"]
    assert not is_running(pids["c"])
    assert [Path(f"{name}.started").read_text().count("\n") for name in "abc"] == [1, 1, 1]
    assert "\nb\n" in Path("b.out").read_text()
    assert run("bpeek", literal).endswith("a | wc\n")
    assert all(os.path.exists(f"after.{index}") for index in (1, 2, 3))

    # New jobs get the new launcher.
    assert status()["launcher_pid"] != old_launcher and not is_running(old_launcher)
