"""Pairing checkouts with jobs, and scheduling on the result."""

import pytest

from tests.fast.core.scheduler.site import config_of, hosts
from tests.fast.explain.desk import Desk
from tests.fast.licences.farm import LICENCE, TWO_HOSTS, Farm, checkout, lmstat
from xce.model.errors import ConfigError
from xce.model.job import LicenceUse
from xce.sim.readers import read_workload
from xce.sim.study import run_replay, set_up

PREEMPTING = """
[queues.normal]
when_preempted = "{}"
[queues.high]
priority = 50
preempts = ["normal"]
"""


def farm_with(tokens, toml=TWO_HOSTS):
    farm = Farm(toml)
    farm.poll(lmstat(tokens, 0))
    return farm


def test_an_outsider_is_seen_while_a_job_has_yet_to_check_out():
    farm = farm_with(2)
    farm.take(1, "-m h1")
    farm.poll(lmstat(2, 1, checkout("eve", "desk", 1)))
    waiting = farm.take()
    assert (farm.split(), farm.state(waiting)) == ((0, 1, 1, 0), "PEND")
    farm.poll(lmstat(2, 1, checkout("ann", "h1", 2)))
    assert (farm.split(), farm.state(waiting)) == ((1, 1, 0, 0), "RUN")


@pytest.mark.parametrize(
    ("host", "listed", "is_paired"),
    [
        ("n1", "N1.example.org", True),
        ("n1.example.org", "n1", True),
        ("n1.example.org", "n1.other.org", False),
        ("n1", "n10", False),
        ("10.0.0.1", "10.0.0.2", False),
    ],
)
def test_host_names(host, listed, is_paired):
    farm = farm_with(4, f'{LICENCE}[hosts."{host}"]\nslots = 2\n')
    farm.take()
    farm.poll(lmstat(4, 1, checkout("ann", listed, 1)))
    assert farm.split() == ((1, 0, 0, 3) if is_paired else (0, 1, 1, 2))


def test_a_users_earlier_checkout_on_the_same_host_is_not_the_jobs_even_after_a_restart():
    farm, own_session = Farm(), lmstat(4, 1, checkout("ann", "h1", 1))
    farm.poll(own_session)
    farm.take(1, "-m h1")
    for each in (farm, farm.restarted()):
        each.poll(own_session)
        assert each.split() == (0, 1, 1, 2)


def test_a_checkout_moves_to_a_parallel_job_to_make_room_for_another():
    farm = farm_with(4)
    farm.start("-n 2 -R 'span[ptile=1] rusage[sim=1]'", user="ann")
    farm.take(1, "-m h1")
    farm.poll(lmstat(4, 1, checkout("ann", "h1", 1)))
    farm.poll(lmstat(4, 2, checkout("ann", "h1", 1), checkout("ann", "h2", 2)))
    assert farm.split() == (2, 0, 0, 2)


def test_one_checkout_is_never_split_between_two_jobs():
    farm = farm_with(8)
    farm.take(2, "-m h1"), farm.take(2, "-m h1")
    farm.poll(lmstat(8, 4, checkout("ann", "h1", 1, 4)))
    assert farm.split() == (4, 2, 0, 2)


def test_undeclared_checkouts_and_those_that_outlast_a_duration_are_the_jobs():
    farm = farm_with(3)
    undeclared = farm.start("-m h1", user="ann")
    brief = farm.start("-m h2 -R 'rusage[sim=1:duration=1]'", user="ann")
    both = lmstat(3, 3, checkout("ann", "h1", 1, 2), checkout("ann", "h2", 2))
    farm.poll(both)
    waiting = farm.take()
    farm.do("advance 90s")
    farm.reload(farm.toml + "[queues.more]\n[queues.normal]\n")
    assert farm.split() == (3, 0, 0, 0)
    assert {each["job"] for each in farm.why(waiting)["holders"]} == {str(undeclared), str(brief)}
    farm.poll(lmstat(3, 2, checkout("ann", "h1", 1, 2)))
    assert farm.state(waiting) == "RUN"


def test_an_ended_jobs_tokens_are_free_once_a_later_poll_finds_them_so():
    farm = farm_with(1)
    first, second = farm.take(1, "-m h1"), farm.take(1, "-m h1")
    began = farm.cluster.now
    farm.do("advance 1s", f"finish {first}", "session")
    assert farm.controller.licence_needs_poll("sim")
    farm.poll(lmstat(1, 0), began)
    assert "has ended" in farm.why(second)["other_holders"][0]["text"]
    farm.poll(lmstat(1, 1, checkout("ann", "h1", 1)))
    assert farm.split() == (0, 0, 1, 0)
    assert farm.state(second) == "PEND" and not farm.controller.licence_needs_poll("sim")
    farm.poll(lmstat(1, 0))
    assert farm.state(second) == "RUN"


