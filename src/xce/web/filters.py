"""Jinja filters for the templates. All return plain text, which the templates escape."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from xce.model.job import Term
from xce.util.text import capitalised, counted, duration, size

_STATES = {
    "PEND": "Waiting",
    "PSUSP": "Held",
    "RUN": "Running",
    "USUSP": "Stopped",
    "SSUSP": "Suspended",
    "DONE": "Done",
    "EXIT": "Failed",
}
_KILLED = (Term.OWNER, Term.ADMIN)
_HOSTS_NAMED = 2
_ESCAPES = re.compile(r"\x1b\[[0-?]{0,64}[ -/]{0,8}[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


def moment(seconds: float) -> str:
    """Format a time, with the date or year only if it differs from today's."""
    then, today = time.localtime(seconds), time.localtime()
    day = "" if then[:3] == today[:3] else "%b %-d " if then[0] == today[0] else "%Y-%m-%d "
    return time.strftime(f"{day}%H:%M", then)


def number(value: float) -> str:
    return f"{round(value, 1 if abs(value) < 100 else None):,.12g}"


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole:.0%}" if whole else "0%"


def hosts(tasks: Mapping[str, int]) -> str:
    names = list(tasks)
    return ", ".join(names) if len(names) <= _HOSTS_NAMED else f"{names[0]} and {len(names) - 1:,} more"


def first_element(label: str) -> str:
    """Return `7[4]` for `7[4-100]`. A link to the whole range would break once its elements differ."""
    return re.sub(r"[-,].*", "]", label)


def state(job: Mapping[str, Any]) -> str:
    if job.get("host_unavailable"):
        return "Unknown"
    return "Killed" if job["term"] in _KILLED else _STATES[job["state"]]


def state_counts(elements: Mapping[str, int], term: str | None = None) -> str:
    names = {**_STATES, "EXIT": "Killed"} if term in _KILLED else _STATES
    return ", ".join(f"{count:,} {names[state].lower()}" for state, count in elements.items())


def screen(output: bytes) -> str:
    """Render output as a terminal would, without colours and with only the last state of a progress bar."""
    lines = _ESCAPES.sub("", output.decode(errors="replace")).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


FILTERS: dict[str, Callable[..., Any]] = {
    "counted": counted,
    "duration": duration,
    "first_element": first_element,
    "hosts": hosts,
    "moment": moment,
    "number": number,
    "percent": percent,
    "screen": screen,
    "sentence": capitalised,
    "size": lambda amount: size(amount, 1),
    "state": state,
    "state_counts": state_counts,
}
