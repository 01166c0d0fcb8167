"""The package as users get it. These tests need a package index: run them with `make test-install`."""

import os
import sys
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, run
from xce.client.command import COMMANDS

CHECKOUT = Path(__file__).parents[3]


def wheel_from_sdist():
    run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
    return next(Path("dist").glob("*.whl"))


def git_url():
    if not (CHECKOUT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_an_installed_copy_runs_a_job_with_no_set_up(source, tmp_path):
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--constraint", CHECKOUT / "constraints.txt", source())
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
    finally:
        attempt("xce", "down", "--kill", env=bare)
