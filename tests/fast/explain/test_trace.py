"""The decision trace: what is recorded, its budget, and the paths that reach no decision."""

import random

import pytest

from tests.fast.explain.desk import ONE_HOST, THREE_HOSTS, Desk
from xce.core.jobs.lifecycle import Lifecycle
from xce.core.scheduler.diagnostics import session_tracer
from xce.core.scheduler.placement.allocators import Parallel
from xce.core.scheduler.placement.placer import Placer
from xce.plugins import Pend

USERS = ["ann", "bob", "cy"]


def records(desk):
    return desk.json("trace")["records"]


def places(desk):
    return [(record["job"], record["session"], record["position"]) for record in records(desk)]


def kinds(record):
    return [entry["kind"] for entry in record["entries"]]


def test_only_chosen_jobs_are_recorded_but_every_job_counts_a_position():
    desk = Desk(ONE_HOST)
    desk.do("bsub -n 4 a", "bsub b", "bsub -J 'c[1-5]' c", "bsub b", "trace on 4 3[2]", "session", "session")
    assert places(desk) == [("3[2]", 1, 4), ("4", 1, 8), ("3[2]", 2, 3), ("4", 2, 7)]
    assert [record["job"] for record in desk.json("trace 3[1-3]")["records"]] == ["3[2]", "3[2]"]
    desk.do("trace off", "session")
    assert len(records(desk)) == 4


def test_every_element_of_a_chosen_array_is_recorded_whether_it_starts_or_not():
    desk = Desk(ONE_HOST)
    desk.do("bsub -n 2 -J 'c[1-4]' c", "trace on 1", "session")
    assert [(each["job"], each["position"], each["outcome"]) for each in records(desk)] == [
        ("1[1]", 1, "dispatch"),
        ("1[2]", 2, "dispatch"),
        ("1[3]", 3, "pend"),
        ("1[4]", 4, "pend"),
    ]


def test_a_large_arrays_waiting_elements_are_printed_once():
    desk = Desk(ONE_HOST)
    desk.do("bsub -n 4 -J 'c[1-5000]' c", "trace on --level summary", "session")
    text = desk.do("trace")
    assert text.count("outcome:") == 2 and text.endswith("  and the same for 1[3] to 1[102..5000]\n")


def test_a_summary_has_the_selection_the_limits_and_the_decisions_own_reasons():
    desk = Desk(ONE_HOST + '[limits.each]\nper = "user"\nslots = 3\n')
    desk.start("-n 2")
    desk.do("bsub -n 2 b", "advance 90s", "trace on --level summary", "session")
    assert desk.do("trace").splitlines() == [
        f"job 2, session {desk.controller._scheduler.sessions}, position 1",
        "  picked by fcfs from queue normal (priority 30), queued 1 min 30 s; project priority 0, job priority 50",
        "  limit each, user me: 2 of 3 slots in use",
        "  outcome: pend",
        "    needs 2 slots; limit each for user me allows 3 slots, with 2 in use",
    ]
    assert desk.controller.inspector.trace_records[0].reasons == desk.controller.reasons(desk.job(2))


def test_a_full_record_is_a_tree():
    desk = Desk("[score]\nperf = 0\nload = 0\nmem = 0\n" + THREE_HOSTS)
    desk.do("trace on", 'bsub -n 3 -R "{rusage[lic=5]} || {1*{select[bigmem]} + 2*{span[ptile=1]}}" a', "session")
    assert desk.do("trace").splitlines()[3:] == TREE.splitlines()


