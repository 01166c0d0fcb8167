"""Long queues of requests that all differ: the index changes no decision, and keeps the work in step with the jobs."""

from random import Random

import pytest

from tests.fast.core.scheduler.site import Site
from xce.core.scheduler.queue import index, pending, pruning, templates
from xce.core.scheduler.queue.bounds import Profiles
from xce.core.scheduler.request.compiler import Compiler
from xce.core.scheduler.session import Session
from xce.model.reasons import Code
from xce.model.selection import JobRef
from xce.model.spec import Request

LIMITS = (
    "",
    '[limits.each]\nper = ["user"]\nslots = 7\n',
    '[limits.each]\nper = ["user", "host"]\nslots = 3\n[limits.all]\njobs = 9\n',
    '[limits.each]\nper = ["user"]\nmem = "9G"\n[limits.some]\nhosts = ["h0", "h1"]\nslots = 5\n',
)
REQUESTS = (
    "-R 'rusage[mem={mem}]'",
    "-R 'rusage[mem={mem}] span[hosts=1]' -n {tasks}",
    "-R 'rusage[mem={mem}/task]' -n {tasks}",
    "-R 'rusage[mem={mem}/job] span[ptile=2]' -n 1,{tasks}",
    "-R 'select[mem>{mem}] rusage[mem=500]'",
    "-R 'select[maxmem>{mem}] rusage[mem={mem},lic=1]'",
    "-R 'rusage[mem={mem},lic={tasks}]'",
    "-R 'rusage[mem={mem} || mem=300:lic=2]'",
    "-R '1*{{rusage[mem={mem}]}} + {tasks}*{{rusage[mem=200]}}'",
    "-R '{{rusage[mem={mem}]}} || {{rusage[mem=100]}}@3'",
    "-R 'rusage[mem={mem}]' -gpu num=1",
    "-R 'rusage[mem={mem}]' -x",
    "-R 'rusage[mem={mem}]' -m h1 -sp {tasks}",
    "-R 'rusage[mem={mem}]' -J 'a[1-4]%2'",
    "-R 'rusage[mem={mem}]' -J 'a[1-3]'",
    "-R 'rusage[mem={mem}]' -q urgent -n {tasks}",
)


PICKERS = ('"fcfs"', '"fairshare"', '"smallest"', '"predicted"', '"fairshare"\nfairshare_order = "predicted"')


def runs_of_a_busy_day(seed):
    random = Random(seed)
    toml = (
        f'[cluster]\nreservation_depth = {random.choice([1, 1, 3])}\nstarvation_age = "4m"\n'
        f'backfill = "{random.choice(["easy", "easy", "easy", "greedy", "none"])}"\n'
        f"picker = {PICKERS[seed % len(PICKERS)]}\n[resources]\nlic.shared = 4\n"
        f"[queues.normal]\nexclusive = true\n"
        f"[queues.urgent]\npriority = 90\npreempts = {random.choice([[], ['normal']])}\n"
        + "".join(
            f'[hosts.h{n}]\nslots = {random.choice([4, 8])}\nmem = "{random.choice([4, 8])}G"\ngpus = {n % 2}\n'
            for n in range(4)
        )
        + random.choice(LIMITS)
    )
    site, requests, jobs = Site(toml), random.sample(REQUESTS, random.choice([1, 3, 6])), []
    for _ in range(90):
        options = random.choice(requests).format(mem=random.randrange(250, 9000, 250), tasks=random.randint(1, 5))
        options += random.choice(["", " -W 5", f" -W {random.randint(2, 30)}"]) + " -q normal" * ("-q" not in options)
        jobs.append(site.submit(options, f"sleep {random.randint(30, 400)}", random.choice(["ann", "bob", "cy"])))
        if random.random() < 0.3:
            site.do(f"advance {random.choice([1, 10, 60])}s")
        if random.random() < 0.1:
            job = random.choice(jobs)
            orders = ("badmin hclose h2", "badmin hopen h2", "badmin reconfig", f"btop {job}", f"bmod -W 9 {job}")
            site.shell.execute(random.choice(orders))
    site.do("advance 1d")
    return [(job.key, job.state, job.run) for number in jobs for job in site.controller.find(JobRef(number))]


@pytest.mark.parametrize("seed", range(15))
def test_skipping_classes_changes_no_start_and_no_host(seed, monkeypatch):
    in_full = runs_of_a_busy_day(seed)
    monkeypatch.setattr(pending, "MANY_CLASSES", 2)
    monkeypatch.setattr(index, "BLOCK_SIZE", 2)
    monkeypatch.setattr(pruning, "FEW_ROWS", 0)
    monkeypatch.setattr(templates, "MIN_VARIANTS", 1 + seed % 2)
    assert any(run for _, _, run in in_full)
    assert runs_of_a_busy_day(seed) == in_full


SHAPES = {
    "mem": "-R 'rusage[mem={large}]'",
    "select": "-R 'select[mem>{large}] rusage[mem={large}]'",
    "licence": "-R 'rusage[mem={small},lic=1]'",
    "own select": "-R 'select[maxmem>{small}] rusage[mem={large}]'",
    "never": "-R 'rusage[mem={large}G]'",
    "limits": "-R 'rusage[mem=9000]' -W {small} -M {large} -P p{small}",
}


