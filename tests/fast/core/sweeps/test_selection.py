import pytest

from tests.fast.core.sweeps.world import ADMIN, THREE_HOSTS, World
from xce.core.scheduler.placement.scoring import Score
from xce.core.sweeps.host_selection import Candidate, Rejection, Way, select
from xce.model.errors import NotPermitted, XceError
from xce.model.job import State
from xce.model.reasons import Code
from xce.model.sweep import Offer

UNSCORED = "0.000 = perf 0.00 load 0.00 mem 0.00 spread 0.00 (, cpu after 0.00)"
PLAIN = (Way("fold"),)
NEEDY = (Way("fold", needs=("rusage[mem=1G]",)),)
UNEQUAL = """
[hosts.h1]
slots = 2
mem = "2G"
[hosts.h2]
slots = 2
mem = "8G"
[hosts.h3]
slots = 2
mem = "8G"
cpuf = 2
gpus = 1
"""


class Judge:
    def __init__(self, *verdicts):
        self.verdicts, self.asked = verdicts, []

    def score(self, system, needs):
        self.asked.append(system)
        verdict = self.verdicts[system]
        return verdict if isinstance(verdict, Rejection) else Score(perf=verdict, perf_source="cpuf 1")


def lines(candidates, judge=None):
    return list(map(str, select(candidates, judge)))


@pytest.mark.parametrize(
    ("candidate", "why"),
    [
        (Candidate(0, NEEDY, unavailable="does not answer"), "does not answer"),
        (Candidate(0, NEEDY, exclusion="not a member"), "not a member"),
        (Candidate(0, ()), "runs none of the sweep's programs"),
    ],
)
def test_a_host_must_be_alive_a_member_and_run_a_program_before_it_is_judged(candidate, why):
    judge = Judge(1.0)
    assert lines([candidate], judge) == [f"pick system 0 rejected: {why}"]
    assert judge.asked == []


def test_the_judge_filters_and_scores():
    assert lines([Candidate(0, NEEDY), Candidate(1, NEEDY)], Judge(Rejection("too small"), 0.5)) == [
        "pick system 1 eligible 0.500 = perf 0.50 load 0.00 mem 0.00 spread 0.00 (cpuf 1, cpu after 0.00)",
        "pick system 0 rejected: too small",
    ]


def test_with_no_judge_a_host_is_eligible_and_unscored():
    assert lines([Candidate(0, NEEDY)]) == [f"pick system 0 eligible {UNSCORED}"]


def test_a_program_with_no_needs_is_not_judged():
    assert lines([Candidate(0, PLAIN)], Judge(Rejection("too small"))) == [f"pick system 0 eligible {UNSCORED}"]


def test_best_score_first_then_lower_id_and_the_rejected_last():
    judge = Judge(Rejection("no"), 0.5, -1.0, 0.9, 0.5, Rejection("no"))
    picks = select([Candidate(system, NEEDY) for system in (5, 4, 3, 2, 1, 0)], judge)
    assert [pick.system for pick in picks] == [3, 1, 4, 2, 0, 5]


def test_any_number_of_members():
    picks = select(Candidate(system, PLAIN) for system in range(20_000))
    assert [pick.system for pick in picks if pick.ways] == list(range(20_000))


def test_a_host_falls_back_on_its_next_program():
    ways = (Way("gpu", needs=("rusage[ngpus_physical=1]",)), Way("cpu"))
    (pick,) = select([Candidate(0, ways)], Judge(Rejection("no GPU", lasting=True)))
    assert (pick.score is not None, pick.ways) == (True, ways[1:])


def test_a_busy_host_is_eligible_but_gets_nothing_while_an_idle_member_runs_the_program():
    busy, idle = select([Candidate(0, PLAIN, busy="its owner is active"), Candidate(1, PLAIN)])
    assert str(busy) == f"pick system 0 eligible {UNSCORED} busy: its owner is active"
    assert (busy.ways, idle.ways) == ((), PLAIN)


def test_an_idle_member_that_is_only_full_still_spares_the_busy_host():
    busy, _ = select([Candidate(0, NEEDY, busy="yes"), Candidate(1, NEEDY)], Judge(1.0, Rejection("full")))
    assert not busy.ways


