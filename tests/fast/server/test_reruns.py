"""-E, -Q, bkill -r and bpost, with real processes."""

import re
from pathlib import Path

import psutil
import pytest

from tests.waiting import until


def submit(cluster, *words):
    return re.search(r"\d+", cluster.run("bsub", *words).stdout)[0]


def test_a_failed_try_leaves_nothing_in_the_output_and_k_waits(xce_cluster):
    check = 'echo . >> tries; n=$(wc -l < tries); echo "out $n"; echo "err $n" >&2; [ $n -ge 2 ]'
    xce_cluster.run("bsub", "-K", "-o", "out", "-e", "err", "-E", check, "echo ran")
    output = Path("out").read_text()
    assert (output.startswith("out 2\nran\n"), output.count("Sender:"), "Exited" in output) == (True, 1, False)
    assert Path("err").read_text() == "err 2\n"
    assert "Its last line was: err 1" in xce_cluster.run("bhist", "-UF", "1").stdout


def test_why_tells_of_the_failed_try_and_of_a_closed_hosts_comment(xce_cluster):
    job = submit(xce_cluster, "-E", "badmin hclose -C 'bad disk' all; echo no licence; exit 3", "true")
    until(lambda: "bad disk" in xce_cluster.run("xce", "why", job).stdout)
    words = " ".join(xce_cluster.run("xce", "why", job).stdout.split())
    assert "Try 1 of 5 failed" in words
    assert "exited with code 3. Its last line was: no licence" in words


def test_exit_code_99_ends_the_job_with_its_output_and_report(xce_cluster):
    done = xce_cluster.run("bsub", "-K", "-o", "out", "-E", "echo no; exit $LSB_EXIT_PRE_ABORT", "true", check=False)
    assert (done.returncode, Path("out").read_text()[:3]) == (99, "no\n")
    assert "TERM_PRE_EXEC_FAIL" in Path("out").read_text()


def test_q_runs_the_job_again_and_is_in_its_environment(xce_cluster):
    xce_cluster.run("bsub", "-K", "-Q", "all ~2", 'echo "$LSB_EXIT_REQUEUE" >> runs; [ $(wc -l < runs) = 3 ]')
    assert Path("runs").read_text() == "all ~2\n" * 3


@pytest.mark.xce_cluster(config="[cluster]\nkill_grace = 1\n")
def test_bkill_r_records_the_end_at_once_and_still_kills(xce_cluster):
    job = submit(xce_cluster, "trap '' INT TERM; echo $$ > draft; mv draft pid; sleep 300")
    until(Path("pid").exists)
    xce_cluster.run("bkill", "-r", job)
    assert xce_cluster.run("bjobs", "-noheader", "-o", "stat", job).stdout.strip() == "EXIT"
    until(lambda: not psutil.pid_exists(int(Path("pid").read_text())))


def test_messages_and_comments_survive_a_restart(xce_cluster):
    xce_cluster.run("bsub", "-K", "bstatus -d running $LSB_JOBID")
    xce_cluster.run("bpost", "-i", "1", "-d", "afterwards", "1")
    xce_cluster.run("badmin", "qclose", "-C", "upgrade")
    xce_cluster.run("xce", "down")
    assert xce_cluster.run("xce", "up").returncode == 0
    listing = xce_cluster.run("bjobs", "-l", "1").stdout
    assert ("running" in listing, "afterwards" in listing, "Status <DONE>" in listing) == (True, True, True)
    assert "upgrade" in xce_cluster.run("bqueues", "-l").stdout