TREE = """\
  begin alternative 1 of 2: rusage[lic=5]
    begin alternative 1 of 2 > primary: 3 tasks
      shared resource: wants 5 of lic; free: 4 of lic
    end alternative 1 of 2 > primary
  end alternative 1 of 2
  begin alternative 2 of 2: 1*{select[bigmem]} + 2*{span[ptile=1]}
    begin alternative 2 of 2 > compound: 2 terms
      begin alternative 2 of 2 > compound > primary 1: 1 task
        plan: [1]
          bucket of 1 task
            rejected h1: select[bigmem] is false
            passed h2
      end alternative 2 of 2 > compound > primary 1
      begin alternative 2 of 2 > compound > primary 2: 2 tasks
        plan: [1, 1]
          bucket of 1 task
            passed h1
          bucket of 1 task
            rejected h1: already in this plan
            passed h2
      end alternative 2 of 2 > compound > primary 2
    end alternative 2 of 2 > compound
  end alternative 2 of 2
  commit: 2*h2:h1
  outcome: dispatch to 2*h2:h1
"""


def test_reservations_cache_hits_and_preemption_have_entries():
    desk = Desk(ONE_HOST + '[queues.normal]\ndefault = true\n[queues.high]\npriority = 50\npreempts = ["normal"]\n')
    desk.start("-n 3 -W 60")
    desk.do("trace on", "bsub -n 4 wide", "bsub -n 4 wide", "bsub small", "session")
    wide, twin, small = records(desk)
    assert kinds(wide)[-1] == "reservation" and kinds(twin) == ["cache_hit"]
    assert twin["entries"][0]["text"].startswith(wide["reasons"][0]["text"])
    assert {"rollback", "reservation"} <= set(kinds(small)) and small["reasons"][0]["code"] == "reserved"
    desk.start("-q high -n 2")
    assert kinds(desk.json("trace 5")["records"][0])[-2:] == ["preemption", "commit"]


def test_limits_have_entries_for_the_cluster_and_for_each_host():
    desk = Desk(ONE_HOST + '[limits.all]\nslots = 4\n[limits.each]\nper = "host"\nslots = 1\n')
    desk.start()
    desk.do("bsub b")
    text = desk.do("trace 2")
    assert "limit all wants 1 slot; free: 3 slots" in text
    assert "rejected h1: needs 1 slot within limit each; free: 0 of 1" in text


@pytest.mark.parametrize("budget", [0, 1, 2, 3, 10])
def test_lines_beyond_the_budget_are_counted(budget):
    def traced(lines):
        desk = Desk('[hosts."n[1-1200]"]\nslots = 1\nmem = "1G"\n')
        desk.do(f"trace on --lines {lines}", 'bsub -R "rusage[mem=2G]" a', "session")
        return desk, records(desk)[0]

    (desk, cut), (_, whole) = traced(budget), traced(5000)
    assert len(cut["entries"]) <= budget and len(cut["entries"]) + cut["omitted"] == len(whole["entries"])
    assert kinds(cut).count("begin") == kinds(cut).count("end") and cut["reasons"] == whole["reasons"]
    assert f"  {cut['omitted']:,} lines omitted\n  outcome: pend" in desk.do("trace")


def test_a_job_without_records_is_traced_on_a_copy():
    desk = Desk(ONE_HOST)
    desk.do("bsub a")
    shown = desk.json("user eve trace 1")
    assert shown["on_copy"] and shown["settings"] is None and shown["records"][0]["hosts"] == {"h1": 1}
    assert desk.job(1).state == "PEND" and not records(desk)


class Faulty(Parallel):
    """Trouble for the jobs of two tasks."""

    def __init__(self, where, error):
        self.where, self.error = where, error

    def accepts(self, ask):
        return True

    def plans(self, offer):
        if self.where == "plans" and offer.min_tasks == 2:
            raise self.error
        return super().plans(offer)

    def prepare_allocation(self, job, allocation):
        if self.where == "prepare" and allocation.tasks == 2:
            raise self.error


