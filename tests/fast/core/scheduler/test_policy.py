"""Scheduling policy: the order of jobs, backfill reservations and preemption."""

import pytest

from tests.fast.core.scheduler.site import THREE_HOSTS, Site, hosts


def starts(site, *jobs):
    site.do("advance 3d")
    return [site.started(job) / 60 for job in jobs]


@pytest.mark.parametrize("picker", ["fcfs", "builtin_fcfs"])
def test_queue_then_project_then_job_priority_then_arrival(picker):
    site = Site(
        f'{hosts(1)}[cluster]\npicker = "{picker}"\n[projects.vip]\npriority = 5\n'
        "[queues.normal]\n[queues.fast]\npriority = 50"
    )
    jobs = [site.submit(options, "sleep 60") for options in ("", "-W 5", "", "-sp 90", "-P vip", "-q fast -sp 1")]
    assert starts(site, *jobs) == [3, 4, 5, 2, 1, 0]


def test_btop_passes_only_its_owners_jobs_unless_an_administrator_asks():
    site = Site(hosts(1))
    jobs = [site.submit("", "sleep 60", user) for user in ("ann", "bob", "bob", "cat", "cat", "cat")]
    site.do("user bob btop 3", "btop 6", "user cat bbot 4")
    assert starts(site, *jobs) == [1, 3, 2, 5, 4, 0]


def test_a_queue_may_have_its_own_picker():
    site = Site(hosts(2) + '[queues.normal]\n[queues.quick]\npicker = "smallest"\npriority = 40')
    jobs = [site.submit(f"-n 2 -q {queue} -W {n}", "sleep 60") for queue in ("normal", "quick") for n in (9, 3)]
    assert starts(site, *jobs) == [2, 3, 1, 0]


def test_under_smallest_a_job_that_has_waited_long_goes_first():
    site = Site(hosts(1) + '[cluster]\npicker = "smallest"\nstarvation_age = "10m"')
    large = site.submit("-W 100", "sleep 60")
    site.submit("-W 1", "sleep 60")
    for _ in range(30):
        site.submit("-W 1", "sleep 60")
        site.do("advance 1m")
    assert site.started(large) == 11 * 60


def test_past_use_outlives_a_restart_and_fades():
    site = Site(hosts(1) + '[cluster]\npicker = "fairshare"\nhalf_life = "1d"')
    site.start("", "sleep 7200", "ann")
    site.do("advance 2h")
    site = site.restarted()
    assert starts(site, *(site.submit("", "sleep 3600", user) for user in ("ann", "bob"))) == [60, 0]
    site.start("", "sleep 1800", "bob")
    site.do("advance 30m")
    site = site.restarted()
    assert starts(site, *(site.submit("", "sleep 60", user) for user in ("bob", "ann"))) == [1, 0]


@pytest.mark.parametrize(
    ("backfill", "minutes", "code"),
    [("none", [10, 20, 20], "order"), ("greedy", [30, 0, 10], "slots"), ("easy", [10, 20, 0], "slots")],
)
def test_kinds_of_backfill(backfill, minutes, code):
    site = Site(f'{hosts(4)}[cluster]\nbackfill = "{backfill}"')
    site.start("-n 2 -W 10")
    jobs = [site.start(options) for options in ("-n 4 -W 10", "-n 2 -W 30", "-n 2 -W 10")]
    assert site.codes(jobs[1] if backfill == "easy" else jobs[2]) == [code]
    assert starts(site, *jobs) == minutes


@pytest.mark.parametrize(("depth", "minutes"), [(1, [10, 60, 0]), (2, [10, 20, 30])])
def test_reservation_depth(depth, minutes):
    site = Site(f"{hosts(4)}[cluster]\nreservation_depth = {depth}")
    site.start("-n 3 -W 10")
    assert starts(site, *(site.submit(options) for options in ("-n 2 -W 10", "-n 4 -W 10", "-W 60"))) == minutes


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("-m h2 -R 'rusage[mem=20G]'", "-R 'rusage[mem=60G]'"),
        ("-m h2 -R 'rusage[mem=20G]'", "-R 'select[mem>60G]'"),
        ("-gpu num=1", "-gpu num=2"),
        ("-m h2 -R 'rusage[licB=2]'", "-m h2 -R 'rusage[licB=4]'"),
        ("-m h2", "-n 8 -R 'bigmem span[hosts=1]'"),
    ],
)
def test_a_reservation_holds_what_the_job_needs_and_no_more(small, large):
    site = Site()
    site.start(f"-W 10 {small}")
    reserved, long, elsewhere = site.start(f"-W 10 {large}"), site.start(f"-W 60 {small}"), site.start("-n 8 -m h1")
    assert (site.codes(long), site.reasons(long)[0].subject) == (["reserved"], str(reserved))
    assert starts(site, reserved, elsewhere, site.start(f"-W 10 {small}")) == [10, 0, 0]


