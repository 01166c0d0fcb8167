"""bjobs: list jobs."""

import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from math import inf
from typing import Any

from msgspec.structs import replace

from xce.commands.command import FAILURE, ROWS_IN_CHUNK, Command, CommandContext, collect, stream
from xce.commands.effects import Effect, Err, EstimateStarts, Out, StartTimes, Steps
from xce.commands.lsf.output import display, long_form, reasons, text
from xce.commands.lsf.output.formats import Format
from xce.commands.lsf.output.job_fields import ESTIMATED_START, JOB_FIELDS, UNKNOWN, shown_name, shown_state
from xce.commands.parsing import Option, clip
from xce.commands.selectors import FILTERS, JOBS, RECENT, JobSelector, parse_refs
from xce.config.schema import Config
from xce.model.errors import XceError
from xce.model.job import FINISHED, STARTED, WAITING, Job, State, Usage
from xce.resreq.names import MB
from xce.util.text import one_line

_HEADER = "USER    STAT  QUEUE      FROM_HOST   EXEC_HOST   JOB_NAME   SUBMIT_TIME"  # after JOBID
_ARRAY_HEADER = "JOBID       ARRAY_SPEC  OWNER   NJOBS PEND DONE  RUN EXIT SSUSP USUSP PSUSP\n"
_ESTIMATE_IN_FIELD, _ESTIMATE_IN_LONG_FORM = 2.0, 0.1  # CPU seconds of simulation
_EXPLAINED_ROWS_IN_CHUNK = 50  # each row may need a trial placement, which blocks other clients
_PENDING_FLAGS = ("-p", "-p0", "-p1", "-p2", "-p3")

# Each flag's states, and what such jobs are called when there are none.
_STATE_FLAGS = {
    "-a": (frozenset(State), ""),
    "-d": (FINISHED, "recently finished "),
    **dict.fromkeys(_PENDING_FLAGS, (WAITING, "pending ")),
    "-r": (frozenset({State.RUN}), "running "),
    "-s": (frozenset({State.PSUSP, State.USUSP, State.SSUSP}), "suspended "),
}

Cells = Callable[[Job, CommandContext], str]  # a row from SUBMIT_TIME on


def _usage_cells(job: Job, _: CommandContext) -> str:
    """Format the extra columns of -W. No cell has a space, because scripts count cells from the right."""
    usage = job.usage or Usage()
    minutes, hundredths = divmod(round(usage.cpu_time * 100), 6000)
    cpu = f"{minutes // 60:03}:{minutes % 60:02}:{hundredths / 100:05.2f}"
    project = "_".join(one_line(job.spec.request.project).split()) or "-"
    mem = round((usage.peak_mem if job.outcome else usage.mem) / MB)
    swap = round((usage.peak_swap if job.outcome else usage.swap) / MB)
    moments = (job.submitted, job.run.started if job.run else None, job.outcome.ended if job.outcome else None)
    submitted, started, ended = ("-" if moment is None else text.numeric_time(moment) for moment in moments)
    return f"{submitted} {project:<10} {cpu} {mem:<6} {swap:<6} {usage.pid or '-'} {started} {ended}"


def _with_field(name: str) -> tuple[str, Cells]:
    get = JOB_FIELDS.by_name[name].get
    return f"   {name.upper()}", lambda job, context: f"{text.short_time(job.submitted)}  {get(job, context) or '-'}"


_MORE_COLUMNS: dict[str, tuple[str, Cells]] = {
    "-W": ("  PROJ_NAME CPU_USED MEM SWAP PIDS START_TIME FINISH_TIME", _usage_cells),
    "-WL": _with_field("time_left"),
    "-WF": _with_field("finish_time"),
    "-WP": _with_field("%complete"),
}


