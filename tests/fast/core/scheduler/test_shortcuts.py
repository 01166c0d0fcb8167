"""What saves a session work must give the answers that the work would have given."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fast.core.scheduler.site import IN_ORDER, Site, hosts
from xce.core.scheduler.placement import ranked_hosts
from xce.core.scheduler.preemption import planner, victims
from xce.core.scheduler.resources.end_times import EndTimeIndex, RunningJob
from xce.core.scheduler.session import Session
from xce.model.selection import JobRef

SPANS = ("", "span[hosts=1]", "span[ptile=1]", "span[ptile=2]", "span[ptile=3]")
USAGES = ("", "rusage[mem=3G]", "rusage[mem=1G/task]", "rusage[mem=2G/host,ngpus_physical=1]", "select[mem>4G]")


def jobs_of_a_busy_day(seed, caching=True):
    random = Random(seed)
    site = Site(
        f"[cluster]\nreservation_depth = {random.choice([1, 1, 2])}\n"
        + "".join(
            f'[hosts.h{n}]\nslots = {random.choice([2, 4, 6])}\nmem = "8G"\ngpus = {random.choice([0, 2])}\n'
            for n in range(5)
        )
    )
    site.controller._scheduler.scheduler_state.placer.caching = caching
    jobs = []
    for _ in range(40):
        shape = f"-n {random.choice(['1', '2', '4', '5', '2,6'])} -R '{random.choice(SPANS)} {random.choice(USAGES)}'"
        jobs.append(site.submit(f"{shape} -W {random.randint(2, 9)}", f"sleep {random.randint(30, 400)}"))
        site.do(f"advance {random.choice([1, 10, 60])}s")
    site.do("advance 1d")
    return [site.job(job) for job in jobs]


@pytest.mark.parametrize("seed", range(6))
def test_first_plans_and_kept_reservations_change_no_start_and_no_host(seed):
    runs = [job.run for job in jobs_of_a_busy_day(seed)]
    assert any(runs)
    assert runs == [job.run for job in jobs_of_a_busy_day(seed, caching=False)]


@pytest.mark.parametrize("seed", range(6))
def test_skipping_the_jobs_that_would_delay_a_reservation_changes_no_start_and_no_cause_of_waiting(seed, monkeypatch):
    jobs = jobs_of_a_busy_day(seed)
    assert any("reserved" in dict(job.waits) for job in jobs)
    monkeypatch.setattr(Session, "_would_delay", lambda *_: False)
    assert jobs == jobs_of_a_busy_day(seed)


@pytest.mark.parametrize("seed", range(6))
def test_starting_simple_jobs_at_once_changes_no_start_and_no_cause_of_waiting(seed, monkeypatch):
    jobs = jobs_of_a_busy_day(seed)
    monkeypatch.setattr(Session, "_start_at_once", lambda *_: None)
    assert jobs == jobs_of_a_busy_day(seed)


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 5))), st.integers(0, 5))
def test_the_end_times_lists_running_by_end_and_then_by_age(moves, now):
    end_times, running = EndTimeIndex(), {}
    for number, end in moves:
        if number in running:
            end_times.remove(running.pop(number))
        if end:
            running[number] = RunningJob(None, number, end=end)
            end_times.add(running[number])
    in_order = sorted(running.values(), key=lambda running_job: (running_job.end, running_job.number))
    assert list(end_times) == in_order
    by_moment = [(moment, running_job) for moment, ending in end_times.by_moment(now) for running_job in ending]
    assert by_moment == [(max(now, running_job.end), running_job) for running_job in in_order]


@pytest.mark.parametrize("backfill", ["easy", "greedy", "none"])
def test_a_job_behind_the_one_that_filled_the_cluster_waits_for_slots(backfill):
    site = Site(f'{hosts(1)}[cluster]\nbackfill = "{backfill}"')
    _, second = (site.submit("", "sleep 60") for _ in range(2))
    site.do("advance 5m")
    assert site.job(second).waits == (("slots", 60),)


def runs_on_many_hosts(seed, caching):
    """Bursts of starts, between which ends, load and closed hosts change the scores in both directions."""
    random = Random(seed)
    site = Site(
        random.choice(["", "[score]\nspread = -1\n", IN_ORDER])
        + '[hosts."a[1-14]"]\nslots = 4\nmem = "8G"\n[hosts."b[1-5]"]\nslots = 8\nmem = "32G"\nmodel = "B"\ngpus = 1\n'
    )
    site.controller._scheduler.scheduler_state.placer.caching = caching
    shapes = [
        "",
        "-R rusage[mem=3G]",
        "-R select[model==B]",
        "-n 3",
        "-n 4 -R span[ptile=2]",
        "-gpu num=1",
        "-m 'a1 a2'",
    ]
    jobs = []
    for burst in range(6):
        for _ in range(5):
            options = f"{random.choice(shapes)} -W {random.randint(2, 9)} -J 'a[1-{random.randint(1, 9)}]'"
            jobs.append(site.submit(options, f"sleep {random.randint(30, 110)}"))
        site.do("advance 20s")
        site.controller.report_load(f"a{random.randint(1, 14)}", {"ut": random.random()})
        if burst == 3:
            site.do("badmin hclose b2")
    site.do("advance 1d")
    return [job.run for number in jobs for job in site.controller.find(JobRef(number))]


@pytest.mark.parametrize("seed", range(6))
def test_shortlists_of_the_best_hosts_change_no_start_and_no_host(seed, monkeypatch):
    monkeypatch.setattr(ranked_hosts, "SHORTLIST", 6)
    monkeypatch.setattr(ranked_hosts, "SAMPLED", 2)
    monkeypatch.setattr(ranked_hosts, "SEARCHES_BEFORE_SHORTLIST", 1)
    runs = runs_on_many_hosts(seed, caching=True)
    assert all(runs)
    assert runs == runs_on_many_hosts(seed, caching=False)


PREEMPTING = """
[resources]
lic.shared = 24
[queues]
normal.when_preempted = "requeue"
kept = {}
urgent = { priority = 90, preempts = ["normal"] }
[hosts."h[1-6]"]
slots = 8
mem = "16G"
"""


@pytest.mark.parametrize(
    ("ahead", "options"),
    [
        ("", "-n 48"),
        ("", "-R rusage[lic=24]"),
        ("-n 48", "-n 2"),
        ("-R rusage[lic=24]", "-R rusage[lic=2]"),
    ],
)
def test_a_preemption_that_cannot_succeed_looks_at_only_a_few_victims(ahead, options, monkeypatch):
    site = Site(PREEMPTING)
    site.start("-q kept -W 10 -R rusage[lic=1]", "sleep 500")
    site.start("-W 10 -R rusage[lic=1] -J 'a[1-23]'", "sleep 500")
    site.start("-W 10 -J 'b[1-24]'", "sleep 500")
    if ahead:
        site.start(f"-q urgent {ahead}")
    seen = set()
    monkeypatch.setattr(victims, "Victim", lambda job, *rest, make=victims.Victim: seen.add(job) or make(job, *rest))
    job = site.start(f"-q urgent {options}")
    assert site.state(job) == "PEND"
    assert 0 < len(seen) < 20


def runs_with_preemption(seed):
    random, site, jobs = Random(seed), Site(PREEMPTING), []
    for _ in range(30):
        queue = random.choice(["normal", "normal", "kept", "urgent", "urgent"])
        shape = f"-n {random.choice([4, 12, 30, 44])}" if queue == "urgent" else f"-J 'a[1-{random.randint(1, 12)}]'"
        licences = random.choice([0, 0, 8, 20] if queue == "urgent" else [0, 1])
        options = f"-q {queue} {shape} -W {random.choice([3, 6, 30])} -R rusage[mem=1G/task,lic={licences}]"
        jobs.append(site.submit(options, f"sleep {random.randint(60, 170)}"))
        site.do(f"advance {random.choice([1, 20])}s")
    site.do("advance 1d")
    return [(job.attempt, job.run) for number in jobs for job in site.controller.find(JobRef(number))]


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_on_what_victims_free_rules_out_no_preemption(seed, monkeypatch):
    monkeypatch.setattr(planner, "_FIRST_FEW", 2)
    runs = runs_with_preemption(seed)
    assert any(attempt > 1 for attempt, _ in runs)
    monkeypatch.setattr(planner.PreemptionPlanner, "_fits_if_all_preempted", lambda self, base: True)
    assert runs == runs_with_preemption(seed)
