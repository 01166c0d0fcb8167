import fcntl
import os
import pty
import random
import signal
import termios
import time

import pytest

from tests.fast.server.helpers import attempt, background, bsub, described, field, finish, gated, job_id, started
from tests.waiting import until
from xce.client.requests import request
from xce.server.clients.interactive import CLIENT_TIMEOUT

pytestmark = pytest.mark.usefixtures("xce_cluster")


def test_input_output_and_exit_code_pass_through():
    data = random.Random(1).randbytes(8_000_000)
    result = attempt("bsub", "-I", "cat; echo oops >&2; exit 7", input=data, text=False)
    assert result.returncode == 7
    assert result.stdout.split(b"\n", 1)[1] == data
    assert b"oops\n" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_dying_client_takes_its_job_along_even_if_its_input_is_backed_up(number):
    with open("/dev/zero", "rb") as endless, background("bsub", "-I", gated("a"), stdin=endless) as client:
        job = job_id(client.stdout.readline())
        started("a")
        client.send_signal(number)
        assert "Traceback" not in client.communicate()[1]
    finish(job)
    assert "TERM_OWNER" in described(job)


def test_a_job_ends_although_its_input_does_not():
    with open("/dev/zero", "rb") as endless:
        assert attempt("bsub", "-I", "head -c 1000000 | wc -c", stdin=endless).stdout.endswith("\n1000000\n")


def test_a_dying_client_takes_its_waiting_job_along():
    bsub("-n", "4", gated("a"))
    with background("bsub", "-I", "true") as client:
        job = job_id(client.stdout.readline())
    until(lambda: field("stat", job) == ["EXIT"])


def test_a_job_that_starts_as_its_client_dies_does_not_wait_for_it():
    launcher = request("status")["launcher_pid"]
    os.kill(launcher, signal.SIGSTOP)
    try:
        with background("bsub", "-I", "true") as client:
            job = job_id(client.stdout.readline())
            until(lambda: field("stat", job) == ["RUN"])
        assert field("stat", job) == ["RUN"]  # by its answer, the daemon has seen the client go
    finally:
        os.kill(launcher, signal.SIGCONT)
    began = time.monotonic()
    finish(job)
    assert time.monotonic() - began < CLIENT_TIMEOUT
    assert "is interactive" in attempt("bpeek", job).stderr


def test_a_terminal_is_resized_interrupted_and_restored():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (30, 100))
    before = termios.tcgetattr(theirs)
    seen = bytearray()

    def expect(text):
        while text not in seen:
            seen.extend(os.read(ours, 4096))

    job = "trap 'stty size' WINCH; trap 'exit 5' INT; stty size; while :; do sleep 0.02; done"
    with background(
        *("bsub", "-Is", job),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as client:
        expect(b"30 100")
        assert termios.tcgetattr(theirs) != before
        termios.tcsetwinsize(ours, (40, 120))
        expect(b"40 120")
        os.write(ours, b"\x03")
        assert client.wait() == 5
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)
