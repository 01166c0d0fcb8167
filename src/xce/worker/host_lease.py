"""The host lease: the time until which this host's rerunnable jobs may run.

After it, the controller may start them elsewhere. Shepherds read its file themselves, so it expires even if the host's
daemon is dead or frozen.
"""

import os
import time
from pathlib import Path


def uptime() -> float:
    """Seconds since boot. Unlike the monotonic clock, it includes time spent suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def extend(path: Path, until: float) -> None:
    """Set the lease's expiry. It is stored as a symlink, which changes atomically and needs no read permission."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    draft.symlink_to(f"{until:.3f}")
    draft.replace(path)


def has_expired(path: Path) -> bool:
    try:
        return uptime() >= float(os.readlink(path))
    except (OSError, ValueError):
        return True
