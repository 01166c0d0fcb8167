"""Detects whether a workstation's owner needs it: desktop activity, battery power, and load that is not XCE's."""

import os
import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from xce.worker.os.linux import read

_XCE_PROCESS_NAMES = (b"xce-launcher", b"xce-keeper")


def on_battery(supplies: Path = Path("/sys/class/power_supply")) -> bool:
    """Whether the machine runs on battery. Batteries of the scope Device, such as a mouse's, are ignored."""
    for supply in supplies.glob("*"):
        with suppress(OSError):
            properties = _properties((supply / "uevent").read_text(errors="replace"))
            if (
                properties.get("POWER_SUPPLY_STATUS") == "Discharging"
                and properties.get("POWER_SUPPLY_SCOPE") != "Device"
            ):
                return True
    return False


def desktop_idle_seconds(sessions: Path = Path("/run/systemd/sessions")) -> float | None:
    """The shortest idle time that an active desktop session has reported to logind. None if there is no session."""
    idle = []
    for session in sessions.glob("*"):
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            properties = _properties(session.read_text(errors="replace")) if session.is_file() else {}
            if properties.get("TYPE") in ("x11", "wayland") and (properties.get("CLASS"), properties.get("STATE")) == (
                "user",
                "active",
            ):
                argv = ["loginctl", "show-session", session.name, "-p", "IdleHint", "-p", "IdleSinceHint"]
                hints = _properties(subprocess.run(argv, capture_output=True, text=True, timeout=1, check=True).stdout)
                since = int(hints.get("IdleSinceHint", "")) / 1e6
                idle.append(max(0.0, time.time() - since) if hints.get("IdleHint") == "yes" else 0.0)
    return min(idle, default=None)


def _properties(text: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in text.splitlines() if "=" in line)


def own_ticks(proc: str = "/proc") -> int:
    """The CPU ticks of XCE's launchers and their descendants, including those that have exited."""
    children: dict[bytes, list[tuple[bytes, int]]] = defaultdict(list)
    ours: dict[bytes, int] = {}
    for pid in filter(bytes.isdigit, os.listdir(os.fsencode(proc))):
        with suppress(OSError, ValueError, IndexError):
            name, _, rest = read(f"{proc}/{int(pid)}/stat").partition(b"(")[2].rpartition(b") ")
            fields = rest.split(None, 15)
            ticks = sum(map(int, fields[11:15]))
            children[fields[1]].append((pid, ticks))
            if name in _XCE_PROCESS_NAMES:
                ours[pid] = ticks
    parents = list(ours)
    while parents:
        for pid, ticks in children.pop(parents.pop(), ()):
            ours[pid] = ticks
            parents.append(pid)
    return sum(ours.values())
