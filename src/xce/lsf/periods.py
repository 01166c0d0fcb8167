"""The options of bhist and bacct that choose jobs by when they were submitted, started or ended."""

from collections.abc import Callable, Iterable, Iterator

from xce.lsf import values
from xce.lsf.command import CommandContext
from xce.lsf.words import Option
from xce.model.job import Job

PERIODS: dict[str, Callable[[Job], float | None]] = {
    "-S": lambda job: job.submitted,
    "-D": lambda job: job.run.started if job.run else None,
    "-C": lambda job: job.outcome.ended if job.outcome else None,
}
PERIOD_OPTIONS = (
    Option("-C", "FROM,TO", "jobs that ended then; each time is YYYY/MM/DD[/HH:MM], .-DAYS or left out"),
    Option("-S", "FROM,TO", "jobs that were submitted then"),
    Option("-D", "FROM,TO", "jobs that started then"),
)


def in_periods(asked: CommandContext, jobs: Iterable[Job]) -> Iterator[Job]:
    now = asked.cluster.now
    periods = [(get, *values.interval(asked.values[flag], now)) for flag, get in PERIODS.items() if asked.has(flag)]
    return (job for job in jobs if all((at := get(job)) is not None and a <= at <= b for get, a, b in periods))


def earliest(asked: CommandContext) -> float | None:
    """No job that ended before this time lies in the periods asked for."""
    starts = [values.interval(asked.values[flag], asked.cluster.now)[0] for flag in PERIODS if asked.has(flag)]
    return max(starts, default=None)
