"""Hosts, devices and limits."""

import pytest

from tests.fast.core.scheduler.site import GB, IN_ORDER, THREE_HOSTS, Site, hosts
from xce.core.scheduler.placement.allocators import partitions
from xce.core.scheduler.placement.scoring import describe_choice
from xce.model.job import Usage
from xce.model.orders import AttemptId, Running

RACKS = IN_ORDER + '[resources]\nrack.type = "string"\n[hosts]\n"a[1-3]" = { slots = 2, resources.rack = "a" }\n'
RACKS += '"b[1-2]" = { slots = 2, resources.rack = "b" }\nloose.slots = 2\n'


def test_plans_go_from_few_hosts_to_many_and_only_those_that_can_fit():
    assert list(partitions(3, [3, 3, 3])) == [[3], [2, 1], [1, 1, 1]]
    assert list(partitions(5, [3, 1, 1, 1])) == [[3, 1, 1], [2, 1, 1, 1]]


def test_an_early_term_leaves_the_gpu_hosts_last_slot_to_the_term_that_needs_it():
    site = Site(IN_ORDER + "[hosts]\ngpu = { slots = 1, gpus = 1 }\nplain.slots = 1")
    assert site.where(site.start("-R '1*{select[mem>0]} + 1*{select[ngpus>0]}'")) == "plain:gpu"


def test_terms_that_fit_only_apart_take_nothing():
    site = Site()
    job = site.start("-R '1*{rusage[licB=3]} + 1*{rusage[licB=2,mem=1G]}'")
    assert site.codes(job) == ["shared"]
    assert site.where(site.start("-n 20 -R 'rusage[licB=4]'")) == "8*h1:8*h2:4*h3"


def test_a_search_that_is_cut_off_says_so_and_is_not_called_hopeless():
    site = Site(hosts(3, 5, 7, 9, 11) + "[cluster]\nsearch_limit = 20")
    job = site.start("-R '" + " + ".join(["3*{span[hosts=1]}"] * 11) + "'")
    assert site.codes(job) == ["search_limit"]
    assert site.controller.never(site.job(job)) is None


@pytest.mark.parametrize(
    ("weight", "host"), [("perf", "fast"), ("load", "calm"), ("mem", "calm"), ("spread", "wide"), (None, "first")]
)
def test_each_term_of_the_score(weight, host):
    weights = "".join(f"{name} = {int(name == weight)}\n" for name in ("perf", "load", "mem", "spread"))
    site = Site(
        f"[score]\n{weights}[hosts]\nfirst.slots = 4\nfast = {{ slots = 4, cpuf = 2 }}\nwide.slots = 9\ncalm.slots = 4"
    )
    for busy in ("first", "fast", "wide"):
        site.start(f"-m {busy} -R 'rusage[mem=1G]'")
        site.do(f"host {busy} ut=0.8")
    job = site.start()
    assert site.where(job) == host
    assert describe_choice(site.job(job).run.choice).startswith("score ")


def test_order_follows_the_latest_load_report():
    site = Site(hosts(4, 4))
    site.do("host h1 r1m=3")
    assert site.where(site.start("-R 'order[r1m]'")) == "h2"
    site.do("host h2 r1m=5")
    assert site.where(site.start("-R 'order[r1m]'")) == "h1"


def test_a_new_usage_report_replaces_the_last():
    site = Site(hosts(4))
    attempt = AttemptId.of(site.job(site.start("-R 'rusage[mem=2G]'")))
    for used, free in ((10, 6), (5, 11), (1, 14)):
        site.controller.report(Running(attempt, Usage(mem=used * GB)))
        assert site.free("h1", "mem") == free * GB


@pytest.mark.parametrize("rusage", ["", "rusage[mem=8G/host]"])
def test_the_first_host_of_a_parallel_job_is_charged_only_its_part_of_the_memory_in_use(rusage):
    site = Site(hosts(4, 4))
    attempt = AttemptId.of(site.job(site.start(f"-n 2 -R 'span[ptile=1] {rusage}'")))
    site.controller.report(Running(attempt, Usage(mem=16 * GB)))
    assert site.free("h1", "mem") == 8 * GB


def test_a_job_starts_as_soon_as_a_reservation_has_decayed_enough():
    site = Site(hosts(4))
    site.start("-R 'rusage[mem=16G:duration=8:decay=1]'")
    job = site.start("-R 'rusage[mem=4G]'")
    site.do("advance 1h")
    assert site.started(job) == 120


def test_a_licence_with_a_duration_comes_back_while_the_job_runs():
    site = Site()
    first, second = (site.start("-R 'rusage[licB=4:duration=3]'") for _ in range(2))
    site.do("advance 1h")
    assert (site.states(first, second), site.started(second)) == ("RUN RUN", 180)


def test_the_first_branch_that_fits_wins():
    site = Site()
    wheres = [site.where(site.start("-R '{rusage[ngpus_physical=2]} || {bigmem}'")) for _ in range(2)]
    assert wheres == ["h3", "h2"]


def test_a_younger_job_in_front_does_not_hold_up_an_older_ones_delayed_branch():
    site = Site()
    older = site.start("-R '{rusage[licA=1]} || {bigmem}@10'")
    site.do("advance 4m")
    younger = site.start("-R '{rusage[licA=1]} || {bigmem}@10'")
    site.do(f"btop {younger}", "advance 1h")
    assert (site.started(older), site.started(younger)) == (600, 840)


