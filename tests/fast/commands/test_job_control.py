import pytest

from xce.commands import registry, selectors
from xce.commands.command import PAUSE
from xce.commands.effects import Call, Peek, Reconfigure


def test_bkill_handles_each_id_whichever_fail(sh):
    sh.start("work", "-H work")
    sh.finish(1)
    assert sh("bkill 1 2 9") == (
        "Job <2> is being terminated\n",
        "Job <1>: Job has already finished\nJob <9>: No matching job found\n",
        255,
    )
    assert sh.state(2) == "EXIT"


@pytest.mark.parametrize(
    ("choice", "left"),
    [
        ("0", "theirs"),
        ("1[2-3]", "a[1] b c theirs"),
        ("-J a", "b c theirs"),
        ("-J 'a[1]'", "a[2] a[3] b c theirs"),
        ("-q short", "a[1] a[2] a[3] b theirs"),
        ("-q short 0", "a[1] a[2] a[3] theirs"),
        ("-g /g 0", "a[1] a[2] a[3] c theirs"),
        ("-u all 0", "theirs"),
        ("-J nosuch", "a[1] a[2] a[3] b c theirs"),
        ("", "a[1] a[2] a[3] b c theirs"),
    ],
)
def test_bkill_reaches_only_the_jobs_named(sh, choice, left):
    sh.submit("-J 'a[1-3]' work", "-J b -q short -g /g work", "-J c -q short work")
    sh.submit("-J theirs -q short work", user="bob")
    sh(f"bkill {choice}")
    assert sh("bjobs -u all -noheader -o name").out.split() == left.split()


def test_stop_and_resume(sh):
    sh.start("work", "-n 8 work")
    assert sh("bstop 0").out == "Job <1> is being stopped\nJob <2> is being stopped\n"
    assert (sh.state(1), sh.state(2)) == ("USUSP", "PSUSP")
    assert sh("bresume 1 2").out == "Job <1> is being resumed\nJob <2> is being resumed\n"
    assert (sh.state(1), sh.state(2)) == ("RUN", "PEND")
    assert sh("bstop 1", user="bob") == ("", "Job <1>: User permission denied\n", 255)


def test_bmod_changes_and_resets_only_what_is_named(sh):
    sh.submit("-J 'a[1-9]%2' -W 5 -M 1G -R cs -oo out -P p work")
    assert sh("bmod -J %4 -Wn -n 2 -on -R 'rusage[mem=1]' 1") == ("Parameters of job <1> are being changed\n", "", 0)
    assert sh("bmod -J b -Pn -Z 'other work' 1").code == 0
    spec, request = sh.spec(1), sh.spec(1).request
    assert (spec.name, len(spec.array), spec.array_limit, spec.program.command) == ("b", 9, 4, b"other work")
    assert (request.run_limit, request.mem_limit, request.tasks, request.project) == (None, 2**30, (2, 2), "default")
    assert (request.requirements, spec.program.stdout) == (("rusage[mem=1]",), None)


@pytest.mark.parametrize("change", ["-R 'rusage[' -n 2", "-q nosuch", "-J 'a[1-3]'", "-W soon"])
def test_a_bad_change_leaves_the_job_as_it_was(sh, change):
    sh.submit("-R cs work")
    before = sh.spec(1)
    reply = sh(f"bmod {change} 1")
    assert (reply.code, reply.err.count("Job not modified.")) == (255, 1)
    assert "not submitted" not in reply.err
    assert sh.spec(1) == before


def test_bswitch(sh):
    sh.submit("work", "work")
    assert sh("bswitch short 2").out == "Job <2> is switched to queue <short>\n"
    assert sh("bjobs -noheader -o queue").out.split() == ["normal", "short"]
    assert sh("bswitch short 9") == ("", "Job <9>: No matching job found\n", 255)
    assert sh("bswitch shrot 1").err.startswith("shrot: No such queue; did you mean short?\n")


