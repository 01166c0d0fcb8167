"""Applies the LSB_* environment variables that change how listings print times, hosts and job ids."""

from xce.commands.command import CommandContext
from xce.commands.lsf.output import text
from xce.model.errors import XceError
from xce.model.job import Job

JOB_ID_WIDTH = 7


def is_set(context: CommandContext, variable: str) -> bool:
    return context.call.environment.get(variable) in ("Y", "y")


def shows_year(context: CommandContext) -> bool:
    return is_set(context, "LSB_DISPLAY_YEAR")


def field_time(context: CommandContext, moment: float) -> str:
    """Format a time for `bjobs -o`."""
    return text.long_time(moment, year=True).partition(" ")[2] if shows_year(context) else text.short_time(moment)


def event_time(context: CommandContext, moment: float) -> str:
    """Format a time for the `-l` forms."""
    return text.long_time(moment, year=shows_year(context))


def duration(context: CommandContext, seconds: float, decimals: int = 0) -> str:
    """Format a duration as LSF does: in seconds, or as hh:mm:ss on request."""
    if context.has("-hms") or is_set(context, "LSB_HMS_TIME_FORMAT"):
        return f"{int(seconds) // 3600:02}:{int(seconds) // 60 % 60:02}:{int(seconds) % 60:02}"
    return f"{seconds:.{decimals}f} second(s)"


def exec_hosts(context: CommandContext, job: Job) -> list[str]:
    """`8*h1`, or with LSB_SHORT_HOSTLIST=0 a name for each task."""
    if job.run and context.call.environment.get("LSB_SHORT_HOSTLIST") == "0":
        return [host for host, tasks in job.run.allocation.tasks_by_host().items() for _ in range(tasks)]
    return text.exec_hosts(job)


def job_id_width(context: CommandContext) -> int:
    """Return LSB_JOBID_DISP_LENGTH. As in LSF, a value outside 7 to 10 is ignored."""
    written = context.call.environment.get("LSB_JOBID_DISP_LENGTH", "")
    return int(written) if written in ("8", "9", "10") else JOB_ID_WIDTH


def history_hours(context: CommandContext) -> int | None:
    written = context.call.environment.get("LSB_BHIST_HOURS", "").strip()
    if written and not (written.isdecimal() and len(written) < 10):
        raise XceError("LSB_BHIST_HOURS must be a whole number of hours")
    return int(written) if written else None
