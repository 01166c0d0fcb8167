"""How the build chooses between the C front end and Python scripts."""

import os
import shutil
import sys

import pytest

from tools import build_commands
from xce.admin.doctor.machine import check_commands
from xce.client import installed
from xce.client.command import COMMANDS

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds into the test's folder with the given variables, and returns the kind of its bsub."""

    def build(**variables):
        for name in ("XCE_FRONT_END", "CC", "CPPFLAGS", "CFLAGS", "LDFLAGS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        is_compiled = build_commands.build(tmp_path, sys.executable)
        assert set(os.listdir(tmp_path)) == {*build_commands.COMMANDS, *(["xce-client"] if is_compiled else [])}
        monkeypatch.setenv("PATH", str(tmp_path))
        kind = installed.command_kind(tmp_path / "bsub")
        assert kind in check_commands().detail
        assert is_compiled == (kind == installed.COMPILED)
        return kind

    return build


@pytest.mark.parametrize(
    "variables", [{"XCE_FRONT_END": "python"}, {"CC": "/nowhere/cc"}, {"CC": "false"}, {"LDFLAGS": "-lnowhere"}]
)
def test_scripts_are_built_on_request_or_without_a_working_compiler(build, variables, tmp_path):
    assert build(**variables) == installed.SCRIPT
    assert all(os.access(tmp_path / name, os.X_OK) for name in COMMANDS)


@pytest.mark.parametrize(("choice", "message"), [("c", "cannot be compiled"), ("C++", "must be auto, c or python")])
def test_a_choice_that_cannot_be_met_fails_the_build(build, choice, message):
    with pytest.raises(SystemExit, match=message):
        build(XCE_FRONT_END=choice, CC="false")


@needs_compiler
def test_a_warning_does_not_cost_a_user_the_front_end(build, monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(build_commands, "COMMANDS", ("bsub", "bwait"))
    assert build(CFLAGS="-Wpadded") == installed.COMPILED
    assert "-Wpadded" in capfd.readouterr().err
    assert installed.command_kind(tmp_path / "bwait") == installed.SCRIPT


def test_another_program_is_not_taken_for_a_command():
    assert [installed.command_kind(path) for path in ("/bin/sh", "/etc/passwd", "/nowhere")] == [None] * 3
