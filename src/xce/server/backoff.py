"""A fault may come back whenever the engine tries again, so tries grow rarer and the log is spared the repeats."""

import logging
import time

from xce.journal import JournalDamaged, JournalError

log = logging.getLogger("xce")

FIRST_PAUSE = 1.0  # seconds
LONGEST_PAUSE = 30.0
QUIET = 600.0  # seconds for which the log hears no more of one fault


class FailureBackoff:
    def __init__(self) -> None:
        self._logged: dict[object, float] = {}
        self._is_open = False  # the log's last word is a fault
        self._pause, self._paused_until = 0.0, 0.0

    def log(self, error: Exception) -> None:
        now, kind = time.monotonic(), _kind(error)
        self._logged = {each: when for each, when in self._logged.items() if now - when < QUIET}
        if kind not in self._logged:
            self._logged[kind], self._is_open = now, True
            log.error("%s", describe(error), exc_info=None if isinstance(error, JournalError) else error)

    def log_recovery(self) -> None:
        if self._is_open:
            self._is_open = False
            log.info("Jobs can start again")

    def next_pause(self) -> float:
        """Twice the last, unless all has gone well for a while since."""
        now = time.monotonic()
        is_relapse = now < self._paused_until + LONGEST_PAUSE
        self._pause = min(max(2 * self._pause * is_relapse, FIRST_PAUSE), LONGEST_PAUSE)
        self._paused_until = now + self._pause
        return self._pause


def describe(error: Exception) -> str:
    if isinstance(error, JournalDamaged):
        return str(error)
    if isinstance(error, JournalError):
        return f"{error}. XCE goes on by itself once it can write"
    return f"Internal error ({error!a:.300}). XCE keeps trying; see the daemon's log"


def _kind(error: Exception) -> object:
    """Where it was raised: its text may name another job each time."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return type(error), last and (last.tb_frame.f_code, last.tb_lineno)
