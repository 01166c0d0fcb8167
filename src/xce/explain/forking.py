"""Runs work in a forked copy of the process, which gives it a private copy of the whole state in milliseconds.

A copy can reach none of its parent's files or sockets. It answers once, over a pipe, and is killed if it is too slow.
"""

import gc
import logging
import os
import resource
import signal
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from xce.model.errors import XceError

LIFETIME = 20  # seconds

Work = Callable[[], str]

_ANSWER, _REJECTION, _FAILURE = b"\0A", b"\0R", b"\0F"
_SIGNALS = (signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Copy:
    """A forked process that does one piece of work.

    Read `pipe` to its end, then leave the context, then pass what was read to `answer_in`.
    """

    def __init__(self, work: Work) -> None:
        try:
            reading, writing = os.pipe()
        except OSError as error:
            raise _no_copy(error) from None
        # A signal that reached the copy before its handlers were reset would be passed on to the parent's event loop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            self._pid = os.fork()
            if not self._pid:
                _run_child(work, writing)
        except OSError as error:
            os.close(reading)
            raise _no_copy(error) from None
        finally:
            os.close(writing)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pipe = os.fdopen(reading, "rb", buffering=0)

    def __enter__(self) -> "Copy":
        return self

    def __exit__(self, *_: object) -> None:
        self.pipe.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def answer_in(data: bytes) -> str:
    """Decode what a copy wrote, and raise the error that it reported, if any."""
    text, kind = data[:-2].decode(errors="replace"), data[-2:]
    if kind == _ANSWER:
        return text
    if kind == _REJECTION:
        raise XceError(text)
    if kind == _FAILURE:
        error = RuntimeError(text.strip().rpartition("\n")[2])
        error.add_note(f"In a copy of the cluster:\n{text.strip()}")  # for the log
        raise error
    raise XceError(f"The copy of the cluster gave no answer: it ran out of memory, or of its {LIFETIME} seconds")


def in_copy(work: Work) -> str:
    """Run `work` in a copy and wait for its answer. Whatever it changes is discarded."""
    with Copy(work) as copy:
        data = copy.pipe.readall()
    return answer_in(data)


class Stopwatch:
    """Measures elapsed and CPU time. Create it in the copy that it is to measure."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def cpu_time(self) -> float:
        """CPU seconds of this copy and of its own copies."""
        uses = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(use.ru_utime + use.ru_stime for use in uses)


def _no_copy(error: OSError) -> XceError:
    return XceError(f"The cluster's state could not be copied: {error.strerror}")


def _run_child(work: Work, pipe: int) -> NoReturn:
    try:
        try:
            _isolate(pipe)
            kind, text = _ANSWER, work()
        except XceError as error:
            kind, text = _REJECTION, str(error)
        except Exception:
            kind, text = _FAILURE, traceback.format_exc()
        with os.fdopen(pipe, "wb", closefd=False) as file:
            file.write(text.encode(errors="backslashreplace") + kind)  # last, so a cut-off answer is detected
    finally:
        os._exit(0)


def _isolate(pipe: int) -> None:
    gc.disable()  # a collection would copy every page, and could finalise the parent's connections
    logging.disable()
    signal.set_wakeup_fd(-1)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    signal.alarm(LIFETIME)
    # Not merely closed: an inherited object that still has the number must not find something else there.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (pipe, null):
            os.dup2(null, descriptor)