def test_a_lingering_checkout_is_not_taken_for_that_of_the_next_job_on_the_host():
    farm = farm_with(2)
    first = farm.take(1, "-m h1")
    farm.take(1, "-m h1")
    farm.do(f"finish {first}")
    for _ in range(2):
        farm.poll(lmstat(2, 1, checkout("ann", "h1", 1, ending=" (linger: 30)")))
        assert farm.split() == (0, 1, 1, 0)
    assert farm.why(farm.take())["other_holders"][0]["text"] == f"left over from job {first}"
    farm.do("advance 31s")
    farm.poll(lmstat(2, 1, checkout("ann", "h1", 1, ending=" (linger: 30)")))  # so it was the second job's
    assert farm.split() == (1, 1, 0, 0)


def test_why_and_blstat_name_every_kind_of_holder():
    farm = farm_with(9)
    job = farm.take(2, "-m h1 -W 10")
    queued = "    bob pc2 pc2 (v2.0) (lic1/27000 7) queued for 1 license\n"
    reservation = "    2 RESERVATIONs for GROUP dv (lic1/27000)\n"
    farm.poll(lmstat(9, 7, checkout("ann", "h1", 1), checkout("eve", "desk", 2, 3), reservation, queued))
    waiting = farm.take(2)
    why = farm.why(waiting)
    assert [(each["job"], each["holds"]) for each in why["holders"]] == [(str(job), "2 of sim")]
    assert [(each["user"], each["host"], each["tokens"], each["text"]) for each in why["other_holders"]] == [
        ("eve", "desk", 3, "outside XCE"),
        ("", "", 2, "reserved by the licence server for GROUP dv"),
        ("bob", "pc2", 1, "queued at the licence server"),
        ("", "", 1, "in use, but not listed by the licence server"),
    ]
    assert why["start_estimate"] == farm.job(job).run.started + 600
    assert "eve@desk" in farm.do(f"why {waiting}")
    assert "when others return their sim" in farm.why(farm.take(5))["estimate_basis"]
    assert farm.do("blstat -t sim").splitlines() == [
        "FEATURE: sim",
        " SERVICE_DOMAIN: 27000@lic1",
        " TOTAL_INUSE: 1    TOTAL_RESERVE: 1    TOTAL_FREE: 0    OTHERS: 6",
        "  PROJECT                 SHARE   OWN  INUSE RESERVE FREE   DEMAND",
        "  default                 100.0 % 0    1     1       0      7",
    ]
    assert "did you mean sim" in farm.refusal("blstat -t simm")


def test_no_job_starts_before_the_first_poll_or_on_stale_numbers():
    farm = Farm()
    first, by_select, other = farm.take(), farm.start("-R 'select[sim>0]'"), farm.start()
    assert farm.states(first, by_select, other) == "PEND PEND RUN"
    assert "not been polled yet" in farm.why(first)["summary"] and not farm.why(first)["never"]
    assert "not been polled yet" in farm.do(f"why {by_select}")
    farm.poll(lmstat(4, 0))
    assert farm.states(first, by_select) == "RUN RUN"

    farm.poll("Error getting status: Cannot connect to license server system. (-15,570)")
    second = farm.take()
    farm.do(f"finish {first}", "session")
    assert "Cannot get the status of the license server for resource (sim)" in farm.do("bjobs -u all -p")
    assert "(-15,570)" in farm.do("blstat") and "must first answer" in farm.why(second)["estimate_basis"]
    farm.poll(lmstat(4, 0))
    assert farm.state(second) == "RUN"

    farm.do("advance 3m")
    assert "overdue" in farm.why(farm.take())["summary"]


def test_a_changed_total_is_followed_without_a_rebuild():
    farm = farm_with(2)
    large, state = farm.take(3), farm.controller._scheduler.scheduler_state
    assert "the cluster has 2" in farm.why(large)["summary"]
    farm.poll(lmstat(3, 0))
    assert farm.state(large) == "RUN" and farm.controller._scheduler.scheduler_state is state
    farm.poll(lmstat(1, 0))
    assert (farm.state(farm.take()), farm.split()) == ("PEND", (0, 3, 0, 0))


def test_tokens_are_kept_for_a_large_job_only_if_jobs_ends_can_free_enough():
    farm = farm_with(4)
    farm.take(2, "-W 10")
    farm.poll(lmstat(4, 1, checkout("eve", "desk", 1)))
    farm.take(4)
    passing = farm.take(1)
    assert farm.state(passing) == "RUN"
    farm.do(f"finish {passing}")
    farm.poll(lmstat(4, 0))
    assert farm.states(farm.take(1), farm.take(1, "-W 5")) == "PEND RUN"


