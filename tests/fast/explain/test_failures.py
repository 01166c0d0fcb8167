"""`xce why` after a failure and `xce rerun`, on a virtual cluster."""

import random

import pytest

from tests.fast.explain.desk import GB, ONE_HOST, Desk
from xce.model.job import Outcome, State, Term, Usage
from xce.model.orders import AttemptId, Ended
from xce.model.selection import JobRef

MEM, RUN = Term.MEMLIMIT, Term.RUNLIMIT
QUEUE = "[queues.normal]\ndefault = true\n"


def records(desk, job):
    return desk.controller.find(JobRef.parse(str(job)))


def fail(desk, job, term=None, *, code=1, stderr=b"", peak=0):
    desk.do("session")
    for record in records(desk, job):
        outcome = Outcome(desk.cluster.now, code, term=term, stderr=stderr)
        desk.controller.report(Ended(AttemptId.of(record), outcome, Usage(peak_mem=peak)))
    desk.cluster.flush()


def follow(desk, job):
    return desk.do(desk.why(job)["next_step"]["command"])


def limits(desk, job):
    (request,) = {record.spec.request for record in records(desk, job)}
    return request.mem_limit and request.mem_limit / GB, request.run_limit, " ".join(request.requirements)


def test_only_the_elements_that_need_more_get_more():
    desk = Desk(ONE_HOST)
    desk.start("-J 'part[1-4]' -M 2G -R 'rusage[mem=1G]' -W 10")
    fail(desk, "1[1]", MEM), fail(desk, "1[2]", RUN), fail(desk, "1[3]")
    assert follow(desk, "part").splitlines() == [
        "3 failed elements of job 1 will run again.",
        "  1[1] with a memory limit of 4 GB instead of 2 GB and a reservation of 4 GB instead of 1 GB",
        "  1[2] with a run limit of 20 min instead of 10 min",
        "  1[3] unchanged",
    ]
    assert [limits(desk, f"1[{n}]") for n in (1, 2, 3)] == [
        (4, 600, "rusage[mem=4GB]"),
        (2, 1200, "rusage[mem=1G]"),
        (2, 600, "rusage[mem=1G]"),
    ]
    assert [record.state for record in records(desk, 1)] == [State.PEND] * 3 + [State.RUN]


@pytest.mark.parametrize(
    ("toml", "options", "peak", "expected", "said"),
    [
        ("", "-M 2G", 0, (4, "rusage[mem=4GB]"), "4 GB instead of 2 GB"),
        ("", "-M 2G", 8 * GB, (10, "rusage[mem=10GB]"), "10 GB"),
        ("", "-M 1G -R 'rusage[mem=8G]'", 0, (2, "rusage[mem=8G]"), "2 GB"),
        ("", "-M 2G -n 2 -R 'rusage[mem=1G/task] span[hosts=1]'", 0, (4, "rusage[mem=2GB/task] span[hosts=1]"), "4 GB"),
        ("", "-M 12G", 0, (16, "rusage[mem=16GB]"), "largest host"),
        (QUEUE + 'max_mem_limit = "3G"', "-M 2G", 0, (3, "rusage[mem=3GB]"), "queue normal allows"),
        ('[applications.sim]\nmax_mem_limit = "3G"', "-app sim -M 2G", 0, (3, "rusage[mem=3GB]"), "profile sim allows"),
        (QUEUE + 'default_mem_limit = "1G"\nrequirement = "rusage[mem=1G]"', "", 0, (2, "rusage[mem=2GB]"), "2 GB"),
        ('[limits.each]\nper = "user"\nmem = "3G"', "-M 2G", 0, (3, "rusage[mem=3GB]"), "fits this cluster"),
    ],
)
def test_memory_is_raised_as_far_as_it_can_be(toml, options, peak, expected, said):
    desk = Desk(ONE_HOST + toml)
    desk.start(options)
    fail(desk, 1, MEM, peak=peak)
    assert said in follow(desk, 1)
    assert limits(desk, 1)[::2] == expected
    desk.do("session")
    assert records(desk, 1)[0].state is State.RUN


def test_what_cannot_get_more_is_left_out_with_the_reason():
    desk = Desk(ONE_HOST + QUEUE + 'max_run_limit = "1h"')
    desk.start("-J 'a[1-2]'")
    fail(desk, "1[1]", RUN), fail(desk, "1[2]")
    assert "1 h, which is the most that queue normal allows" in follow(desk, 1)
    assert [record.state for record in records(desk, 1)] == [State.EXIT, State.PEND]
    told = desk.why("1[1]")
    assert (told["next_step"], "queue normal allows" in told["notes"][-1]) == (None, True)
    assert "queue normal allows" in desk.refusal("rerun 1")
    desk.do("rerun 1 --time 1h")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("user eve rerun 1", "permission denied"),
        ("rerun 1 --time 2h", "Cannot exceed queue's hard limit"),
        ("rerun 1 --mem 17G", "could never run"),
        ("rerun 1 --mem lots", "--mem"),
        ("rerun 1 --time 5", "needs a unit"),
        ("rerun '1[3]'", "No element has failed"),
        ("rerun nothing", "not found"),
        ("user eve rerun a", "not found"),
    ],
)
def test_a_refusal_changes_nothing(line, message):
    desk = Desk(ONE_HOST + QUEUE + '[queues.short]\nmax_run_limit = "1h"')
    desk.submit("-J 'a[1-3]'")
    desk.do("bswitch short '1[2]'")
    fail(desk, "1[1-2]")
    assert message in desk.refusal(line)
    assert [record.state for record in records(desk, 1)] == [State.EXIT, State.EXIT, State.RUN]


