"""What saves a session work must give the answers that the work would have given."""

from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fast.core.scheduler.site import Site, hosts
from xce.core.scheduler.resources.end_times import EndTimeIndex, RunningJob
from xce.core.scheduler.session import Session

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
