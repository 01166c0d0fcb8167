"""Logging and retry delays for an engine failure that may repeat at every attempt."""

import logging
import time

from xce.journal import JournalDamaged, JournalError
from xce.util.backoff import Backoff

log = logging.getLogger("xce")

FIRST_DELAY = 1.0  # seconds
LONGEST_DELAY = 30.0
LOG_INTERVAL = 600.0  # seconds before the same error is logged again


class FailureTracker:
    """Logs each distinct error once in a while, and backs off while failures follow one another."""

    def __init__(self) -> None:
        self._logged: dict[object, float] = {}
        self._awaits_recovery = False  # an error was logged, and no recovery since
        self._backoff = Backoff(FIRST_DELAY, LONGEST_DELAY)
        self._retry_time = 0.0

    def log(self, error: Exception) -> None:
        now, kind = time.monotonic(), _kind(error)
        self._logged = {each: when for each, when in self._logged.items() if now - when < LOG_INTERVAL}
        if kind not in self._logged:
            self._logged[kind], self._awaits_recovery = now, True
            log.error("%s", describe(error), exc_info=None if isinstance(error, JournalError) else error)

    def log_recovery(self) -> None:
        if self._awaits_recovery:
            self._awaits_recovery = False
            log.info("Jobs can start again")

    def next_delay(self) -> float:
        """Return the seconds until the next attempt. The delay starts over after a period without failures."""
        now = time.monotonic()
        if now >= self._retry_time + LONGEST_DELAY:
            self._backoff.reset()
        delay = self._backoff.next_delay()
        self._retry_time = now + delay
        return delay


def describe(error: Exception) -> str:
    """Return the message that users see for an engine failure."""
    if isinstance(error, JournalDamaged):
        return str(error)
    if isinstance(error, JournalError):
        return f"{error}. XCE resumes automatically once it can write"
    return f"Internal error ({error!a:.300}). XCE keeps trying; see the daemon's log"


def _kind(error: Exception) -> object:
    """Identify an error by where it was raised, since its text may name a different job each time."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return type(error), last and (last.tb_frame.f_code, last.tb_lineno)
