"""Interactive jobs and waiting commands across a private daemon's crash or restart."""

import json
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.fast.server.helpers import (
    background,
    bsub,
    crash,
    field,
    finish,
    gated,
    job_id,
    release,
    run,
    started,
)
from tests.waiting import until
from xce.client import connect, wire

pytestmark = pytest.mark.usefixtures("xce_cluster")


def test_no_byte_is_lost_or_repeated_while_both_directions_are_backed_up():
    data = random.Random(1).randbytes(12_000_000)
    options = {"stdin": subprocess.PIPE, "text": False}
    with ThreadPoolExecutor() as pool, background("bsub", "-I", "cat; exit 7", **options) as client:
        client.stdout.readline()
        writing = pool.submit(client.stdin.write, data)
        writing.add_done_callback(lambda _: client.stdin.close())
        echoed = b""
        for _ in range(2):
            echoed += client.stdout.read(1_000_000)
            crash()
        assert not writing.done()  # the buffers on the way are bounded
        assert echoed + client.stdout.read() == data
        assert client.wait() == 7
        assert client.stderr.read().count(b"<<Starting on") == 1


def test_running_and_pending_jobs_a_followed_file_and_tracing_continue():
    batch = bsub("-o", "out", "-e", "err", f"echo skipped first; {gated('a')}; echo last; echo error >&2")
    started("a")
    run("xce", "trace", "on", batch, "--level", "summary")
    with (
        background("bpeek", "-f", "-c", "6", batch) as follower,
        background("bsub", "-I", "-w", f"done({batch})", "echo ran; exit 3") as pending,
    ):
        job_id(pending.stdout.readline())
        assert follower.stdout.readline() + follower.stdout.readline() == "<< output from stdout >>\nfirst\n"
        crash()
        settings = json.loads(run("xce", "trace", "--json"))["settings"]
        release("a")
        assert (pending.stdout.read(), pending.wait()) == ("ran\n", 3)
        rest = follower.stdout.read()
        assert rest.startswith("last\n") and rest.endswith("\n<< output from stderr >>\nerror\n")
        assert follower.wait() == 0
    assert settings["level"] == "summary"


def test_a_job_that_ends_while_xce_is_down_delivers_its_output_and_exit_code():
    with background("bsub", "-I", gated("a", "echo meanwhile; touch over; exit 9")) as client:
        client.stdout.readline()
        started("a")
        run("xce", "down")
        release("a")
        until(lambda: "shut down. Waiting" in client.stderr.readline())
        run("xce", "up")
        assert (client.stdout.read(), client.wait()) == ("meanwhile\n", 9)
        assert "Waiting" not in client.stderr.read()


def test_down_with_kill_releases_the_clients():
    with background("bsub", "-I", gated("a")) as running:
        running.stdout.readline()
        started("a")
        run("xce", "down", "--kill")
        assert running.wait(30) != 0


def test_another_command_cannot_take_a_jobs_streams():
    with background("bsub", "-I", gated("a", "echo secret")) as client:
        job = job_id(client.stdout.readline())
        started("a")
        client.send_signal(signal.SIGSTOP)
        crash()
        with closing(connect()) as other:
            other.send(wire.CALL, b"\0".join([wire.VERSION, b"bsub", b"key", b"/", b"0", b"0rinteractive0", b"0"]))
            assert b"no longer knows the job" in other.receive()[1]
        release("a")
        client.send_signal(signal.SIGCONT)
        assert client.stdout.read() == "secret\n"
    finish(job)
    assert field("stat") == ["DONE"]
