"""`xce backup`, `restore` and `doctor` on a private cluster."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.daemon.helpers import attempt, bsub, field, run


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_backup_brings_jobs_back_and_no_id_is_used_twice(xce_cluster):
    held = bsub("-H", "echo kept")
    run("xce", "backup", "first.db")
    assert Path("first.db").stat().st_mode & 0o777 == 0o600
    assert "exists" in attempt("xce", "backup", "first.db").stderr
    forgotten = bsub("-H", "true")

    assert "xce down" in attempt("xce", "restore", "first.db").stderr
    run("xce", "down")
    assert "--replace" in attempt("xce", "restore", "first.db").stderr
    assert "is kept as" in run("xce", "restore", "first.db", "--replace")
    assert field("jobid") == [held]
    assert int(bsub("-H", "true")) > int(forgotten)
    assert [path.name for path in Path().iterdir()] == ["first.db"]


def test_a_damaged_journal_is_found_and_replaced_but_not_by_a_damaged_backup(xce_cluster):
    held = bsub("-H", "true")
    run("xce", "down")
    run("xce", "backup", "good.db")
    good, journal = Path("good.db").read_bytes(), xce_cluster.home / "journal.db"
    journal.write_bytes(b"ruin" * 2000)
    Path(f"{journal}-wal").unlink(missing_ok=True)
    doctor = attempt("xce", "doctor")
    assert (doctor.returncode, "Fix: If it is damaged, run 'xce restore" in doctor.stdout) == (1, True)

    for content in (b"", good[: len(good) // 2], good[:4096] + b"\xff" * 4096 + good[8192:]):
        Path("bad.db").write_bytes(content)
        assert "damaged" in attempt("xce", "restore", "bad.db", "--replace").stderr
        assert journal.read_bytes().startswith(b"ruin")
    run("xce", "restore", "good.db", "--replace")
    assert field("jobid") == [held]


def test_doctor_needs_no_cluster_library_and_finds_a_wrong_configuration(xce_cluster):
    lacking = "import sys; sys.modules.update(nats=None, cryptography=None); from xce.cli import main; main()"

    def xce(*words):
        return subprocess.run([sys.executable, "-c", lacking, *words], capture_output=True, text=True)

    well = xce("doctor", "--json")
    assert well.returncode == 0, well
    assert {each["check"] for each in json.loads(well.stdout)} >= {"version", "daemon", "journal", "cgroups", "disk"}
    assert "[cluster]" in xce("cluster", "hosts").stderr

    (xce_cluster.home / "xce.toml").write_text("[clustre]\n")
    (failed,) = (each for each in json.loads(xce("doctor", "--json").stdout) if each["status"] == "fail")
    assert (failed["check"], "cluster" in failed["detail"]) == ("configuration", True)
