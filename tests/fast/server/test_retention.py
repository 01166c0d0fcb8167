import os
import sqlite3
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.fast.server.helpers import attempt, bsub, finish, gated, release, run, started
from tests.slow.faults.simulation.kernel import EPOCH
from tests.slow.faults.simulation.users import Users
from tests.slow.faults.simulation.world import simulated
from tests.waiting import until
from xce.config import read_config
from xce.journal import Journal
from xce.journal.prune import BATCH_ROWS
from xce.model import dependency
from xce.model.changes import Changes, ClusterState, Transition
from xce.model.errors import ConfigError
from xce.model.indices import Indices
from xce.model.job import Job, Outcome, State
from xce.model.selection import Selection
from xce.model.spec import JobSpec, Program, Request
from xce.model.sweep import Piece, Sweep, block_key, failures_key, output_key, released_key
from xce.server.retention import Retention
from xce.worker.spool_retention import prune_spool

HOUR = 3600
NOW = 1000 * HOUR


def job(job_id, hours_ago=None, index=None, script=None, after=None, sweep=None):
    """One that ended so long ago, or else waits."""
    spec = JobSpec(Request("ann", "normal"), Program(b"true", script=script), sweep=sweep)
    made = Job(job_id, spec, 0, index and Indices.one(index), condition=after and dependency.Test("done", after))
    return made if hours_ago is None else replace(made, state=State.DONE, outcome=Outcome(NOW - hours_ago * HOUR, 0))


class Pruned:
    def __init__(self, journal):
        self.journal, self.awaited, self.now = journal, set(), NOW
        self.retention = Retention(journal, NOW, self.awaited.__contains__)
        self.configure('keep_history = "10h"')

    def configure(self, line):
        self.config = read_config(f"[cluster]\n{line}\n[hosts.h]".encode(), "xce.toml")
        self.turn()

    def turn(self, **news):
        changes = Changes(**news)
        self.retention.step(changes, self.config, self.now)
        self.journal.commit(changes)
        return changes

    def make_pass(self, **news):
        """`news` come in its second turn."""
        self.now += HOUR
        turns = [self.turn(), self.turn(**news)]
        while self.retention.is_busy:
            turns.append(self.turn())
        return turns

    def ids(self):
        return sorted({each.id for each in self.journal.finished(Selection())})

    def contents(self):
        return {key for keys in self.journal.inventory().content_keys() for key in keys}


@pytest.fixture
def site(tmp_path):
    with closing(Journal(tmp_path / "journal.db", synced=False)) as journal:
        yield Pruned(journal)


def test_everything_is_kept_by_default(site):
    site.configure("")
    site.turn(jobs=[job(1, 900)], contents={b"unused": b""})
    assert not any(site.make_pass() + site.make_pass())
    assert (site.ids(), site.contents()) == ([1], {b"unused"})


def test_old_jobs_go_with_all_that_only_they_needed(site):
    jobs = [job(1, 20, script=b"own"), job(2, 20, script=b"shared"), job(3, 1, script=b"shared"), job(4, script=b"due")]
    contents = dict.fromkeys([b"own", b"shared", b"due"], b"text")
    site.turn(jobs=jobs, contents=contents, submissions={"a": 1, "c": 3, "d": 4}, cluster_state=ClusterState(next_id=5))
    site.make_pass()
    site.make_pass()
    assert (site.ids(), site.contents()) == ([3], {b"shared", b"due"})
    assert [site.journal.submitted_as(key) for key in "acd"] == [None, 3, 4]
    assert site.journal.snapshot().cluster_state.next_id == 5


def test_an_array_stays_whole_until_its_last_element_is_old(site):
    ages = {1: (20, 1, 20), 2: (1, 20), 3: (20, None), 4: (20, 30)}
    site.turn(jobs=[job(n, age, index) for n in ages for index, age in enumerate(ages[n], 1)])
    site.make_pass()
    assert [len(list(site.journal.records(n))) for n in ages] == [3, 2, 1, 0]


def test_a_job_stays_while_something_waits_on_it(site):
    site.turn(jobs=[*(job(n, 20) for n in range(1, 6)), job(6, after=1), job(7, 1, after=2)])
    site.awaited.add(3)
    site.make_pass(jobs=[job(8, after=4)])
    assert site.ids() == [1, 2, 3, 4, 7]


def test_what_comes_into_use_during_a_pass_is_spared(site):
    site.journal.commit(Changes([job(1, 20), job(2, 20)], contents={b"again": b"", b"unused": b""}))
    site.make_pass(jobs=[job(1, script=b"again")], revived=[(1, 0)], contents={b"for a job to come": b""})
    assert (site.ids(), site.contents()) == ([], {b"again", b"for a job to come"})
    assert [each.id for each in site.journal.snapshot().jobs] == [1]


def test_each_turn_deletes_only_a_stretch(site):
    site.turn(jobs=[*(job(1, 20, index) for index in range(1, 1001)), *(job(n, 20) for n in range(2, 1000))])
    sizes = [len(changes.expired.records) for changes in site.make_pass() if changes.expired]
    assert (max(sizes), sum(sizes), site.ids()) == (BATCH_ROWS, 1998, [])


