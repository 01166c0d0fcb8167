"""A failed pre-execution command, and requeueing on exit codes."""

import pytest

from tests.fast.core.jobs import chaos
from tests.fast.core.scheduler.site import Site, hosts
from xce.model.requeue import parse_requeue_codes

STRICT = "[cluster]\nstrict_lsf = true\n"


def fail_pre_exec(site, ref, code=1):
    chaos.fail_pre_exec(site, site.job(ref), code)
    site.do("session")


def test_a_failed_pre_exec_is_tried_five_times_with_growing_pauses_even_on_one_host():
    site = Site(hosts(1))
    job = site.start("-E check")
    for number, pause in enumerate((2, 6, 18, 54), 2):
        fail_pre_exec(site, job)
        site = site.restarted()
        assert site.why(job) == f"its pre-execution command failed; try {number} of 5 is in {pause} s"
        assert "pre-exec command exited with non-zero status" in site.do(f"bjobs -p {job}")
        site.do(f"advance {pause - 1}s")
        assert site.state(job) == "PEND"
        site.do("advance 1s")
        assert site.state(job) == "RUN"
    fail_pre_exec(site, job)
    outcome = site.job(job).outcome
    assert (site.state(job), outcome.term) == ("EXIT", "TERM_PRE_EXEC_FAIL")
    assert outcome.detail.endswith("code 1. This was try 5.")
    site.do(f"brequeue -e {job}", "session")
    fail_pre_exec(site, job)
    assert "try 2 of 5" in site.why(job)


def test_exit_code_99_ends_the_job_at_once():
    site = Site(hosts(1))
    fail_pre_exec(site, job := site.start("-E check"), 99)
    assert site.state(job) == "EXIT"


@pytest.mark.parametrize("options", ["", "-R 'order[-slots]'", "-n 2 -R 'span[stripe] same[model]' -m 'h1 h2 h3'"])
def test_the_next_try_prefers_another_host(options):
    site = Site(hosts(4, 4, 4))
    job, tried = site.start(f"-E check {options}"), []
    for _ in range(3):
        tried.append(site.buckets(job)[0].host)
        fail_pre_exec(site, job)
        site.do("advance 1m")
    assert sorted(tried) == ["h1", "h2", "h3"]
    assert site.state(job) == "RUN"


def test_the_host_that_failed_is_used_when_the_others_are_full():
    site = Site(hosts(1, 1))
    job, _ = site.start("-E check"), site.start()
    fail_pre_exec(site, job)
    site.do("advance 2s")
    assert site.buckets(job)[0].host == "h1"


def test_the_tries_of_two_users_jobs_do_not_quarantine_a_host():
    site = Site(hosts(2, 2))
    jobs = [site.start("-E check -m h1", user=user) for user in ("ann", "bob")]
    for _ in range(5):
        for job in jobs:
            fail_pre_exec(site, job)
        site.do("advance 1m")
    assert (site.states(*jobs), site.controller.cluster_state.quarantined_hosts) == ("EXIT EXIT", {})


@pytest.mark.parametrize(
    ("text", "codes", "excluding"),
    [
        ("3 4", {3, 4}, set()),
        ("~1 all ~2 EXCLUDE(9)", set(range(3, 256)), {9}),
        ("0 exclude (7 8) EXCLUDE(9)", {0, 7, 8, 9}, {7, 8, 9}),
        ("EXCLUDE(all ~1)", set(range(2, 256)), set(range(2, 256))),
    ],
)
def test_lists_of_exit_codes(text, codes, excluding):
    assert parse_requeue_codes(text) == (codes, excluding)


@pytest.mark.parametrize("text", ["256", "1,2", "~all", "EXCLUDE(1", "-1", " "])
def test_a_bad_list_is_refused(text):
    assert Site().refusal(f"bsub -Q '{text}' work").startswith("-Q")


def test_the_jobs_list_replaces_the_queues_and_bmod_changes_it():
    site = Site(hosts(1) + "[queues.normal]\nrequeue_exit_codes = [9]")
    job = site.start("-Q 'all ~9'")
    assert "Requeue Exit Values <all ~9>" in site.do(f"bjobs -UF {job}")
    site.do(f"finish {job} 3", "session")
    assert (site.state(job), site.job(job).run.requeue_exit_values) == ("RUN", "all ~9")
    site.do(f"bmod -Qn {job}", f"finish {job} 9", "session")
    assert (site.state(job), site.job(job).run.requeue_exit_values) == ("RUN", "9")
    site.do(f"bmod -Q 4 {job}", f"finish {job} 9")
    assert site.state(job) == "EXIT"


@pytest.mark.parametrize(
    ("codes", "end", "state"),
    [("all", "finish 1 0", "DONE"), ("0", "finish 1 0", "PEND"), ("all", "bkill -s USR1 1", "EXIT"),
     ("all", "bkill 1", "EXIT"), ("all", "finish 1 138", "PEND")],
)  # fmt: skip
def test_only_a_listed_exit_requeues(codes, end, state):
    site = Site(hosts(1))
    site.start(f"-Q {codes}")
    site.do(end)
    assert site.state(1) == state


def test_exclude_keeps_a_serial_job_off_the_hosts_that_it_failed_on():
    site = Site(hosts(4, 4))
    job, parallel = site.start("-Q 'EXCLUDE(9)'"), site.start("-Q 'EXCLUDE(9)' -n 2")
    site.do(f"finish {job} 9", f"finish {parallel} 9", "session")
    assert [site.buckets(each)[0].host for each in (job, parallel)] == ["h2", "h1"]
    site.do(f"finish {job} 9", "session")
    assert site.codes(job) == ["host_excluded"]
    assert "EXCLUDE()" in site.controller.never(site.job(job))
    site.do(f"bmod -Qn {job}", "session")
    assert site.state(job) == "RUN"


@pytest.mark.parametrize(
    ("toml", "runs", "state"),
    [("", 6, "EXIT"), (STRICT + "[queues.normal]\nmax_requeues = 2", 3, "PSUSP"), (STRICT, 30, "RUN")],
)
def test_what_bounds_the_reruns(toml, runs, state):
    site = Site(hosts(1) + toml)
    job = site.start("-Q 1")
    for run in range(1, runs + 1):
        site.do(f"finish {job} 1", "session")
        if state == "RUN" and run > 5:
            assert site.codes(job) == ["requeued"]
            site.do("advance 10s")
    assert site.state(job) == state


def test_a_branchs_delay_counts_from_the_begin_time_also_after_a_restart():
    site = Site(hosts(1))
    job = site.start("-b 00:10 -R '{rusage[mem=99G]} || {rusage[mem=1G]}@5'")
    stored = site.controller.snapshot()
    site = Site(site.toml, now=site.began + 660, snapshot=stored)
    site.do("advance 3m")
    assert site.state(job) == "PEND"
    site.do("advance 2m")
    assert site.state(job) == "RUN"
