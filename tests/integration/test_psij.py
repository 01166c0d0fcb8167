from datetime import timedelta

import psij
import pytest
from psij.executors.batch.lsf import LsfExecutorConfig

PATIENCE = timedelta(minutes=2)

pytestmark = pytest.mark.xce_cluster(hosts=1, slots=2)


@pytest.fixture
def submit(xce_cluster, tmp_path):
    config = LsfExecutorConfig(work_directory=tmp_path, queue_polling_interval=1, initial_queue_polling_delay=0)
    executor = psij.JobExecutor.get_instance("lsf", config=config)

    def submitted(command, **details):
        job = psij.Job(psij.JobSpec("/bin/sh", ["-c", command], directory=tmp_path, **details))
        executor.submit(job)
        return job

    return submitted


def test_jobs_get_what_they_asked_for_and_report_their_exit_codes(submit, tmp_path):
    good = submit(
        'echo "$GREETING from $LSB_DJOB_NUMPROC tasks in $PWD"',
        environment={"GREETING": "good day"},
        resources=psij.ResourceSpecV1(process_count=2, memory=2**30),
        stdout_path=tmp_path / "out",
    )
    bad = submit("exit 7")

    assert (good.wait(PATIENCE).state, good.status.exit_code) == (psij.JobState.COMPLETED, 0)
    assert (tmp_path / "out").read_text() == f"good day from 2 tasks in {tmp_path}\n"
    assert (bad.wait(PATIENCE).state, bad.status.exit_code) == (psij.JobState.FAILED, 7)
    assert good.executor.list() == [good.native_id, bad.native_id]


def test_cancelling_ends_the_job(submit, jobs, until):
    job = submit("sleep 600")
    assert job.wait(PATIENCE, [psij.JobState.ACTIVE]).state == psij.JobState.ACTIVE
    job.cancel()
    until(lambda: jobs("stat") == [("EXIT",)])  # PSI/J itself fails on any EXIT_REASON, so it is not asked
