import os
from contextlib import ExitStack

import pytest

from tests.slow.cluster.harness import Cluster, Machine


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With XCE_TEST_CLUSTER=required, as in CI, a skipped cluster test is a failed one."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("XCE_TEST_CLUSTER") == "required":
        report.outcome, report.longrepr = "failed", f"This test must run. {report.longrepr[2]}"
    return report


@pytest.fixture
def start_failover_cluster(tmp_path):
    """A function that starts controllers `a` and `b` and host `w` with a configuration. Returns the cluster and `w`."""
    with ExitStack() as stack:

        def start(config):
            founders = [Machine("a", server=True, controller=True), Machine("b", controller=True)]
            cluster = stack.enter_context(Cluster(tmp_path, founders, jobs=False, config=config))
            cluster["a"].start("agent", "controller", "server")
            cluster["b"].start("agent", "controller")
            cluster.await_hosts()
            worker = cluster.add("w").start()
            cluster.await_hosts()
            return cluster, worker

        yield start