def long_queue(count, shape="mem", settings=""):
    """Slots are free, but one job has the licence and most of the memory."""
    site = Site(f'[cluster]\n{settings}\n[resources]\nlic.shared = 1\n[hosts.h1]\nslots = 8\nmem = "16G"\n')
    site.start("-R 'rusage[mem=9000,lic=1]'", "sleep 60")
    for number in range(1, count + 1):
        site.start(SHAPES[shape].format(small=number, large=9000 + number), "sleep 60")
    return site


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(None) or method(*arguments))
    return calls


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        *((shape, 'picker = "fairshare"') for shape in SHAPES),
        *(("mem", each) for each in ('picker = "smallest"', 'backfill = "greedy"', "reservation_depth = 3")),
        *(("mem", f"picker = {each}") for each in PICKERS[-2:]),
    ],
)
def test_a_session_considers_a_few_classes_however_many_wait(shape, settings, monkeypatch):
    monkeypatch.setattr(pending, "MANY_CLASSES", 8)
    site = long_queue(150, shape, settings)
    considered, sessions = count_calls(monkeypatch, Session, "_consider"), site.controller._scheduler.sessions
    last = site.start("-W 1", "sleep 1")
    site.do("advance 5m")
    assert site.state(last) == "DONE"
    assert 0 < len(considered) <= 10 * (site.controller._scheduler.sessions - sessions)


def test_listings_compile_no_pending_request_again(monkeypatch):
    site = long_queue(20)
    # as in a queue that is longer than the caches
    site.controller._scheduler.scheduler_state.compiler._by_shape.cache_clear()
    site.controller._scheduler.scheduler_state.compiler._by_request.cache_clear()
    compiled = count_calls(monkeypatch, Compiler, "_compile")
    site.do("user me bjobs -p", "user me bjobs -l -p", "bqueues", "busers me")
    assert len(compiled) <= 1  # the running job's


def test_a_reload_and_a_restart_compile_a_long_queue_a_slice_at_a_time(monkeypatch):
    site = long_queue(pending.MANY_CLASSES + 200, "own select")
    site.do("advance 1s")
    compiled = count_calls(monkeypatch, Compiler, "_compile")
    site.controller.reconfigure(site.controller.config)
    assert not compiled
    site.controller.schedule(lambda: True)
    assert 0 < len(compiled) < 200 and site.controller.needs_session
    assert site.codes(400) == [Code.RESOURCE]
    compiled.clear()
    restarted = Site(site.toml, now=site.cluster.now + 1, snapshot=site.controller.snapshot())
    assert len(compiled) <= pending.MANY_CLASSES
    for each in (site, restarted):
        each.do("advance 90s")
        assert each.states(1, 2, 3) == "DONE RUN PEND"


@pytest.mark.parametrize("shape", ["mem", "select", "licence"])
def test_jobs_start_after_a_reload_without_compiling_each_amount_of_memory(shape, monkeypatch):
    monkeypatch.setattr(pending, "MANY_CLASSES", 8)
    site = long_queue(150, shape)
    compiled = count_calls(monkeypatch, Compiler, "_compile")
    site.controller.reconfigure(site.controller.config)
    site.do("advance 90s")
    assert site.states(1, 2, 3) == "DONE RUN PEND"
    assert len(compiled) < 20


@pytest.mark.parametrize(
    ("queue", "requirements", "has_template"),
    [
        ("", ["rusage[mem=#]"], True),
        ("rusage[mem=500:duration=5]", ["select[mem>=# && maxmem>9]", "rusage[lic=1,mem=#/task] span[ptile=2]"], True),
        ("", ["select[mem>#] rusage[mem=#/host]"], True),
        ("select[mem>500]", ["select[mem>#]"], False),
        ("rusage[lic=1 || swp=1]", ["rusage[mem=#]"], False),
        ("", ["rusage[mem=#]", "rusage[mem=1.5/task]"], False),
        ("", ["select[maxmem>#] rusage[mem=#]"], True),
        ("", ["select[model=='mem=#]']"], False),
        ("", ["select[mem>#/3]"], False),
        ("span[block=2]", ["rusage[mem=#]"], False),
        ("", ["rusage[mem=#,nosuch=1]"], False),
    ],
)
def test_a_template_gives_the_bounds_of_the_compiled_request(queue, requirements, has_template, monkeypatch):
    monkeypatch.setattr(templates, "MIN_VARIANTS", 1)
    toml = f'[resources]\nlic.shared = 4\n[hosts.h1]\nmem = "8G"\nslots = 8\n[queues.normal]\nrequirement = "{queue}"\n'
    state = Site(toml + LIMITS[3].replace('"h0", ', "")).controller._scheduler.scheduler_state
    profiles = Profiles(state.ledgers, set(), by_length=True)
    known = templates.Templates(state, profiles)
    for amount in ("1", "300", "700MB", "9G", "999999999"):
        texts = tuple(text.replace("#", amount) for text in requirements)
        request = Request("ann", "normal", requirements=texts, tasks=(4, 4), run_limit=len(amount) - 1 or None)
        found = known.find(request)
        assert bool(found) == has_template
        if found:
            assert found[0].bounds(request, found[1]) == profiles.of(request, state.compiler.compile(request))


def test_a_skipped_job_has_its_reason_and_its_cause_of_waiting(monkeypatch):
    monkeypatch.setattr(pending, "MANY_CLASSES", 8)
    site = long_queue(20)
    too_large, too_long = site.start("-R 'rusage[mem=12000]'"), site.start("-R 'rusage[mem=7384]'")
    site.do("advance 10s")
    assert (site.codes(too_large), site.codes(too_long)) == ([Code.RESOURCE], [Code.RESERVED])
    waits = [site.controller.with_waits(site.job(job)).waits for job in (too_large, too_long)]
    assert waits == [((f"{Code.RESOURCE}:mem", 10),), ((Code.RESERVED, 10),)]
