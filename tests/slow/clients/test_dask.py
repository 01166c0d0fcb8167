import os

import pytest
from dask_jobqueue import LSFCluster
from distributed import Client

from tests.waiting import until

ON_LOOPBACK = {
    "scheduler_options": {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
}


@pytest.mark.xce_cluster(hosts=2, slots=2)
@pytest.mark.parametrize("use_stdin", [True, False])
def test_scale_up_compute_and_scale_down(jobs, use_stdin):
    with (
        LSFCluster(
            cores=2, processes=1, memory="2GB", log_directory="logs", use_stdin=use_stdin, **ON_LOOPBACK
        ) as pool,
        Client(pool) as client,
    ):
        pool.scale(jobs=2)
        client.wait_for_workers(2, timeout=120)
        assert sorted(jobs("stat exec_host memlimit")) == [("RUN", "2*host1", "2 G"), ("RUN", "2*host2", "2 G")]
        assert sorted(client.run(os.getenv, "LSB_JOBID").values()) == ["1", "2"]
        squares = client.map(pow, range(100), [2] * 100)
        assert client.submit(sum, squares).result(timeout=120) == 328_350

        pool.scale(0)
        until(lambda: not client.nthreads() and ("RUN",) not in jobs("stat"))
    assert len(jobs("stat")) == 2
