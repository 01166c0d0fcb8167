"""Limits, signals and measurement, over a job's whole process tree."""

import signal
import sys

import psutil
import pytest

from xce.model.job import Term
from xce.model.orders import AttemptId, Resume, Running, SetLimits, Signal, Suspend, Terminate
from xce.worker.os import cgroups, processes
from xce.worker.os.linux import read_counters

MB = 2**20
ESCAPEE = "(setsid env -i sh -c 'trap \"\" INT TERM HUP; echo $$; : > ready; exec sleep 60' &)"
UNTIL_READY = "until test -e ready; do sleep 0.01; done"


def python(code):
    return f"{sys.executable} -Sc 'import os, time\n{code}'"


def hog(megabytes, seconds=60):
    return python(f'held = b"x" * {megabytes * MB}; time.sleep({seconds})')


def test_no_child_outlives_its_job(tracked):
    job = tracked.start(f"{ESCAPEE}; {UNTIL_READY}")
    outcome = tracked.ended(job).outcome
    assert (outcome.exit_code, outcome.term) == (0, None)
    assert not psutil.pid_exists(int(tracked.output(job)))


def test_a_kill_goes_from_int_to_term_to_kill(tracked):
    job = tracked.start(f"trap 'echo INT' INT; trap 'echo TERM' TERM; {ESCAPEE}; while :; do sleep 1 & wait; done")
    (escapee,) = tracked.pids(job)
    for _ in range(2):
        tracked.send(Terminate, job, Term.OWNER, "By ann.")
    outcome = tracked.ended(job).outcome
    assert (outcome.exit_code, outcome.term, outcome.detail) == (137, Term.OWNER, "By ann.")
    assert tracked.output(job).split()[1:3] == [b"INT", b"TERM"]
    assert tracked.gone(escapee)


def test_grace_is_not_spent_on_children_that_ignore_the_signal(rig):
    rig.configure(kill_grace=600)
    job = rig.start("sleep 60 & echo $!; wait")
    rig.pids(job)
    rig.send(Terminate, job, Term.OWNER)
    assert rig.ended(job).outcome.exit_code == 130


def test_a_child_gets_its_grace_after_its_shell_has_died(rig):
    rig.configure(kill_grace=30)
    job = rig.start("sh -c 'trap \"sleep 0.5; echo saved; exit\" USR2; echo $$; sleep 60 & wait'; true")
    rig.pids(job)
    rig.send(SetLimits, job, 0, None)
    assert rig.ended(job).outcome.exit_code == 140
    assert rig.output(job).endswith(b"saved\n")


def test_a_job_that_keeps_forking_is_ended(tracked):
    job = tracked.start("trap '' INT TERM; hop() { test $1 = 3000 || hop $(($1 + 1)) & }; hop 0; echo $$; sleep 60")
    tracked.pids(job)
    tracked.send(Terminate, job, Term.OWNER)
    assert tracked.ended(job).outcome.signal == signal.SIGKILL


def test_run_limit_of_zero(rig):
    outcome, _ = rig.run("sleep 60", run_limit=0)
    assert (outcome.exit_code, outcome.signal, outcome.term) == (140, signal.SIGUSR2, Term.RUNLIMIT)


def test_the_warning_comes_before_the_run_limit(rig):
    command = "trap 'echo warned' URG; trap 'echo over; exit 1' USR2; while :; do sleep 9 & wait; done"
    job = rig.start(command, run_limit=2, warning=(signal.SIGURG, 1))
    outcome = rig.ended(job).outcome
    assert rig.output(job).split().count(b"warned") == 1
    assert rig.output(job).startswith(b"warned\n")
    assert outcome.term == Term.RUNLIMIT
    assert outcome.ended - job.run.started >= 2


def test_suspension_stops_every_process_and_the_clock(rig):
    job = rig.start(f"echo $$; {ESCAPEE}; exec sleep 60")
    members = rig.pids(job, 2)
    rig.send(Suspend, job)
    rig.send(SetLimits, job, 1, None)
    rig.until(lambda: all(member.status() == psutil.STATUS_STOPPED for member in members))
    assert rig.until(lambda: rig.reported(job, Running))[0].usage.processes == 2
    assert not rig.reported(job)
    rig.send(Resume, job)
    outcome = rig.ended(job).outcome
    assert outcome.term == Term.RUNLIMIT
    assert outcome.ended - job.run.started > 2.3


def test_a_suspended_job_can_catch_its_kill(rig):
    job = rig.start("trap 'exit 7' INT; echo $$; while :; do sleep 0.05; done")
    rig.pids(job)
    rig.send(Suspend, job)
    rig.send(Terminate, job, Term.OWNER)
    assert rig.ended(job).outcome.exit_code == 7


