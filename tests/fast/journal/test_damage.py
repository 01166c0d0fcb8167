"""A journal with every kind of row, in which one byte after another is changed."""

import random
import shutil
from contextlib import closing

import pytest

from tests.fast.journal.formats import make
from xce.journal import Journal, JournalDamaged, JournalError, check_journal
from xce.model.changes import Changes
from xce.model.selection import Selection
from xce.model.spec import digest

PAGE = 4096


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "journal.db"
    with closing(Journal(path, synced=False)) as journal:
        make.fill(journal)
    return path


def at_a_start(journal):
    snapshot = journal.snapshot()
    return [snapshot.cluster_state, snapshot.past_use, list(snapshot.jobs), journal.lineage()]


def on_demand(journal):
    return [
        *journal.finished(Selection()),
        *journal.finished(Selection(users=frozenset({"ann"}), name="array")),
        *(job for job_id in range(15) for job in journal.records(job_id)),
        *journal.records(9, 700),
        *(job for _, job in journal.ended_after((0, 0, 0), 100)),
        *(each for _, each in journal.transitions(1, 1000)),
        *(journal.content(digest(content)) for content in (make.SCRIPT, make.ENVIRONMENT)),
        journal.submitted_as("ann:key") or 14,  # a key that is lost is not a false one
    ]


def outcome(read, path):
    try:
        with closing(Journal(path)) as journal:
            return read(journal)
    except JournalError as error:
        assert str(path) in str(error) and str(error).isprintable()
        return None


def places(content, choose):
    """As many among the few bytes that hold a page together as among the values."""
    used = [place for place, byte in enumerate(content) if byte]
    return [choose.choice(used), choose.randrange(0, len(content), PAGE) + choose.randrange(24)]


@pytest.mark.parametrize("seed", range(3))
def test_a_changed_byte_is_refused_or_changes_nothing(whole, tmp_path, seed):
    content, choose = whole.read_bytes(), random.Random(seed)
    start, later = outcome(at_a_start, whole), outcome(on_demand, whole)
    refusals = 0
    for place in {place for _ in range(60) for place in places(content, choose)}:
        changed = bytearray(content)
        changed[place] ^= 1 << choose.randrange(8)
        (path := tmp_path / f"{place}.db").write_bytes(changed)
        assert outcome(at_a_start, path) in (start, None), place
        found = outcome(on_demand, path)
        if found is None:
            refusals += 1
            assert path.read_bytes() == changed, place
        if found != later:  # where the way to a finished job is damaged, it may be missing, but it is never false
            assert all(each in later for each in found or ()), place
            with pytest.raises(JournalError):
                check_journal(path)
    assert refusals > 10


def test_a_damaged_environment_is_mended_by_the_next_job_that_has_it(whole, tmp_path):
    (path := tmp_path / "journal.db").write_bytes(whole.read_bytes().replace(b"HOME=/home/ann", b"HOME=/home/bob"))
    key = digest(make.ENVIRONMENT)
    with closing(Journal(path)) as journal:
        with pytest.raises(JournalDamaged):
            journal.content(key)
        journal.commit(Changes(contents={key: make.ENVIRONMENT}))
        assert journal.content(key) == make.ENVIRONMENT


def test_the_log_of_a_crashed_daemon_is_left_untouched_too(whole, tmp_path):
    running, crashed = tmp_path / "running", tmp_path / "crashed"
    running.mkdir()
    (running / "journal.db").write_bytes(whole.read_bytes().replace(b"sleep 900", b"sleep 901"))
    with closing(Journal(running / "journal.db")) as journal:
        journal.commit(Changes(submissions={"late": 1}))
        shutil.copytree(running, crashed)
    files = [crashed / "journal.db", crashed / "journal.db-wal"]
    before = [file.read_bytes() for file in files]
    with pytest.raises(JournalDamaged, match="job 5 in the table live"), closing(Journal(files[0])) as journal:
        at_a_start(journal)
    assert [file.read_bytes() for file in files] == before
