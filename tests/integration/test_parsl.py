import parsl
import pytest
from parsl.app.errors import BashExitFailure
from parsl.executors import HighThroughputExecutor
from parsl.providers import LSFProvider

BY_NODES = {}
BY_CORES = {"request_by_nodes": False, "cores_per_block": 2, "cores_per_node": 2, "bsub_redirection": True}


@pytest.mark.xce_cluster(hosts=1, slots=2)
@pytest.mark.parametrize("shape", [BY_NODES, BY_CORES], ids=["nodes", "cores"])
def test_apps_run_in_a_block_that_ends_with_the_workflow(jobs, until, shape):
    @parsl.python_app
    def square(number):
        return number * number

    @parsl.python_app
    def add_up(*numbers):
        import os

        return sum(numbers), os.environ["LSB_JOBID"]

    @parsl.bash_app
    def broken():
        return "exit 3"

    executor = HighThroughputExecutor(address="127.0.0.1", max_workers_per_node=2, provider=LSFProvider(**shape))
    with parsl.load(parsl.Config([executor], strategy_period=0.5)):
        assert add_up(*map(square, range(10))).result(timeout=120) == (285, "1")
        with pytest.raises(BashExitFailure, match="exit code 3"):
            broken().result(timeout=120)
        assert [status.state.name for status in executor.provider.status(["1"])] == ["RUNNING"]
    until(lambda: jobs("stat") != [("RUN",)])
    assert jobs("exit_reason runtimelimit") == [("TERM_OWNER: job killed by owner", "10.0")]
