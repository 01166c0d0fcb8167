"""What causes a failover and how soon, with the default timing, on the simulation's clock."""

import pytest

from tests.slow.faults.simulation.admin import draw_configuration
from tests.slow.faults.simulation.world import simulated
from xce.cluster.node import Timing

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # of a process that was killed


def pause(world, leader, until):
    leader.frozen_until = until


def block_event_loop(world, leader, until):
    leader.busy_until = until


def cut_off(world, leader, until):
    leader.machine.cut_off_until = until


def hold_election(world, leader, until):
    world.network.election_until = until


def kill(world, leader, until):
    leader.kill()
    world.down_until[leader.machine, "controller"] = until


def kill_machine(world, leader, until):
    for process in leader.machine.living():
        process.kill()
        world.down_until[leader.machine, process.name] = until


def kill_machine_and_its_server(world, leader, until):
    kill_machine(world, leader, until)
    hold_election(world, leader, world.loop.now + 5)


def seconds_to_takeover(fault, seconds, seed):
    """None if there is none. Each seed strikes at another moment between two renewals."""
    with simulated(seed, polls=()) as world:
        world.build_cluster(draw_configuration(world.random), Timing())
        world.run_for(4)
        world.loop.run_until(began := world.loop.now + seed / 2)
        ((_, leader),) = world.checks.takeovers
        fault(world, leader, began + seconds)
        world.run_for(int(seconds) + 7)
        return next((when - began for when, _ in world.checks.takeovers[1:]), None)


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [(pause, 4), (cut_off, 4), (block_event_loop, 28), *((hold_election, seconds) for seconds in (4, 9, 20))],
)
def test_this_causes_no_failover(fault, seconds):
    assert [seconds_to_takeover(fault, seconds, seed) for seed in range(2)] == [None, None]


@pytest.mark.parametrize(
    ("fault", "least", "most"),
    [
        (kill, 0, 1),
        (kill_machine, 5, 7),
        (kill_machine_and_its_server, 5, 8),
        (pause, 5, 7),
        (cut_off, 5, 7),
        (block_event_loop, 30, 37),
    ],
)
def test_a_standby_takes_over_in_time(fault, least, most):
    for seed in range(2):
        assert least <= seconds_to_takeover(fault, most, seed) <= most
