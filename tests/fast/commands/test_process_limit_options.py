"""How bsub and bmod read the options that the execution host acts on, and how the listings show them."""

from pathlib import Path

import pytest

from xce.model.job import Ending, Outcome, State, Term, Usage
from xce.model.orders import AttemptId, Ended, Running
from xce.model.selection import JobRef

KB, MB, GB = 2**10, 2**20, 2**30
LIMITS = "-C 0 -D 200 -F 3 -S 8 -v 2 -p 5 -T 6"


def limits(sh, job_id):
    program = sh.spec(job_id).program
    return [
        getattr(program, f"{name}_limit") for name in ("core", "data", "file", "stack", "swap", "process", "thread")
    ]


def test_only_the_data_and_file_limits_are_always_in_kb(sh):
    sh.submit(f"{LIMITS} work")
    sh.set(unit_for_limits="GB")
    sh.submit(f"{LIMITS} work")
    assert limits(sh, 1) == [0, 200 * KB, 3 * KB, 8 * MB, 2 * MB, 5, 6]
    assert limits(sh, 2) == [0, 200 * KB, 3 * KB, 8 * GB, 2 * GB, 5, 6]
    assert not sh.spec(1).ignored


@pytest.mark.parametrize("option", ["-C x", "-S -1", "-F 1e99GB", "-p 0", "-T many"])
def test_a_bad_limit_is_refused(sh, option):
    reply = sh(f"bsub {option} work")
    assert (reply.code, f"{option}: Expected" in reply.err) == (255, True)


def test_bmod_changes_them_and_bjobs_shows_them(sh):
    sh.submit(f"-H {LIMITS} work")
    assert sh("bmod -Dn -p 9 -F 2MB 1").code == 0
    assert limits(sh, 1) == [0, None, 2 * MB, 8 * MB, 2 * MB, 9, 6]
    assert sh("bjobs -noheader -o 'filelimit stacklimit swaplimit processlimit' 1").out == "2 M 8 M 2 M 9\n"
    long = " ".join(sh("bjobs -l 1").out.split())
    assert "FILELIMIT 2 M STACKLIMIT 8 M CORELIMIT 0 M SWAPLIMIT 2 M PROCESSLIMIT 9 THREADLIMIT 6" in long


def test_ul_stores_the_clients_soft_limits(sh):
    table = Path("/proc/self/limits").read_text().splitlines()
    rows = [row for row in table if not row.startswith(("Max stack", "Max open"))]
    rows += ["Max stack size            unlimited            unlimited            bytes", "Max open files   77   99"]
    sh.save("/proc/self/limits", "\n".join(rows))
    sh("bsub", stdin="#BSUB -ul\nwork\n")
    stored = dict(sh.spec(1).program.user_limits)
    assert (len(stored), stored["STACK"], stored["NOFILE"], sh.spec(1).ignored) == (10, -1, 77, ())


def test_a_login_shell_drops_the_environment_unless_env_is_given(sh):
    sh.submit("-L /bin/bash work", "-env all -L /bin/bash work")
    assert [sh.spec(job).program.login_environment for job in (1, 2)] == [True, False]


def test_only_n_takes_the_report_out_of_the_file(sh):
    sh.start("-N work", "-notify done work", "-Ne work")
    assert [sh.spec(job).program.mail_report for job in (1, 2, 3)] == [True, False, False]
    assert sh("bmod -Nn 1").code == sh("bmod -N 2").code == 0


def test_listings_fill_in_the_patterns_of_directories(sh):
    sh.start("-P apollo -g /night -cwd /s/%U/%P/%JG/%H -outdir out/%EJ_%EI -o %J.%U work")
    host, *paths = sh("bjobs -noheader -o 'first_host exec_cwd output_dir output_file' 1").out.split()
    assert paths == [f"/s/ann/apollo/night/{host}", "out/1_0", "1.%U"]


def test_listings_show_average_memory_swap_and_threads(sh):
    sh.start("work")
    usage = Usage(1.0, 2 * MB, 3 * MB, 1, 7, avg_mem=MB, swap=5 * MB, peak_swap=6 * MB, threads=4)
    sh.cluster.controller.report(Running(AttemptId(1, 0, 1), usage))
    assert sh("bjobs -noheader -o 'avg_mem swap nthreads' 1").out == "1 Mbytes 5 Mbytes 4\n"
    assert sh("bjobs -W -noheader 1").out.split()[-5:-3] == ["2", "5"]


def test_a_rerun_is_a_restart_only_after_a_lost_host(sh):
    sh.start("-r work")
    controller = sh.cluster.controller
    controller.report(Ended(AttemptId(1, 0, 1), Outcome(sh.cluster.now, term=Term.LOST), Usage()))
    sh.cluster.advance(1)
    (job,) = controller.find(JobRef(1))
    assert (job.attempt, job.restarted) == (2, True)
    sh("brequeue 1")
    sh.cluster.advance(1)
    assert (job.attempt, job.restarted) == (3, False)


def test_under_strict_lsf_bkill_reaches_a_job_that_its_deadline_has_warned(sh):
    sh.set(strict_lsf=True)
    sh.start("work")
    (job,) = sh.cluster.controller.find(JobRef(1))
    job.ending = Ending(Term.DEADLINE, State.EXIT)
    sh("bkill 1")
    sh.cluster.advance(1)
    assert (job.state, job.outcome.term) == (State.EXIT, Term.OWNER)
