"""What strict_lsf changes on the execution host."""

import os

import pytest

from xce.model.job import Term
from xce.model.orders import Running, Terminate

TRAPPING = "trap 'echo warned' USR2; echo $$; while :; do sleep 0.05 & wait; done"


@pytest.fixture
def strict(rig):
    rig.configure(strict_lsf=True)
    return rig


def test_a_job_outlives_kill_grace_after_its_run_limit_but_not_a_bkill(strict):
    job = strict.start(TRAPPING, run_limit=1)
    strict.until(lambda: b"warned" in strict.output(job))
    strict.until(lambda: strict.reported(job, Running) or strict.reported(job))  # 2 s in; kill_grace is 0.3 s
    assert not strict.reported(job)
    strict.send(Terminate, job, Term.OWNER)
    assert strict.ended(job).outcome.term == Term.RUNLIMIT


def test_a_job_that_does_not_catch_the_warning_ends_at_once(strict):
    assert strict.run("sleep 60", run_limit=0)[0].exit_code == 140


def test_a_job_whose_directory_is_missing_runs_in_tmp(strict):
    name = os.path.relpath(strict.work / "o", "/tmp")
    outcome, _ = strict.run("pwd; echo $LS_EXECCWD", cwd="gone", stdout=name)
    assert outcome.exit_code == 0
    assert "gone: No such file or directory. The job ran in /tmp." in outcome.detail
    assert (strict.work / "o").read_text().startswith("/tmp\n/tmp\n")
    outcome, _ = strict.run("pwd", cwd="gone", env=b"LSB_EXIT_IF_CWD_NOTEXIST=Y")
    assert (outcome.exit_code, outcome.term) == (2, Term.CWD_NOTEXIST)


def test_the_folder_of_an_output_file_is_made_only_if_it_is_named_as_one(strict):
    outcome, _ = strict.run("echo lost", stdout="new/o")
    assert outcome.exit_code == 0
    assert "was not stored" in outcome.detail
    assert not (strict.work / "new").exists()
    assert strict.run("echo kept", stdout="new/")[1].startswith(b"kept\n")
