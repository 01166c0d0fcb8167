import sys
from pathlib import Path

import pytest

# In a process of its own, because an executor's thread polls for ever.
WORKFLOW = """
from pathlib import Path
import psij
from psij.executors.batch.lsf import LsfExecutorConfig

config = LsfExecutorConfig(work_directory=Path.cwd(), queue_polling_interval=1, initial_queue_polling_delay=0)
executor = psij.JobExecutor.get_instance("lsf", config=config)

def submit(command, **details):
    job = psij.Job(psij.JobSpec("/bin/sh", ["-c", command], directory=Path.cwd(), **details))
    executor.submit(job)
    return job

good = submit(
    'echo "$GREETING from $LSB_DJOB_NUMPROC tasks in $PWD"',
    environment={"GREETING": "good day"},
    resources=psij.ResourceSpecV1(process_count=2, memory=2**30),
    stdout_path=Path("out").absolute(),
)
for job in (good, submit("exit 7")):
    print(job.wait().state, job.status.exit_code)

endless = submit("sleep 600")
print(endless.wait(target_states=[psij.JobState.ACTIVE]).state)
endless.cancel()  # PSI/J fails on any EXIT_REASON, so it is not asked about this job again
"""


@pytest.mark.xce_cluster(hosts=1, slots=2)
def test_jobs_that_succeed_fail_and_are_cancelled(xce_cluster, jobs, tmp_path):
    Path("workflow.py").write_text(WORKFLOW)
    assert xce_cluster.run(sys.executable, "workflow.py").stdout == "COMPLETED 0\nFAILED 7\nACTIVE\n"
    assert Path("out").read_text() == f"good day from 2 tasks in {tmp_path}\n"
    xce_cluster.run("bwait", "-w", "exit(3)")
    assert jobs("memlimit exit_reason") == [("1 G", ""), ("", ""), ("", "TERM_OWNER: job killed by owner")]
