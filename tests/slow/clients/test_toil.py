import sys
from pathlib import Path

import pytest

WORKFLOW = """
import os
from toil.common import Toil
from toil.job import Job

NEEDS = {"cores": 1, "memory": "1G", "disk": "1M"}

def square(number):
    if number == 4 and not os.path.exists(marker := os.path.join(os.environ["LS_SUBCWD"], "failed once")):
        open(marker, "w").close()
        os._exit(3)
    return number * number

def add_up(numbers):
    return sum(numbers)

def plan(job):
    squares = [job.addChildFn(square, number, **NEEDS).rv() for number in (3, 4)]
    return job.addFollowOnFn(add_up, squares, **NEEDS).rv()

if __name__ == "__main__":
    with Toil(Job.Runner.getDefaultArgumentParser().parse_args()) as toil:
        # Only with no level does Toil leave out its log server, which listens on every interface.
        toil.options.realTimeLogging, toil.options.logLevel = True, None
        print(toil.start(Job.wrapJobFn(plan, **NEEDS)))
"""


@pytest.mark.xce_cluster(hosts=2, slots=2)
def test_a_workflow_in_which_a_job_fails_once(xce_cluster, jobs, tmp_path):
    Path("workflow.py").write_text(WORKFLOW)
    options = ("--batchSystem=lsf", "--statePollingWait=1", "--retryCount=1", "--caching=false")
    folders = (f"--workDir={tmp_path}", f"--coordinationDir={tmp_path}")
    result = xce_cluster.run(sys.executable, "workflow.py", "file:store", *options, *folders)

    assert result.stdout == "25\n"
    assert "real-time logging" not in result.stderr
    assert "Job failed with exit value 3" in result.stderr
    assert sorted(jobs("stat exit_code")) == [*[("DONE", "")] * 4, ("EXIT", "3")]
