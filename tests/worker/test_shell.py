import signal

import pytest

from xce.model.orders import Signal
from xce.worker.shell import command_words


@pytest.mark.parametrize(
    "command", [b"./run.sh", b"python -c 'a; b' \"c|$D(\" e\\;f", b"/bin/x $HOME/*.c > log 2>&1\n", b"~/bin/x"]
)
def test_a_single_program_replaces_its_shell(command):
    assert command_words(command)[2] == b"exec " + command


@pytest.mark.parametrize(
    "command",
    [
        *(b"a; b", b"a\nb", b"a | b", b"a && b", b"a &", b"a &> f", b"a \\>& b", b"f () { a; }", b"(a)"),
        *(b"X=1 a", b"$X a", b"'a' b", b"cd /", b"exit 3", b"time a", b"module load x", b""),
        *(b'a "$(b "\'")"; c "\'"', b"a # it's\nb # it's", b"a 'unclosed"),
    ],
)
def test_anything_else_is_left_as_it_is(command):
    assert command_words(command, {b"BASH_FUNC_module%%"})[2] == command


def test_a_program_that_handles_a_signal_goes_on(rig):
    program = rig.work / "program"
    program.write_text("trap 'sleep 0.4; exit 0' USR1; echo $$; sleep 60 & wait")
    program.chmod(0o755)
    job = rig.start("./program")
    rig.pids(job)
    rig.send(Signal, job, signal.SIGUSR1)
    assert rig.ended(job).outcome.exit_code == 0
