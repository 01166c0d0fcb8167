"""Scheduling by what elims report."""

import pytest

from tests.fast.core.scheduler.site import Site, hosts
from xce.explain.sentences import main_reason

CONFIG = (
    hosts(8, 8)
    + """
[resources]
lic = { shared = 0, elim = true }
scratch = { type = "number", elim = true }
"""
)


@pytest.fixture
def site():
    site = Site(CONFIG)
    for host in ("h1", "h2"):
        site.controller.report_elim(host, {"scratch": 0}, {})
    return site


def report(site, host, missing=(), **amounts):
    site.controller.report_elim(host, amounts, dict.fromkeys(missing, "/etc/elim.x exited with code 1"))
    site.cluster.session()


def row(site, line):
    return site.do(line).splitlines()[1].split()


@pytest.mark.parametrize(("host", "name"), [(None, "lic"), ("h2", "scratch")])
def test_a_burst_takes_only_what_is_reported_until_its_reservations_end(site, host, name):
    report(site, host, **{name: 100})
    report(site, host, **{name: 2})
    jobs = [site.submit(f"-R 'rusage[{name}=1:duration=1]'", "sleep 900") for _ in range(4)]
    for amount in (2, 2.5, 2):  # the jobs have taken nothing yet
        report(site, host, **{name: amount})
        assert site.states(*jobs) == "RUN RUN PEND PEND"
    site.reload(CONFIG + "[queues.normal]\npriority = 5")
    report(site, host, **{name: 1})
    assert site.states(*jobs) == "RUN RUN PEND PEND"
    site.do("advance 61")
    assert site.states(*jobs) == "RUN RUN RUN PEND"


def test_a_job_that_asks_for_more_than_was_ever_reported_starts_when_there_is(site):
    report(site, None, lic=1)
    jobs = [site.start(f"-R '{each}'") for each in ("rusage[lic=5]", "select[lic>=9]", "rusage[scratch=7]")]
    assert [site.controller.never(site.job(job)) for job in jobs] == [None] * 3
    assert site.why(jobs[0]) == "needs 5 of lic; 1 of 1 free"
    report(site, None, lic=14)
    report(site, "h2", scratch=7)
    assert site.states(*jobs) == "RUN RUN RUN"


def test_a_missing_value_satisfies_nothing_and_is_explained(site):
    for host in ("h1", "h2"):
        report(site, host, ["scratch"])
    report(site, None, lic=3)
    report(site, None, ["lic"])
    low, licensed = site.start("-R 'select[scratch<5]'"), site.start("-R 'rusage[lic=1]'")
    assert "scratch has no value on h1 and 1 more: /etc/elim.x exited with code 1" in site.why(low)
    assert "lic has no value: /etc/elim.x exited" in site.why(licensed)
    report(site, "h2", scratch=-3)
    assert (site.where(low), site.state(licensed)) == ("h2", "PEND")


def test_listings_show_the_reported_values(site):
    assert row(site, "lsload -s") == ["lic", "-", "ALL"]
    report(site, None, lic=5)
    report(site, "h1", scratch=47.5)
    site.start("-R 'rusage[lic=2,scratch=10]'")
    assert (row(site, "lsload -s lic"), row(site, "bhosts -s")) == (["lic", "5", "ALL"], ["lic", "3", "2", "ALL"])
    assert row(site, "lsload -l h1")[-1] == "47.5"
    report(site, None, lic=1)
    assert row(site, "bhosts -s") == ["lic", "0", "2", "ALL"]
    assert "No such static shared resource" in site.refusal("lshosts -s lic")
    site.reload(CONFIG + "seats = { shared = 4 }")
    assert row(site, "lshosts -s") == ["seats", "4", "ALL"]


def test_the_simulator_uses_the_configured_amount():
    site = Site(CONFIG.replace("shared = 0", "shared = 1"))
    assert site.states(*(site.start("-R 'rusage[lic=1]'") for _ in range(2))) == "RUN PEND"


def test_an_increasing_index_prefers_the_lowest_and_jobs_add_to_it():
    site = Site(CONFIG + 'nfs = { type = "number", elim = true, increasing = true }')
    report(site, "h1", nfs=4)
    report(site, "h2", nfs=0)
    jobs = [site.start("-R 'select[nfs<5] order[nfs] rusage[nfs=3]'") for _ in range(4)]
    assert ([site.where(job) for job in jobs[:3]], site.state(jobs[3])) == (["h2", "h2", "h1"], "PEND")
    assert (row(site, "lsload -I nfs h1")[-1], row(site, "lsinfo nfs")[2]) == ("4.0", "Inc")
    assert [line.split()[-1] for line in site.do("bhosts -l h1").split("\n\n")[2].splitlines()] == ["nfs", "7", "3"]
    report(site, "h1", ["nfs"])
    assert "nfs has no value on h1" in site.why(jobs[3])
    report(site, "h1", nfs=1)
    assert site.where(jobs[3]) == "h1"


def test_the_headline_keeps_an_elims_fault_apart_from_the_hosts(site):
    report(site, "h1", ["scratch"])
    reasons = site.reasons(site.start("-R 'select[scratch>5]'"))
    assert main_reason(reasons, 2).startswith("select[scratch>5] is false on every host; scratch has no value on h1")


def test_the_shells_host_command_replaces_a_reported_value(site):
    job = site.start("-R 'select[scratch>5]'")
    site.do("host h2 scratch=9", "session")
    assert site.where(job) == "h2"
