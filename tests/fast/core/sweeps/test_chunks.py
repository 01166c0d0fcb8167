import random

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from tests.fast.core.sweeps.world import ADMIN, THREE_HOSTS, World, config_of, host_of
from xce.core import Controller
from xce.core.sweeps.chunk_size import CHUNK_SECONDS
from xce.core.sweeps.manager import CHECK_INTERVAL, MAX_MISSED_CHECKS
from xce.core.sweeps.progress import MAX_LOSSES
from xce.explain.shell import COMMANDS
from xce.model.errors import WrongState
from xce.model.items import parse_ranges
from xce.model.job import FINISHED, Outcome, State, Term, Usage
from xce.model.orders import AttemptId, Ended, Launch, Running, Terminate
from xce.model.reasons import Code
from xce.model.selection import JobRef, Selection
from xce.model.sweep import Results
from xce.protocol.sweeps import SweepSubmission
from xce.sim.history import MemoryHistory
from xce.sim.shell.shell import Shell

ONE_SLOT = "[hosts.h1]\nslots = 1\n"


def test_a_chunk_follows_its_hosts_speed_and_shrinks_towards_the_end():
    world = World(slowness={"h3": 10})
    finish = world.run_out(world.sweep(20_000, "sleep 0.1"))
    steady = {host: span.count for time, host, span in world.granted if finish / 3 < time < finish / 2}
    assert steady == pytest.approx({"h1": CHUNK_SECONDS * 10, "h2": CHUNK_SECONDS * 10, "h3": CHUNK_SECONDS}, abs=1)
    assert [span.count for _, _, span in world.granted[-4:]] == [1] * 4


@pytest.mark.parametrize("lost", ["h1", "h3"])
def test_the_finish_is_near_the_ideal_with_unequal_hosts_and_one_lost(lost):
    slowness, items, lost_at = {"h1": 1, "h2": 3, "h3": 10}, 3000, 400
    world = World(slowness=slowness)
    sweep = world.sweep(items, "sleep 2")
    world.cluster.advance(lost_at)
    world.controller.set_unavailable(lost, "gone")
    world.cluster.lose_jobs_on(lost)
    world.cluster.session()
    rates = {host: 1 / factor for host, factor in slowness.items()}  # two slots, two seconds
    ideal = (items - lost_at * rates.pop(lost)) / sum(rates.values())
    assert ideal <= world.run_out(sweep) < 1.1 * ideal
    assert world.record(sweep).progress.done == items


@pytest.mark.parametrize("items", [90, 100, 110])
def test_a_slow_host_gets_none_of_the_last_long_items(items):
    world = World(slowness={"h1": 10, "h2": 3})
    assert world.run_out(world.sweep(items, "sleep 60")) < 1.1 * items * 60 / (2 * (1 + 1 / 3 + 1 / 10))


def test_a_slow_host_is_better_than_a_fast_one_that_is_held_up():
    world = World('[hosts."h[1-2]"]\nslots = 1')
    sweep = world.sweep(4)
    slow, fast = world.chunks()
    world.end(fast, seconds=10)
    world.end(slow, seconds=1000)
    assert world.hosts() == {"h2": 1}
    assert world.picks(sweep)[1].startswith("pick system 0 rejected: so slow")
    world.cluster.advance(30)
    assert world.hosts() == {"h1": 1, "h2": 1}


def test_a_sweep_is_charged_for_what_its_chunks_held():
    world = World(slowness={"h1": 3})
    sweep = world.sweep(3, "sleep 10", requirements=("rusage[mem=1]",), hosts=("h1", "h2"))
    world.run_out(sweep)
    seconds, progress = sum(30 if host == "h1" else 10 for _, host, _ in world.granted), world.record(sweep).progress
    assert (progress.slot_seconds, progress.mem_seconds) == (seconds, seconds * 2**20)


def test_a_sweep_is_one_job_whose_record_does_not_grow():
    world = World()
    sweep = world.sweep(10_000_000, "sleep 0.01")
    after = world.controller.submit(replace(world.record(world.job("sleep 1")).spec, dependency=f"done({sweep})"), {})
    world.cluster.advance(600)
    record = world.record(sweep)
    assert (record.state, record.run.allocation.tasks_by_host()) == (State.RUN, {"h1": 2, "h2": 2, "h3": 2})
    assert record.progress.done > 300_000
    assert len(msgpack.encode(record)) < 700
    assert [job.id for job in world.controller.select(Selection())] == [1, 2, 3]
    world.controller.kill("ann", JobRef(sweep))
    world.cluster.advance(5)
    assert (world.record(sweep).outcome.term, world.chunks()) == (Term.OWNER, [])
    assert world.reasons(after.id)[0][0] is Code.DEPENDENCY_NEVER


