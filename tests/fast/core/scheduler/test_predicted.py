"""The `predicted` picker: its order, its ageing, and how pending jobs' predictions follow the jobs that end."""

from random import Random

import pytest

import xce
from tests.fast.core.scheduler.site import config_of, hosts
from tests.fast.explain.desk import Desk
from xce.core.prediction.predictor import Predictor
from xce.core.scheduler.queue import pending, predicted
from xce.model.job import Term

PREDICTED = '[cluster]\npicker = "predicted"\n'
IN_TURN = '[cluster]\npicker = "fairshare"\nfairshare_order = "predicted"\n'


def taught(settings=PREDICTED, slots=1):
    """A site at which `quick` jobs have taken a minute, and `slow` ones an hour, under the same limit."""
    site = Desk(settings + hosts(slots))
    for user in ("me", "ann"):
        for _ in range(2):
            site.submit("-J quick -W 600", "sleep 60", user)
            site.submit("-J slow -W 600", "sleep 3600", user)
    site.do("advance 5h")
    return site


def in_order_of_start(site, *jobs):
    return sorted(jobs, key=site.started)


@pytest.mark.parametrize("settings", [PREDICTED, IN_TURN])
@pytest.mark.parametrize("restarts", [False, True])
def test_of_equal_requests_the_shortest_predicted_goes_first(settings, restarts):
    site = taught(settings)
    site.start("", "sleep 10")
    slow, quick = site.submit("-J slow -W 600", "sleep 3600"), site.submit("-J quick -W 600", "sleep 60")
    urgent = site.submit("-J slow -W 600 -sp 90", "sleep 3600")
    site = site.restarted() if restarts else site
    site.do("advance 3h")
    assert in_order_of_start(site, slow, quick, urgent) == [urgent, quick, slow]


def test_fair_share_still_chooses_the_user():
    site = taught(IN_TURN)
    site.start("", "sleep 900")
    mine, hers = site.submit("-J quick -W 600", "sleep 60"), site.submit("-J slow -W 600", "sleep 3600", "ann")
    site.do("advance 2h")
    assert in_order_of_start(site, mine, hers) == [hers, mine]


def test_a_reload_orders_the_jobs_that_already_wait_and_keeps_their_waits():
    site = taught("")
    site.start("", "sleep 100")
    slow, quick, last = (site.start(f"-J {name} -W 600", "sleep 60") for name in ("slow", "quick", "slow"))
    site.do("advance 30s")
    site.controller.reconfigure(config_of(PREDICTED + hosts(1)))
    site.do("advance 90s")
    assert site.states(slow, quick) == "PEND RUN"
    assert site.job(quick).waits == (("slots", 100),)
    site.controller.reconfigure(config_of(hosts(1)))
    newest = site.submit("-J quick -W 600", "sleep 60")
    site.do(f"user me bkill {last}", "advance 1h")
    assert in_order_of_start(site, slow, newest) == [slow, newest]


def test_backfill_and_kills_use_the_limit():
    site = taught(slots=2)
    site.start("-W 30", "sleep 1800")
    wide = site.start("-n 2 -sp 90", "sleep 10")
    overruns = site.start("-J quick -W 600", "sleep 99999")
    site.do("advance 1d")
    assert site.started(overruns) == site.started(wide) + 10
    job = site.job(overruns)
    assert (job.outcome.term, job.outcome.ended - job.run.started) == (Term.RUNLIMIT, pytest.approx(36000, abs=30))


@pytest.mark.parametrize(("tasks", "hours"), [(1, 4.375), (4, 1.75)])
def test_a_stream_of_short_jobs_starves_none_and_a_wide_job_waits_less(tasks, hours):
    site = taught(f'{PREDICTED}starvation_age = "2h"\n', slots=4)
    site.start("-n 4", "sleep 1")
    long = site.submit(f"-J slow -W 600 -n {tasks}", "sleep 60", "ann")
    for _ in range(30):
        site.submit("-J 'quick[1-11]' -W 1 -n 4", "sleep 59")
        site.do("advance 10m")
    assert site.started(long) - 5 * 3600 == pytest.approx(hours * 3600, abs=60)


