"""The job starters, pre- and post-execution commands and job controls of queues and profiles, with real processes."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.fast.server.helpers import attempt, bsub, described, field, finish, gated, release, run, started
from tests.waiting import until

CONFIG = r"""
[cluster]
kill_grace = 0.2

[hosts.one]
slots = 8
mem = "4G"

[queues.normal]
[queues.hooked]
pre_exec = 'echo "queue-pre $PWD $PATH $LSB_QUEUE" >> $LOG; echo noise; exit ${PRE_CODE:-0}'
post_exec = 'echo "queue-post $LSB_JOBEXIT_STAT ${LSB_JOBPEND:-N}" >> $LOG'
job_starter = 'env STARTER=queue'

[queues.capped]
default_stack_limit = "2M"
max_stack_limit = "4M"
max_core_limit = 0

[applications.full]
pre_exec = 'echo "app-pre $LSB_APPLICATION_NAME" >> $LOG'
post_exec = 'echo app-post >> $LOG; exit 4'
job_starter = 'sh -c "STARTER=app; export STARTER; %USRCMD; echo cleanup $? >> $LOG"'

[applications.retried]
requeue_exit_codes = [7]
max_requeues = 1
default_stack_limit = "3M"
max_core_limit = 0

[applications.missing]
pre_exec = "/nowhere/pre.sh"
[applications.no_starter]
job_starter = "/nowhere/starter"
[applications.slow]
pre_exec = 'test -z "$HANG" || yes'
post_exec = "sleep 300"
hook_time_limit = 1