def test_an_empty_sweep_succeeds_and_releases_its_dependents():
    world = World()
    first = world.job("sleep 5")
    empty = world.sweep(0, dependency=f"done({first})")
    last = world.sweep(1, "sleep 1", dependency=f"done({empty})")
    assert world.record(empty).state is State.PEND
    assert world.run_out(last) == 6
    assert world.record(empty).state is State.DONE


def test_limits_and_its_own_limit_hold():
    world = World(THREE_HOSTS + '[limits.each]\nslots = 4\nper = ["user"]')
    first, second = world.sweep(100, at_once=3), world.sweep(100)
    assert (len(world.chunks(first)), len(world.chunks(second))) == (3, 1)
    assert world.reasons(world.sweep(100))[0][0] is Code.LIMIT
    world.controller.modify("ann", JobRef(first), lambda spec: replace(spec, array_limit=1))
    world.end(world.chunks(first)[0])
    assert (len(world.chunks(first)), len(world.chunks(second))) == (2, 2)


def test_fair_share_divides_the_slots_between_two_sweeps():
    world = World(THREE_HOSTS + '[queues.normal]\npicker = "fairshare"\n[users.bob]\nshares = 2')
    ann, bob = world.sweep(10**6, "sleep 1"), world.sweep(10**6, "sleep 1", user="bob")
    world.cluster.advance(1800)
    assert world.record(bob).progress.done / world.record(ann).progress.done == pytest.approx(2, rel=0.1)


def test_chunks_do_not_starve_a_wide_job_of_a_higher_queue():
    world = World(THREE_HOSTS + "[queues.normal]\n[queues.high]\npriority = 50")
    sweep = world.sweep(10**6, "sleep 1")
    world.cluster.advance(33)
    wide = world.job("sleep 100", queue="high", tasks=(6, 6))
    world.cluster.advance(CHUNK_SECONDS)
    assert (world.record(wide).state, world.record(sweep).state) == (State.RUN, State.PEND)
    assert world.reasons(sweep)[0][0] is Code.SLOTS
    world.cluster.advance(100)
    assert len(world.chunks(sweep)) == 6


def test_a_preempted_chunk_hands_its_items_back():
    world = World(ONE_SLOT + '[queues.normal]\n[queues.high]\npriority = 50\npreempts = ["normal"]')
    sweep = world.sweep(3, "sleep 10")
    assert world.record(world.job("sleep 1", queue="high")).state is State.RUN
    assert world.run_out(sweep) == 31


def test_stop_and_resume_reach_every_chunk():
    world = World()
    sweep = world.sweep(12, "sleep 10")
    world.controller.stop("ann", JobRef(sweep))
    world.cluster.advance(100)
    assert {job.state for job in (world.record(sweep), *world.chunks())} == {State.USUSP}
    world.restart()
    world.controller.resume("ann", JobRef(sweep))
    world.cluster.session()
    assert world.run_out(sweep) == 120
    with pytest.raises(WrongState, match="xce map --rerun 1"):
        world.controller.requeue("ann", JobRef(sweep), states=FINISHED)


def test_a_failed_item_is_tried_again_on_another_host():
    world = World('[hosts."h[1-2]"]\nslots = 1')
    sweep = world.sweep(4, retries=1)
    world.end(world.chunks()[0], failing=[1])
    world.end(world.chunks()[0])
    retry = world.chunks()[-1]
    assert (host_of(retry), retry.chunk.items.first, retry.chunk.last_try) == ("h2", 1, True)
    world.end(retry, failing=[1])
    while world.chunks():
        world.end(world.chunks()[0])
    assert [(each.number, each.host, each.tries) for each in world.failures(sweep)] == [(1, "h2", 2)]
    assert (world.record(sweep).state, world.record(sweep).outcome.detail) == (State.EXIT, "1 of 4 items failed.")


@pytest.mark.parametrize("now", [False, True])
def test_a_halt_outlasts_a_restart(now):
    world = World()
    job = world.sweep(1000, "sleep 5", halt_after=2, halts_now=now)
    for _ in range(2):
        chunk = world.chunks()[0]
        world.end(chunk, failing=[chunk.chunk.items.first])
    granted = len(world.granted)
    world.restart()
    world.run_out(job)
    record = world.record(job)
    assert (len(world.granted), record.progress.done, record.progress.failed) == (granted, 0 if now else 5, 2)
    assert (record.state, record.outcome.detail) == ("EXIT", "It was halted after 2 failures.")


def test_an_item_that_takes_its_host_down_fails_alone():
    world = World(ONE_SLOT)
    sweep = world.sweep(40)
    while chunks := world.chunks():
        if chunks[0].chunk.items.first <= 7 < chunks[0].chunk.items.end:
            world.cluster.lose_jobs_on("h1")
            world.cluster.session()
        else:
            world.end(chunks[0], seconds=0.001)
    assert [(each.number, each.tries) for each in world.failures(sweep)] == [(7, MAX_LOSSES)]
    assert world.record(sweep).progress.done == 39