def test_a_longer_period_takes_effect_in_the_middle_of_a_pass(site):
    site.turn(jobs=[job(1, 20)])
    site.now += HOUR
    site.turn()
    site.configure('keep_history = "100h"')
    site.make_pass()
    assert site.ids() == [1]


def test_old_events_go_and_their_numbers_are_not_used_again(site):
    def event(hours_ago):
        site.turn(transitions=[Transition(NOW - hours_ago * HOUR, 1, None, "ann", State.PEND, None)])

    for _ in range(700):
        event(20)
    site.make_pass()
    event(0)
    assert [number for number, _ in site.journal.transitions(1, 1000)] == [700, 701]


def test_a_sweep_loses_its_output_first_and_the_rest_with_its_record(site):
    items = block_key("ann", b"chunk")
    contents = dict.fromkeys([items, *(key(n, 0) for key in (failures_key, output_key) for n in (1, 2))], b"")
    sweep = Sweep((Piece(5, b"chunk"),))
    site.journal.commit(Changes([job(1, 20, sweep=sweep), job(2, sweep=Sweep())], contents=contents))
    site.configure('keep_output = "10h"')
    site.make_pass()
    assert site.contents() == {*contents, released_key(1)} - {output_key(1, 0)}
    site.configure('keep_history = "10h"')
    site.make_pass()
    site.make_pass()
    assert site.contents() == {failures_key(2, 0), output_key(2, 0)}


@pytest.mark.parametrize("value", ["0", "30", '"-1d"', '"soon"'])
def test_a_period_that_is_too_short_or_is_none_is_refused(value):
    with pytest.raises(ConfigError, match=r"cluster\.keep_history"):
        read_config(f"[cluster]\nkeep_history = {value}\n[hosts.h]".encode(), "xce.toml")


def test_the_spool_loses_only_old_output_of_jobs_that_have_ended(tmp_path):
    spool = tmp_path / "spool"
    kept = ["0/2.out", "0/3.2.out", "0/notes.txt", "mine/4.out", "0/new.out", "0/5.out"]
    for name in ["0/1.out", "0/3.1.out", "1/1000.out", *kept]:
        (spool / name).parent.mkdir(parents=True, exist_ok=True)
        (spool / name).touch()
        os.utime(spool / name, (0, 200 if name == "0/5.out" else 50))
    (spool / "2").mkdir()
    os.utime(spool / "2", (0, 50))
    list(prune_spool(tmp_path, 100, {(2, 0), (3, 2)}))
    assert {str(path.relative_to(spool)) for path in spool.rglob("*")} == {"0", "1", "mine", *kept}


def test_a_daemon_forgets_an_old_job_and_its_output(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home.mkdir(parents=True)
    (home / "xce.toml").write_text('[cluster]\nkeep_history = "1m"\n')
    with closing(Journal(home / "journal.db")) as journal:
        journal.commit(Changes([job(1, 20)], submissions={"key": 1}, cluster_state=ClusterState(next_id=2)))
    quiet = bsub(f"echo early; {gated('quiet')}")
    started("quiet")
    for name in ("1.out", f"{quiet}.out"):
        (home / "spool/0" / name).touch()
        os.utime(home / "spool/0" / name, (0, 0))
    run("bjobs", "1")

    until(lambda: not (home / "spool/0/1.out").exists() and "not found" in attempt("bjobs", "1").stderr)
    assert "No matching job" in attempt("bsub", "-w", "done(1)", "true").stderr
    release("quiet")
    finish(quiet)
    assert (home / f"spool/0/{quiet}.out").stat().st_mtime > time.time() - 60
    assert "early" in run("bpeek", quiet)
    with closing(sqlite3.connect(home / "journal.db")) as database:
        assert database.execute("SELECT id FROM submissions").fetchall() == [(2,)]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_standby_forgets_the_same_jobs_and_each_host_prunes_its_spool():
    with simulated(1) as world:
        world.build_cluster('[cluster]\nroot_jobs = true\nkeep_history = "1m"\n')
        outputs = [machine.folder / "spool/0/1.out" for machine in world.machines if machine.name != "c3"]
        for path in outputs:
            path.parent.mkdir(parents=True)
            path.touch()
            os.utime(path, (EPOCH, EPOCH))
        users, standby = Users(world), world.machines[2].folder / "journal.db"

        def on_standby(table):
            with closing(sqlite3.connect(standby)) as database:
                return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]

        world.run_for(3)
        users.type("bsub", "-J", "a[1-3]", "sleep", "1", "0", name="first")
        world.run_for(50)
        assert [on_standby(table) for table in ("history", "contents", "submissions")] == [3, 1, 1]
        assert all(path.exists() for path in outputs)
        world.run_for(40)
        assert [on_standby(table) for table in ("history", "contents", "submissions")] == [0, 0, 0]
        assert not any(path.exists() for path in outputs)
        assert world.checks.unfinished() == []

        world.crash(world.machines[0].living("controller")[0])
        world.run_for(10)
        users.type("bsub", "sleep", "1", "0", name="second")
        world.run_for(10)
        assert world.checks.acknowledged == {"first": 1, "second": 2}
