"""Adding, changing and removing one host gives the same decisions as a rebuild, without doing a rebuild's work."""

from random import Random

import pytest
from msgspec.structs import replace

from tests.fast.core.scheduler.site import GB, Site, hosts
from tests.fast.explain.desk import Desk
from xce.config.schema import Gpu, Host
from xce.core.scheduler.queue import bounds, index, pending, pruning, templates
from xce.core.scheduler.request.compiler import Compiler
from xce.core.scheduler.resources import hosts as host_table
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.reasons import Code

NAMES = [f"h{n}" for n in range(8)]
LIMITS = (
    "",
    '[limits.each]\nper = ["user", "host"]\nslots = 3\nhosts = ["odd"]\n[limits.jobs]\nper = ["host"]\njobs = 3\n',
    '[limits.some]\nhosts = ["odd", "h0"]\nslots = 7\n',
)
RESERVATIONS = (
    "",
    "",
    '[advance_reservations.r]\nusers = ["ann"]\nhosts = ["odd", "h0"]\nslots.h1 = 2\nwindows = ["0:04-0:20"]\n',
    '[advance_reservations.r]\nwindows = ["0:10-0:21"]\n',
)
REQUESTS = (
    "-R 'rusage[mem={mem}]'",
    "-n {tasks} -R 'rusage[mem={mem}] span[hosts=1]'",
    "-n {tasks} -R \"span[ptile='!']\"",
    "-n {tasks} -R 'same[model] order[-maxmem:slots]'",
    "-n {tasks} -R 'cu[type=rack:maxcus=1]'",
    "-R 'cu[type=rack:excl]'",
    "-R 'select[model==longer] rusage[mem={mem}]'",
    "-R 'select[maxmem>{mem}] rusage[lic=1]'",
    "-R 'select[!defined(rack) && ut<0.5] order[ut]'",
    "-R 'rusage[scratch=2]'",
    "-R 'affinity[core({tasks})]'",
    "-R '1*{{select[rack==a]}} + {tasks}*{{rusage[mem=200]}}'",
    "-gpu num=1:gmodel=A100 -R 'rusage[mem={mem}]'",
    "-x -R 'rusage[mem={mem}]'",
    "-m odd -R 'rusage[mem={mem}]'",
    "-m h2",
    "-q odd -R 'rusage[mem={mem}]'",
    "-q urgent -n {tasks}",
    "-U r",
)


def random_cluster(random):
    return (
        f'[cluster]\nadmins = "boss"\nreservation_depth = {random.choice([1, 3])}\nassumed_run_time = "5m"\n'
        f'picker = "{random.choice(["fcfs", "fairshare", "smallest"])}"\n'
        '[resources]\nlic.shared = 4\nrack.type = "string"\nscratch = { type = "number", elim = true }\n'
        '[host_groups]\nodd = ["h1", "h3"]\n[queues.normal]\nexclusive = true\n'
        '[queues.odd]\nhosts = ["odd"]\naccept_interval = 20\n[queues.urgent]\npriority = 90\npreempts = ["normal"]\n'
        '[hosts."h[0-3]"]\nslots = 4\nmem = "4G"\nresources.scratch = 2\n'
        + random.choice(LIMITS)
        + random.choice(RESERVATIONS)
    )


def random_host(random, name, now):
    return Host(
        name,
        slots=random.choice([0, 2, 4, 4, 8]),
        mem=random.choice([2, 4, 8]) * GB,
        model=random.choice(["generic", "longer"]),
        cpuf=random.choice([1, 1, 2]),
        gpus=random.choice([(), (Gpu("0", "A100", GB),), (Gpu("1", "T4", GB), Gpu("0", "A100", GB))]),
        resources=random.choice([{}, {"rack": "a", "scratch": 3.0}, {"rack": "bb"}]),
        closed=random.random() < 0.1,
        dispatch_windows=random.choice([(), (), (), ((300, 900),)]),
        ends_at=random.choice([None, None, now + random.randrange(60, 900)]),
    )


def reasons(site, job):
    """Of several reserved jobs, the one that is named depends on which classes a session skipped."""
    return [reason.code if reason.code is Code.RESERVED else reason for reason in site.reasons(job)]


def observed(site, jobs):
    """Where each job runs or why it waits, and what the hosts and the limits show."""
    decisions = [
        (site.state(job), site.job(job).run and site.buckets(job), site.state(job) == "PEND" and reasons(site, job))
        for job in jobs
    ]
    statuses = sorted(site.controller.hosts(), key=lambda each: each.host.name)
    return [*decisions, *statuses, sorted(site.do("blimits").splitlines())]


