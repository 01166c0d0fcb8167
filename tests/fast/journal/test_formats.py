"""Journals that earlier versions wrote must open whole."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec import msgpack, to_builtins
from msgspec.structs import astuple, fields

from tests.fast.core.scheduler.site import Site
from tests.fast.journal.formats import make
from xce.journal import Journal
from xce.journal.schema import FORMAT_VERSION
from xce.model.changes import Changes
from xce.model.job import FINISHED
from xce.model.selection import Selection
from xce.sim.history import MemoryHistory

FORMATS = Path(make.__file__).parent


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def path(request, tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.db")) as database:
        database.executescript((FORMATS / f"{request.param}.sql").read_text())
    return tmp_path / "journal.db"


def assert_kept(stored, read):
    """A field that was renamed or dropped would be skipped without a word."""
    if isinstance(stored, dict) and not isinstance(read, dict):
        assert stored.get("type", type(read).__name__.lower()) == type(read).__name__.lower()
        attributes = {field.encode_name: field.name for field in fields(read)}
        for name in stored.keys() - {"type"}:
            assert_kept(stored[name], getattr(read, attributes[name]))
    elif isinstance(stored, dict):
        assert stored.keys() == read.keys()
        for name in stored:
            assert_kept(stored[name], read[name])
    elif isinstance(stored, list):
        for one, other in zip(stored, read if isinstance(read, list | tuple) else astuple(read), strict=False):
            assert_kept(one, other)
        assert len(stored) == len(read) if isinstance(read, list | tuple) else len(stored) <= len(fields(read))
    else:
        assert stored == to_builtins(read, builtin_types=[bytes])


def test_every_stored_field_is_read(path):
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT id, last, record FROM live UNION SELECT id, last, record FROM history")
        stored = {(job_id, last): msgpack.decode(record) for job_id, last, record in rows}
        (standing,) = database.execute("SELECT value FROM facts WHERE name = 'standing'").fetchone()
        batches = database.execute("SELECT batch FROM transitions ORDER BY last")
        transitions = [each for (batch,) in batches for each in msgpack.decode(batch)]
    with closing(Journal(path)) as journal:
        snapshot = journal.snapshot()
        assert_kept(stored, {job.key: job for job in (*snapshot.jobs, *journal.finished(Selection()))})
        assert_kept(msgpack.decode(standing), snapshot.cluster_state)
        assert_kept(transitions, [each for _, each in journal.transitions(1, 1000)])
        assert {(use.project, use.user) for use in snapshot.past_use} >= {("chips", "ann"), ("default", "bob")}
        assert journal.lineage() == "0123456789abcdef"
        assert journal.level_sums([make.BEGAN + 200])[0].slot_seconds > 0
        (script,) = (job for job in journal.snapshot().jobs if job.id == journal.submitted_as("ann:key"))
        assert journal.content(script.spec.program.script) == make.SCRIPT
        assert journal.content(script.spec.program.environment) == make.ENVIRONMENT


def test_its_jobs_stand_as_they_did_and_run_to_their_end(path):
    with closing(Journal(path)) as journal:
        stored = {"snapshot": journal.snapshot(), "history": MemoryHistory()}
        stored["history"].commit(Changes(jobs=list(journal.finished(Selection()))))
        site = Site(make.CLUSTER, now=make.BEGAN + 200, utc_offset=0, **stored)
        assert site.states(1, 2, 3, 5, 6, 7, 8) == "DONE EXIT EXIT RUN RUN USUSP SSUSP"
        assert site.states(10, 11, 12, 13, 14) == "PEND PEND DONE RUN PSUSP"
        assert (site.counts(4), site.counts(9)) == ({"DONE": 4, "RUN": 2}, {"PSUSP": 499, "EXIT": 501})
        assert (site.where(5), site.job(6).attempt, site.job(2).outcome.exit_code) == ("h2:h1", 2, 3)
        assert "closed" in site.do("bhosts h3")

        site.do("user ann bresume 7", "user bob bkill 9", "user ann bkill 14", "advance 1d")
        assert site.states(5, 6, 7, 8, 10, 11, 13) == " ".join(["DONE"] * 7)
        assert all(job.state in FINISHED for job in site.controller.select(Selection()))
        assert site.submit() == 15
