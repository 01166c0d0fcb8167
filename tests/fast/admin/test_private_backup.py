"""`xce backup`, `restore` and `doctor` on a private cluster."""

import fcntl
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, bsub, crash, field, finish, gated, release, run, started
from xce.server.process import journal_host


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
    assert re.search(r"Journal <\S+> restored by administrator <\S+> \(from first.db\)", run("badmin", "mbdhist"))
    assert field("jobid") == [held]
    assert int(bsub("-H", "true")) > int(forgotten)
    assert [path.name for path in Path().iterdir()] == ["first.db"]


def test_a_damaged_journal_is_found_and_replaced_but_not_by_a_damaged_backup(xce_cluster):
    held = bsub("-H", "true")
    run("xce", "backup", "good.db")
    forgotten = bsub("-H", "true")
    run("xce", "down")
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
    assert int(bsub("-H", "true")) > int(forgotten)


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


@pytest.mark.xce_cluster(config="[hosts.n1]\nslots = 2\n")
def test_doctor_names_pretend_hosts(xce_cluster):
    (hosts,) = (each for each in json.loads(run("xce", "doctor", "--json")) if each["check"] == "hosts")
    assert (hosts["status"], hosts["detail"].endswith(": n1")) == ("warn", True)


@pytest.mark.parametrize("journal", ["sound", "lost"])
def test_a_restore_reuses_no_running_jobs_id_and_repeats_no_run(xce_cluster, journal):
    older = bsub(gated("older"))
    started("older")
    run("xce", "backup", "backup.db")
    newer = bsub(gated("newer"))
    started("newer")
    release("older")
    finish(older)
    run("xce", "down")
    if journal == "lost":
        for path in xce_cluster.home.glob("journal.db*"):
            path.unlink()
    said = run("xce", "restore", "backup.db", "--replace")
    assert ("Left running: 1 job" if journal == "sound" else "are unknown") in said
    assert int(bsub("-H", "true")) > int(newer)
    release("newer")
    finish(older)
    assert len(Path("older.started").read_text().split()) == 1


@pytest.mark.parametrize("evidence", ["lock", "record"])
def test_a_journal_that_another_host_has_open_is_left_alone(xce_cluster, evidence):
    """Over NFS, a daemon's socket refuses other hosts. Its lock shows on some mounts, and its record on all."""
    home = xce_cluster.home
    bsub("-H", "true")
    run("xce", "backup", "backup.db")
    crash()
    record, index = home / journal_host.FILE_NAME, home / "journal.db-shm"
    assert record.read_text().strip() == os.uname().nodename
    index.unlink()  # any connection would make it again
    with (home / "daemon.lock").open("ab") as lock:
        if evidence == "lock":
            record.unlink()
            fcntl.flock(lock, fcntl.LOCK_EX)
        else:
            record.write_text("login2\n")
        init = ["cluster", "init", "lab", "--server", "head", "--authority", "keys", "--from"]
        for words in (
            ["doctor"],
            ["backup", "second.db"],
            ["restore", "backup.db", "--replace"],
            ["restore", home / "journal.db", "--replace"],
            [*init, home],
            [*init, home / "journal.db"],
        ):
            result = attempt("xce", *words)
            assert result.returncode == 1, result
            assert evidence == "lock" or "in use on login2" in result.stdout + result.stderr
            assert not index.exists(), words
    record.unlink(missing_ok=True)
    run("xce", "backup", "second.db")


def test_a_second_daemon_is_refused_where_locks_do_not_reach_other_hosts(tmp_path, monkeypatch):
    record = tmp_path / journal_host.FILE_NAME
    record.write_text("login2\n")
    with monkeypatch.context() as patch:
        patch.setattr(journal_host, "mount_of", lambda _: ("nfs", ["rw", "nolock"]))
        with pytest.raises(journal_host.InUseElsewhere, match="login2"), journal_host.recorded(tmp_path):
            pass
    with journal_host.recorded(tmp_path):  # here the lock proves that login2's daemon has ended
        assert record.read_text().strip() == os.uname().nodename
    assert not record.exists()
