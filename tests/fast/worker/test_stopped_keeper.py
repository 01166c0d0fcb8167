"""A shepherd that gets SIGSTOP must not shield its job."""

import psutil
import pytest

from xce.model.job import Term
from xce.model.orders import Terminate


@pytest.mark.parametrize("is_adopted", [False, True])
@pytest.mark.parametrize("term", [Term.OWNER, Term.RUNLIMIT])
def test_a_kill_or_a_limit_ends_the_job_of_a_stopped_shepherd(rig, term, is_adopted):
    job = rig.start("echo $$; exec sleep 1000", run_limit=3 if term is Term.RUNLIMIT else None)
    (process,) = rig.pids(job)
    shepherd = process.parent()
    if is_adopted:
        launcher = rig.launchers[-1]
        launcher.kill()
        rig.until(lambda: rig.lost and rig.gone(launcher))
        shepherd.suspend()
        rig.until(lambda: shepherd.status() == psutil.STATUS_STOPPED)
        rig.connect()
    else:
        shepherd.suspend()
    if term is Term.OWNER:
        rig.send(Terminate, job, term)
    outcome = rig.ended(job).outcome
    assert (outcome.term, bool(outcome.signal), rig.gone(process)) == (term, True, True)


def test_a_stopped_idle_shepherd_takes_the_next_job(rig):
    job = rig.start("echo $PPID")
    (shepherd,) = rig.pids(job)
    rig.ended(job)
    shepherd.suspend()
    assert rig.run("exit 4")[0].exit_code == 4
