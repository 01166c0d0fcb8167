"""The promises of backfill and fair share, on random clusters and workloads."""

from collections import Counter
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fast.core.jobs.chaos import audit, draw_hosts, draw_limits, draw_shape
from tests.fast.core.scheduler.site import Site, hosts
from xce.model.selection import Selection

QUEUES = """
[queues.top]
priority = 90
[queues.normal]
preempts = ["low"]
[queues.low]
priority = 10
when_preempted = "{}"
"""
# These let go of something before their end, or ask for something that no reservation can hold.
UNPREDICTABLE = ("duration", "@", "mem<", "||")
WAITS_FOR_NO_HOST = {"shared", "limit", "host_limit", "compound"}  # the last may hide a limit on hosts


def steady_shape(random):
    shape = draw_shape(random)
    return steady_shape(random) if any(word in shape for word in UNPREDICTABLE) else shape


def timed_job(random, queue="normal"):
    minutes = random.randint(1, 9)
    return f"-q {queue} -W {minutes} {steady_shape(random)}", f"sleep {minutes * 60}", random.choice(["ann", "bob"])


def check_backfill(seed):
    random = Random(seed)
    toml = draw_hosts(random) + draw_limits(random) + QUEUES.format(random.choice(["suspend", "requeue"]))
    toml += f"[cluster]\nreservation_depth = {random.choice([1, 3])}"
    site = Site(toml)
    for _ in range(4):
        if site.state(job := site.start(*timed_job(random))) == "PEND":
            site.do(f"bkill {job}")
    for _ in range(20):
        first = site.submit(*timed_job(random, "top"))
        if not (site.controller.never(site.job(first)) or {"new", *WAITS_FOR_NO_HOST} & set(site.codes(first))):
            break
        site.do(f"bkill {first}")
    else:
        return
    alone = site.restarted()
    alone.do("advance 1h")
    while site.state(first) == "PEND":
        assert site.cluster.now < alone.job(first).run.started
        for _ in range(3):
            site.start(*timed_job(random, random.choice(["normal", "low"])))
        audit(site)
        site.do("advance 1m")


# The last few reach rare meetings of requeues, limits on hosts and reservations.
@pytest.mark.parametrize("seed", [*range(60), 103, 375, 1399, 1650, 2162, 3221])
def test_later_jobs_never_delay_the_one_with_the_reservation(seed):
    check_backfill(seed)


def check_starvation(seed):
    random = Random(seed)
    sizes = [random.randint(2, 4) for _ in range(3)]
    site = Site(hosts(*sizes) + f'[cluster]\npicker = "{random.choice(["fcfs", "fairshare"])}"')

    def small_jobs(count):
        for _ in range(count):
            site.start(random.choice(["", "", "-W 2"]), f"sleep {random.randint(20, 100)}", "ann")

    small_jobs(sum(sizes))
    wide = site.start(random.choice([f"-n {sum(sizes)}", "-x", f"-n {max(sizes)} -R 'span[hosts=1]'"]), user="bob")
    for _ in range(10):
        small_jobs(3)
        site.do("advance 20s")
    # One round of the jobs that were there, and at most one of those that promised to be brief.
    assert site.state(wide) == "RUN"


@pytest.mark.parametrize("seed", range(15))
def test_small_jobs_do_not_starve_a_wide_one_that_has_no_run_limit(seed):
    check_starvation(seed)


def slot_seconds(site, owner):
    used = Counter()
    for job in site.controller.select(Selection()):
        used[owner(job.spec.request)] += job.run_time(site.cluster.now) * job.spec.request.tasks[0]
    return {name: seconds / used.total() for name, seconds in used.items()}


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 2), st.sampled_from([20, 30, 60])), min_size=2, max_size=4))
def test_use_converges_to_the_shares_across_a_restart(users):
    shares = {f"u{number}": user[0] for number, user in enumerate(users)}
    toml = "".join(f"[users.{name}]\nshares = {count}\n" for name, count in shares.items())
    site = Site(hosts(4, 4) + '[cluster]\npicker = "fairshare"\n' + toml)
    for name, (_, tasks, minutes) in zip(shares, users, strict=True):
        site.submit(f"-J 'a[1-10000]' -n {tasks} -W {minutes}", f"sleep {minutes * 60}", name)
    site.do("advance 1d")
    site = site.restarted()
    site.do("advance 1d")
    wanted = {name: count / sum(shares.values()) for name, count in shares.items()}
    assert slot_seconds(site, lambda request: request.user) == pytest.approx(wanted, abs=0.02)


def test_projects_share_first_and_their_users_share_what_the_project_gets():
    site = Site(hosts(8) + '[cluster]\npicker = "fairshare"\n[projects.big]\nshares = 3\n[users.bob]\nshares = 2')
    for project, user in (("big", "ann"), ("big", "bob"), ("", "cat")):
        site.submit("-J 'a[1-10000]' -n 1" + f" -P {project}" * bool(project), "sleep 1800", user)
    site.do("advance 1d")
    wanted = {"ann": 0.25, "bob": 0.5, "cat": 0.25}
    assert slot_seconds(site, lambda request: request.user) == pytest.approx(wanted, abs=0.02)


def test_a_select_that_a_later_start_makes_true_needs_no_further_event():
    site = Site('[hosts.h1]\nslots = 4\nmem = "8G"')
    picky = site.submit("-R 'select[mem<7G]'")
    site.submit("-R 'rusage[mem=3G]'")
    site.do("session")
    assert site.state(picky) == "RUN"
