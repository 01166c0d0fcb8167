"""Interactive jobs, with the test as a daemon and a client that cannot resume."""

import pytest

from xce.model.job import Term
from xce.model.orders import Running, Terminate
from xce.worker.os import sockets


class Client:
    def __init__(self, rig, command, mode, window=b"0 0", **options):
        with sockets.listen(rig.settings.daemon_socket) as listener:
            self.job = rig.start(command, interactive=mode, **options)
            rig.worker._flush()
            listener.settimeout(30)
            self.socket = listener.accept()[0]
        self.socket.settimeout(30)
        self.frames = self.socket.makefile("rb")
        self.heard = {b"J": b"", b"o": b"", b"e": b""}
        if window:
            self.send(b"w", window)

    def send(self, kind, payload):
        self.socket.sendall(kind + len(payload).to_bytes(4) + payload)

    def read(self, until=None):
        while (until is None or until not in self.heard[b"o"]) and (head := self.frames.read(5)):
            self.heard[head[:1]] += self.frames.read(int.from_bytes(head[1:]))
        return self.heard

    def drop(self):
        self.frames.close()
        self.socket.close()


def test_pipes_carry_all_three_streams(rig):
    client = Client(rig, "test -t 0 || cat; echo err >&2; head -c 3000000 /dev/zero; exit 4", "pipe")
    client.send(b"i", b"\xff in\n")
    client.send(b"i", b"")
    assert client.read() == {b"J": b"1 0 1\n", b"o": b"\xff in\n" + bytes(3_000_000), b"e": b"err\n"}
    assert rig.ended(client.job).outcome.exit_code == 4
    assert rig.run("ls /proc/$$/fd; true")[1].split() == [b"0", b"1", b"2"]


def test_a_short_job_does_not_end_before_the_daemon_has_taken_its_connection(rig):
    client = Client(rig, "echo early", "pipe", window=None)
    rig.until(lambda: rig.reported(client.job, Running)[1:])  # the second comes seconds after the command's end
    assert not rig.reported(client.job)
    client.send(b"a", b"")
    assert client.read()[b"o"] == b"early\n"
    assert rig.ended(client.job).outcome.exit_code == 0


def test_a_terminal_is_real(rig):
    # Without a trap, bash ignores a SIGINT that comes just as its child exits normally.
    command = (
        "stty size </dev/tty; trap 'stty size' WINCH; trap 'exit 130' INT; echo ready; while :; do sleep 0.05; done"
    )
    client = Client(rig, command, "terminal", window=b"31 97")
    assert client.read(until=b"ready")[b"o"].startswith(b"31 97\r\n")
    client.send(b"w", b"40 120")
    assert b"40 120" in client.read(until=b"40 120")[b"o"]
    client.send(b"i", b"\x03")
    client.read()
    assert rig.ended(client.job).outcome.exit_code == 130


def test_end_of_input_on_a_terminal(rig):
    client = Client(rig, "wc -c", "terminal")
    client.send(b"i", b"abc")
    client.send(b"i", b"")
    assert client.read()[b"o"].endswith(b"3\r\n")


@pytest.mark.parametrize("mode", ["pipe", "terminal"])
def test_a_dropped_connection_hangs_the_job_up(rig, mode):
    client = Client(rig, "echo ready; exec sleep 60", mode)
    client.read(until=b"ready")
    client.send(b"i", b"unread\n" * 15_000)
    client.drop()
    outcome = rig.ended(client.job).outcome
    assert (outcome.exit_code, outcome.term) == (129, Term.OWNER)


def test_a_client_that_does_not_read_cannot_keep_a_job_from_being_killed(rig):
    client = Client(rig, "exec yes", "pipe")
    client.read(until=b"y")
    rig.send(Terminate, client.job, Term.ADMIN)
    assert rig.ended(client.job).outcome.term == Term.ADMIN


def test_failures_before_the_start(rig):
    client = Client(rig, "true", "terminal", cwd="nowhere")
    assert client.read()[b"o"] == b""
    assert rig.ended(client.job).outcome.term == Term.CWD_NOTEXIST


def test_output_goes_to_the_files_alone_or_with_tty_to_the_client_too(rig):
    rig.configure(job_report=False)
    for echo in (False, True):
        files = {"stdout": f"o{echo}", "stderr": f"e{echo}"}
        client = Client(rig, "echo out; echo err >&2", "pipe", echo_output=echo, **files)
        heard = client.read()
        rig.ended(client.job)
        assert (heard[b"o"], heard[b"e"]) == ((b"out\n", b"err\n") if echo else (b"", b""))
        assert [(rig.work / name).read_text() for name in files.values()] == ["out\n", "err\n"]
        rig.settings.daemon_socket.unlink()
