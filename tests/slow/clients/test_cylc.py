"""cylc takes any row of `bjobs ID` to mean that the job is still there, so it needs `clean_period`."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.slow.cluster.network import Network

CYLC_BIN = Path(sys.prefix, "servers/bin")  # see servers.txt

# Jobs run outside the scheduler's network namespace, so they are polled and send it no messages.
GLOBAL = f"""
[scheduler]
    [[host self-identification]]
        method = hardwired
        host = localhost
[platforms]
    [[xce]]
        hosts = localhost
        install target = localhost
        job runner = lsf
        cylc path = {CYLC_BIN}
        communication method = poll
        submission polling intervals = PT2S
        execution polling intervals = PT2S
"""
FLOW = f"""
[scheduler]
    [[events]]
        stall timeout = PT0S
        workflow timeout = PT120S
        abort on workflow timeout = True
[scheduling]
    [[graph]]
        R1 = hungry:fail? => recover
[runtime]
    [[root]]
        platform = xce
    [[hungry]]
        # cylc's trap races with the SIGKILL to record the failure. Here it always loses.
        init-script = cylc__job_err() {{ exit 1; }}
        pre-script = cylc__job__wait_cylc_message_started
        script = {sys.executable} -c 'import time; held = b"x" * 2**29; time.sleep(120)'
        [[[directives]]]
            -M = 300
    [[recover]]
        script = echo "recovered in job $LSB_JOBID"
"""


@pytest.mark.xce_cluster(slots=2, config='[cluster]\nclean_period = "2s"\n')
def test_a_job_killed_for_memory_is_seen_to_fail(xce_cluster, monkeypatch, tmp_path):
    Path("global.cylc").write_text(GLOBAL)
    monkeypatch.setenv("CYLC_CONF_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(CYLC_BIN), prepend=":")
    run = Path("cylc-run/demo")
    run.mkdir(parents=True)
    (run / "flow.cylc").write_text(FLOW)
    with Network() as network:  # the scheduler listens on every interface, and cannot be told otherwise
        network.add("scheduler")
        xce_cluster.run(*network.prefix("scheduler"), "cylc", "play", "--no-detach", "demo")

    with closing(sqlite3.connect(run / "log/db")) as database:
        states = dict(database.execute("SELECT name, status FROM task_states"))
    assert states == {"hungry": "failed", "recover": "succeeded"}
    assert "TERM_MEMLIMIT" in xce_cluster.run("bhist", "-l", "1").stdout
    assert "recovered in job 2" in (run / "log/job/1/recover/01/job.out").read_text()
    # cylc learnt of the failure from bjobs.
    assert "CYLC_JOB_RUNNER_EXIT_POLLED" in (run / "log/job/1/hungry/01/job.status").read_text()
