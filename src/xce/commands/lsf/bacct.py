"""bacct: accounting statistics for finished jobs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from xce.commands.command import FAILURE, Command, CommandContext, stream
from xce.commands.effects import Err, Out, Steps
from xce.commands.lsf.output import display, text
from xce.commands.lsf.output.job_fields import pend_time, shown_name
from xce.commands.lsf.output.long_form import RULE, LongForm, elements
from xce.commands.parsing import Option
from xce.commands.selectors import FILTERS, JOBS, PERIOD_OPTIONS, JobSelector, earliest, in_periods, parse_refs
from xce.model.job import FINISHED, Job, State

_BRIEF = "{:<8} {:<10} {:<12} {:>9} {:>7} {:>10} {:<11} {:<11} {}\n"
_BRIEF_HEADER = _BRIEF.format(
    "U/UID", "QUEUE", "SUBMIT_TIME", "CPU_T", "WAIT", "TURNAROUND", "FROM", "EXEC_ON", "JOB_NAME"
)


@dataclass
class _Statistic:
    total: float = 0.0
    most: float = 0.0
    least: float = float("inf")

    def add(self, value: float, times: int) -> None:
        self.total += value * times
        self.most, self.least = max(self.most, value), min(self.least, value)


def _measures(job: Job, now: float) -> dict[str, float]:
    cpu, run = job.usage.cpu_time if job.usage else 0.0, job.run_time(now)
    turnaround = (job.outcome.ended if job.outcome else now) - job.submitted
    return {
        "CPU time": cpu,
        "wait time": pend_time(job, now),
        "turnaround time": turnaround,
        "run time": run,
        "hog factor": cpu / turnaround if turnaround else 0.0,
        "expansion factor": turnaround / run if run else 1.0,
    }


def _bacct(context: CommandContext) -> Steps:
    states = frozenset(state for flag, state in (("-d", State.DONE), ("-e", State.EXIT)) if context.has(flag))
    selector = JobSelector(context, parse_refs(context.operands), states or FINISHED, earliest(context))
    jobs = in_periods(context, selector.records())
    entry = _long_entry if context.has("-l", "-UF") else _brief_row if context.has("-b") else None
    counts = dict.fromkeys(FINISHED, 0)
    statistics: dict[str, _Statistic] = defaultdict(_Statistic)

    def entries() -> Iterator[str]:
        for record in jobs:
            counts[record.state] += record.count
            measures = _measures(record, context.cluster.now)
            for name, value in measures.items():
                statistics[name].add(value, record.count)
            # An empty entry counts towards a chunk, so that a long history does not block other clients.
            yield from (entry(job, context, measures) for job in elements(record)) if entry else [""]

    if not (yield from stream(entries(), _filters(selector) + _BRIEF_HEADER * (entry is _brief_row))):
        yield Err("No matching job found\n")
        # Toil calls bacct for a job that is UNKWN, and aborts its whole run on a non-zero exit code.
        return 0 if selector.refs and not selector.missing else FAILURE
    yield Out(_summary(counts, statistics))
    return 0


def _filters(selector: JobSelector) -> str:
    chosen = selector.selection
    endings = {State.DONE: "completed normally", State.EXIT: "exited"}
    lines = [
        f"submitted by users {', '.join(sorted(chosen.users))}." if chosen.users else "submitted by all users.",
        f"accounted on projects {chosen.project}." if chosen.project else "accounted on all projects.",
        " or ".join(label for state, label in endings.items() if state in (chosen.states or FINISHED)),
        f"executed on hosts {', '.join(sorted(chosen.hosts))}." if chosen.hosts else "executed on all hosts.",
        f"submitted to queues {chosen.queue}." if chosen.queue else "submitted to all queues.",
        "accounted on all service classes.",
    ]
    return "\nAccounting information about jobs that are:\n" + "".join(f"  - {line}\n" for line in lines) + RULE


def _brief_row(job: Job, context: CommandContext, measures: dict[str, float]) -> str:
    spec, name = job.spec, shown_name(job, context) + (f"[{job.index}]" if job.indices else "")
    times = f"{measures['CPU time']:.2f}", f"{measures['wait time']:.0f}", f"{measures['turnaround time']:.0f}"
    hosts = spec.from_host or "-", ":".join(display.exec_hosts(context, job)) or "-"
    return _BRIEF.format(spec.request.user, spec.request.queue, text.short_time(job.submitted), *times, *hosts, name)


def _long_entry(job: Job, context: CommandContext, measures: dict[str, float]) -> str:
    form = LongForm(job, context)
    dispatched = form.event(job.run.started, f"Dispatched to {form.hosts()}") if job.run else ""
    header = "     CPU_T     WAIT     TURNAROUND   STATUS     HOG_FACTOR    MEM    SWAP"
    times = [measures[name] for name in ("CPU time", "wait time", "turnaround time")]
    row = (*times, job.state.lower(), measures["hog factor"], job.usage and text.size(job.usage.peak_mem), None)
    figures = "".join(text.table(header, "{:>10.2f} {:>8.0f} {:>14.0f} {:>8} {:>14.4f} {:>6} {:>7}", [row]))
    history = form.heading() + form.submitted() + dispatched + form.completed()
    return f"{history}\nAccounting information about this job:\n{figures}{RULE}"


def _summary(counts: dict[State, int], statistics: dict[str, _Statistic]) -> str:
    done, exited = counts[State.DONE], counts[State.EXIT]
    jobs, cpu = done + exited, statistics["CPU time"]
    lines = [
        "\nSUMMARY:      ( time unit: second )",
        f" Total number of done jobs: {done:>7}      Total number of exited jobs: {exited:>5}",
        f" Total CPU time consumed: {cpu.total:>9.1f}      Average CPU time consumed: {cpu.total / jobs:>7.1f}",
    ]

    def pair(*cells: tuple[str, float]) -> str:
        return " " + "      ".join(f"{label}: {value:>{max(1, 32 - len(label))}.2f}" for label, value in cells)

    for name, statistic in statistics.items():
        if statistic is not cpu:
            total = [] if name.endswith("factor") else [(f"Total {name}", statistic.total)]
            lines.append(pair(*total, (f"Average {name}", statistic.total / jobs)))
        lines.append(pair((f"Maximum {name}", statistic.most), (f"Minimum {name}", statistic.least)))
    return "\n".join(lines) + "\n"


BACCT = Command(
    "bacct",
    JOBS,
    "Summarise the resource usage of finished jobs: yours by default.",
    _bacct,
    (
        Option("-d", "", "jobs that ended as DONE"),
        Option("-e", "", "jobs that ended as EXIT"),
        Option("-w", "", "accepted: names are never truncated"),
        Option("-b", "", "one row for each job"),
        Option("-l", "", "full details of each job"),
        Option("-UF", "", "as -l, without wrapping long lines"),
        *PERIOD_OPTIONS,
        *FILTERS,
    ),
)
