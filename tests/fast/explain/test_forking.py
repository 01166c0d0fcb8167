import os
import signal
import socket

import psutil
import pytest

from xce.explain import forking
from xce.explain.forking import Copy, in_copy
from xce.model.errors import XceError


def test_a_copy_reaches_none_of_its_parents_descriptors():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert in_copy(lambda: str(os.write(ours.fileno(), b"copy"))) == "4"
        ours.send(b"parent")
        assert theirs.recv(100) == b"parent"


def test_refusals_and_failures_come_back():
    def refuse():
        raise XceError("no")

    with pytest.raises(XceError, match=r"^no$"):
        in_copy(refuse)
    with pytest.raises(RuntimeError) as failure:
        in_copy(lambda: in_copy(lambda: 1 / 0))
    assert str(failure.value) == "ZeroDivisionError: division by zero"
    assert "1 / 0" in failure.value.__notes__[0]


def test_a_copy_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(forking, "LIFETIME", 1)
    with pytest.raises(XceError, match="gave no answer"):
        in_copy(signal.pause)


def test_an_abandoned_copy_leaves_no_process():
    before = psutil.Process().children()
    with Copy(signal.pause):
        assert len(psutil.Process().children()) == len(before) + 1
    assert psutil.Process().children() == before