def test_an_overdue_job_goes_before_all_but_short_ones():
    site = taught(f'{PREDICTED}starvation_age = "8h"\n')
    site.start("", "sleep 14400")
    overdue = site.submit("-W 900", "sleep 60", "bob")
    site.do("advance 230m")
    slow, quick = site.submit("-J slow -W 600", "sleep 60"), site.submit("-J quick -W 600", "sleep 60")
    site.do("advance 1h")
    assert in_order_of_start(site, overdue, slow, quick) == [quick, overdue, slow]


@pytest.mark.parametrize("many_classes", [1, 256])
def test_an_array_gives_way_once_its_elements_prove_long(many_classes, monkeypatch):
    monkeypatch.setattr(pending, "MANY_CLASSES", many_classes)
    site = Desk(PREDICTED + hosts(1))
    array, other = site.submit("-J 'long[1-9]' -We 1", "sleep 3600"), site.submit("-W 10", "sleep 60", "ann")
    site.do("advance 150m")
    assert (site.started(other), site.counts(array)["DONE"]) == (7200, 2)


def test_the_end_of_a_job_predicts_a_few_classes_again_and_reaches_all_in_turn(monkeypatch):
    monkeypatch.setattr(predicted, "UPDATES_PER_JOB", 10)
    site = Desk(PREDICTED + hosts(1))
    for limit in range(100, 160):
        site.submit(f"-J align -M {limit}", "sleep 60")
    calls, run_time = [], Predictor.run_time
    monkeypatch.setattr(Predictor, "run_time", lambda *arguments: calls.append(None) or run_time(*arguments))
    site.do("advance 510s")
    assert len(calls) == 8 * 10
    assert {each.predicted for each in site.controller._scheduler.pending.classes.values()} == {60}


def test_why_and_the_trace_explain_the_order():
    site = taught(slots=4)
    site.start("-n 4", "sleep 100")
    jobs = site.submit("-J slow -W 600 -n 4"), site.submit("-W 5", user="bob")
    site.do("trace on", "advance 1s")
    assert "50, then shortest first: 1 h predicted, which counts as 2 h for 4 tasks; it goes first in 21 h" in site.do(
        f"trace {jobs[0]}"
    )
    assert "5 min asked for" in site.do(f"trace {jobs[1]}")
    assert "then shortest first: 1 h predicted" in site.why(jobs[0])["place"]["rule"]


def test_it_cuts_the_slowdown_of_a_workload_whose_limits_say_nothing(tmp_path):
    random, now, lines = Random(1), 0, ["; MaxProcs: 16"]
    for number in range(1, 1201):
        user, now = random.randrange(8), now + round(random.expovariate(1 / 290))
        run, tasks = round(20 * 2**user * random.lognormvariate(0.6, 0.4)), random.choice([1, 2, 4, 8])
        lines.append(f"{number} {now} -1 {run} {tasks} -1 -1 {tasks} 36000 -1 1 {user} 1 1 -1 -1 -1 -1")
    (log := tmp_path / "jobs.swf").write_text("\n".join(lines))
    easy, smallest, ours = (
        xce.simulate(log, picker=each).summary["mean_bsld"] for each in ("fcfs", "smallest", "predicted")
    )
    assert ours < 0.5 * easy and ours < 0.7 * smallest


def test_a_new_request_is_predicted_to_use_the_same_part_of_its_limit():
    site = taught()
    jobs = [site.submit(options) for options in ("-J slow -W 1200", "-J slow -W 120", "-J slow")]
    assert [site.controller.prediction(site.job(job)).run_time.value for job in jobs] == [7200, 720, 3600]
