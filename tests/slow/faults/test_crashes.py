"""Crashes, full disks and clients that misbehave."""

import os
import random
import resource
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from tests.fast.server.helpers import (
    attempt,
    background,
    bsub,
    crash,
    described,
    field,
    finish,
    gated,
    job_id,
    kill,
    release,
    run,
    started,
)
from tests.waiting import until
from xce.client import connect, wire
from xce.client.command import _encode_call
from xce.client.requests import request
from xce.client.stop import is_running

pytestmark = pytest.mark.usefixtures("xce_cluster")


@pytest.mark.timeout(600)
def test_no_job_is_lost_or_run_twice_when_the_daemon_is_killed_at_random():
    submissions = 1000
    chance = random.Random(2)
    with ThreadPoolExecutor(4) as pool:
        replies = [pool.submit(run, "bsub", f"echo {number} $LSB_JOBID >> ran") for number in range(submissions)]
        for moment in sorted(chance.sample(range(submissions - 20), 12)):
            replies[moment].result()
            daemon = request("options")["pid"]
            time.sleep(chance.random() / 20)
            os.kill(daemon, signal.SIGKILL)
            until(lambda daemon=daemon: not is_running(daemon))
    acknowledged = [f"{number} {job_id(reply.result())}" for number, reply in enumerate(replies)]
    assert all(reply.result().count("\n") == 1 for reply in replies)
    until(lambda: not any(request("status")["jobs"].values()))
    assert Counter(Path("ran").read_text().splitlines()) == Counter(acknowledged)
    assert field("stat") == ["DONE"] * submissions


def test_jobs_outlive_the_daemon_and_keep_their_exit_codes():
    early, late = bsub(gated("early", "exit 3")), bsub(gated("late", "exit 4"))
    after = bsub("-w", f"exit({early}, 3)", "true")
    shell = started("early")
    started("late")
    crash()
    release("early")
    until(lambda: not is_running(shell))
    finish(early, after)
    assert field("stat", late) == ["RUN"]
    release("late")
    finish(late)
    assert field("exit_code", early, late) == ["3", "4"]
    crash()
    assert field("stat", early, after) == ["EXIT", "DONE"]
    assert int(bsub("true")) == int(after) + 1


def test_waiting_commands_ride_through_a_crash():
    Path("script").write_text(gated("a", "exit 9"))
    with open("script") as script, background("bsub", "-K", stdin=script) as submitter:
        job = job_id(submitter.stdout.readline())
        with background("bwait", "-w", f"ended({job})") as waiter:
            started("a")
            crash()
            release("a")
            assert (waiter.wait(), submitter.wait()) == (0, 9)
        lines = (submitter.stdout.read() + submitter.stderr.read()).splitlines()
    assert len(lines) == len(set(lines))
    assert not any("submitted" in line for line in lines)
    assert field("jobid") == [job]


def test_a_jobs_command_waits_for_the_daemon_and_does_not_start_one_inside_the_job():
    job = bsub(gated("a", "timeout 1 lsid; echo $? > waited; bsub true"))
    started("a")
    crash()
    release("a")
    until(lambda: Path("waited").exists() and Path("waited").read_text())
    assert Path("waited").read_text() == "124\n"
    run("bwait", "-w", f"done({job})")
    assert sorted(field("jobid")) == ["1", "2"]


def test_a_launch_that_never_left_the_daemon_is_made_after_the_restart():
    facts = request("status")
    Path("big").write_text("echo ran >> ran\n" + "#" * 4_000_000)  # more than the launcher's socket takes
    os.kill(facts["launcher_pid"], signal.SIGSTOP)
    try:
        job = bsub(input=Path("big").read_text())
        assert field("stat", job) == ["RUN"]
        kill(facts["pid"])
    finally:
        os.kill(facts["launcher_pid"], signal.SIGCONT)
    run("bwait", "-w", f"done({job})")
    assert Path("ran").read_text() == "ran\n"


