import random
import resource
import signal
import sqlite3
from contextlib import closing, contextmanager
from itertools import combinations

import pytest
from msgspec.structs import replace

from xce.journal import Journal, JournalError, history
from xce.model.changes import Changes, ClusterState, PastUse
from xce.model.indices import Indices
from xce.model.job import Job, Outcome, State
from xce.model.selection import Selection
from xce.model.spec import JobSpec, Program, Request, digest


def waiting(job_id, indices=None, name="", user="ann", queue="normal", command=b"true"):
    array = Indices.parse(indices) if indices else None
    return Job(job_id, JobSpec(Request(user, queue), Program(command), name, array), 1.0, array)


def finished(job, ended=2.0, state=State.DONE):
    return replace(job, state=state, outcome=Outcome(ended, 0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a journal?#%41.db"


@pytest.fixture
def journal(path):
    with closing(Journal(path)) as journal:
        yield journal


def test_a_restart_finds_everything_that_was_committed(journal, path):
    jobs = [waiting(2, "1-1000000"), waiting(1, command=b"\xff")]
    standing, use = ClusterState(next_id=3, closed_hosts={"h1": True}), PastUse("p", "g", "ann", 5.0, 9.0)
    journal.commit(Changes(jobs, [], {digest(b"\0x"): b"\0x"}, {"key": 2}, [use], standing), lineage="first")
    journal.commit(Changes([waiting(1, name="renamed")]))

    with closing(Journal(path)) as again:
        snapshot = again.snapshot()
        assert list(snapshot.jobs) == [waiting(1, name="renamed"), jobs[0]]
        assert (snapshot.cluster_state, snapshot.past_use) == (standing, [use])
        assert (again.submitted_as("key"), again.submitted_as("other")) == (2, None)
        assert (again.content(digest(b"\0x")), again.lineage()) == (b"\0x", "first")


def test_finished_records_leave_the_snapshot_and_can_come_back(journal):
    job = waiting(1)
    journal.commit(Changes([job]))
    journal.commit(Changes([finished(job)]))
    assert (list(journal.snapshot().jobs), list(journal.records(1))) == ([], [finished(job)])
    journal.commit(Changes([job], revived=[job.key]))
    assert (list(journal.snapshot().jobs), list(journal.records(1))) == ([job], [])


def test_an_index_finds_the_record_that_holds_it(journal):
    odd, even, single = (finished(waiting(1, indices)) for indices in ("1-9:2", "2-6:2", "8"))
    journal.commit(Changes([odd, even, single, finished(waiting(2, "1-20"))]))
    assert list(journal.records(1)) == [even, single, odd]
    for first, last in combinations(range(1, 12), 2):
        reaching = [job for job in (even, single, odd) if job.indices.first <= last and job.indices.last >= first]
        assert list(journal.records_between(1, first, last)) == reaching
    assert sorted(journal.last_indices(1)) == [job.indices.last for job in (even, single, odd)]
    found = [list(journal.records(1, index)) for index in (1, 4, 5, 6, 8, 9, 10)]
    assert found == [[odd], [even], [odd], [even], [single], [odd], []]


@pytest.mark.parametrize("few", [3, 10_000])
def test_queries_agree_with_the_selection_itself(journal, monkeypatch, few):
    monkeypatch.setattr(history, "MAX_INDEX_MATCHES", few)
    monkeypatch.setattr(history, "PAGE", 7)
    choose = random.Random(few).choice
    long = "x" * history.NAME_PREFIX
    names = ["", "a", "ab", "a[1]?", "é", long + "1", long + "2"]
    jobs = [
        finished(
            waiting(job_id, index, choose(names), choose(["ann", "bob"]), choose(["q", "r"])),
            ended=choose(range(100)),
            state=choose([State.DONE, State.EXIT]),
        )
        for job_id in range(1, 80)
        for index in choose([[None], ["1", "2", "3-9"]])
    ]
    journal.commit(Changes(jobs))
    for _ in range(400):
        selection = Selection(
            users=choose([None, frozenset({"ann"}), frozenset({"ann", "bob"}), frozenset({"\udcff"}), frozenset()]),
            states=choose([None, None, frozenset({State.EXIT, State.PEND}), frozenset({State.RUN})]),
            queue=choose([None, None, "q"]),
            name=choose([None, None, "true", "a*", "*b", "*", long + "*2", *names]),
            ended_after=choose([None, 50, 98]),
        )
        expected = [job for job in jobs if selection.matches(job)]
        assert list(journal.finished(selection)) == expected
        assert list(journal.finished(selection, newest_first=True)) == expected[::-1]


def test_commits_may_happen_during_a_listing(journal):
    journal.commit(Changes([finished(waiting(job_id)) for job_id in range(1, 1001)]))
    seen = []
    for job in journal.finished(Selection()):
        seen.append(job.id)
        if job.id % 200 == 0:
            journal.commit(Changes([waiting(job.id)], revived=[job.key]))
    assert seen == list(range(1, 1001))


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_commit_leaves_no_trace_and_the_next_one_works(journal):
    journal.commit(Changes([waiting(1)]))
    with files_limited_to(100_000):
        with pytest.raises(JournalError, match="Cannot write the journal"):
            journal.commit(Changes([finished(waiting(1)), waiting(2)], contents={b"big": bytes(500_000)}))
        with pytest.raises(JournalError):
            journal.probe()
        assert (list(journal.snapshot().jobs), list(journal.records(1))) == ([waiting(1)], [])
    journal.probe()
    journal.commit(Changes([waiting(2)]))
    assert list(journal.snapshot().jobs) == [waiting(1), waiting(2)]


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("harm", "complaint"),
    [
        (lambda path: execute(path, "PRAGMA user_version = 2"), "has format 2.*Upgrade"),
        (lambda path: execute(path, "PRAGMA application_id = 7"), "not an XCE journal"),
        (lambda path: execute(path, "UPDATE live SET record = x'c1' WHERE id = 900"), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"true", b"trux", 1)), "job .* checksum"),
        (lambda path: execute(path, "DROP INDEX history_name"), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"notes" * 1000), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-20_000]), "damaged"),
    ],
)
def test_a_newer_or_damaged_journal_is_refused_and_left_untouched(path, harm, complaint):
    with closing(Journal(path)) as journal:
        journal.commit(Changes([waiting(job_id) for job_id in range(1, 1001)]))
    harm(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=complaint), closing(Journal(path)) as journal:
        list(journal.snapshot().jobs)
    assert path.read_bytes() == before