def _bjobs(context: CommandContext) -> Steps:
    flagged = [_STATE_FLAGS[name] for name in context.values if name in _STATE_FLAGS]
    states = frozenset[State]().union(*(states for states, _ in flagged))
    by_id = bool(context.operands) and "0" not in context.operands
    since = context.cluster.now - (context.cluster.config.clean_period or RECENT)
    selector = JobSelector(
        context,
        parse_refs(context.operands),
        states or (None if by_id else WAITING | STARTED),
        since,
        skip_cleaned=True,
    )
    layout = JOB_FIELDS.format(context, "-w", "-A", "-l", "-UF", "-sum", *_MORE_COLUMNS)
    if context.has("-json") and context.has("-noheader"):
        raise XceError("-json does not go with -noheader")
    starts = yield from _start_times(context, selector, layout)
    records = selector.records()
    if context.has("-N"):
        records = _with_normalised_cpu_time(records, context.cluster.config, _cpu_factor(context))
    if context.cluster.config.strict_lsf and not selector.refs and not context.has("-A", "-sum"):
        records = iter(sorted((yield from collect(map(replace, records))), key=partial(_lsf_order, context)))
    if layout and context.has("-json"):
        jobs = yield from collect(map(replace, records))  # their count comes first
        errors = [{"JOBID": str(ref), "ERROR": f"Job <{ref}> is not found"} for ref in selector.missing]
        yield from stream(
            layout.json(_format_rows(jobs, context, layout, starts), sum(job.count for job in jobs), errors)
        )
        return 0

    listed = yield from _list(context, records, layout, starts)
    if selector.missing:
        yield Err("".join(f"Job <{ref}> is not found\n" for ref in selector.missing))
    elif not listed:
        kind = (
            "array " if context.has("-A") else flagged[0][1] if len(flagged) == 1 else "" if flagged else "unfinished "
        )
        name = context.values.get("-J")
        yield Err(f"No {kind}job found\n" if name is None else f"Job <{name}> is not found\n")
    if display.is_set(context, "LSB_BJOBS_CONSISTENT_EXIT_CODE"):
        return FAILURE if selector.missing or not listed else 0
    return FAILURE if selector.missing and len(selector.refs) > 1 else 0


def _start_times(
    context: CommandContext, selector: JobSelector, layout: Format[Job] | None
) -> Generator[Effect, Any, StartTimes]:
    """Estimate start times by simulation, but only for the field that shows them or for `-l` with job ids."""
    if context.has("-l", "-UF"):
        seconds = _ESTIMATE_IN_LONG_FORM if selector.refs else 0
    else:
        seconds = _ESTIMATE_IN_FIELD if layout and any(c.field is ESTIMATED_START for c in layout.columns) else 0
    if not seconds or State.PEND not in (selector.selection.states or WAITING):
        return {}
    pending = replace(selector.selection, states=frozenset({State.PEND}))
    return (yield EstimateStarts(pending, tuple(selector.refs), seconds)) or {}


def _lsf_order(context: CommandContext, job: Job) -> tuple[float, ...]:
    """Return LSF's sort key: started jobs, then pending ones in dispatch order, then finished ones by end time."""
    if job.outcome:
        return 2, job.outcome.ended
    queue = context.cluster.config.queues.get(job.spec.request.queue)
    priority = queue.priority if queue else -inf
    return (0, -priority, job.run.started) if job.run else (1, -priority, *context.cluster.place_in_queue(job))


def _cpu_factor(context: CommandContext) -> float:
    """Return the CPU factor that -N names: a host's, a host model's or a number."""
    written, hosts = context.values["-N"], context.cluster.config.hosts
    if host := hosts.get(written) or next((host for host in hosts.values() if host.model == written), None):
        return host.cpuf
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}", written) and float(written):
        return float(written)
    raise XceError(f"<{clip(written)}> is neither a host model, nor a host name, nor a CPU factor")


def _with_normalised_cpu_time(jobs: Iterable[Job], config: Config, factor: float) -> Iterator[Job]:
    for job in jobs:
        if job.run and job.usage and (host := config.hosts.get(job.run.allocation.buckets[0].host)):
            yield replace(job, usage=replace(job.usage, cpu_time=job.usage.cpu_time * host.cpuf / factor))
        else:
            yield job


