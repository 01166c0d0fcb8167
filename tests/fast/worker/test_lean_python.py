"""Pythons that are built for an old C library, as conda's are, lack parts of `os`."""

import os
from pathlib import Path

import pytest

from xce.worker.os.accounts import own_account
from xce.worker.os.linux import memory_file
from xce.worker.os.spawn import spawn


def test_a_program_gets_its_own_session_where_posix_spawn_cannot_make_one(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")

    monkeypatch.setattr(os, "posix_spawn", refuse)
    reader, writer = os.pipe()
    pid = spawn(own_account(), b"/bin/cat", [b"cat", b"/proc/self/stat"], {}, [(os.POSIX_SPAWN_DUP2, writer, 1)])
    os.close(writer)
    with open(reader) as output:
        session = int(output.read().split()[5])
    assert (session, os.waitpid(pid, 0)[1]) == (pid, 0)
    with pytest.raises(FileNotFoundError):
        spawn(own_account(), b"/no/such/program", [b"program"], {}, [])


def test_a_file_in_memory_needs_no_help_from_os(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(memory_file(), "wb", buffering=0) as file:
        file.write(b"true\n")
        assert Path(f"/proc/self/fd/{file.fileno()}").read_bytes() == b"true\n"
        assert not os.get_inheritable(file.fileno())
