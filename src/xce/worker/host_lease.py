"""A host's lease: until when its rerunnable jobs may run. After that, the controller may start them elsewhere.

It is a file that the shepherds read themselves, so it runs out even if the host's daemon is dead or frozen.
"""

import os
import time
from pathlib import Path


def uptime() -> float:
    """Unlike the monotonic clock, it goes on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def extend(path: Path, until: float) -> None:
    """A link, because it changes in one step, and anyone who may see its folder may read it."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(f"{until:.3f}")
    draft.replace(path)


def has_expired(path: Path) -> bool:
    try:
        return uptime() >= float(os.readlink(path))
    except (OSError, ValueError):
        return True
