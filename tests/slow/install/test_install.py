"""The package as users get it. These tests need a package index: run them with `make test-install`."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, run
from xce.client.command import COMMANDS
from xce.client.installed import COMPILED, SCRIPT

CHECKOUT = Path(__file__).parents[3]


def wheel_from_sdist():
    run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
    return next(Path("dist").glob("*.whl"))


def compiled_wheel(monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    monkeypatch.setenv("CFLAGS", "-Werror")
    wheel = wheel_from_sdist()
    assert wheel.name.endswith(f"-py3-none-{sysconfig.get_platform().replace('-', '_')}.whl")
    return wheel


def wheel_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CC", "/nowhere/cc")
    wheel = wheel_from_sdist()
    assert wheel.name.endswith("-py3-none-any.whl")
    return wheel


def git_url(_):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize(
    ("source", "kind"), [(compiled_wheel, COMPILED), (wheel_without_a_compiler, SCRIPT), (git_url, "")]
)
def test_an_installed_copy_runs_a_job_with_no_set_up(source, kind, tmp_path, monkeypatch):
    monkeypatch.delenv("XCE_FRONT_END", raising=False)
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--constraint", CHECKOUT / "constraints.txt", source(monkeypatch))
    assert set(os.listdir("venv/bin")) >= {"xce", *COMMANDS}
    assert set(os.listdir("venv/share/man/man1")) == {f"{name}.1" for name in COMMANDS}
    Path("work.sh").write_text("#!/bin/sh\necho ran with $LSB_DJOB_NUMPROC\n")
    Path("work.sh").chmod(0o755)
    bare = {"PATH": f"{tmp_path}/venv/bin:/usr/bin:/bin", "HOME": str(tmp_path)}
    try:
        run("bsub", "-K", "-R", "rusage[mem=10M]", "-o", "out.%J", "./work.sh", env=bare)
        assert "-R REQUIREMENT" in run("man", "bsub", env=bare)
        assert "ran with 1" in Path("out.1").read_text()
        assert f"{tmp_path}/.local/state/xce/" in run("xce", "status", env=bare)
        assert "Job <2> is submitted" in run("bsub", "-H", input="true", env=bare)
        assert f"bsub is {tmp_path}/venv/bin/bsub, {kind}" in " ".join(
            attempt("xce", "doctor", env=bare).stdout.split()
        )
    finally:
        attempt("xce", "down", "--kill", env=bare)