def test_a_signal_reaches_only_its_own_attempt(rig):
    job = rig.start("trap 'exit 5' USR1; echo $$; sleep 60 & wait", attempt=2)
    rig.pids(job)
    rig.worker.send(Terminate(AttemptId(job.id, 0, 1), Term.OWNER))
    rig.send(Signal, job, signal.SIGUSR1)
    outcome = rig.ended(job).outcome
    assert (outcome.exit_code, outcome.term) == (5, None)


def test_the_memory_limit_holds_for_the_sum_of_the_tree(tracked):
    job = tracked.start(f"(setsid {hog(40)} &); {hog(40)} & {hog(40)}", mem_limit=100 * MB)
    result = tracked.ended(job)
    assert result.outcome.term == Term.MEMLIMIT
    assert "its limit is 100 MB" in result.outcome.detail
    assert 100 * MB < result.usage.peak_mem < 170 * MB
    assert tracked.run(hog(120, seconds=0))[0].exit_code == 0


def test_a_job_that_grows_slowly_gets_a_catchable_signal(tracked):
    grow = 'held = [b"x" * 90 * 2**20]\ntry:\n while 1: held.append(b"x" * 2**20); time.sleep(0.05)\n'
    outcome, _ = tracked.run("exec " + python(grow + "except KeyboardInterrupt: os._exit(7)"), mem_limit=100 * MB)
    assert (outcome.exit_code, outcome.term) == (7, Term.MEMLIMIT)


def test_shared_pages_and_cached_files_are_not_held_against_a_job(tracked):
    forks = python(f'held = b"x" * {40 * MB}; os.fork(); os.fork(); time.sleep(0.4)')
    outcome, _ = tracked.run(f"head -c 100M /dev/zero > big; {forks}; rm big", mem_limit=80 * MB)
    assert (outcome.exit_code, outcome.term) == (0, None)


def test_the_shepherd_does_not_count_against_a_small_limit(tracked):
    result = tracked.ended(tracked.start("exec sleep 0.3", mem_limit=3 * MB))
    assert (result.outcome.exit_code, result.outcome.term) == (0, None)
    assert 0 < result.usage.peak_mem < 3 * MB


def test_a_memory_limit_can_be_set_later(tracked):
    job = tracked.start(python(f'held = b"x" * {60 * MB}; print(os.getpid(), flush=True); time.sleep(60)'))
    tracked.pids(job)
    tracked.send(SetLimits, job, None, 30 * MB)
    assert tracked.ended(job).outcome.term == Term.MEMLIMIT


def test_a_memory_limit_can_be_lifted(rig):
    job = rig.start(f"trap ': > ready' URG; echo $$; {UNTIL_READY}; {hog(60, seconds=0.1)}", mem_limit=20 * MB)
    rig.pids(job)
    rig.send(SetLimits, job, None, None)
    rig.send(Signal, job, signal.SIGURG)
    outcome = rig.ended(job).outcome
    assert (outcome.exit_code, outcome.term) == (0, None)


def test_the_cpu_limit_counts_orphans(rig):
    result = rig.ended(rig.start("ulimit -c 0; (setsid sh -c 'while :; do :; done' &); sleep 60", cpu_limit=0))
    assert (result.outcome.term, result.outcome.signal) == (Term.CPULIMIT, signal.SIGXCPU)


def test_usage_is_the_jobs_own(tracked):
    work = python(f'held = b"x" * {80 * MB}\nwhile time.process_time() < 0.2: pass\nopen("ready", "w")')
    usage = tracked.ended(tracked.start(f"({work} &); {UNTIL_READY}")).usage
    assert 80 * MB < usage.peak_mem < 110 * MB
    assert usage.cpu_time == pytest.approx(0.6, abs=0.4)
    usage = tracked.ended(tracked.start("true")).usage
    assert usage.peak_mem < 4 * MB
    assert usage.cpu_time < 0.1


@pytest.mark.parametrize("lacking", ["smaps_rollup", "Pss_File"])
def test_memory_is_measured_on_an_old_kernel(rig, monkeypatch, lacking):
    def on_old_kernel(path):
        if path.endswith(lacking):
            raise FileNotFoundError(path)
        return {name: size for name, size in read_counters(path).items() if name != lacking.encode()}

    job = rig.start(python(f'held = b"x" * {60 * MB}; print(os.getpid(), flush=True); time.sleep(60)'))
    members = processes.inspect([rig.pids(job)[0].pid])
    monkeypatch.setattr(processes, "read_counters", on_old_kernel)
    assert 60 * MB < processes.own_memory(members) < 70 * MB


def test_a_kill_by_the_kernel_is_noticed_without_memory_peak(tmp_path):
    group = cgroups.Cgroup(cgroups.Hierarchy(cgroups.V2, str(tmp_path), str(tmp_path), True), "a")
    (tmp_path / "xce-a").mkdir()
    group.set_memory_limit(110 * MB)
    (tmp_path / "xce-a/memory.events").write_text("oom 1\noom_kill 1\n")
    assert group.oom_peak() == 110 * MB
