"""One requirement on an idle cluster of three hosts: where the tasks go, and what is set aside for them."""

import pytest

from tests.fast.core.scheduler.site import GB, MB, THREE_HOSTS, Site
from xce.resreq.names import scale

CAPACITY = {"h1": 16 * GB, "h2": 64 * GB, "h3": 8 * GB}


def memory_taken(site):
    return {
        host: (mem - site.free(host, "mem")) // MB for host, mem in CAPACITY.items() if site.free(host, "mem") < mem
    }


def licences_taken(site):
    return {name: (total - free) // scale(name) for name, (free, total) in site.controller.shared().items()}


@pytest.mark.parametrize(
    ("options", "where", "megabytes"),
    [
        ("", "h1", {}),
        ("-R 'select[mem>20G]'", "h2", {}),
        ("-R 'bigmem rusage[mem=4000]'", "h2", {"h2": 4000}),
        ("-n 4 -R 'rusage[mem=1000]'", "4*h1", {"h1": 1000}),
        ("-n 10 -R 'rusage[mem=1000]'", "8*h1:2*h2", {"h1": 1000, "h2": 1000}),
        ("-n 10 -R 'rusage[mem=1000/task]'", "8*h1:2*h2", {"h1": 8000, "h2": 2000}),
        ("-n 10 -R 'rusage[mem=1000/job]'", "8*h1:2*h2", {"h1": 1000}),
        ("-n 4 -R 'rusage[mem=6G/task] span[hosts=1]'", "4*h2", {"h2": 24 * 1024}),
        ("-n 4,12 -R 'span[hosts=1]'", "8*h1", {}),
        ("-n 10 -R 'span[ptile=4] rusage[mem=500]'", "4*h1:4*h2:2*h3", {"h1": 500, "h2": 500, "h3": 500}),
        ("-n 9 -R 'span[block=3]'", "6*h1:3*h2", {}),
        ("-n 4 -R 'span[stripe]'", "2*h1:h2:h3", {}),
        ("-n 12 -R 'same[model]'", "8*h1:4*h3", {}),
        ("-R 'order[-slots]'", "h3", {}),
        ("-R \"select[hname!='h1'] order[mem]\"", "h2", {}),
        ("-R '1*{bigmem rusage[mem=32G]} + 8*{select[!bigmem] span[ptile=4]}'", "h2:4*h1:4*h3", {"h2": 32 * 1024}),
        ("-n 5 -R '1*{select[bigmem]} + {select[model==A] rusage[mem=1G/task]}'", "h2:4*h1", {"h1": 4096}),
    ],
)
def test_tasks_and_memory(options, where, megabytes):
    site = Site()
    assert site.where(site.start(options)) == where
    assert memory_taken(site) == megabytes


@pytest.mark.parametrize(
    ("options", "code", "now", "ever"),
    [
        ("-n 10 -R 'span[hosts=1]'", "slots", "needs 10 slots; the most free is 8", "the most is 8"),
        ("-n 8 -R 'span[ptile=2]'", "span", "cannot be laid out as span[ptile=2]", "span[ptile=2]"),
        ("-n 6 -R 'rusage[licB=1/task]'", "shared", "needs 6 of licB; 4 of 4 free", "the cluster has 4"),
    ],
)
def test_what_cannot_fit_waits_and_is_flagged(options, code, now, ever):
    site = Site()
    job = site.start(options)
    assert (site.state(job), site.codes(job)) == ("PEND", [code])
    assert now in site.why(job)
    assert ever in site.controller.never(site.job(job))


@pytest.mark.parametrize(
    ("options", "where", "taken"),
    [("-n 10 -R 'rusage[licB=1]'", "8*h1:2*h2", 1), ("-R 'rusage[licA=1||licB=2]'", "h1", 2)],
)
def test_licences(options, where, taken):
    site = Site()
    assert site.where(site.start(options)) == where
    assert licences_taken(site) == {"licA": 0, "licB": taken}


def test_memory_decays_while_tmp_stays():
    site = Site()
    tmp = site.free("h1", "tmp")
    site.start("-R 'rusage[mem=600:duration=10:decay=1,tmp=50]'")
    for taken in ({"h1": 600}, {"h1": 300}, {}):
        assert memory_taken(site) == taken
        assert site.free("h1", "tmp") == tmp - 50 * MB
        site.do("advance 5m")


def test_the_second_phase_follows_the_first():
    site = Site()
    site.start("-R 'rusage[mem=(900 300):duration=(5)]'")
    site.do("advance 299s")
    assert memory_taken(site) == {"h1": 900}
    site.do("advance 1s")
    assert memory_taken(site) == {"h1": 300}


def test_a_delayed_branch_comes_into_play_on_time():
    site = Site()
    job = site.start("-n 2 -R '{rusage[mem=100G]} || {rusage[mem=32G]}@10'")
    assert site.codes(job) == ["resource", "branch_delay"]
    site.do("advance 1h")
    assert (site.where(job), site.started(job), memory_taken(site)) == ("2*h2", 600, {"h2": 32 * 1024})


def test_each_task_gets_its_own_cores():
    site = Site()
    (bucket,) = site.buckets(site.start("-n 2 -R 'span[hosts=1] affinity[core(2)]'"))
    assert (bucket.host, bucket.pinned) == ("h1", ((0, 1), (2, 3)))


def test_gpus_count_by_host():
    site = Site()
    (bucket,) = site.buckets(site.start("-n 4 -R 'span[hosts=1]' -gpu num=2"))
    assert (bucket.host, bucket.tasks, bucket.gpus) == ("h3", 4, ("0", "1"))


def test_a_queues_rusage_is_a_default_and_no_ceiling():
    site = Site(THREE_HOSTS + '[queues.normal]\nrequirement = "rusage[mem=200]"')
    site.start("-R 'rusage[mem=300]'")
    site.start("-m h2")
    assert memory_taken(site) == {"h1": 300, "h2": 200}
