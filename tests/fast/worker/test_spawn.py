import os

import pytest

from xce.worker.os import spawn
from xce.worker.os.accounts import own_account


def printed_by_shell(text):
    reader, writer = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, writer, 1)]
    pid = spawn.spawn(own_account(), b"/bin/sh", [b"sh", b"-c", text], {}, actions, pid_variables=[b"OWN"])
    os.close(writer)
    with open(reader) as output:
        printed = output.read()
    assert os.waitpid(pid, 0)[1] == 0
    return pid, printed


@pytest.mark.parametrize("last_pid", [spawn.last_pid, lambda: 0, lambda: os.getpid() - 1])
def test_a_program_runs_once_and_knows_its_pid_even_if_the_next_one_is_taken(monkeypatch, last_pid):
    monkeypatch.setattr(spawn, "last_pid", last_pid)
    for _ in range(5):
        pid, printed = printed_by_shell(b"echo $OWN $$")
        assert printed == f"{pid} {pid}\n"


def test_a_missing_program_is_reported():
    with pytest.raises(FileNotFoundError, match="/no/such/program"):
        spawn.spawn(own_account(), b"/no/such/program", [b"program"], {}, [], pid_variables=[b"OWN"])
