"""A large table of unfinished jobs is read by a second process, with the same results and the same checks."""

import os
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest

from xce.journal import Journal, JournalDamaged, live_blocks
from xce.model.blocks import decode_job, records_in
from xce.model.changes import Changes
from xce.model.job import Job
from xce.model.spec import JobSpec, Program, Request

# They do not compress, so that the second process fills its pipe and cannot finish early.
JOBS = [Job(number, JobSpec(Request("ann"), Program(os.urandom(4000))), 0.0) for number in range(1, 1001)]


@pytest.fixture
def journal(tmp_path, monkeypatch):
    monkeypatch.setattr(live_blocks, "MANY_ROWS", 10)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    with closing(Journal(tmp_path / "journal", synced=False)) as journal:
        journal.commit(Changes(JOBS))
        yield journal
    assert not readers()


def readers():
    return [child for child in psutil.Process().children() if live_blocks.__name__ in command_of(child)]


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def jobs_in(blocks):
    return [decode_job(record) for block in blocks for record in records_in(block)]


def test_the_second_process_reads_every_record(journal, monkeypatch):
    monkeypatch.setattr(live_blocks, "_blocks", None)
    assert jobs_in(journal.snapshot(encoded=True).blocks) == JOBS


def test_the_rest_is_read_without_it_if_it_dies(journal):
    blocks = journal.snapshot(encoded=True).blocks
    first = next(blocks)
    (reader,) = readers()
    reader.kill()
    assert jobs_in([first, *blocks]) == JOBS


def test_all_is_read_without_it_if_it_cannot_start(journal, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert jobs_in(journal.snapshot(encoded=True).blocks) == JOBS


def test_all_is_read_without_it_if_the_sites_python_prints_a_notice(journal, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('Note: this Python is no longer supported', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert jobs_in(journal.snapshot(encoded=True).blocks) == JOBS


def test_it_is_not_given_another_journal_of_the_same_path(journal, tmp_path):
    with closing(Journal(tmp_path / "other", synced=False)) as other:
        other.commit(Changes(JOBS[:20]))
    for suffix in ("-wal", "-shm"):
        os.unlink(f"{journal.path}{suffix}")
    os.replace(other.path, journal.path)
    assert jobs_in(journal.snapshot(encoded=True).blocks) == JOBS


@pytest.mark.parametrize("change", ["checksum = checksum + 1", "last = 1"])
def test_a_damaged_row_is_reported(journal, change):
    with closing(sqlite3.connect(journal.path, isolation_level=None)) as database:
        database.execute(f"UPDATE live SET {change} WHERE id = 700")
    with pytest.raises(JournalDamaged, match="job 700 in the table live does not match its checksum"):
        list(journal.snapshot(encoded=True).blocks)
