"""Notices that clients or jobs wait for descriptors or processes. They are files, so reading them needs no daemon."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Literal

_LOG_INTERVAL = 600  # seconds before the same cause is logged again


class ShortageNotice:
    """One notice's file, which exists while the shortage lasts."""

    def __init__(self, home: Path, who_waits: Literal["clients", "jobs"], log: Callable[[str], None]) -> None:
        self._path, self._log = home / f"shortage-{who_waits}", log
        self._cause: str | None = ""  # an earlier process may have left a notice
        self._logged: dict[str, float] = {}
        self.set(None)

    def set(self, cause: str | None) -> None:
        """Show the cause, or with None remove the notice."""
        if cause == self._cause:
            return
        self._cause = cause
        with suppress(OSError):
            if cause:
                self._path.write_text(cause)
            else:
                self._path.unlink()
        if cause and monotonic() >= self._logged.get(cause, -_LOG_INTERVAL) + _LOG_INTERVAL:
            self._logged[cause] = monotonic()
            self._log(cause)


def read_shortages(home: Path) -> list[str]:
    causes = []
    for who_waits in ("clients", "jobs"):
        with suppress(OSError):
            causes.append((home / f"shortage-{who_waits}").read_text(errors="replace"))
    return [cause for cause in causes if cause]