@pytest.mark.parametrize("backfill", ["easy", "none"])
@pytest.mark.parametrize("blocked", ["-R 'rusage[licB=1]'", "-P capped", "-w 'done(1)'", "-R 'rusage[mem=1T]'"])
def test_a_job_that_could_not_use_hosts_keeps_none_idle(backfill, blocked):
    site = Site(f'{THREE_HOSTS}[cluster]\nbackfill = "{backfill}"\n[limits.it]\njobs = 1\nprojects = ["capped"]')
    site.start("-P capped -R 'rusage[licB=4]'")
    assert site.states(site.start(f"-n 20 {blocked}"), site.start("-n 19")) == "PEND RUN"


@pytest.mark.parametrize("borrowed", ["-R 'rusage[licB=4]'", "-P capped"])
def test_a_reservation_stands_while_a_short_job_borrows_its_licence_or_limit(borrowed):
    site = Site(THREE_HOSTS + '[limits.it]\njobs = 1\nprojects = ["capped"]')
    site.start("-W 10")
    wide, short = site.start(f"-n 20 {borrowed}"), site.start(f"-W 5 {borrowed}")
    site.start("-W 60")
    assert starts(site, wide, short) == [10, 0]


def with_preemption(action, *slots):
    return Site(
        f'{hosts(*slots)}[queues.normal]\nwhen_preempted = "{action}"\n[queues.safe]\n'
        '[queues.urgent]\npriority = 80\npreempts = ["normal"]\n[queues.top]\npriority = 90'
    )


def test_a_suspended_job_is_told_who_displaced_it_and_goes_on_before_waiting_ones():
    site = with_preemption("suspend", 1)
    victim = site.start("-W 11", "sleep 600")
    site.do("advance 4m")
    waiting, urgent = site.submit(), site.start("-q urgent", "sleep 300", "ann")
    assert site.states(victim, urgent) == "SSUSP RUN"
    assert f"job {urgent} of ann" in site.job(victim).events[-1].detail
    assert (starts(site, waiting), site.state(victim)) == ([15], "DONE")


def test_a_requeued_job_makes_room_for_the_one_that_displaced_it():
    site = with_preemption("requeue", 2)
    victim = site.start("-n 2 -R 'rusage[mem=16G]'", "sleep 600")
    site.do("advance 4m")
    assert starts(site, site.submit("-q urgent -R 'rusage[mem=1G]'", "sleep 300"), victim) == [4, 9]
    assert site.job(victim).attempt == 2


def test_nobody_gives_way_in_vain():
    site = with_preemption("suspend", 2)
    jobs = [site.start("-R 'rusage[mem=16G]'"), site.start("-q safe")]
    jobs += [site.start(f"-q urgent {options}") for options in ("-R 'rusage[mem=1G]'", "-n 2")]
    assert site.states(*jobs) == "RUN RUN PEND PEND"


@pytest.mark.parametrize(("tasks", "states"), [(1, "RUN RUN PEND"), (2, "RUN PEND RUN"), (3, "RUN PEND PEND")])
def test_the_least_work_is_lost(tasks, states):
    site = with_preemption("requeue", 4)
    jobs = []
    for options, time in (("", "1h"), ("-n 2", "1m"), ("", "1m")):
        jobs.append(site.start(options))
        site.do(f"advance {time}")
    site.start(f"-q urgent -n {tasks}")
    assert [site.job(job).attempt > 1 or site.state(job) == "PEND" for job in jobs] == [
        state == "PEND" for state in states.split()
    ]


@pytest.mark.parametrize("action", ["suspend", "requeue"])
def test_preempting_a_backfilled_job_is_no_way_around_a_reservation(action):
    site = with_preemption(action, 2)
    site.start("-q safe -W 10")
    wide, short = site.start("-q top -n 2 -W 10"), site.start("-W 5")
    assert starts(site, site.submit("-q urgent"), wide, short) == [20, 10, 0]


def test_a_suspended_job_does_not_resume_into_a_reservation():
    site = with_preemption("suspend", 2)
    site.start("-q safe -W 10")
    wide = site.start("-q top -n 2 -W 10")
    victim = site.start("-W 9", "sleep 500")
    site.start("-q urgent -W 5")
    assert (starts(site, wide), site.state(victim)) == ([10], "DONE")


def test_a_suspended_job_resumes_if_the_reserved_one_waits_for_its_memory():
    site = with_preemption("suspend", 1)
    site.start("-R 'rusage[mem=16G]'", "sleep 600")
    site.start("-q urgent", "sleep 60")
    assert starts(site, site.submit("-q top -R 'rusage[mem=1G]'")) == [11]


def test_a_run_window_starts_suspends_and_resumes_jobs():
    site = Site(hosts(1) + '[queues.normal]\nrun_windows = ["01:00-02:00"]')
    job = site.start("", "sleep 5400")
    assert site.codes(job) == ["run_window"]
    site.do("advance 3h")
    assert (site.state(job), site.started(job)) == ("SSUSP", 3600)
    site.do("advance 1d")
    assert site.job(job).outcome.ended - site.began == 25.5 * 3600


