"""Selects jobs by id, filter and time period, in the same way for every command."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from xce.commands import values
from xce.commands.command import PAUSE, RECORDS_IN_STEP, CommandContext
from xce.commands.effects import Effect
from xce.commands.parsing import Option
from xce.config.schema import Config
from xce.model.indices import Indices
from xce.model.job import FINISHED, STARTED, WAITING, Job, State
from xce.model.selection import JobRef, Selection
from xce.util.text import to_label

JOBS = "[ID | ID[INDICES] | 0]..."
RECENT = 3600  # how long a finished job stays in listings, unless clean_period is set

FILTERS = (
    Option("-J", "NAME", "jobs of this name; * matches anything, and NAME[1-9] picks elements", True),
    Option("-u", "USER", "jobs of this user or user group, or of all; yours by default", True),
    Option("-q", "QUEUE", "jobs in this queue", True),
    Option("-P", "PROJECT", "jobs of this project", True),
    Option("-app", "PROFILE", "jobs of this application profile", True),
    Option("-G", "GROUP", "jobs submitted with this -G", True),
    Option("-g", "/GROUP", "jobs in this job group or below it"),
    Option("-m", "HOSTS", "jobs that started on these hosts or host groups; the cluster's name means all jobs", True),
)


class JobSelector:
    """Finds the jobs that a command's ids and filters select. An id selects any user's job, regardless of `since`.

    With `skip_cleaned`, a job whose clean period has passed does not exist.
    """

    def __init__(
        self,
        context: CommandContext,
        refs: Iterable[JobRef],
        states: frozenset[State] | None = None,
        since: float | None = None,
        *,
        skip_cleaned: bool = False,
    ) -> None:
        self._context = context
        self._is_cleaned = cleaned_test(context) if skip_cleaned else lambda _: False
        if skip_cleaned and since is None:
            since = _cleaned_before(context)
        unique = dict.fromkeys(refs)
        self.everything = JobRef(0) in unique
        self.refs = [] if self.everything else list(unique)
        self.missing: list[JobRef] = []
        config, options = context.cluster.config, {name: to_label(value) for name, value in context.values.items()}
        self.indices: Indices | None = None
        if name := options.get("-J"):
            name, self.indices, _ = values.job_name(name.removesuffix("[*]"))
        self._group = options.get("-G")
        is_exact = config.strict_lsf and context.call.command == "bkill"  # LSF's bkill spares subgroups
        self._exact_job_group = options.get("-g") if is_exact else None
        by_host = "-m" in options and not any(map(config.is_cluster_name, options["-m"].split()))
        self.selection = Selection(
            users=users(config, options["-u"])
            if "-u" in options
            else None
            if self.refs
            else frozenset({context.call.user}),
            states=states,
            queue=config.known_queue(options["-q"]).name if "-q" in options else None,
            project=options.get("-P"),
            application=options.get("-app"),
            name=name,
            job_group=options.get("-g"),
            hosts=frozenset(named_hosts(config, options["-m"].split())) if by_host else None,
            ended_after=None if self.refs else since,
            advance_reservation=options.get("-U"),
        )

    def records(self) -> Iterator[Job]:
        """Yield the matching records, and add the ids that match no job to `missing`."""
        if not self.refs:
            yield from self._narrowed(self._context.cluster.select(self.selection))
        for ref in self.refs:
            yield from self._narrowed(filter(self.selection.matches, self._lookup(ref)))

    def find_refs(self, *, whole_arrays: bool) -> Generator[Effect, Any, list[JobRef]]:
        """Return references to the jobs of `records`, with regular pauses however few jobs match."""
        cluster, states = self._context.cluster, self.selection.states or FINISHED
        groups: Iterable[tuple[int, Iterable[Job]]]
        if self.refs:
            groups = ((0, self._lookup(ref)) for ref in self.refs)
        elif states & FINISHED:
            groups = ((0, [job]) for job in cluster.select(self.selection))
        else:  # filter here, so that jobs which do not match count towards a step
            groups = groupby(cluster.select(Selection(states=WAITING | STARTED)), attrgetter("id"))
        found: dict[JobRef, None] = {}
        for count, (unfinished_id, jobs) in enumerate(groups, 1):
            if count % RECORDS_IN_STEP == 0:
                yield PAUSE
                if unfinished_id:  # an array's elements may have moved to new records during the pause
                    jobs = cluster.find(JobRef(unfinished_id))
            for job in self._narrowed(filter(self.selection.matches, jobs)):
                found[JobRef(job.id, None if whole_arrays else job.indices)] = None
        return list(found)

    def _lookup(self, ref: JobRef) -> list[Job]:
        found = [] if self._is_cleaned(ref) else self._context.cluster.find(ref)
        if not found:
            self.missing.append(ref)
        return found

    def _narrowed(self, jobs: Iterable[Job]) -> Iterable[Job]:
        if self._group is not None:
            jobs = (job for job in jobs if job.spec.request.group == self._group)
        if self._exact_job_group is not None:
            jobs = (job for job in jobs if job.spec.job_group == self._exact_job_group.rstrip("/"))
        if self.selection.name is not None:  # an unnamed job matches by its command, which other users may not see
            jobs = (job for job in jobs if job.spec.name or self._context.may_see(job))
        if (wanted := self.indices) is not None:
            cut = (replace(job, indices=job.indices.split(wanted)[0]) for job in jobs if job.indices)
            jobs = (job for job in cut if job.indices)
        return jobs


def parse_refs(operands: Iterable[str]) -> Iterator[JobRef]:
    """Parse the job ids in a command's operands. One operand may hold several."""
    return (JobRef.parse(word) for operand in operands for word in operand.split() or [operand])