@pytest.mark.parametrize(
    "other",
    [
        Candidate(1, PLAIN, unavailable="gone"),
        Candidate(1, PLAIN, exclusion="no"),
        Candidate(1, ()),
        Candidate(1, NEEDY),
    ],
)
def test_an_idle_host_that_cannot_do_the_work_spares_nobody(other):
    busy, _ = select([Candidate(0, PLAIN, busy="yes"), other], Judge(1.0, Rejection("too small", lasting=True)))
    assert busy.ways == PLAIN


def test_the_scheduler_judges_as_it_does_for_ordinary_jobs_and_chunks_follow_the_picks():
    world, needs = World(UNEQUAL), ("rusage[mem=3G]",)
    ranking = world.controller._scheduler.scheduler_state.ranking
    sweep = world.sweep(1, requirements=needs)
    assert world.hosts() == {"h3": 1}
    assert world.picks(sweep) == [
        f"pick system 2 eligible {ranking.score(2)}",
        f"pick system 1 eligible {ranking.score(1)}",
        "pick system 0 rejected: needs 3 GB of mem; free: 2 GB",
    ]
    assert world.record(world.job(requirements=needs)).run.allocation.buckets[0].host == "h3"


def test_unscored_chunks_go_to_the_lower_id():
    world = World(UNEQUAL)
    sweep = world.sweep(3)
    assert [host for _, host, _ in world.granted] == ["h1", "h1", "h2"]
    assert world.picks(sweep) == [f"pick system {system} eligible {UNSCORED}" for system in range(3)]


def test_only_live_members_get_chunks():
    world = World()
    world.controller.set_unavailable("h2", "It does not answer")
    sweep = world.sweep(100, hosts=("h2", "h3"))
    assert world.hosts() == {"h3": 2}
    assert world.picks(sweep)[1:] == [
        "pick system 0 rejected: not a member of the sweep",
        "pick system 1 rejected: out of touch with the controller",
    ]
    world.controller.set_unavailable("h2", None)
    world.cluster.session()
    assert world.hosts() == {"h2": 2, "h3": 2}


def test_hosts_advertise_update_and_withdraw_programs():
    world = World(UNEQUAL)
    sweep = world.sweep(100, "{}", programs=("gpu", "cpu"))
    assert world.record(sweep).state is State.PEND
    assert world.reasons(sweep) == [
        (Code.NO_ELIGIBLE_HOST, "no host is eligible for its chunks", 0),
        (Code.HOST_NOT_ELIGIBLE, "does not advertise gpu or cpu", 3),
    ]
    world.offer("h3", "gpu", "rusage[ngpus_physical=1]")
    world.offer("h3", "cpu")
    world.offer("h1", "cpu", "rusage[mem=4G]")
    assert [(each.spec.program.arguments, each.run.allocation.buckets[0].gpus) for each in world.chunks()] == [
        ((b"/opt/gpu", b"{}"), ("0",)),
        ((b"/opt/cpu", b"{}"), ()),
    ]
    world.offer("h1", "cpu", "rusage[mem=2G]")
    assert world.hosts() == {"h3": 2, "h1": 1}
    world.controller.advertise(ADMIN, ["h1"], "cpu", None)
    world.end(world.chunks()[-1])
    assert world.hosts() == {"h3": 2}
    world.restart()
    assert world.controller.cluster_state.programs.keys() == {"h3"}


def test_what_cannot_be_advertised():
    controller = World().controller
    with pytest.raises(NotPermitted):
        controller.advertise("ann", ["h1"], "fold", Offer((b"fold",)))
    with pytest.raises(XceError, match="mem"):
        controller.advertise(ADMIN, ["h1"], "fold", Offer((b"fold",), "rusage[memm=1]"))
    with pytest.raises(XceError, match="not advertised"):
        controller.advertise(ADMIN, ["h1"], "fold", None)


def test_a_plain_command_counts_only_where_it_is_found_and_is_looked_for_again():
    world = World(THREE_HOSTS)
    sweep = world.sweep(100)
    for chunk in world.chunks()[:2]:
        world.end(chunk, 0, unfit="has no command work")
    assert world.hosts() == {"h2": 2, "h3": 2}
    assert world.picks(sweep)[-1] == "pick system 0 rejected: has no command work"
    assert world.record(sweep).progress.failed == 0
    world.cluster.advance(61)
    assert world.hosts()["h1"] == 2
