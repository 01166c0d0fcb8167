"""A daemon releases or ends many dependants in slices, with the same result as all at once."""

import random

import pytest

from tests.fast.core.scheduler.site import Site, hosts


def limited(limit):
    site = Site(hosts(4))
    site.controller._lifecycles.review_limit = limit
    return site


@pytest.mark.parametrize("awaited", [lambda job: job - 1, lambda job: 1], ids=["chain", "fan"])
def test_orphans_end_a_few_at_a_time(awaited):
    site, jobs = limited(5), range(2, 62)
    site.start()
    for job in jobs:
        site.submit(f"-ti -w {awaited(job)}")
    site.do("finish 1 1")
    ended = [0, site.states(*jobs).count("EXIT")]
    while site.controller.needs_session:
        site.do("bjobs -p")
        site.controller.schedule(lambda: True)
        site.cluster.flush()
        ended.append(site.states(*jobs).count("EXIT"))
    assert ended[-1] == len(jobs)
    assert max(map(int.__sub__, ended[1:], ended)) <= 6


def test_postponed_dependants_can_be_changed_and_survive_a_restart():
    site = limited(1)
    site.start()
    for _ in range(5):
        site.submit("-w 1")
    site.do("finish 1", "bkill 3", "bstop 4", "bmod -w 'exit(1)' 5")
    for each in (site.restarted(), site):
        each.do("session")
        assert each.states(2, 3, 4, 5, 6) == "RUN EXIT PSUSP PEND RUN"


@pytest.mark.parametrize("seed", range(5))
def test_the_same_jobs_start_and_end(seed):
    def history(site):
        choose, jobs = random.Random(seed), range(1, 41)
        site.submit()
        for job in jobs[1:]:
            condition = f"{choose.choice(['done', 'ended', 'exit'])}({choose.randint(1, min(job - 1, 8))})"
            site.submit(f"{choose.choice(['', '-ti'])} -sp {choose.randint(1, 99)} -w '{condition}'")
        while True:
            site.do("session")
            yield site.states(*jobs)
            if not (running := [job for job in jobs if site.state(job) == "RUN"]):
                return
            site.do(f"finish {choose.choice(running)} {choose.randrange(2)}")

    assert list(history(limited(1))) == list(history(Site(hosts(4))))