def clean_period(config: Config) -> float | None:
    """Return how long finished jobs stay visible to bjobs. With strict_lsf it defaults to LSF's hour."""
    return config.clean_period or (RECENT if config.strict_lsf else None)


def _cleaned_before(context: CommandContext) -> float | None:
    period = clean_period(context.cluster.config)
    return None if period is None or context.call.from_api else context.cluster.now - period


def cleaned_test(context: CommandContext) -> Callable[[JobRef], bool]:
    """Return a function that tells whether a job's clean period has passed.

    An array's period begins when its last element ends. Each array is read at most once.
    """
    cutoff, cluster = _cleaned_before(context), context.cluster
    if cutoff is None:
        return lambda _: False

    def is_old(ref: JobRef) -> bool:
        return all(job.outcome and job.outcome.ended < cutoff for job in cluster.find(ref))

    @cache
    def is_all_old(job_id: int) -> bool:
        return cluster.counts(job_id).keys() <= FINISHED and is_old(JobRef(job_id))

    return lambda ref: (ref.indices is None or is_old(ref)) and is_all_old(ref.id)


def users(config: Config, text: str) -> frozenset[str] | None:
    """Expand the user and group names of -u. None means all users."""
    names = text.split()
    if "all" in names:
        return None
    return frozenset(names).union(*(config.groups[name].members for name in names if name in config.groups))


def named_hosts(config: Config, names: Iterable[str]) -> set[str]:
    names = tuple(names)
    return set(config.hosts) if "all" in names and "all" not in config.host_groups else config.known_hosts(names)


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


def in_periods(context: CommandContext, jobs: Iterable[Job]) -> Iterator[Job]:
    """Filter jobs by the time periods of -S, -D and -C."""
    now = context.cluster.now
    periods = [(get, *values.interval(context.values[flag], now)) for flag, get in PERIODS.items() if context.has(flag)]
    return (job for job in jobs if all((at := get(job)) is not None and a <= at <= b for get, a, b in periods))


def earliest(context: CommandContext) -> float | None:
    """Return a lower bound on the end time of the jobs that -S, -D and -C can select."""
    starts = [values.interval(context.values[flag], context.cluster.now)[0] for flag in PERIODS if context.has(flag)]
    return max(starts, default=None)