@pytest.mark.parametrize("move", ["btop 2", "bbot 1"])
def test_moving_changes_who_starts(sh, move):
    sh.submit("-n 8 work", "-n 8 work")
    assert "has been moved to position 1" in sh(move).out
    sh.cluster.session()
    assert (sh.state(1), sh.state(2)) == ("PEND", "RUN")


def test_requeueing_the_failed_elements(sh):
    sh.start("-J 'a[1-2]' work")
    sh.finish("1[1]")
    sh.finish("1[2]", 1)
    assert sh("brequeue -e -H 1").out == "Job <1> is being requeued\n"
    assert sh.state(1).split() == ["DONE", "PSUSP"]


def test_history_keeps_the_end_before_a_requeue(sh):
    sh.start("work")
    sh.cluster.advance(10)
    sh.finish(1, 3)
    sh.cluster.advance(1000)
    sh("brequeue -e 1")
    assert sh("bhist 1").rows[-1][3:] == ["0", "0", "10", "0", "0", "0", "10"]
    assert "Ended: as EXIT, with code 3;" in sh("bhist -l 1").out


def test_bwait(sh):
    sh.start("-J first work", "work")
    sh.while_waiting = [lambda: sh.finish(1), lambda: sh.finish(2, 1)]
    assert sh("bwait -w 'done(first) && ended(2)'") == ("", "", 0)
    assert not sh.while_waiting
    assert sh("bwait -w 'done(2)'") == ("", "done(2): Wait condition is never satisfied\n", 2)
    sh.submit("-H work")
    sh.while_waiting = [lambda: sh.cluster.advance(60)]
    assert sh("bwait -t 1 -w 'done(3)'").code == 1


def test_bpeek(sh):
    sh.start("-o out -e err work", "-H work")
    assert sh("bpeek 1").out == "<< output from stdout >>\n\n<< output from stderr >>\n"
    assert [effect.stream for effect in sh.effects if isinstance(effect, Peek)] == ["stdout", "stderr"]
    assert sh("bpeek") == ("", "Job <2>: Not yet started\n", 255)
    assert sh("bpeek 1", user="bob") == ("", "Job <1>: User permission denied\n", 255)


def test_badmin(sh):
    assert sh("badmin hclose h1", user="root").out == "Close <h1> ...... done\n"
    assert sh("badmin qinact short", user="root").out == "Queue <short> is inactivated\n"
    assert sh("badmin qclose short", user="root").code == 0
    assert (sh("bhosts -w").rows[1][1], sh("bqueues short").rows[1][2]) == ("closed_Adm", "Closed:Inact")
    assert sh("badmin reconfig", user="root").code == 0
    assert sh.effects[0] == Reconfigure(by="root")
    for line in ("badmin reconfig", "badmin hopen h1", "badmin qopen short"):
        assert sh(line) == ("", "User permission denied\n", 255)


@pytest.mark.parametrize(
    "change",
    [
        "-Z id",
        "-E id",
        "-Ep id",
        "-L /bin/sh",
        "-cwd /",
        "-outdir /",
        "-i f",
        "-o f",
        "-oo out",
        "-e f",
        "-on",
        "-u me",
    ],
)
def test_an_administrator_cannot_act_as_the_owner(sh, change):
    sh.submit("-o out work")
    before = sh.spec(1)
    reply = sh(f"bmod -W 5 {change} 1", user="root")
    assert (reply.code, "only a job's owner" in reply.err, sh.spec(1)) == (255, True, before)
    assert sh(f"bmod {change} 1").code == 0


def test_an_administrator_changes_how_a_job_is_scheduled(sh):
    sh.submit("-o out work")
    assert sh("bmod -q short -n 2 -R cs -W 5 -c 5 -M 1G -sp 9 -P p -wa USR1 -wt 1 1", user="root").code == 0


