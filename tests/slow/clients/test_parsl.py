import json
import sys
from pathlib import Path

import pytest

from tests.waiting import until

WORKFLOW = """
import json, sys
import parsl
from parsl.executors import HighThroughputExecutor
from parsl.providers import LSFProvider

@parsl.python_app
def square(number):
    return number * number

@parsl.python_app
def add_up(*numbers):
    import os
    return sum(numbers), os.environ["LSB_JOBID"], os.environ["LSB_DJOB_NUMPROC"]

@parsl.bash_app
def broken():
    return "exit 3"

if __name__ == "__main__":
    provider = LSFProvider(**json.loads(sys.argv[1]))
    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=1, provider=provider)
    with parsl.load(parsl.Config([executor], strategy_period=0.5)):
        print(*add_up(*map(square, range(10))).result(), broken().exception().exitcode)
        print(provider.status(["1"])[0].state.name)
"""
BY_CORES = {"request_by_nodes": False, "cores_per_block": 2, "cores_per_node": 2, "bsub_redirection": True}


@pytest.mark.xce_cluster(hosts=1, slots=2, config="[cluster]\nkill_grace = 1")
@pytest.mark.parametrize(("shape", "tasks"), [({}, 1), (BY_CORES, 2)], ids=["nodes", "cores"])
def test_apps_run_in_a_block_that_ends_with_the_workflow(xce_cluster, jobs, shape, tasks):
    Path("workflow.py").write_text(WORKFLOW)
    assert xce_cluster.run(sys.executable, "workflow.py", json.dumps(shape)).stdout == f"285 1 {tasks} 3\nRUNNING\n"
    until(lambda: jobs("stat") != [("RUN",)])
    assert jobs("exit_reason runtimelimit") == [("TERM_OWNER: job killed by owner", "10.0")]
