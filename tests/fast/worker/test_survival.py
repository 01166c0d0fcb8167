"""What is kept when the daemon, the launcher or a shepherd dies."""

import asyncio
import os
import random
import shutil
import subprocess

import psutil
import pytest

from xce.model.job import Term
from xce.model.orders import AttemptId, Terminate
from xce.worker.os import sockets

WAIT_FOR_GO = "echo $$; until test -e go; do sleep 0.02; done; exit 7"


def kill(rig, *processes):
    for process in processes:
        process.suspend()  # so that none sees another die
    for process in processes:
        process.kill()
    rig.until(lambda: rig.gone(*processes))


def test_jobs_and_limits_outlive_the_daemon(rig):
    first = rig.worker
    ending, staying = rig.start(WAIT_FOR_GO), rig.start("echo $$; sleep 60")
    limited = rig.start("echo $$; sleep 60", run_limit=1)
    processes = [*rig.pids(ending), *rig.pids(limited)]
    rig.crash()
    (rig.work / "go").touch()
    rig.until(lambda: rig.gone(*processes))
    second = rig.connect()
    assert (second.pid, second.lineage) == (first.pid, first.lineage)
    assert second.known == set(map(AttemptId.of, (ending, staying, limited)))
    assert rig.ended(ending).outcome.exit_code == 7
    assert rig.ended(limited).outcome.term == Term.RUNLIMIT
    rig.send(Terminate, staying, Term.OWNER)
    assert rig.ended(staying).outcome.term == Term.OWNER


@pytest.mark.parametrize("leave", ["close", "crash"])
def test_results_wait_through_a_clean_exit_until_acknowledged(rig, leave):
    lineage = rig.worker.lineage
    settled, owed = rig.start("exit 1"), rig.start("exit 2")
    results = [rig.ended(settled), rig.ended(owed)]
    groups = rig.groups()
    rig.worker.acknowledge([results[0].attempt])
    getattr(rig, leave)()
    rig.until(lambda: rig.gone(*rig.launchers))
    assert not rig.lost
    assert not list(rig.home.glob("worker/keepers/*"))
    assert not any(map(os.path.exists, groups))
    rig.reports.clear()
    worker = rig.connect()
    assert (worker.lineage, worker.known) == (lineage, {results[1].attempt})
    assert rig.until(lambda: rig.reports) == results[1:]


def test_a_repeated_launch_runs_once(rig):
    job = rig.start("echo once")
    rig.worker.launch(job, b"", None)
    rig.ended(job)
    rig.worker.launch(job, b"", None)
    rig.run("true")
    assert rig.output(job) == b"once\n"


def test_jobs_and_results_outlive_the_launcher(tracked):
    rig, lineage = tracked, tracked.worker.lineage
    ending, staying, over = rig.start(WAIT_FOR_GO), rig.start("echo $$; sleep 60"), rig.start("exit 3")
    (process,) = rig.pids(ending)
    shepherd = process.parent()
    rig.pids(staying)
    rig.ended(over)
    kill(rig, *rig.launchers)
    rig.until(lambda: rig.lost)
    (rig.work / "go").touch()
    rig.until(lambda: rig.gone(shepherd))
    rig.reports.clear()
    worker = rig.connect()
    assert worker.lineage != lineage
    assert worker.known == set(map(AttemptId.of, (ending, staying, over)))
    rig.send(Terminate, staying, Term.OWNER)
    assert [rig.ended(job).outcome.exit_code for job in (ending, staying, over)] == [7, 130, 3]


@pytest.mark.parametrize("launcher_too", [False, True])
def test_the_job_of_a_killed_shepherd_is_ended_and_reported_lost(tracked, launcher_too):
    rig = tracked
    job, other = (
        rig.start("echo $$; (setsid sleep 60 & echo $!); env -i sleep 60 & echo $!; wait"),
        rig.start(WAIT_FOR_GO),
    )
    processes = rig.pids(job, 3)
    rig.pids(other)
    groups = rig.groups()
    kill(rig, *rig.launchers[:launcher_too], processes[0].parent())
    if launcher_too:
        rig.until(lambda: rig.lost)
        rig.connect()
    outcome = rig.ended(job).outcome
    assert (outcome.term, f"logged in {rig.home}/worker/log" in outcome.detail) == (Term.LOST, True)
    assert rig.gone(*processes)
    (rig.work / "go").touch()
    assert rig.ended(other).outcome.exit_code == 7
    rig.close()
    assert not any(map(os.path.exists, groups))


