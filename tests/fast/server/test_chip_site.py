"""The features of examples/chip-site together, on a private cluster and in the simulator."""

import json
import shutil
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, run
from xce.admin.doctor.node import check_declared_hosts
from xce.import_lsf import import_lsf


@pytest.fixture
def config(home, tmp_path):
    site = shutil.copytree(Path(__file__).parents[3] / "examples/chip-site", tmp_path / "chip-site")
    home.mkdir(parents=True, exist_ok=True)
    (home / "xce.toml").write_text(import_lsf(site, lshosts=site / "saved/lshosts.txt").toml)
    return home / "xce.toml"


def test_a_sweep_gets_its_command_from_the_starter_and_a_preview_has_the_elims_values(config, monkeypatch):
    monkeypatch.setenv("SIM_MODEL", "true")
    run("bsub", "-K", "-P", "alu", "simulate 0")
    swept = run("xce", "map", "--project", "alu", "--items", "1-2", "-k", "--", "simulate", "{}")
    assert swept == "Seed 1 passed\nSeed 2 passed\n"
    assert run("bjobs", "-noheader", "-o", "app", "1", "2").split() == ["sim", "sim"]
    preview = json.loads(run("xce", "config", "preview", config, "--json"))
    assert preview["before"]["never_ran"] == preview["after"]["never_ran"] == []


def test_a_replay_names_the_resource_that_only_an_elim_would_report(config):
    Path("log.csv").write_text("submit,run,requirement\n0,60,select[scratch>100]\n")
    said = attempt("xce", "sim", "run", "log.csv", "--config", config).stderr
    assert "select[scratch>100] is false; the simulator runs no elim, and the configuration gives scratch no" in said


def test_doctor_accepts_a_management_host_with_no_slots():
    roster = {"members": [{"name": name, "roles": ["controller"], "revoked": False} for name in ("head1", "head2")]}
    (finding,) = check_declared_hosts({"head1": 0, "head2": 4}, roster)
    assert finding.detail.endswith("--no-jobs: head2")