def test_a_refused_requeue_names_the_flag_that_would_do_it(sh):
    sh.start("work")
    sh.finish(1, 3)
    assert sh("brequeue 1").err.endswith("not in RUN or SSUSP or USUSP; brequeue -e runs failed jobs again\n")


def test_filters_have_no_effect_beside_an_id(sh):
    sh.submit("work")
    assert sh("bkill -q short -J other -u bob 1").code == 0
    assert sh.state(1) == "EXIT"


def test_bkill_keeps_its_reason(sh):
    sh.start("work", "-H work")
    sh("bkill -C 'wrong input' 1 2")
    sh.cluster.session()
    assert sh("bjobs -noheader -o kill_reason 1 2").out == "wrong input\n" * 2


def test_bkill_r_does_not_wait_for_the_processes(sh):
    sh.start("-n 8 work", "-n 8 work")
    assert "cannot be used with -s" in sh("bkill -r -s INT 1").err
    sh("bkill 1")
    assert sh.state(1) == "RUN"
    sh("bkill -r 1")
    assert sh.state(1) == "EXIT"
    sh.cluster.session()
    assert sh.state(2) == "RUN"


def test_tstp_stops_a_parallel_job(sh):
    sh.start("work", "-n 2 work")
    sh("bkill -s TSTP 1 2")
    assert (sh.state(1), sh.state(2)) == ("RUN", "USUSP")


@pytest.mark.parametrize(
    ("lines", "order"),
    [
        (["btop 4 2"], [1, 4, 2, 3]),
        (["btop 1 3"], [2, 3, 1, 4]),
        (["bbot 1 2"], [2, 3, 1, 4]),
        (["btop 1 99"], [2, 3, 4, 1]),
        (["btop 3", "btop 4", "btop 2 2"], [4, 2, 3, 1]),
    ],
)
def test_btop_and_bbot_take_a_position(sh, lines, order):
    sh.submit(*["-n 8 work"] * 4)
    for line in lines:
        assert sh(line).code == 0
    for job in order:
        sh.cluster.session()
        assert sh.state(job) == "RUN"
        sh.finish(job)


def test_badmin_keeps_the_comment_of_the_latest_action(sh):
    for line in ("hclose -C 'bad disk' h1", "qinact -C upgrade normal", "qclose -C drained normal"):
        assert sh(f"badmin {line}", user="root").code == 0
    assert 'ADMIN ACTION COMMENT: "bad disk"' in sh("bhosts -l h1").out
    assert sh("bhosts -noheader -o comments").out == "bad disk\n-\n"
    assert 'ADMIN ACTION COMMENT: "drained; upgrade"' in sh("bqueues -l normal").out
    sh("badmin qopen normal", user="root"), sh("badmin hopen h1", user="root")
    sh.start("work")
    assert '("upgrade")' in sh("bjobs -l 1").out
    assert "COMMENT" not in sh("bhosts -l").out


@pytest.mark.parametrize(
    "line",
    [
        "bkill 0",
        "bkill -J nosuch",
        "bkill -s INT 0",
        "bstop -q normal",
        "bresume 0",
        "btop 0",
        "bswitch short 0",
        "bmod -W 5 0",
    ],
)
def test_the_search_for_jobs_lets_other_clients_in(sh, monkeypatch, line):
    monkeypatch.setattr(selectors, "RECORDS_IN_STEP", 3)
    sh.submit(*["work"] * 10)
    sh(line)
    assert sh.effects[:3] == [PAUSE] * 3
    assert sh.effects[3].text


def test_jobs_that_change_during_the_search_are_still_killed(sh, monkeypatch):
    monkeypatch.setattr(selectors, "RECORDS_IN_STEP", 2)
    sh.submit("work", "-J 'a[1-40]' work", "work", "work")
    for effect in registry.run(Call("bkill", ["-q", "normal", "0"], "ann", "login"), sh.cluster.controller):
        if effect == PAUSE:
            sh.cluster.session()
    sh.cluster.flush()
    assert sh("bjobs").err == "No unfinished job found\n"