@pytest.mark.parametrize("launcher_killed", [False, True])
def test_nothing_lingers_once_the_folder_is_deleted(rig, launcher_killed):
    (process,) = rig.pids(rig.start("trap '' INT TERM; echo $$; sleep 60"))
    shepherd, groups = process.parent(), rig.groups()
    rig.close()
    if launcher_killed:
        kill(rig, *rig.launchers)
    # A shepherd may write a file while the folder is being deleted, so that one pass is not enough.
    rig.until(lambda: shutil.rmtree(rig.home, ignore_errors=True) or not rig.home.exists())
    rig.until(lambda: rig.gone(process, shepherd, *rig.launchers))
    assert not rig.home.exists()
    assert not any(map(os.path.exists, groups))


def test_a_damaged_ledger_changes_the_lineage(rig):
    lineage = rig.worker.lineage
    first = rig.ended(rig.start("true"))
    rig.run("true")
    rig.close()
    ledger = rig.home / "worker/ledger"
    ledger.write_bytes(ledger.read_bytes()[:-3])
    worker = rig.connect()
    assert worker.known == {first.attempt}
    assert worker.lineage != lineage


def test_an_idle_launcher_never_wakes(rig):
    rig.run("true")
    processes = [*rig.launchers, *rig.launchers[0].children()]
    rig.until(lambda: all(process.status() == psutil.STATUS_SLEEPING for process in processes))
    before = [process.num_ctx_switches() for process in processes]
    with pytest.raises(AssertionError):
        rig.until(lambda: [process.num_ctx_switches() for process in processes] != before, timeout=1.2)


def test_a_folder_with_a_long_and_odd_name(unconnected):
    rig = unconnected
    rig.home = rig.home / ("x" * 200) / os.fsdecode(b"\xff %J y")
    rig.connect()
    assert rig.run("s", text=b'cat "$LSB_DJOB_HOSTFILE"')[1] == b"h1\n"
    with pytest.raises(FileNotFoundError):
        sockets.connect(rig.home / "absent")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


def test_a_full_disk_loses_no_result(small_disk, unconnected):
    rig = unconnected
    rig.home = small_disk / "home"
    lineage = rig.connect().lineage
    running = rig.start(WAIT_FOR_GO)
    rig.pids(running)
    rig.run(f"cat /dev/zero > {small_disk}/filler")
    assert "No space left" in rig.run("true", stdout=f"{small_disk}/out")[0].detail
    elsewhere = [rig.start("s", text=b'grep h1 "$LSB_DJOB_HOSTFILE"', stdout=f"out.{n}") for n in range(8)]
    assert [rig.ended(job).outcome.exit_code for job in elsewhere] == [0] * 8
    (rig.work / "go").touch()
    rig.ended(running)
    rig.close()
    rig.reports.clear()
    (small_disk / "filler").unlink()
    assert rig.connect().lineage == lineage
    assert rig.ended(running).outcome.exit_code == 7


def test_every_job_runs_once_whenever_the_daemon_or_the_launcher_dies(rig):
    dice = random.Random(1)
    jobs, sent_again = [], []
    for _ in range(12):
        lineage = rig.worker.lineage
        batch = [rig.start(f"echo ran; sleep 0.0{dice.randrange(5)}; exit 9") for _ in range(8)]
        rig.loop.run_until_complete(asyncio.sleep(dice.random() / 30))
        if dice.random() < 0.5:
            kill(rig, rig.launchers[-1])
        rig.crash()
        worker = rig.connect()
        in_doubt, sent_again = sent_again + batch, []  # a second launch can be lost just as the first was
        for job in in_doubt:
            if AttemptId.of(job) in worker.known:
                jobs.append(job)
            elif worker.lineage == lineage:
                worker.launch(job, b"", None)
                sent_again.append(job)
            else:
                assert rig.output(job) == b""
    results = [(rig.ended(job).outcome, rig.output(job)) for job in jobs + sent_again]
    for outcome, output in results:
        # A launcher may die between noting a job and handing it over.
        assert (outcome.exit_code, outcome.term, output) in [(9, None, b"ran\n"), (None, Term.LOST, b"")]
    assert sum(outcome.exit_code == 9 for outcome, _ in results) > 40