def _list(
    context: CommandContext, jobs: Iterator[Job], layout: Format[Job] | None, starts: StartTimes
) -> Generator[Effect, Any, int]:
    if context.has("-l", "-UF"):
        texts = (
            long_form.described_arrays(_one_per_array(jobs), context)
            if context.has("-A")
            else long_form.described(jobs, context, starts)
        )
        return (yield from stream(long_form.ruled(texts), size=long_form.JOBS_IN_CHUNK))
    if context.has("-sum"):
        return (yield from _summary(jobs, context))
    rows: Iterator[str]
    if layout:
        chosen = _format_rows(_one_per_array(jobs) if context.has("-A") else jobs, context, layout, starts)
        header, rows = layout.header(), map(layout.line, chosen)
    elif context.has("-A"):
        header, rows = _ARRAY_HEADER, _array_rows(jobs, context)
    else:
        titles, cells = next((_MORE_COLUMNS[name] for name in context.values if name in _MORE_COLUMNS), ("", None))
        header, rows = f"{'JOBID':<{display.job_id_width(context)}} {_HEADER}{titles}\n", _rows(jobs, context, cells)
    size = _EXPLAINED_ROWS_IN_CHUNK if layout or context.has(*_PENDING_FLAGS) else ROWS_IN_CHUNK
    return (yield from stream(rows, "" if context.has("-noheader") else header, size))


def _format_rows(
    jobs: Iterable[Job], context: CommandContext, layout: Format[Job], starts: StartTimes
) -> Iterator[list[str]]:
    """Yield an -o row for each job or array element. Cells that a record's elements share are computed once."""
    varying = [(place, c.field.for_element) for place, c in enumerate(layout.columns) if c.field.for_element]
    estimated = [place for place, column in enumerate(layout.columns) if starts and column.field is ESTIMATED_START]

    def with_estimate(row: list[str], job: Job, index: int) -> list[str]:
        if job.state is State.PEND and (start := starts.get((job.id, index))) is not None:
            for place in estimated:
                row[place] = display.field_time(context, start)
        return row

    for job in jobs:
        shared = layout.row(job, context)
        if job.indices is None:
            yield with_estimate(shared, job, 0) if estimated else shared
            continue
        for index in job.indices:
            row = shared.copy()
            for place, for_element in varying:
                row[place] = for_element(shared[place], index)
            yield with_estimate(row, job, index) if estimated else row


def _rows(jobs: Iterable[Job], context: CommandContext, last_cells: Cells | None) -> Iterator[str]:
    """Yield the standard rows. For speed on long queues, cells that adjacent rows share are formatted once."""
    wide, with_reasons = context.has("-w", "-W"), context.has("-s", *_PENDING_FLAGS)
    columns = "{:<7} {:<5} {:<10} {:<11} {:<11}" if wide else "{:<7.7} {:<5} {:<10.10} {:<11.11} {:<11.11}"
    no_hosts, id_width = ["-" if wide else ""], display.job_id_width(context)
    host_indent = " " * (id_width + 1 + _HEADER.index("EXEC_HOST"))
    minute, submitted = -1.0, ""
    cells: tuple[str, ...] = ()
    middle = ""
    for job in jobs:
        spec, hosts = job.spec, no_hosts
        if job.submitted // 60 != minute:
            minute, submitted = job.submitted // 60, text.short_time(job.submitted) + "\n"
        end = last_cells(job, context) + "\n" if last_cells else submitted
        if job.run:
            hosts = display.exec_hosts(context, job)
            hosts = [":".join(hosts)] if wide else hosts
            end += "".join(f"{host_indent}{host}\n" for host in hosts[1:])
        if with_reasons:
            end += _reasons(job, context, wide)
        state = shown_state(job, context)
        if cells != (cells := (spec.request.user, state, spec.request.queue, spec.from_host or "-", hosts[0])):
            middle = columns.format(*cells)
        name = shown_name(job, context)
        if job.indices is None:
            yield f"{job.id:<{id_width}} {middle} {name if wide else text.tail(name):<10} {end}"
            continue
        start = f"{job.id:<{id_width}} {middle}"
        for index in job.indices:
            element = f"{name}[{index}]"
            yield f"{start} {element if wide else text.tail(element):<10} {end}"