def test_an_accept_interval_spaces_the_starts_on_each_host():
    site = Site(hosts(4, 4) + '[queues.normal]\naccept_interval = "1m"')
    jobs = [site.start() for _ in range(5)]
    assert site.codes(jobs[-1]) == ["accept_interval"]
    assert starts(site, *jobs) == [0, 0, 1, 1, 2]


def test_a_scheduling_delay_counts_from_submission_and_follows_a_reload():
    site = Site(hosts(4) + '[queues.normal]\nscheduling_delay = "10m"')
    job = site.start()
    assert site.codes(job) == ["scheduling_delay"]
    site.reload(site.toml.replace("10m", "2m"))
    assert starts(site, job) == [2]


def test_what_a_suspension_leaves_over_is_offered_to_the_jobs_that_were_passed():
    site = with_preemption("suspend", 4)
    site.reload(site.toml + '\n[cluster]\nbackfill = "greedy"')
    site.start("-n 4")
    passed = site.start("-q top -n 2")
    assert site.states(site.start("-q urgent"), passed) == "RUN RUN"


def test_a_reservation_does_not_move_to_the_room_that_a_requeue_made():
    site = Site(
        '[hosts."h[1-3]"]\nslots = 2\nmem = "8G"\n[queues.normal]\nwhen_preempted = "requeue"\n[queues.safe]\n'
        '[queues.urgent]\npriority = 80\npreempts = ["normal"]\n[queues.top]\npriority = 90'
    )
    site.start("-q safe -n 4 -m 'h1 h2' -W 10")
    site.submit("-q top -n 4 -W 10")
    victim = site.start("-n 2 -W 5 -R 'rusage[mem=4G]'")
    urgent = site.submit("-q urgent -W 60")
    site.controller.schedule()
    site.cluster.advance(0)
    assert (site.state(urgent), site.job(victim).attempt) == ("RUN", 1)


def test_a_job_is_not_suspended_with_memory_that_a_reservation_counts_on():
    site = with_preemption("suspend", 2)
    site.start("-q safe -W 10")
    wide = site.start("-q top -n 2 -R 'rusage[mem=16G]'")
    site.start("-W 9 -R 'rusage[mem=1G]'")
    site.start("-q urgent -W 5")
    assert starts(site, wide) == [10]


@pytest.mark.parametrize(("requirement", "victims"), [("span[hosts=1]", 4), ("span[hosts=1] rusage[mem=16G]", 0)])
def test_among_many_jobs_only_those_that_must_give_way_do(requirement, victims):
    site = with_preemption("suspend", *[4] * 12)
    jobs = [site.start(f"-m h{n % 12 + 1} -R 'rusage[mem=1G]'") for n in range(48)]
    site.start(f"-q urgent -n 4 -R '{requirement}'")
    suspended = [job for job in jobs if site.state(job) == "SSUSP"]
    assert (len(suspended), len({*map(site.where, suspended)})) == (victims, bool(victims))


def test_a_compound_is_told_of_a_limit_that_only_its_terms_together_exceed():
    site = Site(f"{hosts(8)}[limits.cap]\nslots = 4")
    site.start()
    assert "needs 4 slots; limit cap allows 4 slots, with 1 in use" in site.why(
        site.start("-R '2*{mem>0} + 2*{mem>0}'")
    )


def test_compute_units_share_the_tasks_so_that_a_limit_across_them_is_kept():
    sizes = {"p1": 4, "p2": 1, "q1": 4, "q2": 1}
    racks = "".join(f'[hosts.{name}]\nslots = {n}\nresources.rack = "{name[0]}"\n' for name, n in sizes.items())
    site = Site(f'[resources]\nrack.type = "string"\n{racks}[limits.cap]\nslots = 3\nhosts = ["p1", "q1"]')
    assert site.state(site.start("-n 5 -R 'cu[maxcus=2]'")) == "RUN"


def test_a_job_behind_a_reservation_starts_when_time_alone_changes_the_fair_share_order():
    site = Site(hosts(3) + '[cluster]\npicker = "fairshare"')
    site.start("-n 3", "sleep 1h", user="ann")
    site.do("advance 1h")
    site.start(user="bob")
    wide, small = site.submit("-n 3", user="bob"), site.start(user="ann")
    assert site.codes(small) == ["reserved"]
    site.do("advance 1d")
    assert site.states(wide, small) == "PEND RUN"


def test_a_running_job_is_suspended_when_it_is_switched_to_a_queue_outside_its_windows():
    site = Site(hosts(1) + '[queues.normal]\n[queues.night]\nrun_windows = ["03:00-04:00"]')
    job = site.start()
    site.do(f"bswitch night {job}", "session")
    assert site.state(job) == "SSUSP"
