"""What a start makes of a WAL that was damaged after a crash."""

import os
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.fast.journal.test_journal import waiting
from xce.journal import Journal, commit_mark, copy_journal, lost_commits, schema, set_aside
from xce.model.changes import Changes, ClusterState

JOBS = 30


def submit(journal, job_id):
    journal.commit(Changes([waiting(job_id)], cluster_state=ClusterState(next_id=job_id + 1)), lineage="launcher")


@pytest.fixture
def crashed(tmp_path):
    """The files as a killed daemon leaves them. `earlier-mark` is the mark before the last commit."""
    (running := tmp_path / "running").mkdir()
    with closing(Journal(running / "journal.db")) as journal:
        journal.count_commits()
        for job_id in range(1, JOBS + 1):
            shutil.copy(running / "journal.db-mark", running / "earlier-mark")
            submit(journal, job_id)
        shutil.copytree(running, tmp_path / "crashed")
    return tmp_path / "crashed/journal.db"


def flip(wal, fraction=0.5):
    content = bytearray(wal.read_bytes())
    content[int(len(content) * fraction)] ^= 1
    wal.write_bytes(content)


def start(path):
    with closing(Journal(path)) as journal:
        journal.count_commits()
        snapshot = journal.snapshot()
        return len(list(snapshot.jobs)), snapshot.cluster_state.next_id, journal.lost_commits()


DAMAGE = {
    "header": lambda wal: flip(wal, 0),
    "middle": flip,
    "last commit": lambda wal: flip(wal, 0.9999),
    "truncated": lambda wal: os.truncate(wal, wal.stat().st_size // 3),
    "deleted": os.unlink,
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_missing_commits_are_reported_and_their_ids_stay_used(crashed, kind):
    DAMAGE[kind](wal := crashed.with_name("journal.db-wal"))
    before = wal.read_bytes() if wal.exists() else b""
    assert "acknowledged commit" in lost_commits(crashed)

    jobs, next_id, message = start(crashed)
    assert (jobs < JOBS, next_id) == (True, JOBS + 1)
    assert (f"Job {JOBS} is lost" if jobs == JOBS - 1 else f"Jobs {jobs + 1} to {JOBS} are lost") in message
    assert start(crashed) == (jobs, next_id, message) and lost_commits(crashed) == message
    with closing(Journal(crashed)) as journal:
        assert journal.lineage() != "launcher"

    (copy,) = crashed.parent.glob("journal-damaged-*.db")
    assert b"".join(each.read_bytes() for each in crashed.parent.glob(f"{copy.name}-wal")) == before
    copy.unlink()
    assert start(crashed) == (jobs, next_id, None) and lost_commits(crashed) is None


def test_ids_stay_consecutive_after_an_ordinary_crash(crashed, monkeypatch):
    monkeypatch.setattr(commit_mark, "boot_id", lambda: b"another boot")
    assert start(crashed) == (JOBS, JOBS + 1, None)


def test_a_torn_commit_that_was_never_acknowledged_raises_no_alarm(crashed):
    crashed.with_name("earlier-mark").replace(crashed.with_name("journal.db-mark"))
    flip(crashed.with_name("journal.db-wal"), 0.9999)
    assert start(crashed) == (JOBS - 1, JOBS, None)


def test_ids_are_skipped_when_a_power_cut_may_have_left_the_mark_behind(crashed, monkeypatch):
    crashed.with_name("earlier-mark").replace(crashed.with_name("journal.db-mark"))
    monkeypatch.setattr(commit_mark, "boot_id", lambda: b"another boot")
    flip(crashed.with_name("journal.db-wal"))
    _, next_id, message = start(crashed)
    assert next_id > JOBS and "at least" in message


@pytest.mark.parametrize("damage", [os.unlink, flip, lambda mark: os.truncate(mark, 0)])
def test_a_damaged_mark_raises_no_alarm_and_is_replaced(crashed, damage):
    damage(crashed.with_name("journal.db-mark"))
    assert start(crashed) == (JOBS, JOBS + 1, None)
    assert commit_mark.read_mark(crashed).next_id == JOBS + 1


def test_a_restored_or_new_journal_raises_no_alarm(crashed, tmp_path):
    copy_journal(crashed, backup := tmp_path / "backup.db")
    with closing(Journal(crashed)) as journal:
        journal.count_commits()
        submit(journal, JOBS + 1)
    set_aside(crashed, tmp_path / "replaced.db")
    backup.rename(crashed)
    assert start(crashed) == (JOBS, JOBS + 1, None)
    crashed.unlink()
    assert start(crashed) == (0, 1, None)


def test_a_replicas_position_goes_back_with_its_jobs_so_the_stream_supplies_them_again(tmp_path):
    (running := tmp_path / "running").mkdir()
    with closing(Journal(running / "journal.db", synced=False)) as journal:
        for job_id in range(1, JOBS + 1):
            journal.stage(Changes([waiting(job_id)]), {"position": b"%d" % job_id})
            journal.commit_staged()
        shutil.copytree(running, tmp_path / "crashed")
    flip(tmp_path / "crashed/journal.db-wal")
    with closing(Journal(tmp_path / "crashed/journal.db", synced=False)) as journal:
        assert int(journal.facts("position")["position"]) == len(list(journal.snapshot().jobs)) < JOBS


@pytest.mark.parametrize(("small_file", "checks"), [(2**30, 1), (0, 0)])
def test_an_old_sqlite_checks_a_small_journal_once_and_a_large_one_never(crashed, monkeypatch, small_file, checks):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 26, 0))
    monkeypatch.setattr(schema, "_SMALL_FILE", small_file)
    statements = []
    with closing(Journal(crashed)) as journal:
        journal._database.set_trace_callback(statements.append)
        assert len(list(journal.snapshot().jobs)) == JOBS
    assert sum(each.startswith("PRAGMA quick_check") for each in statements) == checks