[applications.commands]
suspend_control = 'echo "suspend $LSB_SUSP_REASONS $LSB_JOBPGIDS" >> $LOG; kill -STOP $LSB_JOBPID'
resume_control = 'echo resume >> $LOG; kill -CONT $LSB_JOBPID'
terminate_control = 'echo $LSB_JOBPIDS > pids; kill -HUP $LSB_JOBPID; sleep 0.5; echo terminated >> $LOG'
[applications.signals]
suspend_control = "SIGUSR1"
resume_control = "USR2"
terminate_control = "SIGHUP"
[applications.broken]
suspend_control = "/nowhere/suspend"
resume_control = "true"
terminate_control = "echo $$ > control; trap '' INT TERM; sleep 300"
hook_time_limit = 1
[applications.stuck]
suspend_control = "echo $$ > control; sleep 300"
terminate_control = "true"
[applications.metered]
default_cpu_limit = 1
"""

pytestmark = [pytest.mark.usefixtures("xce_cluster"), pytest.mark.xce_cluster(config=CONFIG)]


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    (tmp_path / "log").touch()
    return lambda: (tmp_path / "log").read_text().splitlines()


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def test_the_queues_commands_enclose_the_profiles_or_the_jobs_own(log):
    queue_pre = "queue-pre /tmp /bin:/usr/bin:/sbin:/usr/sbin hooked"
    job = bsub("-K", "-q", "hooked", "-app", "full", "-o", "out", "printenv STARTER")
    assert log() == [queue_pre, "app-pre full", "cleanup 0", "app-post", "queue-post 0 N"]
    assert Path("out").read_text().startswith("app\n")
    assert "The post_exec of application profile full (echo app-post" in described(job)
    Path("log").write_text("")
    bsub("-K", "-q", "hooked", "-app", "full", "-E", "echo E >> $LOG", "-Ep", "echo Ep >> $LOG", "true")
    assert log() == [queue_pre, "E", "cleanup 0", "Ep", "queue-post 0 N"]


def test_the_starter_runs_lists_scripts_arrays_interactive_jobs_and_sweeps(log):
    script = "#BSUB -J a[1-2]\nwords=(script $LSB_JOBINDEX)\necho ${words[@]} $STARTER >> ran\n"
    finish(bsub("-q", "hooked", input=script), bsub("-q", "hooked", "true; echo list $STARTER >> ran"))
    assert sorted(Path("ran").read_text().splitlines()) == ["list queue", "script 1 queue", "script 2 queue"]
    assert run("bsub", "-I", "-q", "hooked", "cat; echo $STARTER", input="typed\n").endswith("\ntyped\nqueue\n")
    Path("log").write_text("")
    items = ["$(touch owned)", 'a "b']
    words = ("xce", "map", "-k", "-q", "hooked", "--app", "full", "--", "sh", "-c", 'echo "$0" $STARTER', "{}")
    assert run(*words, input="\n".join(items)).splitlines() == [f"{item} app" for item in items]
    assert log().count("cleanup 0") == 2
    assert log().count("app-pre full") == log().count("queue-post 0 N") > 0


def test_a_requeue_reaches_the_post_exec_and_limits_reach_the_process(log):
    result = attempt("bsub", "-K", "-q", "hooked", "-app", "retried", "echo $(ulimit -s) $(ulimit -c) >> ran; exit 7")
    assert (result.returncode, Path("ran").read_text()) == (7, "3072 0\n" * 2)
    assert [line for line in log() if "post" in line] == [f"queue-post {7 << 8} Y", f"queue-post {7 << 8} N"]


def test_a_queues_stack_and_core_maxima_are_hard_limits_for_jobs_tasks_and_sweeps():
    show = "echo $(ulimit -Ss) $(ulimit -Hs) $(ulimit -Hc)"
    output = run("bsub", "-I", "-q", "capped", f"{show}; blaunch one '{show}'")
    assert output.splitlines()[-2:] == ["2048 4096 0"] * 2
    assert run("xce", "map", "-q", "capped", "--", "sh", "-c", show, "{}", input="a") == "2048 4096 0\n"


def test_a_failed_pre_exec_is_retried_unless_it_aborts(log):
    aborting = os.environ | {"PRE_CODE": "99"}
    assert attempt("bsub", "-K", "-q", "hooked", "touch ran", env=aborting).returncode == 99
    assert (log()[-1], Path("ran").exists()) == ("queue-post 0 N", False)
    assert attempt("xce", "map", "-q", "hooked", "--", "touch", "{}", input="ran", env=aborting).returncode
    job = bsub("-app", "missing", "touch ran")
    message = "The pre_exec of application profile missing (/nowhere/pre.sh) exited with code 127: a command was not"
    until(lambda: message in " ".join(run("xce", "why", job).split()))
    assert not Path("ran").exists()


def test_hooks_that_hang_flood_or_are_missing_are_named():
    post, starter = bsub("-app", "slow", "true"), bsub("-app", "no_starter", "sleep 0")
    pre = attempt("bsub", "-I", "-app", "slow", "true", env=os.environ | {"HANG": "1"})
    finish(post, starter)
    assert (pre.returncode != 0, field("stat", post, starter)) == (True, ["DONE", "EXIT"])
    assert "post_exec of application profile slow (sleep 300) was ended at its time limit of 1 s" in described(post)
    assert "|| yes) was ended at its time limit" in described("3")
    assert "/nowhere/starter" in described(starter).partition("CAUSE:")[2].splitlines()[0]


def test_control_commands_replace_the_signals(log):
    job = bsub("-app", "commands", gated("a"))
    pid = started("a")
    run("bstop", job)
    until(lambda: is_stopped(pid))
    run("bresume", job)
    until(lambda: not is_stopped(pid))
    run("bkill", job)
    finish(job)
    assert log() == [f"suspend 2 {pid}", "resume", "terminated"]
    assert str(pid) in Path("pids").read_text().split()
    assert field("exit_code", job) == [str(128 + signal.SIGHUP)]


def test_control_signals_replace_the_default_ones(log):
    traps = "".join(f"trap 'echo {name} >> $LOG' {name}; " for name in ("USR1", "USR2", "HUP", "INT", "TERM"))
    job = bsub("-app", "signals", traps + gated("a"))
    started("a")
    for count, command in enumerate(("bstop", "bresume", "bkill"), 1):
        run(command, job)
        until(lambda count=count: len(log()) >= count)
    finish(job)
    assert (log()[:3], "INT" in log(), field("exit_code", job)) == (["USR1", "USR2", "HUP"], False, ["137"])


def test_failing_and_hanging_controls_give_way_to_the_default_signals():
    job = bsub("-app", "broken", "trap '' INT TERM; " + gated("a"))
    pid = started("a")
    run("bstop", job)
    until(lambda: is_stopped(pid))
    run("bresume", job)
    until(lambda: not is_stopped(pid))
    run("bkill", job)
    finish(job)
    assert not psutil.pid_exists(int(Path("control").read_text()))
    assert "(/nowhere/suspend) exited with code 127" in described(job)
    assert "sleep 300) was ended at its time limit" in described(job)

    Path("control").unlink()
    job = bsub("-app", "stuck", gated("b"))
    started("b")
    run("bstop", job)
    until(Path("control").exists)
    run("bkill", job)  # it waits neither for the suspend command, nor for a terminate command that does nothing
    finish(job)
    release("b")
    assert field("exit_code", job) == [str(128 + signal.SIGTERM)]


def test_a_cpu_limit_counts_each_item_of_a_sweep_by_itself():
    result = attempt(
        "xce",
        "map",
        "-j",
        "1",
        "--app",
        "metered",
        "--",
        "sh",
        "-c",
        'eval "$0"',
        "{}",
        input="while :; do :; done\necho ok",
    )
    assert (result.returncode, result.stdout) == (1, "ok\n")
    assert "It reached its CPU time limit of 1 s" in " ".join(result.stderr.split())