def test_no_command_is_offered_that_would_be_refused():
    desk = Desk(ONE_HOST)
    desk.start()
    fail(desk, 1)
    desk.do("badmin qclose normal")
    told = desk.why(1)
    assert (told["next_step"], "Queue has been closed" in told["notes"][-1]) == (None, True)


def test_a_termination_time_that_has_passed_is_dropped():
    desk = Desk(ONE_HOST)
    desk.start("-t 0:30")
    desk.do("advance 1h")
    assert "no termination time" in follow(desk, 1)


def test_failures_are_grouped_by_ending_and_last_line_and_only_the_owner_reads_them():
    desk = Desk(ONE_HOST)
    desk.start("-J 'a[1-4]'")
    fail(desk, "1[1]", stderr=b"secret: no file in1"), fail(desk, "1[3]", stderr=b"x\nsecret: no file in3\n")
    fail(desk, "1[2]", stderr=b"\x1b[31msecret\x1b[0m \x1b]0;x\x07\xff\n1%\r99%"), fail(desk, "1[4]", MEM)
    assert [(each["count"], each["indices"], each["stderr"]) for each in desk.why(1)["failures"]] == [
        (2, "1-3:2", ["secret: no file in1"]),
        (1, "2", [r"secret \x1b]0;x\x07\xff", "99%"]),
        (1, "4", []),
    ]
    assert "secret" not in desk.do("user eve why 1") + desk.do("user eve why 1 --json") + desk.do("user eve why '1[2]'")
    assert [each["count"] for each in desk.json("user eve why 1")["failures"]] == [3, 1]


def test_many_messages_make_few_groups():
    desk = Desk('[hosts.h1]\nslots = 150\nmem = "16G"\n')
    desk.start("-J 'a[1-150]'")
    for n in range(1, 151):
        fail(desk, f"1[{n}]", stderr=b"x" * n)
    assert [each["count"] for each in desk.why(1)["failures"]] == [147, 1, 1, 1]


def test_a_name_means_the_users_latest_job():
    desk = Desk(ONE_HOST)
    desk.start("-J 'a[1-2]'"), desk.start("-J 'a[1-2]'"), desk.submit("-J a", user="bob")
    desk.do("finish 2")
    assert (desk.why("a[2]")["job"], desk.why("a*")["job"]) == ("2[2]", "2[1]")


@pytest.mark.parametrize("seed", range(40))
def test_the_command_for_a_dead_dependency_lets_the_job_run(seed):
    dice, desk = random.Random(seed), Desk(ONE_HOST)
    desk.start("-J 'p[1-2]' -M 1G"), desk.start("-J q"), desk.start("-J q")
    orphan = dice.choice(["", "-ti"])
    desk.submit("-ti -w 'done(2)'")
    conditions = [
        "done(1)",
        "done(1[*])",
        "done(1[2])",
        "done(q)",
        "done(4)",
        "exit(3) && done(2)",
        "done(2) || done(3)",
    ]
    child = desk.submit(f"-J 'c[1-2]' {orphan} -w '{dice.choice(conditions)}'")
    desk.do("finish '1[1]'")
    fail(desk, "1[2]", dice.choice([None, MEM])), fail(desk, 2), fail(desk, 3)
    desk.do("session")
    follow(desk, child)
    for _ in range(4):
        desk.do("session")
        for job in desk.controller.started():
            desk.do(f"finish '{job.label}'")
    assert {record.state for record in records(desk, child)} == {State.DONE}


@pytest.mark.parametrize("condition", ["exit(1)", "done(2) && exit(1)", "done(3)"])
def test_no_rerun_is_offered_that_would_not_meet_the_dependency(condition):
    desk = Desk(ONE_HOST)
    desk.start(), desk.start(), desk.start(user="bob")
    desk.do("finish 1", "finish 2 1", "finish 3 1", f"user ann bsub -w '{condition}' work")
    told = desk.json("user ann why 4")
    assert (told["never"], told["next_step"]) == (True, None)


def test_elements_that_get_the_same_change_are_one_group():
    desk = Desk(ONE_HOST)
    desk.start("-J 'part[1-3]' -M 2G")
    fail(desk, "1[1]", MEM), fail(desk, "1[2-3]")
    assert [(each["job"], each["count"]) for each in desk.json("rerun 1 --mem 3G")["groups"]] == [("1[1-3]", 3)]
