"""brun."""

import pytest

from tests.fast.core.jobs.chaos import assert_nothing_is_held
from tests.fast.core.scheduler.site import THREE_HOSTS, Site, hosts


def layout(site, ref):
    return site.job(ref).run.allocation.tasks_by_host()


def test_a_forced_job_overdraws_the_ledgers_and_gives_all_back_after_a_restart():
    site = Site(hosts(2) + '[resources]\nlic.shared = 1\n[limits.few]\nslots = 2\nper = ["user"]')
    options = "-n 2 -R 'rusage[mem=12G,lic=1]'"
    first, forced, last = (site.start(options) for _ in range(3))
    assert site.do(f"brun -m h1 {forced}") == f"Job <{forced}> is being forced to run.\n"
    assert "Forced by <me>" in site.do(f"bjobs -UF {forced}")
    site = site.restarted()
    assert site.controller.hosts()[0].tasks == {"RUN": 4}
    site.do(f"finish {first}", "session")
    assert site.states(forced, last) == "RUN PEND"
    site.do(f"finish {forced}", "session", f"finish {last}")
    assert_nothing_is_held(site)


@pytest.mark.parametrize(
    ("tasks", "options", "expected"),
    [
        ("6", "-m 'h1 h2'", {"h1": 4, "h2": 2}),
        ("4", "-c -m 'h1 h2'", {"h1": 1, "h2": 3}),
        ("11", "-b -m 'h2 h1'", {"h2": 6, "h1": 5}),
        ("3", "-m 'h1#1 h2'", {"h1": 1, "h2": 2}),
        ("2,9", "-m 'h1#5 h2 h2'", {"h1": 5, "h2": 2}),
    ],
)
def test_tasks_fill_the_hosts_in_order(tasks, options, expected):
    site = Site(hosts(4, 4))
    site.start("-n 3")
    site.do(f"brun {options} {site.submit(f'-n {tasks}')}")
    assert layout(site, 2) == expected


@pytest.mark.parametrize("options", ["-H", "-w 'done(1)'", "-b 23:00", "-R 'select[bigmem]'", "-m h2"])
def test_nothing_that_the_job_waits_for_counts(options):
    site = Site()
    site.start()
    site.do("badmin hclose h1", "badmin qinact", f"brun -m h1 {site.submit(options)}", "advance 2d")
    assert (site.state(2), layout(site, 2), site.job(2).attempt) == ("RUN", {"h1": 1}, 1)


def test_one_element_starts_and_a_finished_job_runs_again():
    site = Site(hosts(1))
    site.start("-J 'a[1-4]%1'")
    site.do("brun -m h1 1[3]")
    assert site.counts(1) == {"RUN": 2, "PEND": 2}
    site.do("finish 1[3] 1", "brun -m h1 1[3]")
    assert site.job("1[3]").attempt == 2


def test_a_gpu_or_a_core_is_never_given_twice():
    site = Site()
    site.start("-n 4 -gpu num=1 -R 'affinity[core(1)]'")
    site.do(f"brun -m h3 {site.submit('-gpu num=1 -R affinity[core]')}")
    assert (site.buckets(2)[0].gpus, site.buckets(2)[0].cpus) == (("1",), ())
    assert "needs 1 GPU on h3, which has 0 free" in site.refusal(f"brun -m h3 {site.submit('-gpu num=1')}")
    assert site.state(3) == "PEND"


def test_it_is_not_preempted_and_only_f_ignores_run_windows():
    queues = '[queues.normal]\nrun_windows = ["03:00-04:00"]\n[queues.high]\npriority = 90\npreempts = ["normal"]'
    site = Site(hosts(1, 1) + queues)
    site.do(f"brun -f -m h1 {site.submit()}", f"brun -m h2 {site.submit()}")
    site.start("-q high -m h1")
    assert site.states(1, 2, 3) == "RUN SSUSP PEND"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("user ann brun -m h1 2", "User permission denied"),
        ("brun 2", "with -m"),
        ("brun -m h9 2", "Bad host name"),
        ("brun -m 'h1#0' 2", "-m h1#0"),
        ("brun -m 'h1#3' 2", "given 3 tasks, and the job has 1"),
        ("brun -m h1 1", "already started"),
        ("brun -m h1 3", "Name one element"),
        ("brun -m h1 3[7]", "No matching job"),
    ],
)
def test_refusals(line, cause):
    site = Site(THREE_HOSTS)
    site.start(), site.submit(user="ann"), site.submit("-J 'a[1-2]'")
    assert cause in site.refusal(line)
    assert site.controller.pending == 3


def test_a_job_wider_than_its_host_resumes_when_its_run_window_opens():
    site = Site(hosts(1) + '[queues.normal]\nrun_windows = ["03:00-04:00"]')
    site.do(f"brun -m h1 {site.submit('-n 3')}", "session")
    assert site.state(1) == "SSUSP"
    site.do("advance 190m")
    assert site.state(1) == "RUN"
