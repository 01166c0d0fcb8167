"""Admission, times, arrays, retries, and changes to jobs and to the configuration."""

import pytest

from tests.fast.core.scheduler.site import GB, THREE_HOSTS, Site, hosts
from xce.model.job import Outcome, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.selection import JobRef, Selection

STRICT = f"""{THREE_HOSTS}
[groups.lab]
members = ["ann"]
[queues.normal]
[queues.strict]
users = ["me", "lab"]
hosts = ["h2"]
exclusive = false
default_run_limit = "10m"
max_run_limit = "1h"
default_mem_limit = "1G"
max_mem_limit = "4G"
max_tasks = 4
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bsub -q strict -W 61", "RUNLIMIT"),
        ("bsub -q strict -M 5G", "MEMLIMIT"),
        ("bsub -q strict -n 5", "Too many tasks"),
        ("bsub -q strict -R '2*{bigmem} + 3*{bigmem}'", "Too many tasks"),
        ("bsub -q strict -x", "EXCLUSIVE"),
        ("bsub -q strict -m h1", "not used by the queue"),
        ("user bob bsub -q strict", "cannot use the queue"),
        ("bsub -q strikt", "did you mean strict"),
        ("bsub -R 'rusage[licC=1]'", "^"),
        ("bsub -n 3 -R '1*{bigmem} + 1*{bigmem}'", "-n"),
    ],
)
def test_a_refused_job_takes_no_id(line, words):
    site = Site(STRICT)
    assert words in site.refusal(f"{line} work")
    assert site.submit() == 1


def test_a_queue_gives_its_defaults_hosts_and_ceiling():
    site = Site(STRICT)
    job = site.start("-q strict -n 2,8", user="ann")
    assert (site.where(job), site.job(job).spec.request.mem_limit) == ("4*h2", GB)
    site.do("advance 10m")
    assert site.job(job).outcome.term == "TERM_RUNLIMIT"


def test_begin_and_termination_times():
    site = Site(hosts(1))
    late = site.start("-b 01:00 -t 02:00")
    never = site.start("-b 01:10 -t 01:30")
    assert site.codes(late) == ["begin_time"]
    site = site.restarted()
    site.do("advance 3h")
    assert site.started(late) == 3600
    ends = [(site.job(job).outcome.term, site.job(job).outcome.ended - site.began) for job in (late, never)]
    assert ends == [("TERM_DEADLINE", 7200), ("TERM_DEADLINE", 5400)]


def test_a_repeated_submission_key_gives_the_same_job():
    site = Site()
    spec = site.job(site.submit()).spec
    first = site.controller.submit(spec, {}, "key")
    site.do("session", f"finish {first.id}")
    assert site.controller.submit(spec, {}, "key").id == first.id


def test_chosen_exit_codes_requeue_a_few_times_and_old_reports_are_ignored():
    site = Site(hosts(1) + "[queues.normal]\nrequeue_exit_codes = [9]\nmax_requeues = 2")
    job = site.start()
    stale = Ended(AttemptId.of(site.job(job)), Outcome(site.began, 0), Usage())
    for state in ("RUN", "RUN", "EXIT"):
        site.do(f"finish {job} 9", "session")
        site.controller.report(stale)
        assert site.state(job) == state
    site.do(f"finish {site.start()} 8")
    assert site.state(job + 1) == "EXIT"


def test_a_memory_kill_is_retried_with_more_up_to_the_queues_ceiling():
    site = Site(hosts(1) + '[queues.normal]\nmemory_retry = 2\nmax_mem_limit = "6G"')
    job = site.start("-M 2G -R 'rusage[mem=1G]'")
    for limit in (2, 4, 6):
        assert site.job(job).spec.request.mem_limit == limit * GB
        assert site.free("h1", "mem") == (16 - limit / 2) * GB
        site.cluster.finish(JobRef(job), peak_mem=9 * GB)
        site.do("session")
    assert site.job(job).outcome.term == "TERM_MEMLIMIT"


def test_only_a_rerunnable_job_outlives_its_host():
    site = Site(hosts(2, 2))
    plain, rerunnable = site.start(), site.start("-r")
    site.do("host h1 fail", "session")
    assert (site.state(plain), site.where(rerunnable)) == ("EXIT", "h2")


def test_an_array_keeps_to_its_limit_which_bmod_can_raise():
    site = Site(hosts(8))
    job = site.start("-J 'a[1-9]%2'")
    assert (site.counts(job), site.codes("1[5]")) == ({"RUN": 2, "PEND": 7}, ["array_limit"])
    site.do("bstop 1[3]", "btop 1[9]", "finish 1[1]", "session")
    assert site.states("1[3]", "1[4]", "1[9]") == "PSUSP PEND RUN"
    site.do("bmod -J %5 1", "session")
    assert site.counts(job) == {"DONE": 1, "RUN": 5, "PSUSP": 1, "PEND": 2}


def test_an_element_that_cannot_start_does_not_use_up_its_arrays_limit():
    site = Site(hosts(2))
    site.start("-J 'a[1-3]%1'")
    site.do("bmod -n 9 1[2]", "bstop 1[3]", "bresume 1[3]", "finish 1[1]", "session")
    assert site.states("1[2]", "1[3]") == "PEND RUN"


def test_a_million_elements_stay_a_few_records():
    site = Site(hosts(4))
    site.start("-J 'a[1-1000000]'")
    site.start("-J 'b[1-1000000]' -w 'done(1[*])'")
    site.do("finish 1[2]", "bkill 1[500000-599999]", "bstop 1[7]", "bmod -W 5 1[900000-1000000]", "session")
    assert site.counts(1) == {"DONE": 1, "RUN": 4, "EXIT": 100_000, "PSUSP": 1, "PEND": 899_994}
    assert [site.codes(f"2[{index}]") for index in (2, 3, 500_000)] == [["slots"], ["dependency"], ["dependency_never"]]
    site.do("bkill 2", "bkill 1")
    assert site.controller.pending == 0
    assert len(list(site.controller.select(Selection()))) < 20


def test_only_owners_and_administrators_change_a_job():
    site = Site()
    site.submit(user="ann")
    for command in ("bkill", "bstop", "btop", "bmod -n 2", "bswitch normal", "brequeue"):
        assert "ermission" in site.refusal(f"user bob {command} 1")
    site.do("bkill 1")
    assert site.job(1).outcome.term == "TERM_ADMIN"


def test_a_stopped_job_keeps_its_slot_and_its_clock_stands_still():
    site = Site(hosts(1))
    job, waiting = site.start("-W 10"), site.start()
    site.do("advance 4m", "bstop 1", "advance 1h", "bresume 1", "advance 1h")
    assert (site.job(job).outcome.term, site.started(waiting)) == ("TERM_RUNLIMIT", 70 * 60)


def test_a_new_queue_brings_its_priority_and_requirement():
    site = Site(THREE_HOSTS + '[queues.normal]\n[queues.fast]\npriority = 50\nrequirement = "select[bigmem]"')
    first, second = site.submit("-n 20"), site.submit()
    site.do(f"bswitch fast {second}", "session")
    assert (site.state(first), site.where(second)) == ("PEND", "h2")


def test_a_bad_change_leaves_the_job_as_it_was_and_creates_none():
    site = Site()
    job = site.submit("-R bigmem")
    for line in ("bmod -R 'select[nonsense]' 1", "bmod -n 2 -R 'rusage[' 1", "bswitch nowhere 1", "bmod -n 2 7"):
        site.refusal(line)
    assert (site.start(), site.where(job)) == (2, "h2")
    assert "has started" in site.refusal("bmod -n 2 1")


def test_a_running_job_takes_its_use_along_to_the_new_queues_limit():
    site = Site(hosts(4) + '[queues.normal]\n[queues.other]\n[limits.it]\njobs = 1\nper = ["queue"]')
    site.start(), site.start()
    site.do("bswitch other 1", "session")
    assert site.states(1, 2, site.start("-q other")) == "RUN RUN PEND"
    assert "no room" in site.refusal("bswitch other 2")


def test_an_arrays_running_elements_need_room_together():
    site = Site(hosts(4) + '[queues.normal]\n[queues.other]\n[limits.it]\nslots = 2\nqueues = ["other"]')
    site.start("-J 'a[1-3]'")
    assert "no room" in site.refusal("bswitch other 1")
    site.do("bswitch other 1[1-2]")


def test_a_reload_keeps_running_jobs_and_counts_them_against_new_hosts_and_limits():
    site = Site(hosts(2))
    jobs = [site.start() for _ in range(6)]
    site.reload(hosts(1, 4) + "[limits.it]\nslots = 4")
    site.do("session")
    assert [site.where(job) for job in jobs] == ["h1", "h1", "h2", "h2", None, None]
    site.do("finish 1", "session")
    assert (site.where(5), site.codes(6)) == ("h2", ["limit"])


def test_a_reload_changes_a_queue_for_the_jobs_that_wait_in_it():
    site = Site(THREE_HOSTS + "[queues.normal]\nactive = false\n[queues.doomed]\nactive = false")
    job, orphan = site.start(), site.start("-q doomed")
    assert site.codes(job) == ["queue_inactive"]
    site.reload(THREE_HOSTS + '[queues.normal]\nrequirement = "select[bigmem]"')
    site.do("session")
    assert (site.where(job), site.codes(orphan)) == ("h2", ["invalid"])
    site.do(f"bswitch normal {orphan}", "session")
    assert site.state(orphan) == "RUN"


def test_jobs_outlive_the_host_queue_and_resource_that_they_use():
    site = Site(THREE_HOSTS + "[queues.old]")
    site.start("-m h3 -gpu num=1 -R 'rusage[licB=1]'")
    site.reload(hosts(1))
    site = site.restarted()
    site.do("bjobs -l 1", "bhosts", "bqueues", "bstop 1", "bresume 1", "bkill 1")
    assert site.states(1, site.start()) == "EXIT RUN"


@pytest.mark.parametrize("bad", ["[hosts.h9]\nslots = -1", '[cluster]\npicker = "nobody"'])
def test_a_bad_file_changes_nothing(bad):
    site = Site(hosts(1))
    site.do("badmin hclose h1")
    before, site.toml = site.controller.config, hosts(4, 4) + bad
    site.refusal("badmin reconfig")
    assert site.controller.config is before
    assert site.codes(site.start()) == ["host_closed"]
