"""No option, change or requeue gets round what a queue allows."""

import pytest

CAPPED = """
[queues.capped]
default_run_limit = "10m"
max_run_limit = "1h"
max_mem_limit = "2G"
max_tasks = 2

[queues.long]
max_run_limit = "10h"

[groups.lab]
members = ["bob"]
"""


@pytest.fixture
def sh(sh):
    sh.configure(CAPPED)
    return sh


def limits(sh, ref=1):
    return sh(f"bjobs -noheader -o \"queue runtimelimit memlimit delimiter='|'\" {ref}").out.split("\n")[0]


@pytest.mark.parametrize("option", ["-W 61", "-W 60.1", "-M 2049", "-M 0", "-n 3", "-nnodes 3", "-R '3*{cs}'"])
def test_too_much_is_refused_by_every_way_in(sh, option):
    assert sh(f"bsub -q capped {option} work").code == 255
    sh.submit("-q capped work", "work")
    assert sh(f"bmod {option} 1").code == sh(f"bmod -q capped {option} 2").code == 255
    if sh(f"bmod {option} 2").code == 0:
        assert sh("bswitch capped 2").code == 255


def test_a_run_limit_of_zero_is_no_time_and_not_no_limit(sh):
    sh.start("-q capped -W 0 work", "-q capped work")
    assert sh("bmod -W 0 2").code == 0
    sh.cluster.advance(1)
    assert sh("bjobs -noheader -o exit_reason 1 2").out.count("TERM_RUNLIMIT") == 2


def test_taking_a_limit_away_gives_the_queues(sh):
    sh.start("-q capped -W 30 -M 1G work")
    assert sh("bmod -Wn -Mn 1").code == 0
    assert limits(sh) == "capped|10.0|2 G"


def test_limits_that_the_queue_gave_follow_the_queue(sh):
    sh.submit("-q long work")
    for queue, expected in [("capped", "10.0|2 G"), ("long", "600.0|-"), ("normal", "-|-"), ("capped", "10.0|2 G")]:
        assert sh(f"bswitch {queue} 1").code == 0
        assert limits(sh) == f"{queue}|{expected}"


def test_limits_that_were_asked_for_stay_even_if_they_equal_the_queues(sh):
    sh.submit("-q capped -W 10 work", "-q capped work")
    assert sh("bmod -W 10 2").code == sh("bswitch long 1 2").code == 0
    assert limits(sh, 1) == limits(sh, 2) == "long|10.0|-"


def test_a_started_job_is_not_switched_to_where_it_does_not_fit(sh):
    sh.start("-n 1,4 work", "work")
    assert sh("bswitch capped 1").err == "Job <1>: The job runs 4 tasks, and queue capped allows 2\n"
    sh.cluster.advance(20 * 60)
    assert sh("bswitch capped 2").err == "Job <2>: The job is past the RUNLIMIT that queue capped would set\n"
    assert sh("bmod -q capped -W 30 2").code == 0
    sh.cluster.advance(11 * 60)
    assert sh.state(2) == "EXIT"


def test_a_change_reaches_every_element_whatever_the_last_one_has(sh):
    sh.submit("-J 'a[1-3]' work")
    assert sh("bswitch long 1[3]").code == sh("bswitch long 1").code == 0
    assert sh("bjobs -noheader -o queue").out.split() == ["long"] * 3


def test_a_finished_job_comes_back_on_todays_terms(sh):
    sh.start("-q long -W 300 work", "-q long work")
    sh.finish(1)
    sh.finish(2)
    sh.configure(CAPPED.replace("10h", "2h"))
    assert "Cannot exceed queue's hard limit" in sh("brequeue -d 1").err
    sh("badmin qclose long", user="root")
    assert sh("brequeue -d 2").err == "Job <2>: long: Queue has been closed\n"
    sh("badmin qopen long", user="root")
    assert sh("brequeue -d 2").code == 0
    assert (sh.state(1), limits(sh, 2)) == ("DONE", "long|120.0|-")


def test_only_members_draw_on_a_groups_share(sh):
    assert sh("bsub -G lab work").err == "lab: User not in the specified user group. Job not submitted.\n"
    sh.submit("-G lab work", user="bob")
    sh.submit("-G undeclared work")
    assert sh("bmod -G lab 2").code == 255


def test_excepted_users_and_groups(sh):
    sh.configure(
        CAPPED + '[queues.most]\nexcept_users = "lab"\n[limits.one]\nslots = 1\nper = "user"\nexcept_users = "lab"'
    )
    assert sh("bsub -q most work", user="bob").err == "User bob cannot use the queue most. Job not submitted.\n"
    assert ("most" in sh("bqueues -u ann").out, "most" in sh("bqueues -u lab").out) == (True, False)
    assert "USERS:  all ~lab/\n" in sh("bqueues -l most").out
    sh.start("-q most work", "work")
    sh.start("work", "work", user="bob")
    assert sh.state("1 2 3 4").split() == ["RUN", "PEND", "RUN", "RUN"]
    assert [row[2] for row in sh("busers ann bob").rows] == ["MAX", "1", "-"]
    assert sh("blimits -a -n one -u bob").out == ""
