"""What a command does with the daemon's frames. `make test-front-ends` runs these against each kind of command."""

import fcntl
import os
import random
import signal
import struct
import termios
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import pytest

from tests.fast.client.mock_daemon import DONE, HAND_OVER, outcome
from tests.fast.server.helpers import background
from tests.waiting import until
from xce.client import wire

SUBMITTED = b"Job <1> is submitted.\n"


def queued(descriptor, which):
    """The bytes that wait in a pipe (FIONREAD), or that a socket's peer has yet to read (TIOCOUTQ)."""
    return struct.unpack("i", fcntl.ioctl(descriptor, which, bytes(4)))[0]


@pytest.mark.parametrize("middle", [[], [HAND_OVER]])
def test_frames_may_arrive_a_byte_at_a_time(daemon, middle):
    frames = [(wire.OUT, b"ab"), (wire.ERR, b""), *middle, (wire.OUT, b"ab"), (wire.ERR, b"\0\xff"), (wire.EXIT, b"17")]
    with daemon.serve("bsub") as (command, peer):
        for byte in b"".join(wire.frame(*frame) for frame in frames):
            until(lambda: not queued(peer.socket, termios.TIOCOUTQ))
            peer.socket.sendall(bytes([byte]))
        assert outcome(command) == (17, b"abab", b"\0\xff")


@pytest.mark.parametrize(
    "sizes",
    [[2**20 - 11], [2**20 - 10], [2**20 - 5], [2**20 - 4], [3, 2**23, 3], [4099] * 600],
    ids=lambda sizes: str(sum(sizes)),
)
def test_long_output_is_printed_whole(daemon, sizes):
    pieces = [random.Random(number).randbytes(size) for number, size in enumerate(sizes)]
    with open("out", "wb") as out, daemon.serve("bjobs", stdout=out) as (command, peer):
        peer.send(*((wire.OUT, piece) for piece in pieces), DONE)
        assert outcome(command) == (0, None, b"")
    assert crc32(Path("out").read_bytes()) == crc32(b"".join(pieces))  # pytest takes minutes to show a long difference


@pytest.mark.parametrize("sent", [b"", b"o", b"o\0\0\0", b"o\0\0\0\5abcd", b"o\xff\xff\xff\xffabc", b"x\0\0\0\1"])
def test_a_short_frame_is_a_lost_connection_and_a_kill_is_not_repeated(daemon, sent):
    with daemon.serve("bkill", "1") as (command, peer):
        peer.socket.sendall(wire.frame(wire.OUT, b"first") + sent)
        peer.socket.close()
        code, out, err = outcome(command)
    assert (code, out, daemon.has_caller) == (255, b"first", False)
    assert err == b"bkill: The connection to the daemon was lost. See with bjobs whether the request took effect\n"


@pytest.mark.parametrize(
    "frame",
    [
        (b"?", b"text"),
        (b"\0", b""),
        (b"\xff", b""),
        (wire.EXIT, b""),
        (wire.EXIT, b"0x"),
        (wire.EXIT, b"9" * 30),
        (wire.READ, b""),
        (wire.READ, b" path"),
        (wire.READ, b"5x path"),
    ],
)
def test_a_malformed_frame_is_a_clear_error(daemon, frame):
    with daemon.serve("bjobs") as (command, peer):
        peer.send((wire.OUT, b"first"), frame)
        unknown = b"bjobs: The daemon sent an unknown reply. It may run another version of XCE\n"
        assert outcome(command) == (255, b"first", unknown)


@pytest.mark.parametrize("first", [[], [HAND_OVER]])
def test_files_are_read_up_to_the_limit(daemon, first):
    content = random.Random(1).randbytes(3 * 2**20)
    Path("a b").write_bytes(content)
    Path("program").touch(0o755)
    os.mkfifo("pipe")
    with open("a b") as stdin, daemon.serve("bsub", stdin=stdin) as (command, peer):
        peer.send(*first)
        assert peer.read(0, "a b") == (wire.NOT_EXECUTABLE, b"")
        assert peer.read(2**22, "a b") == (wire.NOT_EXECUTABLE, content)
        assert peer.read(1, "program") == (wire.ANSWER, b"")
        assert peer.read(2**13, "/proc/self/limits")[1].startswith(b"Limit")
        assert peer.read(1, "pipe") == peer.read(1, ".") == (wire.ERROR, b"Not a regular file")
        assert peer.read(1, "") == (wire.ERROR, b"No such file or directory")
        assert peer.read(1, "x" * 9000) == (wire.ERROR, b"File name too long")
        assert peer.read(2**21) == peer.read(2**21) == (wire.ANSWER, content[: 2**21])
        assert peer.read(2**28, "program") == (wire.ANSWER, b"")
        peer.send(DONE)
        assert outcome(command) == (0, b"", b"")
        assert os.lseek(stdin.fileno(), 0, os.SEEK_CUR) == 2**21


@pytest.mark.parametrize("last", [[], [(wire.RETRY, b"")]])
@pytest.mark.parametrize("limit", ["true", "ulimit -f 0"])
def test_a_submission_is_sent_again_as_it_was_and_prints_nothing_twice(daemon, last, limit):
    script = b"#!/bin/sh\n" * 50_000
    Path("script").write_bytes(script)
    Path("other").write_text("as it was")
    with background("sh", "-c", f"{limit}; exec bsub < script", text=False) as command:
        with daemon.accept() as first:
            answers = first.read(2**20), first.read(99, "other")
            first.send((wire.OUT, SUBMITTED), *last)
        Path("other").unlink()
        with daemon.accept() as second:
            assert (second.read(2**20), second.read(99, "other")) == answers
            second.send((wire.OUT, SUBMITTED), (wire.ERR, b"more"), DONE)
            assert outcome(command) == (0, SUBMITTED, b"more")
    assert second.call == first.call
    assert answers == ((wire.ANSWER, script), (wire.NOT_EXECUTABLE, b"as it was"))


