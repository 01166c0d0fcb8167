import re
import tomllib
from itertools import count
from pathlib import Path

import pytest

from tests.fast.core.scheduler.site import THREE_HOSTS, Site, hosts
from xce.core.scheduler.placement.assign import Cancelled
from xce.core.scheduler.request.compiled import Placement
from xce.model.errors import ConfigError
from xce.model.job import Usage
from xce.model.orders import AttemptId, Running
from xce.plugins import Pend

EXAMPLE = Path(__file__).parents[4] / "examples" / "even_allocator"


def with_allocator(plans, toml=THREE_HOSTS, then=', "serial", "parallel"'):
    """Its allocator takes the parallel jobs."""

    class Mine:
        def accepts(self, ask):
            return ask.max_tasks > 1

        def plans(self, offer):
            return plans(offer)

    return Site(f'{toml}[cluster]\nallocators = ["mine"{then}]', plugins={"allocators": {"mine": Mine}})


def with_observer(observer, toml=THREE_HOSTS):
    return Site(f'{toml}[cluster]\nobservers = ["mine"]\n', plugins={"observers": {"mine": lambda: observer}})


def test_the_example_is_found_through_its_entry_point(tmp_path, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    installed = tmp_path / "example-1.0.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    ((group, points),) = project["entry-points"].items()
    (installed / "entry_points.txt").write_text(f"[{group}]\neven = {points['even']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    site = Site(THREE_HOSTS + '[cluster]\nallocators = ["even", "serial", "parallel"]')
    assert site.where(site.start("-n 10")) == "5*h1:5*h2"
    assert site.where(site.start("-n 7,11")) == "3*h1:3*h2:3*h3"
    assert site.where(site.start()) == "h3"


@pytest.mark.parametrize(
    ("setting", "known"), [('picker = "x"', "fairshare, fcfs"), ('allocators = ["x"]', "parallel, serial")]
)
def test_an_unknown_name_stops_start_up_and_lists_the_known_ones(setting, known):
    with pytest.raises(ConfigError, match=known):
        Site(f"{THREE_HOSTS}[cluster]\n{setting}")


@pytest.mark.parametrize(("factory", "words"), [(lambda: 1 / 0, "ZeroDivisionError"), (object, "no method key")])
def test_a_plugin_that_cannot_be_made_stops_start_up(factory, words):
    with pytest.raises(ConfigError, match=words):
        Site(THREE_HOSTS + '[cluster]\npicker = "mine"', plugins={"pickers": {"mine": factory}})


def test_a_host_too_small_for_one_bucket_is_offered_to_the_next_and_none_twice():
    site = with_allocator(lambda offer: [[1, 3, 1]], hosts(1, 8, 1))
    assert site.where(site.start("-n 5")) == "h1:3*h2:h3"


def test_plans_are_drawn_only_until_one_fits():
    def plans(offer):
        yield from ([10], [9, 1], [6, 4])
        raise AssertionError

    site = with_allocator(plans)
    assert site.where(site.start("-n 10")) == "6*h1:4*h2"


def test_a_request_that_no_allocator_accepts_says_so():
    site = with_allocator(None, then="")
    assert site.codes(site.start("-R 'rusage[licA=1]'")) == ["no_allocator"]


def pend(offer):
    raise Pend("the fabric is being rewired")


@pytest.mark.parametrize(
    ("plans", "code", "words"),
    [
        (lambda offer: 1 / 0, "error", "ZeroDivisionError"),
        (lambda offer: [[5]], "error", "is not 2 to 2 tasks"),
        (lambda offer: [[3, -1]], "error", "is not 2 to 2 tasks"),
        (lambda offer: [["2"]], "error", "TypeError"),
        (lambda offer: [], "plugin", "gave no reason"),
        (pend, "plugin", "rewired"),
    ],
)
def test_an_allocators_fault_holds_back_one_job_alone(plans, code, words):
    site = with_allocator(plans)
    unlucky, other = site.submit("-n 2"), site.start()
    assert (site.states(unlucky, other), site.codes(unlucky)) == ("PEND RUN", [code])
    assert words in site.why(unlucky)
    assert site.free("h1", "slots") == 7


def test_endless_plans_are_cut_off():
    site = with_allocator(lambda offer: ([9] for _ in count()), then=', "serial"]\nsearch_limit = 50\nadmins = ["me"')
    assert site.codes(site.start("-n 9")) == ["search_limit"]


def test_a_picker_orders_jobs_and_one_that_it_fails_on_goes_last():
    class ByName:
        def key(self, job, now):
            return int(job.spec.request.project)

    site = Site(hosts(1) + '[cluster]\npicker = "mine"', plugins={"pickers": {"mine": ByName}})
    jobs = [site.submit(f"-P {project}", "sleep 10") for project in ("bad", 7, 3)]
    site.do("advance 1m")
    assert [site.started(job) for job in jobs] == [20, 10, 0]


@pytest.mark.parametrize(("error", "code"), [(Pend("no badge"), "plugin"), (OSError("no badge"), "error")])
def test_prepare_allocation_can_hold_back_one_job_of_a_class(error, code):
    class Doorman:
        def prepare_allocation(self, job, allocation):
            if job.id == 1:
                raise error

    site = with_observer(Doorman())
    first, second = site.submit(), site.start()
    assert (site.states(first, second), site.codes(first)) == ("PEND RUN", [code])
    assert "no badge" in site.why(first)


def test_an_observer_hears_of_everything_and_its_faults_change_nothing():
    heard = []

    class Clumsy:
        def job_updated(self, job):
            heard.append(job.state)
            raise OSError

        def queue_updated(self, queue):
            heard.append(queue.priority)

        def usage_reported(self, job, usage):
            heard.append(usage.mem)

    site = with_observer(Clumsy())
    job = site.start()
    site.controller.report(Running(AttemptId.of(site.job(job)), Usage(mem=5)))
    site.do(f"finish {job}")
    site.reload(site.toml + "[queues.normal]\npriority = 77")
    assert heard == ["PEND", "RUN", 5, "DONE", 77]


def test_an_attempt_can_be_cancelled_at_any_step_and_leaves_no_trace():
    site = Site()
    job = site.job(site.submit("-R '9*{rusage[mem=1G,licB=1]} + 8*{bigmem}'"))
    scheduler_state = site.controller._scheduler.scheduler_state
    compiled, live = scheduler_state.compiler.compile(job.spec.request), scheduler_state.ledgers.live
    before = live.copy()
    for last in count():
        steps = iter(range(last))
        try:
            found = scheduler_state.placer.on(
                live, compiled, 1, cancelled=lambda steps=steps: next(steps, None) is None
            )
            break
        except Cancelled:
            assert live.free == before.free
    assert last > 3
    assert isinstance(found, Placement)
    assert live.free == before.free


def test_every_attribute_that_the_manual_promises_is_there():
    given = {}

    class Watcher:
        def prepare_allocation(self, job, allocation):
            given.update({"job": job, "job.spec": job.spec, "job.spec.request": job.spec.request})
            given["allocation"] = allocation

        def queue_updated(self, queue):
            given["queue"] = queue

    site = with_observer(Watcher())
    site.start()
    site.do("badmin qinact normal")
    given["usage"] = Usage()
    table = (EXAMPLE.parents[1] / "docs/reference/plugins.md").read_text().partition("## What a plugin may read")[2]
    rows = dict(re.findall(r"^\| `(.+?)` \| (.+?)(?:\. .*| \|)$", table, re.MULTILINE))
    assert rows.keys() == given.keys()
    for name, row in rows.items():
        assert [each for each in re.findall(r"`(\w+)", row) if not hasattr(given[name], each)] == []
