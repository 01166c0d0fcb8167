"""A leader's refusal is as durable as its success."""

import json

import pytest

from tests.slow.faults.simulation.admin import draw_configuration
from tests.slow.faults.simulation.users import ask
from tests.slow.faults.simulation.world import simulated
from xce.client import wire
from xce.cluster.node import Timing

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # of a process that was killed


def test_a_refusal_waits_until_the_change_that_causes_it_is_committed():
    with simulated(0, polls=()) as world:
        world.build_cluster(draw_configuration(world.random), Timing())
        world.run_for(4)
        administrator, replies = world.machines[0].spawn("administrator"), []

        async def revoke():
            payload = json.dumps({"name": "revoke_host", "arguments": {"host": "h2"}}).encode()
            replies.append(await ask(administrator, wire.REQUEST, payload))

        world.network.election_until = world.loop.now + 3  # nothing can be committed meanwhile
        for _ in range(2):
            administrator.start(revoke())
            world.run_for(1)
        assert replies == []
        world.run_for(5)
        assert replies == ["null", "The cluster has no host 'h2'"]