def test_a_job_is_not_run_again_after_the_whole_machine_stopped():
    job = bsub(gated("a"))
    started("a")
    facts = request("status")
    launcher = psutil.Process(facts["launcher_pid"])
    kill(facts["pid"])
    doomed = [launcher, *launcher.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    finish(job)
    assert "TERM_ZOMBIE" in described(job)
    assert len(Path("a.started").read_text().split()) == 1


def test_a_dead_launcher_is_replaced():
    kill(request("status")["launcher_pid"])
    run("bwait", "-w", "done({})".format(bsub("true")))


def test_a_full_disk_loses_nothing_and_passes_by_itself(xce_cluster):
    ends, doomed = bsub("-n", "2", gated("a", "exit 3")), bsub("-n", "2", gated("b"))
    queued = bsub("echo ran >> ran")
    shells = started("a"), started("b")
    daemon = request("options")["pid"]
    with background("bwait", "-w", f"done({queued})") as waiter:
        limits = resource.prlimit(daemon, resource.RLIMIT_FSIZE)
        resource.prlimit(daemon, resource.RLIMIT_FSIZE, (0, limits[1]))
        refused = attempt("bsub", "touch refused")
        assert (refused.returncode, refused.stdout) == (255, "")
        assert "Cannot write the journal" in refused.stderr
        assert "Cannot write the journal" in run("xce", "status")

        release("a")
        assert "Cannot write the journal" in attempt("bkill", doomed).stderr
        until(lambda: not any(map(is_running, shells)))
        assert field("stat", ends, doomed, queued) == ["RUN", "RUN", "PEND"]
        assert not Path("ran").exists()

        resource.prlimit(daemon, resource.RLIMIT_FSIZE, limits)
        assert waiter.wait() == 0
    assert request("status")["problem"] is None
    assert request("options")["pid"] == daemon
    crash()
    assert field("stat", ends, doomed, queued) == ["EXIT", "EXIT", "DONE"]
    assert field("exit_code", ends) == ["3"]
    assert Path("ran").read_text() == "ran\n"
    assert not Path("refused").exists()


def test_a_submission_that_is_sent_again_gives_the_same_job():
    call = _encode_call("bsub", ["/bin/true"])
    replies = []
    for _ in range(2):
        with closing(connect()) as channel:
            channel.send(wire.CALL, call)
            replies.append(channel.receive())
        finish("1")
        crash()
    assert replies[0] == replies[1]
    assert field("jobid") == ["1"]


def test_garbage_gets_a_refusal(xce_cluster):
    call = _encode_call("bjobs", [])
    for garbage in (
        b"GET / HTTP/1.1\r\n\r\n",
        b"C\xff\xff\xff\xff",
        wire.frame(wire.CALL),
        wire.frame(wire.CALL, b"1\0bsub"),
        wire.frame(wire.CALL, call.replace(b"bjobs", b"bjibs", 1)),
        wire.frame(wire.JOB, b"x"),
        wire.frame(wire.REQUEST, b"\xff"),
        wire.frame(wire.REQUEST, b'{"name": "status", "arguments": {"a": ' + b"[" * 100_000),
        wire.frame(wire.REQUEST, b'{"name": "absent"}'),
        wire.frame(wire.REQUEST, b'{"name": "down", "arguments": {"kill": "yes"}}'),
    ):
        with closing(connect()) as channel, pytest.raises(wire.ClientError) as refusal:
            channel.socket.sendall(garbage)
            channel.receive()
        assert not isinstance(refusal.value, wire.ConnectionLost)
    run("bsub", "-K", "true")
    assert "Traceback" not in (xce_cluster.home / "daemon.log").read_text()


def test_clients_that_hang_or_die_hold_up_nobody_and_leak_nothing():
    big = bsub("-H", "-J", "big[1-1000000]", "true")
    daemon = psutil.Process(request("options")["pid"])
    descriptors = daemon.num_fds()
    with ExitStack() as stack:
        for words in ([b"C\0\0"], ["bjobs", big], ["bsub"], ["bwait", "-w", f"done({big})"]) * 5:
            channel = stack.enter_context(closing(connect()))
            channel.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            if isinstance(words[0], bytes):
                channel.socket.sendall(words[0])
            else:
                channel.send(wire.CALL, _encode_call(words[0], words[1:]))
        run("bsub", "-K", "true")
    until(lambda: daemon.num_fds() <= descriptors)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_a_private_daemon_serves_only_its_own_user(xce_cluster):
    path = xce_cluster.home / wire.SOCKET_NAME
    path.chmod(0o777)
    target = os.open(path, os.O_PATH)  # lets the test past the folder's permissions, to the daemon's own check
    os.seteuid(65534)
    try:
        channel = wire.Channel(f"/proc/self/fd/{target}")
    finally:
        os.seteuid(0)
        os.close(target)
    with pytest.raises(wire.ClientError, match="private cluster of root"):
        request("status", channel)
