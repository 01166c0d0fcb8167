"""Hosts with an end time. The virtual clock starts on Monday, 1 January 2024 at 00:00."""

from random import Random

import pytest

from tests.fast.core.scheduler.site import GB, Site, hosts
from tests.fast.explain.desk import Desk
from xce.config.schema import Host
from xce.core.scheduler.queue import pending, pruning
from xce.model.reasons import Code


def lease(site, name, minutes, slots=4):
    site.controller.add_host(Host(name, slots, 16 * GB, ends_at=site.cluster.now + 60 * minutes))


@pytest.mark.parametrize(
    ("options", "starts"),
    [("-W 30", True), ("-W 31", False), ("-W 31 -We 5", False), ("-We 20", True), ("", False)],
)
def test_a_job_starts_only_if_it_must_end_before_its_host(options, starts):
    site = Site(hosts(0))
    lease(site, "a", 30)
    assert site.state(site.start(options)) == ("RUN" if starts else "PEND")


def test_why_names_the_end_time_and_a_longer_lease_starts_the_job():
    site = Desk(hosts(1))
    site.start()
    lease(site, "a", 30)
    lease(site, "b", 45)
    limited, unlimited = site.start("-W 50"), site.start()
    site.cluster.advance(60)
    hosts_text = "would go past the end time of 2 hosts; the last is b, on Mon Jan 1 00:45"
    assert hosts_text in " ".join(site.do(f"why {limited}").split())
    assert f"with no run limit it counts as 1 h, which {hosts_text}" in site.why(unlimited)["summary"]
    assert "end time of host (b)" in site.do(f"bjobs -p {limited}")
    lease(site, "a", 90)
    site.cluster.session()
    assert (site.where(limited), site.where(unlimited)) == ("a", "a")
    assert dict(site.job(limited).waits) == {Code.HOST_ENDS: 60}


def test_a_job_reserves_no_host_that_will_be_gone():
    site = Site(hosts(2))
    site.start("-n 2 -W 60", "sleep 3600")
    lease(site, "a", 25, slots=2)
    site.start("-W 10", "sleep 600")
    wide, short = site.start("-n 2 -W 20 -R 'span[hosts=1]'"), site.start("-W 20", "sleep 1000")
    assert site.where(short) == "a"
    site.cluster.advance(3600)
    assert site.where(wide) == "2*h1"


def test_a_sweep_gets_no_chunk_on_a_host_that_ends_first():
    site = Desk(hosts(1))
    lease(site, "a", 30)
    site.do("map --items 1-100 sleep 100")
    site.cluster.session()
    assert {job.run.allocation.buckets[0].host for job in site.controller.started()} == {"h1"}
    assert "its end time, Mon Jan 1 00:30, comes before the job's" in site.do("why 1")


def starts_on_leased_hosts(seed):
    random, ends, jobs = Random(seed), {}, {}
    site = Site(
        '[cluster]\nassumed_run_time = "9m"\n[queues.normal]\n[queues.up]\npriority = 90\npreempts = ["normal"]\n'
    )
    for step in range(60):
        if step % 5 == 0:
            lease(site, f"a{step}", minutes := random.randint(3, 25))
            ends[f"a{step}"] = site.cluster.now + 60 * minutes
        limit, queue = random.choice([None, *range(1, 15)]), random.choice(["normal", "normal", "up"])
        options = f"-q {queue} -n {random.randint(1, 5)} -R 'rusage[mem={100 + step}]'" + f" -W {limit}" * bool(limit)
        jobs[site.submit(options, f"sleep {random.randrange(30, 300)}")] = 60 * (limit or 9)
        site.cluster.advance(20)
    runs = {job: run for job in jobs if (run := site.job(job).run)}
    assert len(runs) > 10
    for job, run in runs.items():
        assert all(run.started + jobs[job] <= ends[host] for host in run.allocation.tasks_by_host())
    return {job: (run.started, run.allocation) for job, run in runs.items()}


@pytest.mark.parametrize("seed", range(5))
def test_no_job_passes_an_end_time_and_the_index_changes_no_decision(seed, monkeypatch):
    full_pass = starts_on_leased_hosts(seed)
    monkeypatch.setattr(pending, "MANY_CLASSES", 1)
    monkeypatch.setattr(pruning, "FEW_ROWS", 0)
    assert starts_on_leased_hosts(seed) == full_pass
