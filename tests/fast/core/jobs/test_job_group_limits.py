"""A job group's limit is never exceeded, leaves no room unused, and costs the scheduler little."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.fast.core.jobs import chaos
from tests.fast.core.scheduler.site import Site
from tests.fast.core.sweeps.world import ADMIN, World
from tests.fast.explain.desk import ONE_HOST, Desk
from xce.core import Controller
from xce.core.scheduler.scheduler import Scheduler
from xce.journal.store import Journal
from xce.model.job import WAITING
from xce.model.reasons import Code
from xce.model.selection import Selection
from xce.model.spec import JobSpec, Program, Request

PATHS = ("/a", "/a/b", "/a/b/c", "/a/d", "/e")


def recount(controller):
    jobs = controller.started()
    return Counter(path for job in jobs for path in PATHS if f"{job.spec.job_group}/".startswith(f"{path}/"))


def draw_command(dice, jobs):
    path, job = dice.choice(PATHS), dice.randint(max(1, jobs - 12), max(1, jobs))
    if dice.random() < 0.15:
        limit = f"-L {dice.choice([0, 1, 1, 2, 2, 3, 4])}"
        verbs = [f"bgadd {limit}", f"bgmod {limit}", f"bgmod {limit}", "bgmod -Ln", "bgdel"]
        return dice.choice([*(f"{verb} {path}" for verb in verbs), f"bmod -g {path} {job}", f"bmod -gn {job}"])
    return chaos.draw_command(dice, jobs).replace("bsub ", f"bsub -g {path} " if dice.random() < 0.9 else "bsub ")


@pytest.mark.parametrize("seed", range(15))
def test_no_limit_is_exceeded_whatever_happens(seed):
    dice = random.Random(seed)
    site = Site(chaos.draw_hosts(dice) + chaos.draw_limits(dice) + chaos.draw_policy(dice))
    site.do("bgadd -L 3 /a", "bgadd -L 2 /a/b", "bgadd -L 1 /e")
    for _ in range(250):
        before, line = recount(site.controller), draw_command(dice, site.controller.cluster_state.next_id - 1)
        if dice.random() < 0.03:
            site = site.restarted()
        site.shell.execute(line)
        after, controller = recount(site.controller), site.controller
        for group in controller.job_groups():
            assert group.started == after[group.path], line
            if group.limit is not None and "brun" not in line:
                assert group.started <= max(group.limit, before[group.path]), line
        if line == "session":  # no job waits only for a session, or for a place that is free
            for job in controller.select(Selection(states=WAITING)):
                reason = controller.reasons(job)[0]
                assert reason.code is not Code.NEW
                assert "free places" not in reason.text or not any(host.free["slots"] for host in controller.hosts())


def test_groups_come_back_from_the_journal_and_each_commit_has_only_what_changed(tmp_path):
    config, journal = Site(f'{ONE_HOST}[job_groups."/file"]\nlimit = 1').controller.config, Journal(tmp_path / "j")
    controller = Controller(config, journal, 0)
    for path in ("/a/b", "/gone/too", "/file/ann"):
        controller.add_job_group("ann", path, 1)
    journal.commit(controller.drain()[0])
    controller.delete_job_group("ann", "/gone")
    controller.set_job_group_limit(config.admins[0], "/file", 9)
    for _ in range(3):
        controller.submit(JobSpec(Request("bob"), Program(b"work"), job_group="/a/b/c"), {})
    controller.schedule()
    changes = controller.drain()[0]
    assert changes.job_groups.keys() == {"/gone", "/gone/too", "/file", "/a/b/c"}
    journal.commit(changes)
    again = Controller(config, journal, 1, journal.snapshot())
    again.schedule()
    assert set(again.job_groups()) == set(controller.job_groups())
    assert ([job.id for job in again.started()], again.drain()[0].job_groups) == ([1], {})
    journal.close()


def test_each_chunk_of_a_sweep_counts_as_a_job():
    world = World()
    world.controller.add_job_group(ADMIN, "/a", 2)
    world.controller.reconfigure(replace(world.controller.config, default_job_group="/a/%u"))
    first, second = world.sweep(300, "sleep 1"), world.sweep(300, "sleep 1", user="bob")
    assert (len(world.chunks(first)), len(world.chunks(second))) == (2, 0)
    assert world.controller.reasons(world.record(second))[0].subject == "/a"
    world.restart()
    world.cluster.session()
    while world.record(second).outcome is None:
        assert len(world.chunks()) in (1, 2)
        assert world.cluster.step()
    assert world.record(first).progress.done == world.record(second).progress.done == 300


def submit(site, group, **request):
    return site.controller.submit(JobSpec(Request("ann", **request), Program(b"work"), job_group=group), {}).id


def test_jobs_that_cannot_run_do_not_keep_a_groups_place_empty():
    site = Site(ONE_HOST)
    site.do("bgadd -L 1 /a")
    for tasks in range(5, 205):
        submit(site, "/a", tasks=(tasks, tasks))
    last = submit(site, "/a")
    site.do("session")
    assert [job.id for job in site.controller.started()] == [last]


def test_fair_share_decides_between_users_in_one_group():
    site = Site(f'{ONE_HOST}[cluster]\npicker = "fairshare"')
    site.do("bgadd -L 1 /a", *["user ann bsub -g /a sleep 600"] * 50, "user bob bsub -g /a work", "advance 601s")
    assert [job.id for job in site.controller.started()] == [51]


def test_later_jobs_do_not_pass_those_of_a_group_that_has_room():
    site = Site("[hosts.h1]\nslots = 300")
    site.do("bgadd -L 290 /a")
    for group in ["/a"] * 400 + [""] * 50:
        submit(site, group)
    site.controller.schedule()
    assert [job.id for job in site.controller.started()] == [*range(1, 291), *range(401, 411)]


def test_the_scheduler_sees_few_of_the_jobs_behind_a_limit(monkeypatch):
    site, queued = Site(ONE_HOST), []
    enqueue = Scheduler.enqueue
    monkeypatch.setattr(Scheduler, "enqueue", lambda self, job, *more: queued.append(job) or enqueue(self, job, *more))
    site.do("bgadd -L 2 /a")
    for number in range(1000):
        site.controller.add_job_group("ann", f"/a/{number}", 1)
        submit(site, f"/a/{number}", run_limit=60 + number)
        submit(site, f"/a/{number}", run_limit=60 + number)
    site.do("session", "finish 1", "session")
    assert [job.id for job in site.controller.started()] == [3, 2]
    assert len(queued) < 60


def test_why_names_the_group_with_its_jobs_advice_and_an_estimate():
    desk = Desk(ONE_HOST)
    desk.do("user ann bgadd -L 1 /a", *["user ann bsub -g /a/b -W 10 work"] * 3, "user bob bsub -g /a work", "session")
    why = desk.why(3)
    assert why["summary"] == "Job 3 is pending: job group /a may run 1 job at once, and does."
    assert [(holder["job"], holder["until"]) for holder in why["holders"]] == [("1", desk.controller.now + 600)]
    assert (desk.commands(3), why["start_estimate"]) == (["bgmod -L 3 /a"], desk.controller.now + 1200)
    assert desk.commands(4) == []
    assert "2 jobs ahead of it in job group /a, whose limit ann or an administrator" in desk.why(4)["notes"][0]
    desk.do("advance 5m", "bgmod -L 0 /a")
    assert desk.why(3)["estimate_basis"] == "the limit of job group /a must first be raised"
    assert [(wait["cause"], wait["seconds"]) for wait in desk.why(3)["waits"]] == [("job_group_limit", 300)]
