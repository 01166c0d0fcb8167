"""A job that waits for a limit is not starved by those that share it, and keeps no host from those that do not."""

from random import Random

import pytest

from tests.fast.core.scheduler.site import Site, hosts
from tests.fast.explain.desk import Desk

# Each with a job of ann's that needs all of it, and one that needs a little.
LIMITS = {
    "slots": ("slots = 4", "-n 4", ""),
    "slots of each host": ('slots = 2\nper = ["host"]', "-n 4 -R 'span[ptile=2]' -m 'h1 h2'", "-m 'h1 h2'"),
    "jobs of each host": ('jobs = 1\nper = ["host"]', "-n 3 -R 'span[ptile=1]'", ""),
    "slots of some hosts": ('slots = 4\nhosts = ["h1", "h2"]', "-n 4 -m 'h1 h2'", "-m 'h1 h2'"),
    "memory": ('mem = "6G"', "-n 3 -R 'span[ptile=1] rusage[mem=2G]'", "-R 'rusage[mem=1G]'"),
    "a compound": ("slots = 4", "-R '2*{span[hosts=1]} + 2*{span[ptile=1]}'", ""),
    "the second branch": ("slots = 4", "-R '{8*{type==any}} || {4*{type==any}}'", ""),
}


def limited(table, policy=""):
    return Site(f'{hosts(8, 8, 8)}[cluster]\n{policy}\n[limits.cap]\nusers = ["ann"]\n{table}\n')


def check_stream(kind, seed):
    random = Random(seed)
    table, wide_shape, small_shape = LIMITS[kind]
    policies = ['picker = "fairshare"', 'backfill = "none"', "reservation_depth = 3", ""]
    site, timed = limited(table, policies[seed % len(policies)]), random.random() < 0.6

    def small_job():
        minutes = random.randint(1, 4)
        return site.start(f"{small_shape} {f'-W {minutes}' * timed}", f"sleep {minutes * 60}", "ann")

    for _ in range(3):
        if site.state(job := small_job()) == "PEND":
            site.do(f"bkill {job}")
        site.do("advance 10s")
    wide = site.start(wide_shape, "work", "ann")
    alone = site.restarted()
    alone.do("advance 1h")
    while site.state(wide) == "PEND":
        assert site.cluster.now < alone.job(wide).run.started
        for _ in range(random.randint(1, 3)):
            small_job()
        free = sum(site.free(host, "slots") for host in ("h1", "h2", "h3"))
        others = site.start(f"-n {free}", "work", "bob")
        assert site.state(others) == "RUN"
        site.do(f"finish {others}", "advance 20s")
    assert site.job(wide).run.started == alone.job(wide).run.started


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", LIMITS)
def test_a_stream_of_small_jobs_does_not_delay_the_wide_one_and_others_have_every_free_slot(kind, seed):
    check_stream(kind, seed)


def check_two_limits(seed):
    random = Random(seed)
    site = Site(f'{hosts(8, 8)}[limits.a]\nslots = 4\nusers = ["ann"]\n[limits.b]\nslots = 4\nprojects = ["p"]')

    def small_jobs():
        for options, user in random.sample([("", "ann"), ("-P p", "bob")] * 2, 4):
            site.start(options + random.choice(["", " -W 2"]), f"sleep {random.randint(20, 100)}", user)
        site.do("advance 20s")

    site.start("", "sleep 50", "ann")
    wide = site.start("-n 4 -P p", "work", "ann")
    for _ in range(20):
        small_jobs()
    assert site.state(wide) == "RUN"


@pytest.mark.parametrize("seed", range(5))
def test_two_limits_do_not_starve_a_job_by_turns(seed):
    check_two_limits(seed)


def test_a_job_that_is_held_back_is_told_for_whom_and_under_which_limit():
    site = limited('slots = 4\nper = ["user"]')
    site.start("-W 10", "work", "ann")
    wide, long, short = (site.start(options, "work", "ann") for options in ("-n 4", "-W 60", "-W 5"))
    assert (site.codes(wide), site.codes(long), site.state(short)) == (["limit"], ["reserved"], "RUN")
    told = f"reserved for job {wide}, which it would delay (room under limit cap for user ann)"
    assert told in site.why(long)
    site.do("advance 10m")
    assert site.started(wide) == 600


def test_the_trace_shows_what_is_kept_under_a_limit():
    desk = Desk(f"{hosts(8)}[limits.cap]\nslots = 4")
    desk.do("bsub -W 10 a", "session", "bsub -n 4 b", "bsub c", "trace on 2 3", "session")
    trace = " ".join(desk.do("trace").split())
    assert "holds room under limit cap, but no host; there is enough in 600 s" in trace
    assert "reserved for job 2, which it would delay (room under limit cap)" in trace


def test_a_job_that_is_held_back_under_a_limit_does_not_use_up_the_reservation():
    site = limited("slots = 8")
    site.start("-W 10", "work", "ann")
    site.start("-n 8", "work", "ann")
    site.start("-n 4", "work", "ann")
    site.start("-n 20 -W 5", "work", "bob")
    wide, small = site.start("-n 23 -W 1", "work", "bob"), site.start("-W 60", "work", "cat")
    assert site.reasons(small)[0].subject == str(wide)


def test_a_job_that_waits_for_its_own_limit_keeps_no_licence():
    site = Site(f'{hosts(8)}[resources]\nlic.shared = 2\n[limits.cap]\nusers = ["ann"]\njobs = 1')
    site.start("", "work", "ann")
    site.start("-R 'rusage[lic=2]'", "work", "ann")
    assert site.state(site.start("-R 'rusage[lic=2]'", "work", "bob")) == "RUN"


def test_a_reservation_stands_when_a_later_job_takes_licences_that_will_be_spare_by_then():
    site = Site(f"{hosts(8)}[resources]\nlic.shared = 4")
    site.start("-n 4 -W 10 -R 'rusage[lic=2]'")
    wide = site.start("-n 7 -R 'rusage[lic=2]'")
    assert site.states(site.start("-R 'rusage[lic=2]'"), site.start("-n 3")) == "RUN PEND"
    site.do("advance 10m")
    assert site.started(wide) == 600


@pytest.mark.parametrize(
    ("options", "ending"),
    [("-n 6", "have room for 5"), ("-n 5 -R 'span[hosts=2]'", "room for 5, but not laid out as it asks")],
)
def test_a_limit_for_each_host_is_named_when_the_hosts_have_the_slots(options, ending):
    site = limited('slots = 2\nper = ["host"]')
    site.start("", "work", "ann")
    reason = site.reasons(site.start(options, "work", "ann"))[0]
    assert (reason.code, reason.subject) == ("host_limit", "cap")
    assert reason.text.endswith(ending)


def test_a_job_that_waits_for_full_hosts_has_them_reserved_although_their_limit_is_reached_too():
    site = Site(f'{hosts(4)}[limits.few]\njobs = 2\nper = ["host"]')
    site.start("-W 5")
    site.start("-W 10")
    alone = site.start("-x")
    site.start("-W 60")
    site.do("advance 10m")
    assert site.started(alone) == 600