def faulty_session(where=None, error=None):
    """Job 1 meets the fault, and job 2 must be none the worse for it."""
    plugins = {"allocators": {"faulty": lambda: Faulty(where, error)}}
    desk = Desk('[cluster]\nallocators = ["faulty"]\n' + ONE_HOST, plugins=plugins)
    desk.do("trace on", 'bsub -n 2 -R "rusage[mem=9G]" a', 'bsub -R "rusage[mem=1G]" b', "session")
    first, second = records(desk)[:2]
    assert (second["job"], second["position"], second["outcome"], second["error"]) == ("2", 2, "dispatch", "")
    assert kinds(second) == ["begin", "plan", "bucket", "host_passed", "end", "commit"]
    assert kinds(first).count("begin") == kinds(first).count("end")
    (host,) = desk.controller.hosts()
    assert (host.free["slots"], host.free["mem"]) == (3, 15 * 2**30)
    return desk, first


@pytest.mark.parametrize("where", ["plans", "prepare"])
def test_a_plugins_failure_is_an_internal_error_with_its_cause(where):
    desk, record = faulty_session(where, KeyError("boom"))
    assert record["outcome"] == "internal_error" and "boom" in record["error"]
    assert "outcome: internal error: " in desk.do("trace 1")
    assert "boom" in desk.why(1)["summary"]


@pytest.mark.parametrize("where", ["plans", "prepare"])
@pytest.mark.parametrize(("reason", "outcome"), [("", "pend_without_reason"), ("not today", "pend")])
def test_a_plugin_that_pends(where, reason, outcome):
    desk, record = faulty_session(where, Pend(reason))
    assert record["outcome"] == outcome
    assert (reason or "gave no reason") in desk.why(1)["summary"]


def test_a_failure_to_build_a_pend_decision(monkeypatch):
    desk = Desk(ONE_HOST)
    monkeypatch.setattr(Placer, "reasons", lambda *_: 1 / 0)
    desk.do("trace on", "bsub -n 5 a", "bsub b", "session")
    first, second = records(desk)
    assert first["outcome"] == "internal_error" and "ZeroDivisionError" in first["error"]
    assert second["outcome"] == "dispatch" and desk.controller.hosts()[0].free["slots"] == 3


@pytest.mark.parametrize("state", ["job_not_found", "nothing_to_schedule"])
def test_a_job_that_the_session_cannot_decide_on(monkeypatch, state):
    real, faults = Lifecycle.readiness, [state]
    monkeypatch.setattr(Lifecycle, "readiness", lambda self, job: faults.pop() if faults else real(self, job))
    monkeypatch.setattr(Lifecycle, "set_aside", lambda self, job: self._eligibility.withdraw(job))
    desk, record = faulty_session()
    assert (record["outcome"], record["limits"], record["entries"]) == (state, None, [])
    assert (record["selection"] is None) == (state == "job_not_found")
    assert desk.do("trace 1").endswith(f"  outcome: {state.replace('_', ' ')}\n")


def long_queue(seed):
    """Many jobs in few lines, of which some are traced."""
    dice = random.Random(seed)
    picker = dice.choice(["fcfs", "fairshare"])
    desk = Desk(f'[cluster]\npicker = "{picker}"\n[queues.normal]\n[queues.high]\npriority = 50\n{ONE_HOST}')
    desk.start("-n 4", user=dice.choice(["ann", "dee"]))
    kinds = [f"user {user} bsub -n {dice.randint(1, 3)} -q {dice.choice(['normal', 'high'])}" for user in USERS * 2]
    for _ in range(60):
        desk.do(f"{dice.choice(kinds)} {dice.choice(['', '', '-J a[1-7]'])} work")
    desk.do(f"trace on {' '.join(map(str, dice.sample(range(2, 62), 3)))}", "session")
    return desk


@pytest.mark.parametrize("seed", range(12))
def test_jobs_that_are_only_counted_give_the_same_records_as_if_visited(seed, monkeypatch):
    visits = []
    monkeypatch.setattr(Lifecycle, "readiness", lambda _, job: visits.append(job) or "ready")
    monkeypatch.setattr(session_tracer, "LEAST_SKIPPED", 1000)
    visited, thorough = records(long_queue(seed)), len(visits)
    monkeypatch.setattr(session_tracer, "LEAST_SKIPPED", 0)
    assert records(long_queue(seed)) == visited
    assert len(visits) - thorough < thorough