def test_a_listing_is_repeated_only_until_it_has_printed(daemon):
    with daemon.serve("bjobs") as (command, first):
        first.socket.close()
        with daemon.accept() as second:
            second.send((wire.OUT, b"JOBID"))
        assert outcome(command) == (255, b"JOBID", b"bjobs: The connection to the daemon was lost\n")
    with daemon.serve("bjobs") as (command, first):
        first.send((wire.OUT, b"JOBID"))
        first.socket.close()
        assert outcome(command)[:2] == (255, b"JOBID")
    assert not daemon.has_caller


def test_a_submission_is_not_sent_again_to_a_new_cluster_in_the_same_folder(daemon):
    with daemon.serve("bsub") as (command, peer):
        peer.read(1)  # by now it has noted the cluster
        os.utime(daemon.home / wire.LOCK_NAME, (1, 1))
        peer.socket.close()
        code, _, err = outcome(command)
    assert (code, b"was deleted" in err, daemon.has_caller) == (255, True, False)


def test_streams_that_do_not_block_lose_nothing(daemon):
    (input_end, to_input), (from_output, output_end) = os.pipe(), os.pipe()
    os.set_blocking(input_end, False)
    os.set_blocking(output_end, False)
    room = fcntl.fcntl(output_end, fcntl.F_GETPIPE_SZ)
    text = random.Random(1).randbytes(room + 5000)
    with daemon.serve("bsub", stdin=input_end, stdout=output_end) as (command, peer):
        os.close(output_end)
        peer.send((wire.READ, b"99"))
        for piece in (b"one ", b"two"):
            os.write(to_input, piece)
            until(lambda: not queued(input_end, termios.FIONREAD))
        os.close(to_input)
        assert peer.answer() == (wire.ANSWER, b"one two")
        peer.send((wire.OUT, text), (wire.OUT, b"end"), DONE)
        until(lambda: queued(from_output, termios.FIONREAD) == room and is_python(command))
        with open(from_output, "rb") as output:
            assert output.read() == text + b"end"
        assert outcome(command) == (0, None, b"")
    os.close(input_end)


def is_python(command):
    with suppress(OSError):  # during the exec
        return "python" in Path(f"/proc/{command.pid}/exe").readlink().name


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_are_like_dev_null(daemon, closed):
    with daemon.serve("sh", "-c", f"exec bsub {closed}") as (command, peer):
        peer.send((wire.OUT, b"out"), (wire.ERR, b"err"))
        assert peer.read(9) == (wire.ANSWER, b"")
        peer.send(DONE)
        assert outcome(command) == (0, b"" if " >&-" in f" {closed}" else b"out", b"" if "2>" in closed else b"err")


def test_a_name_with_nul_is_not_cut_short(daemon):
    Path("a").touch()
    with daemon.serve("bsub") as (_, peer):
        assert peer.read(9, "a\0b") == (wire.ERROR, b"A file's name cannot contain NUL")


def test_input_that_cannot_be_read_is_reported_to_the_daemon(daemon):
    with daemon.serve("sh", "-c", "exec bsub 0> file") as (_, peer):
        assert peer.read(9) == (wire.ERROR, b"Bad file descriptor")


@pytest.mark.parametrize(("name", "code"), [("bjobs", 141), ("bsub", 3), ("bkill", 3)])
def test_a_closed_pipe_ends_only_a_listing(daemon, name, code):
    reader, writer = os.pipe()
    os.close(reader)
    with daemon.serve(name, stdout=writer) as (command, peer):
        os.close(writer)
        peer.send((wire.OUT, b"one"), (wire.OUT, b"two"), (wire.EXIT, b"3"))
        assert outcome(command) == (code, None, b"")


def test_a_full_disk_does_not_fail_a_submission(daemon):
    with open("/dev/full", "w") as full, daemon.serve("bsub", stdout=full) as (command, peer):
        peer.send((wire.OUT, SUBMITTED), DONE)
        told = b"bsub: Cannot write the output: No space left on device. It was: " + SUBMITTED
        assert outcome(command) == (0, None, told)


@pytest.mark.parametrize("moment", ["before", "during", "after"])
def test_ctrl_c_gives_130_at_any_moment_of_a_hand_over(daemon, moment):
    with daemon.serve("bsub") as (command, peer):
        if moment != "before":
            peer.send(HAND_OVER)
            while not is_python(command):
                assert command.poll() is None
        if moment == "after":
            peer.read(1)
        command.send_signal(signal.SIGINT)
        assert outcome(command) == (130, b"", b"")


@pytest.mark.parametrize("how", ["--ignore-signal=INT", "--block-signal=INT"])
def test_an_ignored_or_blocked_ctrl_c_stays_so(daemon, how):
    with daemon.serve("env", how, "bsub") as (command, peer):
        for frames in ([], [HAND_OVER]):
            peer.send(*frames)
            peer.read(1, "absent")
            command.send_signal(signal.SIGINT)
        peer.send(DONE)
        assert outcome(command) == (0, b"", b"")


def test_a_command_keeps_its_name_and_passes_on_no_descriptor_after_a_hand_over(daemon):
    with daemon.serve("bsub") as (command, peer):
        peer.send(HAND_OVER)
        peer.read(1)
        process = Path(f"/proc/{command.pid}")
        assert (process / "comm").read_text() == "bsub\n"
        (only,) = (path for path in (process / "fdinfo").iterdir() if int(path.name) > 2)
        assert int(only.read_text().split("flags:")[1].split()[0], 8) & os.O_CLOEXEC
