"""A daemon and a launcher that run out of descriptors or processes."""

import os
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import xce
from tests.fast.server.helpers import attempt, background, bsub, crash, field, finish, job_id, run, status
from tests.waiting import until
from xce.client import command, connect
from xce.client.requests import request
from xce.worker.os.cgroups import own_groups

FILES = 64  # room for 16 clients and 40 jobs


def up(setup, slots):
    run("sh", "-c", f"{setup} && exec xce up --slots {slots}")


def notes():
    return " ".join(request("status")["notes"])


def test_waiting_commands_leave_room_for_others_and_get_their_answers(home, monkeypatch):
    up(f"ulimit -n {FILES}", 4)
    gate, victim = bsub("-H", "true"), bsub("-H", "true")
    with ExitStack() as stack:
        after = ("-w", f"done({gate})")
        waiting = [stack.enter_context(background("bwait", *after)) for _ in range(FILES)]
        until(lambda: f"only {FILES} files" in notes())
        submitters = [stack.enter_context(background("bsub", "-K", *after, "exit 3")) for _ in range(3)]
        ids = [job_id(each.stdout.readline()) for each in submitters]
        interactive = stack.enter_context(background("bsub", "-I", "echo hello"))

        run("bkill", victim)
        fast_clock = SimpleNamespace(**{**vars(time), "monotonic": lambda: 60 * time.monotonic()})
        monkeypatch.setattr(command, "time", fast_clock)
        assert command.Command("bwait", [*after, "-t", "1"]).run() == 1
        with pytest.raises(TimeoutError):
            xce.Client().wait(int(gate), timeout=0.2)
        assert f"only {FILES} files" in attempt("xce", "doctor").stdout

        run("bresume", gate)
        assert [each.wait() for each in waiting] == [0] * FILES
        assert [(each.communicate()[0], each.returncode) for each in submitters] == [("", 3)] * 3
        assert "hello" in interactive.communicate()[0]
    assert len(field("id")) == len(ids) + 3
    until(lambda: not notes())
    log = (home / "daemon.log").read_text()
    assert (log.count("ulimit -Hn"), "Traceback" in log) == (1, False)


def test_clients_past_the_limit_stay_in_the_kernels_queue(home):
    up(f"ulimit -n {FILES}", 1)
    daemon = psutil.Process(status()["pid"])
    with ExitStack() as stack:
        for _ in range(2 * FILES):
            stack.enter_context(closing(connect()))
        until((home / "shortage-clients").exists)
        last = connect()
        assert daemon.num_fds() < FILES
    assert request("status", last)["running"]
    assert "Traceback" not in (home / "daemon.log").read_text()


def test_jobs_past_the_limit_on_descriptors_wait_and_can_be_killed(home):
    up(f"ulimit -n {FILES}", 70)
    os.mkfifo("gate")
    array = bsub("-J", "a[1-70]", "echo $LSB_JOBINDEX >> ran; exec cat 0<> gate")
    until(lambda: f"only {FILES} files" in notes())
    run("bkill", f"{array}[70]")
    finish(f"{array}[70]")
    crash()
    up(f"ulimit -n {FILES}", 70)
    Path("gate").rename("old")  # later jobs find an empty file
    until(lambda: len(Path("ran").read_text().split()) >= 40)
    run("bkill", "-s", "KILL", f"{array}[1-40]")
    finish(array)
    assert sorted(map(int, Path("ran").read_text().split())) == list(range(1, 70))
    assert field("stat", f"{array}[41-69]") == ["DONE"] * 29
    assert (notes(), (home / "worker/log").read_text().count("ulimit -Hn")) == ("", 1)


@pytest.fixture
def pids_group():
    try:
        (group := Path(own_groups()["pids"][0], f"xce-test-{os.getpid()}")).mkdir()
    except (KeyError, OSError):
        pytest.skip("no control group can limit processes here")
    yield group
    until(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_jobs_past_the_limit_on_processes_wait(pids_group, home):
    (pids_group / "pids.max").write_text("40")
    up(f"echo $$ > {pids_group}/cgroup.procs", 40)
    array = bsub("-J", "a[1-40]", "sleep 0.3; true")
    finish(array)
    assert field("stat", array) == ["DONE"] * 40
    assert (home / "worker/log").read_text().count("pids.max") == 1


def test_a_job_that_is_refused_a_process_tries_again(pids_group, home):
    up(f"echo $$ > {pids_group}/cgroup.procs", 1)
    os.mkfifo("input")
    job = bsub("-i", "input", "true")  # its shepherd waits to open this
    until(lambda: field("stat", job) == ["RUN"])
    until(lambda: list(home.glob("worker/keepers/*/hosts")))
    (pids_group / "pids.max").write_text("1")
    events = (pids_group / "pids.events").read_text()
    with open("input", "w"):
        until(lambda: int((pids_group / "pids.events").read_text().split()[1]) > int(events.split()[1]) + 2)
        (pids_group / "pids.max").write_text("max")
        finish(job)
    assert field("stat", job) == ["DONE"]