def test_a_chunk_is_renewed_expires_and_its_stale_holder_is_ignored():
    history = MemoryHistory()
    controller = Controller(config_of('[hosts."h[1-2]"]\nslots = 1'), history, 0)

    def orders():
        controller.schedule()
        changes, made = controller.drain()
        history.commit(changes)
        return made

    def end(attempt):
        controller.report(Ended(attempt, Outcome(controller.now, 0), Usage(), Results(1, 1.0)))

    sweep = controller.submit(
        SweepSubmission((b"work",), b"/", b"", pieces=parse_ranges("1-2").pieces()).spec("ann", ""), {}
    )
    silent, renewed = (order.attempt for order in orders())
    for _ in range(MAX_MISSED_CHECKS + 1):
        assert orders() == []
        controller.report(Running(renewed, Usage()))
        controller.advance(controller.now + CHECK_INTERVAL)
    assert orders() == [Terminate(silent, Term.LOST, "The chunk has expired.")]
    end(renewed)
    end(renewed)
    (again,) = orders()
    assert (type(again), host_of(again.job), again.job.chunk.items.first) == (Launch, "h2", 1)
    end(silent)
    assert (sweep.state, sweep.progress.done) == (State.RUN, 1)
    end(again.attempt)
    assert (sweep.state, sweep.progress.done, controller.started()) == (State.DONE, 2, [])


def test_a_controller_that_was_itself_held_up_expires_nothing():
    controller = Controller(config_of(ONE_SLOT), MemoryHistory(), 0)
    controller.submit(SweepSubmission((b"work",), b"/", b"", pieces=parse_ranges("1").pieces()).spec("ann", ""), {})
    controller.schedule()
    controller.advance(3600)
    assert [type(order) for order in controller.drain()[1]] == [Launch]


@pytest.mark.parametrize("seed", range(25))
def test_every_item_gets_one_result_whatever_happens(seed):
    dice, world, items = random.Random(seed), World(), 300
    world.controller._sweeps.chunks_expire = True
    sweep, ref = world.sweep(items, retries=1), JobRef(1)
    succeeded, stale = [], []
    while world.record(sweep).state not in FINISHED:
        host, roll, chunks = dice.choice(["h1", "h2", "h3"]), dice.random(), world.chunks()
        if roll < 0.7 and chunks:
            chunk = dice.choice(chunks)
            ran = range(chunk.chunk.items.first, chunk.chunk.items.end)[: dice.randint(0, 30)]
            failing = [number for number in ran if dice.random() < 0.2]
            succeeded += [number for number in ran if number not in failing]
            world.end(chunk, len(ran), failing, dice.random())
            stale.append(Ended(AttemptId.of(chunk), Outcome(0, 0), Usage(), Results(len(ran), 1.0)))
        elif roll < 0.75:
            world.cluster.lose_jobs_on(host)
        elif roll < 0.8:
            world.restart()
            world.controller._sweeps.chunks_expire = True
        elif roll < 0.85:
            world.claim(host, dice.choice([0, 20]))
        elif roll < 0.88:
            is_stopped = world.record(sweep).state in (State.USUSP, State.PSUSP)
            (world.controller.resume if is_stopped else world.controller.stop)("ann", ref)
        elif roll < 0.92:
            world.controller.set_host(ADMIN, host, closed=dice.random() < 0.4)
        elif roll < 0.95 and stale:
            world.controller.report(dice.choice(stale))
        else:
            world.cluster.advance(dice.choice([5, 80]))
        world.cluster.session()
    failed, progress = [each.number for each in world.failures(sweep)], world.record(sweep).progress
    assert sorted(succeeded + failed) == list(range(1, items + 1))
    assert (progress.done, progress.failed, progress.waiting) == (len(succeeded), len(failed), ())
    assert (world.controller.started(), world.controller.pending, world.controller._scheduler.pending.classes) == (
        [],
        0,
        {},
    )


def test_in_the_simulators_shell():
    shell = Shell(World().cluster, COMMANDS)
    for line in ("owner busy h2", "map --items 1-40 -m h1,h2 -- sleep 2", "advance 10s"):
        assert shell.execute(line).code == 0
    assert shell.execute("bjobs -noheader -o 'jobid stat exec_host'").out == "1 RUN 2*h1\n"
    unscored = "0.000 = perf 0.00 load 0.00 mem 0.00 spread 0.00 (, cpu after 0.00)"
    assert shell.execute("why 1").out.splitlines()[-3:] == [
        f"  h1  pick system 0 eligible {unscored}",
        f"  h2  pick system 1 eligible {unscored} busy: its owner has said so",
        "  h3  pick system 2 rejected: not a member of the sweep",
    ]
    shell.execute("advance 30s")
    assert shell.execute("why 1").out == "Sweep 1 is done: 40 of 40 items done, 0 failed.\n"