def follow_with_rebuilds(seed):
    random = Random(seed)
    toml, requests, jobs = random_cluster(random), random.sample(REQUESTS, random.choice([2, 5, 12])), []
    site, rebuilt = both = Site(toml), Site(toml)
    for step in range(45):
        name, action, controller = random.choice(NAMES), random.random(), site.controller
        if action < 0.35:
            if name in controller.config.hosts and random.random() < 0.7:
                controller.remove_host(name)
            else:
                controller.add_host(random_host(random, name, controller.now), ["odd"] * (int(name[1]) % 2))
            by_id = {each: controller.config.hosts[each] for each in controller.inspector.host_names if each}
            rebuilt.controller.reconfigure(replace(controller.config, hosts=by_id))
            load, scratch = {"ut": random.choice([0, 0.7])}, {"scratch": random.choice([1, 5])}
            for each in both if name in by_id else ():
                each.controller.report_load(name, load)
                each.controller.report_elim(name, scratch, {})
        elif action < 0.4:
            line = f"user boss badmin {random.choice(['hclose', 'hopen'])} {name}"
            assert site.shell.execute(line) == rebuilt.shell.execute(line)
        for _ in range(random.choice([0, 1, 2])):
            options = random.choice(requests).format(mem=random.randrange(100, 5000), tasks=random.randint(1, 5))
            limit, user = random.choice(["", "-W 2", "-W 9"]), random.choice(["ann", "bob"])
            line = f"user {user} bsub {options} {limit} sleep {random.randrange(30, 400)}"
            reply = site.shell.execute(line)
            assert reply.code == rebuilt.shell.execute(line).code
            jobs += [len(jobs) + 1] * (reply.code == 0)
        seconds = random.choice([0, 10, 60])
        for each in both:
            each.cluster.advance(seconds)
        if step % 5 == 4:  # asking compiles the requests, which would hide any that are left out of date
            for mine, theirs in zip(observed(site, jobs), observed(rebuilt, jobs), strict=True):
                assert mine == theirs, f"step {step}"
    for job in map(site.job, jobs):
        assert not [cause for cause, _ in job.waits if cause == Code.ERROR]


@pytest.mark.parametrize("seed", range(12))
def test_decisions_and_reasons_equal_those_of_a_rebuild(seed, monkeypatch):
    monkeypatch.setattr(host_table, "_FEW_HOSTS", seed % 3)
    if seed % 2:  # every queue is long, and so indexed
        monkeypatch.setattr(pending, "MANY_CLASSES", 1)
        monkeypatch.setattr(index, "BLOCK_SIZE", 2)
        monkeypatch.setattr(pruning, "FEW_ROWS", 0)
        monkeypatch.setattr(templates, "MIN_VARIANTS", 2)
        monkeypatch.setattr(bounds, "_MAX_EXAMPLES", 2)
    follow_with_rebuilds(seed)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: calls.append(args) or original(*args, **options))
    return calls


def test_a_new_host_makes_no_work_for_other_jobs(monkeypatch):
    site = Site(hosts(4, 4))
    site.do("bsub -J 'a[1-7]' work")
    site.cluster.session()
    waiting = [site.submit(f"-n 2 -R 'select[model==big] rusage[mem={1000 + n}]'") for n in range(400)]
    site.cluster.session()
    compiled, charged = count_calls(monkeypatch, Compiler, "_compile"), count_calls(monkeypatch, RunningJobs, "_charge")
    site.controller.add_host(Host("other", slots=8, mem=16 * GB))
    site.cluster.session()
    site.controller.add_host(Host("big", slots=2, mem=16 * GB, model="big"))
    site.cluster.session()
    assert [site.where(job) for job in waiting[:2]] == ["2*big", None]
    assert len(charged) == 1
    assert len(compiled) < 20


def test_ids_are_kept_and_reused():
    site = Site(hosts(1, 1, 1))
    controller = site.controller
    controller.remove_host("h2")
    assert controller.inspector.host_names == ["h1", "", "h3"]
    for number in range(200):
        controller.add_host(Host(f"cloud{number}", slots=1, mem=GB))
        controller.remove_host(f"cloud{number - 2}")
    assert len(controller.inspector.host_names) <= 5
    assert site.do("bhosts -noheader -o host_name").split() == ["h1", "h3", "cloud198", "cloud199"]
    for name in ("cloud198", "cloud199", "h3"):
        controller.remove_host(name)
    assert controller.inspector.host_names == ["h1"]


def test_a_sweep_follows_its_host_group():
    site = Desk(hosts(1, 1, 1) + '[host_groups]\ncloud = ["h1"]\n')
    site.controller.remove_host("h1")
    site.do("map --items 1-100 -m cloud sleep 100")
    site.cluster.session()
    assert not site.controller.started()
    site.controller.add_host(Host("new", slots=1, mem=GB), ["cloud"])
    site.cluster.session()
    assert [job.run.allocation.buckets[0].host for job in site.controller.started()] == ["new"]
    assert "new  pick system 0 eligible" in site.do("why 1")
