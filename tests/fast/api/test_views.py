"""The daemon's requests, on a cluster with several users and a past."""

import csv
import io
import json
import random
import time

import pytest

import xce
from tests.fast.server.helpers import attempt, run
from tests.fast.web.helpers import XCE
from tests.fast.web.stage import staged
from xce.api.connection import Connection
from xce.journal import Journal, events, history
from xce.model.changes import Changes, Transition, UtilisationSample
from xce.model.job import State
from xce.model.selection import Selection, job_name
from xce.server.rpc import jobs as listing


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Call it with what prepares the cluster. It gives a function that makes a user the caller."""
    opened = []

    def open_stage(prepare, **options):
        opened.append(staged(tmp_path, prepare, **options))
        sockets = opened[0].__enter__()

        def become(user):
            monkeypatch.setenv("XCE_SERVER", str(sockets[user]))
            return xce.Client()

        return become

    yield open_stage
    opened[0].__exit__(None, None, None)


def test_only_owners_and_administrators_see_commands(stage):
    def prepare(cluster):
        cluster.run("user1", "bsub", "-n", "2", "-R", "span[hosts=1]", "sleep 60")
        cluster.run("user1", "bsub", "-J", "named", "unlock secret")
        cluster.run("user1", "bsub", "-J", "[1-2]", "unlock secret")
        cluster.cluster.advance(100)

    become = stage(prepare, hours=1)
    for user in ("user1", "admin"):
        client = become(user)
        assert (client.job(2).command, client.job(2).cwd) == ("unlock secret", "/home/user1/work")
        assert [job.id for job in client.jobs(user="all", search="SLEEP")] == [1]
        assert "converged" in client.output(2)
        assert "sleep 60" in run(XCE, "report")
    client = become("user2")
    seen = [*client.jobs(user="all"), client.job(1), client.job(3), client.wait(1), client.why(1), client.why(2)]
    seen += [*client.events(after="0", user="all", timeout=0), run(XCE, "report", "--json")]
    assert "named" in str(seen) and not any(word in str(seen) for word in ("secret", "sleep", "/home"))
    assert not list(client.jobs(user="all", search="sleep"))
    for call in (client.output, client.kill, client.suspend, lambda job: client.modify(job, name="mine")):
        with pytest.raises(xce.NotPermitted):
            call(2)


@pytest.mark.parametrize("search_time", [0, 60])
def test_pages_hold_every_match_once_and_in_order(stage, monkeypatch, search_time):
    monkeypatch.setattr(history, "SEARCH_ROWS", 7)
    monkeypatch.setattr(listing, "SEARCH_TIME", search_time)
    dice, records = random.Random(3), []

    def prepare(cluster):
        for _ in range(120):
            name = dice.choice(["Alpha", "beta", "Ünique", "x" * 120 + "alpha"]) + dice.choice(["", "", "[1-30]%4"])
            options = ("-q", dice.choice(["normal", "night"]), "-J", name, f"sleep {dice.randrange(1, 400)}")
            cluster.run(dice.choice(["user1", "user2"]), "bsub", *options)
            cluster.cluster.advance(5)
            if dice.random() < 0.15:
                cluster.run("admin", "bkill", str(cluster.cluster.controller.cluster_state.next_id - 1))
        cluster.cluster.advance(time.time() - cluster.cluster.now)
        records.extend(sorted(cluster.cluster.controller.select(Selection()), key=lambda job: job.key, reverse=True))

    stage(prepare, hours=0.2)("admin")
    array = next(job.id for job in reversed(records) if job.indices and job.run)
    for search, matches in [
        ({}, lambda job: True),
        ({"user": "user2", "text": "aLPHA"}, lambda j: j.spec.request.user == "user2" and "lpha" in job_name(j)),
        ({"text": "üni", "queue": "normal"}, lambda j: job_name(j) == "Ünique" and j.spec.request.queue == "normal"),
        ({"states": ["EXIT", "RUN"]}, lambda job: job.state in ("EXIT", "RUN")),
        ({"host": "cpu002"}, lambda job: job.run and job.run.allocation.buckets[0].host == "cpu002"),
        ({"id": array}, lambda job: job.id == array),
    ]:
        for whole_arrays in (False, True):
            expected = [str(job.id) if whole_arrays else job.label for job in records if matches(job)]
            page, labels = {"before": None}, []
            while page["before"] or "jobs" not in page:
                page = Connection().ask(
                    "jobs", search=search, before=page["before"], limit=9, whole_arrays=whole_arrays
                )
                labels += [job["label"] for job in page["jobs"]]
            assert labels == list(dict.fromkeys(expected)) != []


def test_the_report_counts_the_hours_that_lie_in_the_period(stage):
    def prepare(cluster):
        wide = ("-n", "32", "-m", "gpu01", "-gpu", "num=2", "-R", "rusage[mem=100G]")
        cluster.run("user1", "bsub", "-P", "=chip", "-J", "@first", *wide, "sleep 7200")
        cluster.run("user2", "bsub", "-J", "second", *wide, "sleep 999999")
        cluster.cluster.advance(3 * 3600)

    stage(prepare, hours=3)("admin")

    def rows(*words):
        facts = json.loads(run(XCE, "report", "--json", *words))
        keys = ("jobs", "slot_hours", "gpu_hours", "mem_gb_hours", "max_wait")
        return {row[facts["by"]]: [row[key] or 0 for key in keys] for row in facts["rows"]}

    def about(**expected):
        return {name: pytest.approx(row, rel=0.02) for name, row in expected.items()}

    assert rows() == about(user1=[1, 64, 4, 200, 0], user2=[1, 32, 2, 100, 7200])
    assert rows("--since", "2h", "--until", "90m") == about(user1=[1, 16, 1, 50, 0])
    assert rows("--by", "queue", "--user", "user2") == about(normal=[1, 32, 2, 100, 7200])
    assert list(csv.reader(io.StringIO(run(XCE, "report", "--by", "project", "--csv"))))[1][:2] == ["'=chip", "1"]
    waste = list(csv.DictReader(io.StringIO(run(XCE, "report", "--waste", "3", "--csv"))))
    assert [(row["resource"], row["name"], float(row["asked"])) for row in waste] == [
        ("cpu", "'@first", 32),
        ("mem", "'@first", 100),
    ]
    assert float(waste[1]["unused_hours"]) == pytest.approx(2 * (100 - float(waste[1]["used"])), abs=0.01)
    assert run(XCE, "report", "--since", "2001-01-01", "--until", "2001/02/01").startswith("No job ran")
    assert "neither a date" in attempt(XCE, "report", "--since", "30").stderr


def test_the_report_lists_no_waste_too_small_to_show(stage):
    def prepare(cluster):
        cluster.run("user1", "bsub", "-J", "brief", "sleep 2")
        cluster.run("user2", "bsub", "-J", "lengthy", "sleep 40")
        cluster.cluster.advance(100)

    stage(prepare, hours=1)("admin")
    table = run(XCE, "report")
    assert "lengthy" in table and "brief" not in table
    assert "No finished job left" in run(XCE, "report", "--waste", "5", "--user", "user1")
    assert [job["name"] for job in json.loads(run(XCE, "report", "--json"))["waste"]] == ["lengthy", "brief"]


def test_old_events_go_and_their_cursors_are_refused(stage, monkeypatch):
    monkeypatch.setattr(events, "KEPT_TRANSITIONS", 1000)
    client = stage(lambda cluster: None)("user1")
    client.submit("true", hold=True)
    old = client.events().cursor
    client.submit_many(["true"] * 2200, hold=True)
    recent = client.events().cursor
    ids = client.submit_many(["true"] * 999, hold=True)
    assert [event.id for event in client.events(after=recent, user="all", timeout=0)] == ids
    for cursor in ("0", old):
        with pytest.raises(xce.StaleCursor, match="no longer kept"):
            next(client.events(after=cursor))


def test_use_over_time_is_exact_and_outlives_the_daemon(tmp_path):
    journal, month = Journal(tmp_path / "journal.db"), events.KEPT_SECONDS
    submitted = [Transition(0, 1, None, "user1", State.PEND, None)]
    for moment, slots, waiting in [(101, 4, 2), (103, 0, 2), (125, 8, 0), (120, 1, 0)]:  # the clock is set back once
        journal.commit(Changes(transitions=submitted, level=UtilisationSample(moment, slots, waiting)))
    journal.close()
    journal = Journal(tmp_path / "journal.db")
    assert journal.level_sums([100, 110, 120, 130]) == [(0, 0), (8, 18), (8, 38), (13, 48)]
    journal.commit(Changes(level=UtilisationSample(2 * month, 0, 0)))
    before, after = journal.level_sums([month, month + 100])
    assert after.slot_seconds - before.slot_seconds == 100
    assert journal.latest_transition() == 4
    journal.close()