def test_a_slot_is_kept_for_the_job_that_waits_for_returning_tokens():
    farm = farm_with(1, LICENCE + hosts(1))
    first, second, other = farm.take(), farm.take(), farm.start()
    farm.do(f"finish {first}", "session")
    farm.poll(lmstat(1, 0))
    assert farm.states(second, other) == "RUN PEND"


def test_preemption_requeues_one_victim_and_waits_for_its_token():
    farm = farm_with(2, LICENCE + hosts(8) + PREEMPTING.format("requeue"))
    victims = farm.take(), farm.take()
    urgent = farm.take(1, "-q high")
    farm.do("advance 1s", "session")
    assert sorted(farm.states(*victims).split()) == ["PEND", "RUN"]
    farm.poll(lmstat(2, 0))
    assert (farm.state(urgent), sorted(farm.states(*victims).split())) == ("RUN", ["PEND", "RUN"])


def test_nothing_is_preempted_for_tokens_that_outsiders_hold_or_that_are_unknown():
    farm = farm_with(2, LICENCE + hosts(8) + PREEMPTING.format("requeue"))
    victim = farm.take()
    farm.poll(lmstat(2, 1, checkout("eve", "desk", 1)))
    farm.take(2, "-q high")
    farm.poll("")
    farm.take(1, "-q high")
    assert farm.job(victim).attempt == 1 and farm.state(victim) == "RUN"


def test_a_suspended_job_keeps_its_reservation_when_its_program_lets_go():
    farm = farm_with(1)
    job = farm.take(1, "-m h1")
    farm.poll(lmstat(1, 1, checkout("ann", "h1", 1)))
    farm.do(f"bstop {job}")
    farm.poll(lmstat(1, 0))
    assert farm.split() == (0, 1, 0, 0)


def test_the_most_that_a_job_checked_out_is_stored_and_a_young_job_is_not_judged():
    farm = farm_with(8)
    idle, partial = farm.take(2, "-m h1"), farm.take(3, "-m h2")
    farm.poll(lmstat(8, 2, checkout("ann", "h2", 1, 2)))
    assert farm.job(idle).run.licences == ()
    farm.do("advance 60s")
    farm.poll(lmstat(8, 0))
    farm.do(f"finish {idle}", f"finish {partial}")
    assert [farm.job(job).run.licences for job in (idle, partial)] == [(LicenceUse("sim", n),) for n in (0, 2000)]
    assert "It reserved 3 of sim, but the licence server showed at most 2 checked out." in farm.why(partial)["notes"]


def test_bhosts_counts_as_reserved_only_what_jobs_hold():
    farm = farm_with(9)
    farm.take(2, "-m h1")
    farm.poll(lmstat(9, 4, checkout("ann", "h1", 1), checkout("eve", "desk", 2, 3)))
    assert farm.do("bhosts -s").split()[-4:] == ["sim", "4", "2", "ALL"]
    farm.poll("nonsense")
    assert farm.do("bhosts -s").split()[-4:] == ["sim", "0", "2", "ALL"]


@pytest.mark.parametrize("total", ["", "shared = 2, "])
def test_a_replay_says_when_a_licence_has_no_total(total, tmp_path):
    (tmp_path / "log.csv").write_text("id,submit,run,tasks\n1,0,10,1\n")
    workload = read_workload(tmp_path / "log.csv")
    config = config_of(TWO_HOSTS.replace("{ flexlm", "{ " + total + "flexlm"))
    notes = run_replay(workload, set_up(workload, config)).notes
    assert any("sim has no limit" in note for note in notes) == (not total)


def test_a_simulation_uses_shared_as_the_total():
    desk = Desk(LICENCE.replace("{ flexlm", "{ shared = 2, flexlm") + hosts(8))
    jobs = [desk.start("-R rusage[sim=1]") for _ in range(3)]
    assert desk.states(*jobs) == "RUN RUN PEND" and "TOTAL_INUSE: 2 " in desk.do("blstat")
    desk.do(f"finish {jobs[0]}", "session")
    assert desk.state(jobs[2]) == "RUN"
    desk = Desk(LICENCE + hosts(8))
    assert desk.state(desk.start("-R rusage[sim=500]")) == "RUN"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("{ flexlm = {} }", "resources.sim.flexlm: command is missing"),
        ('{ flexlm = { command = "x", interval = 0 } }', "flexlm.interval: expected more than zero"),
        ('{ flexlm = { command = "x", feature = "a b" } }', "flexlm.feature: expected one word"),
        ('{ type = "boolean", flexlm = { command = "x" } }', "only for a resource whose type is number"),
    ],
)
def test_wrong_configuration(table, message):
    with pytest.raises(ConfigError, match=message):
        config_of(f"[resources]\nsim = {table}\n")