def test_gpus_go_by_model_and_memory_and_the_smallest_that_will_do():
    cards = '{ model = "A100", mem = "80G" }, { model = "Tesla V100", mem = "32G" }, { model = "T4", mem = "16G" }'
    site = Site(f"[hosts.h1]\nslots = 8\ngpus = [{cards}]")
    assert site.buckets(site.start("-gpu num=1:gmem=20G"))[0].gpus == ("1",)
    waiting = site.start("-gpu num=1:gmodel=TeslaV100")
    assert site.codes(waiting) == ["gpu"]
    assert site.buckets(site.start("-gpu num=1"))[0].gpus == ("2",)
    assert site.buckets(site.start())[0].gpus == ()
    site.do("finish 1", "session")
    assert site.buckets(waiting)[0].gpus == ("1",)


@pytest.mark.parametrize(
    ("affinity", "pinned"),
    [
        ("thread(1)", ((2,), (3,))),
        ("core(1)", ((2, 3), (4, 5))),
        ("core(1):distribute=pack", ((4, 5), (6, 7))),
        ("core(1):cpubind=socket", ((0, 1, 2, 3), (4, 5, 6, 7))),
        ("core(2,same=socket)", None),
        ("socket(1)", None),
    ],
)
def test_affinity_around_a_core_that_is_taken(affinity, pinned):
    site = Site("[hosts.h1]\nslots = 8\nsockets = 2\ncores = 2\nthreads = 2")
    site.start("-R 'affinity[core(1)]'")
    job = site.start(f"-n 2 -R 'affinity[{affinity}]'")
    assert (site.where(job) and site.buckets(job)[0].pinned) == pinned


@pytest.mark.parametrize(
    ("tasks", "cu", "where"),
    [
        (4, "maxcus=1", "2*a1:2*a2"),
        (4, "pref=minavail", "2*b1:2*b2"),
        (8, "balance", "2*a1:2*a2:2*b1:2*b2"),
        (7, "maxcus=1", None),
        (11, "type=rack", None),
    ],
)
def test_compute_units(tasks, cu, where):
    site = Site(RACKS)
    assert site.where(site.start(f"-n {tasks} -R 'cu[{cu}]'")) == where


def test_an_exclusive_unit_is_idle_before_and_closed_after():
    site = Site(RACKS)
    site.start("-m a3")
    assert site.where(site.start("-R 'cu[excl]'")) == "b1"
    assert site.state(site.start("-m b2")) == "PEND"


def test_an_exclusive_job_waits_for_an_empty_host_and_keeps_it():
    site = Site(hosts(4))
    site.start()
    alone = site.start("-x")
    assert site.codes(alone) == ["exclusive"]
    site.do("finish 1")
    assert site.states(alone, site.start()) == "RUN PEND"


@pytest.mark.parametrize(
    ("limit", "running"),
    [
        ("slots = 3", "ann ann ann"),
        ('jobs = 1\nper = ["user"]', "ann bob cat"),
        ('slots = 1\nusers = ["ann", "bob"]', "ann cat cat cat"),
        ('slots = 4\ngroups = ["lab"]', "ann ann ann bob cat cat cat"),
        ('slots = 1\nper = ["group"]', "ann cat cat cat"),
        ('slots = 1\nprojects = ["default"]', "ann bob bob bob"),
        ('mem = "2G"\nper = ["project"]', "ann ann bob bob"),
        ('jobs = 0\nqueues = ["other"]', "ann ann ann bob bob bob"),
        ('jobs = 1\nper = ["queue"]', "ann cat"),
        ('slots = 2\nper = ["host"]', "ann ann ann bob"),
        ('slots = 1\nper = ["host", "user"]', "ann ann bob bob cat cat"),
        ('slots = 1\nhosts = ["h1", "h2"]', "ann"),
    ],
)
def test_limits(limit, running):
    site = Site(
        f'{hosts(8, 8)}[groups.lab]\nmembers = ["ann", "bob"]\n[queues.normal]\n[queues.other]\n[limits.it]\n{limit}'
    )
    for user, options in (("ann", ""), ("bob", "-P stars"), ("cat", "-q other")):
        jobs = [site.submit(f"{options} -R 'rusage[mem=1G]'", user=user) for _ in range(3)]
    site.do("session")
    assert " ".join(job.spec.request.user for job in site.controller.started()) == running
    assert all("limit it" in site.why(job) for job in range(1, jobs[-1] + 1) if site.state(job) == "PEND")


def test_an_elastic_job_takes_what_its_limit_leaves():
    site = Site(THREE_HOSTS + "[limits.it]\nlicB = 3")
    assert site.where(site.start("-n 1,9 -R 'rusage[licB=1/task]'")) == "3*h1"


@pytest.mark.parametrize("term", ["rusage[ngpus_physical=1/task]", "span[ptile=2] rusage[mem=9G]"])
def test_wide_terms_that_cannot_share_a_resource_are_refused_without_a_search(term):
    site = Site('[hosts."n[1-100]"]\nslots = 8\nmem = "16G"\ngpus = 2')
    assert site.codes(site.start(f"-R '102*{{{term}}} + 102*{{{term}}}'")) == ["compound"]
