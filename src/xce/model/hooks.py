"""The commands that a queue or an application profile runs around a job: its starter, pre- and post-exec, controls."""

import signal
from typing import Literal

from msgspec import Struct

HookName = Literal["job_starter", "pre_exec", "post_exec", "suspend_control", "resume_control", "terminate_control"]

EXEC_TIME_LIMIT = 3600  # seconds for a pre- or post-execution command
CONTROL_TIME_LIMIT = 60


class Hook(Struct, frozen=True, omit_defaults=True, gc=False):
    """One of a site's commands for a job. A job control may be a signal's name instead."""

    name: str  # a `HookName`, which is also its configuration key
    command: str
    source: str  # "queue short" or "application profile sim"
    time_limit: int = 0  # seconds; 0 for the job starter

    def __str__(self) -> str:
        return f"{self.name} of {self.source} ({self.command[:200]})"


def signal_named(text: str) -> int | None:
    """The number of the signal that a job control names, as SIGTSTP or TSTP. None if it is a command."""
    return signal.Signals.__members__.get("SIG" + text.removeprefix("SIG"))