def _reasons(job: Job, context: CommandContext, wide: bool) -> str:
    # Programs read -w, and some take any line's first number for a job id.
    waiting, strict = job.state in WAITING, context.cluster.config.strict_lsf
    counted = strict or not wide
    lines = (
        reasons.pending_lines(context.cluster.reasons(job), counted=counted) if waiting else [reasons.suspension(job)]
    )
    if waiting and not wide and not strict and (never := context.never(job)):
        lines.append(f"{one_line(never)};")
    return "".join(f" {line}\n" for line in lines if line)


def _one_per_array(jobs: Iterable[Job]) -> Iterator[Job]:
    seen: set[int] = set()
    for job in jobs:
        if job.indices and job.id not in seen:
            seen.add(job.id)
            yield next(long_form.elements(job))


def _array_rows(jobs: Iterable[Job], context: CommandContext) -> Iterator[str]:
    layout = "{:<11} {:<10} {:<8} {:>5} {:>4} {:>4} {:>4} {:>4} {:>5} {:>5} {:>5}\n"
    for job in _one_per_array(jobs):
        spec, counts, name = job.spec, context.cluster.counts(job.id), long_form.array_spec(job)
        name, user = (name, spec.request.user) if context.has("-w") else (name[:8], spec.request.user[:8])
        yield layout.format(
            job.id, name, user, sum(counts.values()), *(counts.get(s, 0) for s in long_form.ARRAY_STATES)
        )


def _summary(jobs: Iterable[Job], context: CommandContext) -> Generator[Effect, Any, int]:
    tasks = Counter[str]()
    for job in jobs:
        each = job.run.allocation.tasks if job.run else (job.spec.request.tasks or (1, 1))[0]
        tasks[State.PEND if job.state in WAITING else shown_state(job, context)] += each * job.count
    names = ("RUN", "SSUSP", "USUSP", "UNKNOWN", "PEND", "FWD_PEND")
    tasks["UNKNOWN"] = tasks[UNKNOWN]
    layout = " ".join(["{:<10}"] * len(names))
    yield Out("".join(text.table(layout.format(*names).rstrip(), layout, [[tasks[name] for name in names]])))
    return 1


BJOBS = Command(
    "bjobs",
    JOBS,
    "List jobs: your unfinished ones by default. An id also finds a finished job, until its clean period ends.",
    _bjobs,
    (
        Option("-a", "", "all states, with the jobs of -d"),
        Option("-d", "", "jobs that ended within the clean period, or the last hour if none is set"),
        Option("-p", "", "pending jobs, with their reasons"),
        Option("-r", "", "running jobs"),
        Option("-s", "", "suspended jobs, with their reasons"),
        Option("-A", "", "one row for each array"),
        Option("-sum", "", "count tasks by state"),
        Option("-w", "", "truncate nothing, and keep each job on one line"),
        Option("-W", "", "as -w, with the project, CPU time, memory in MB, and the start and the end"),
        Option("-WL", "", "with the remaining run time"),
        Option("-WF", "", "with the finish time"),
        Option("-WP", "", "with the percentage of its run time that has elapsed"),
        Option("-l", "", "full details of each job"),
        Option("-UF", "", "as -l, without wrapping long lines"),
        Option("-N", "HOST|MODEL|FACTOR", "scale CPU times to this CPU factor", True),
        *JOB_FIELDS.options,
        Option("-hms", "", "with -o, print times as hh:mm:ss"),
        *(Option(name, "", "") for name in (*_PENDING_FLAGS[1:], "-X")),
        *FILTERS,
        Option("-U", "RESERVATION", "jobs of this advance reservation", True),
    ),
)
