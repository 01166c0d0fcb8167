"""bhist and bacct: what happened to jobs, and what they used."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from xce.lsf import text, values
from xce.lsf.command import FAILURE, Asked, Command, stream
from xce.lsf.detail import JOBS_IN_CHUNK, RULE, Detail, elements, ruled
from xce.lsf.effects import Err, Out, Steps
from xce.lsf.fields import exec_cwd, pend_time, shown_name
from xce.lsf.selectors import FILTERS, JOBS, Chooser
from xce.lsf.words import Option
from xce.model.config import WEEK
from xce.model.job import FINISHED, STARTED, WAITING, Event, Happening, Job, State

_TIMED = (State.PEND, State.PSUSP, State.RUN, State.USUSP, State.SSUSP)
_HEADER = (
    "Summary of time in seconds spent in various states:\n"
    "JOBID   USER    JOB_NAME  PEND    PSUSP   RUN     USUSP   SSUSP   UNKWN   TOTAL\n"
)
_HAPPENINGS = {
    Happening.HELD: "Suspended while pending",
    Happening.RELEASED: "Released to the queue",
    Happening.STOPPED: "Suspended",
    Happening.PREEMPTED: "Preempted",
    Happening.RESUMED: "Resumed",
    Happening.SIGNALLED: "Signal requested",
    Happening.KILLED: "Signal <KILL> requested",
    Happening.MODIFIED: "Parameters of Job are changed",
    Happening.SWITCHED: "Switched to another queue",
    Happening.MOVED: "Job moved",
    Happening.STARTED: "Dispatched",
    Happening.REQUEUED: "Requeued",
}
_PERIODS: dict[str, Callable[[Job], float | None]] = {
    "-S": lambda job: job.submitted,
    "-D": lambda job: job.run.started if job.run else None,
    "-C": lambda job: job.outcome.ended if job.outcome else None,
}
_PERIOD_OPTIONS = (
    Option("-C", "FROM,TO", "jobs that ended then; each time is YYYY/MM/DD[/HH:MM], .-DAYS or left out"),
    Option("-S", "FROM,TO", "jobs that were submitted then"),
    Option("-D", "FROM,TO", "jobs that started then"),
)


def _in_periods(asked: Asked, jobs: Iterable[Job]) -> Iterator[Job]:
    now = asked.cluster.now
    periods = [(get, *values.interval(asked.values[flag], now)) for flag, get in _PERIODS.items() if asked.has(flag)]
    return (job for job in jobs if all((at := get(job)) is not None and a <= at <= b for get, a, b in periods))


def _earliest(asked: Asked) -> float | None:
    """No job that ended before this time lies in the periods asked for."""
    starts = [values.interval(asked.values[flag], asked.cluster.now)[0] for flag in _PERIODS if asked.has(flag)]
    return max(starts, default=None)


def _around_start(job: Job) -> tuple[tuple[Event, ...], tuple[Event, ...]]:
    """The events before the latest start and those after it. Times cannot tell, as several may share an instant."""
    if job.run is None:
        return job.events, ()
    before = max((place + 1 for place, event in enumerate(job.events) if event.state in WAITING), default=0)
    return job.events[:before], job.events[before:]


def _seconds_by_state(job: Job, now: float) -> list[int]:
    """As bhist's columns have them, with UNKWN and the total."""
    before, after = _around_start(job)
    changes = [(event.time, event.state) for event in before]
    if job.run:
        changes += [(job.run.started, State.RUN), *((event.time, event.state) for event in after)]
    held = before[0].what is Happening.RELEASED if before else job.state is State.PSUSP
    since, state = job.submitted, State.PSUSP if held else State.PEND
    spent: dict[State, float] = defaultdict(float)
    for moment, following in [*changes, (job.outcome.ended if job.outcome else now, job.state)]:
        spent[state] += max(0, moment - since)
        since, state = moment, following
    seconds = [round(spent[state]) for state in _TIMED]
    return [*seconds, 0, sum(seconds)]


def _bhist(asked: Asked) -> Steps:
    flags = {"-a": frozenset(State), "-d": FINISHED, "-e": {State.EXIT}, "-p": WAITING, "-r": {State.RUN}}
    flags["-s"] = {State.PSUSP, State.USUSP, State.SSUSP}
    states = frozenset[State]().union(*(flags[name] for name in asked.values if name in flags))
    any_state = (asked.operands and "0" not in asked.operands) or asked.has(*_PERIODS)
    since = _earliest(asked) if asked.has("-n", *_PERIODS) else asked.cluster.now - WEEK
    chooser = Chooser(asked, asked.operands, states or (None if any_state else WAITING | STARTED), since)
    jobs = (job for record in _in_periods(asked, chooser.records()) for job in elements(record))
    if asked.has("-l", "-b", "-UF"):
        listed = yield from stream(ruled(_story(job, asked) for job in jobs), size=JOBS_IN_CHUNK)
    else:
        listed = yield from stream((_row(job, asked) for job in jobs), _HEADER)
    if not listed:
        yield Err("No matching job found\n")
    return 0 if listed else FAILURE


def _row(job: Job, asked: Asked) -> str:
    user, name = job.spec.request.user, shown_name(job, asked) + (f"[{job.index}]" if job.indices else "")
    if not asked.has("-w"):
        user, name = user[:7], text.tail(name, 9)
    seconds = " ".join(f"{count:<7}" for count in _seconds_by_state(job, asked.cluster.now))
    return f"{job.id:<7} {user:<7} {name:<9} {seconds.rstrip()}\n"


def _story(job: Job, asked: Asked) -> str:
    detail, now = Detail(job, asked), asked.cluster.now

    def told(event: Event) -> str:
        who = "job" if event.what is Happening.PREEMPTED else "user or administrator"
        words = _HAPPENINGS.get(event.what, event.what) + (f" by {who} <{event.by}>" if event.by else "")
        if event.what is Happening.STARTED:
            return detail.event(event.time, f"{words} to <{event.detail}>")
        why = event.detail.rstrip(".") if asked.may_see(job) else ""
        return detail.event(event.time, f"{words}: {why}" if why else words)

    before, after = _around_start(job)
    lines = [detail.heading(status=False), detail.submitted(queue=True, tasks="Processors Requested")]
    lines += [limits + "\n" if (limits := detail.limits()) else "", *map(told, before)]
    if run := job.run:
        requirement = [f"Effective RES_REQ <{run.allocation.requirement}>"] if run.allocation.requirement else []
        lines.append(detail.event(run.started, f"Dispatched to {detail.hosts()}", *requirement))
        if job.usage and job.usage.pid:
            lines.append(detail.event(run.started, f"Starting (Pid {job.usage.pid})"))
        lines.append(detail.event(run.started, "Running", f"Execution CWD <{exec_cwd(job, asked)}>"))
    until = text.long_time(job.outcome.ended if job.outcome else now)
    lines += [*map(told, after), detail.ended(";"), detail.memory()]
    lines.append(f"\nSummary of time in seconds spent in various states by  {until}\n")
    header = "  PEND     PSUSP    RUN      USUSP    SSUSP    UNKWN    TOTAL"
    return "".join([*lines, *text.table(header, " " + " {:<8}" * 7, [_seconds_by_state(job, now)])])


@dataclass
class _Tally:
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


def _bacct(asked: Asked) -> Steps:
    states = frozenset(state for flag, state in (("-d", State.DONE), ("-e", State.EXIT)) if asked.has(flag))
    chooser = Chooser(asked, asked.operands, states or FINISHED, _earliest(asked))
    jobs = _in_periods(asked, chooser.records())
    counts = dict.fromkeys(FINISHED, 0)
    tallies: dict[str, _Tally] = defaultdict(_Tally)

    def entries() -> Iterator[str]:
        for record in jobs:
            counts[record.state] += record.count
            measures = _measures(record, asked.cluster.now)
            for name, value in measures.items():
                tallies[name].add(value, record.count)
            # An empty entry still counts towards a chunk, so that a long history does not hold up others.
            yield from (_account(job, asked, measures) for job in elements(record)) if asked.has("-l", "-UF") else [""]

    if not (yield from stream(entries(), _filters(chooser))):
        yield Err("No matching job found\n")
        return FAILURE
    yield Out(_summary(counts, tallies))
    return 0


def _filters(chooser: Chooser) -> str:
    chosen = chooser.selection
    endings = {State.DONE: "completed normally", State.EXIT: "exited"}
    lines = [
        f"submitted by users {', '.join(sorted(chosen.users))}." if chosen.users else "submitted by all users.",
        f"accounted on projects {chosen.project}." if chosen.project else "accounted on all projects.",
        " or ".join(words for state, words in endings.items() if state in (chosen.states or FINISHED)),
        f"executed on hosts {', '.join(sorted(chosen.hosts))}." if chosen.hosts else "executed on all hosts.",
        f"submitted to queues {chosen.queue}." if chosen.queue else "submitted to all queues.",
        "accounted on all service classes.",
    ]
    return "\nAccounting information about jobs that are:\n" + "".join(f"  - {line}\n" for line in lines) + RULE


def _account(job: Job, asked: Asked, measures: dict[str, float]) -> str:
    detail = Detail(job, asked)
    dispatched = detail.event(job.run.started, f"Dispatched to {detail.hosts()}") if job.run else ""
    header = "     CPU_T     WAIT     TURNAROUND   STATUS     HOG_FACTOR    MEM    SWAP"
    times = [measures[name] for name in ("CPU time", "wait time", "turnaround time")]
    row = (*times, job.state.lower(), measures["hog factor"], job.usage and text.size(job.usage.peak_mem), None)
    figures = "".join(text.table(header, "{:>10.2f} {:>8.0f} {:>14.0f} {:>8} {:>14.4f} {:>6} {:>7}", [row]))
    story = detail.heading() + detail.submitted() + dispatched + detail.completed()
    return f"{story}\nAccounting information about this job:\n{figures}{RULE}"


def _summary(counts: dict[State, int], tallies: dict[str, _Tally]) -> str:
    done, exited = counts[State.DONE], counts[State.EXIT]
    jobs, cpu = done + exited, tallies["CPU time"]
    lines = [
        "\nSUMMARY:      ( time unit: second )",
        f" Total number of done jobs: {done:>7}      Total number of exited jobs: {exited:>5}",
        f" Total CPU time consumed: {cpu.total:>9.1f}      Average CPU time consumed: {cpu.total / jobs:>7.1f}",
    ]

    def pair(*cells: tuple[str, float]) -> str:
        return " " + "      ".join(f"{label}: {value:>{max(1, 32 - len(label))}.2f}" for label, value in cells)

    for name, tally in tallies.items():
        if tally is not cpu:
            total = [] if name.endswith("factor") else [(f"Total {name}", tally.total)]
            lines.append(pair(*total, (f"Average {name}", tally.total / jobs)))
        lines.append(pair((f"Maximum {name}", tally.most), (f"Minimum {name}", tally.least)))
    return "\n".join(lines) + "\n"


_LONG = (Option("-l", "", "all about each job"), Option("-UF", "", "as -l, without cutting long lines"))

HISTORY = (
    Command(
        "bhist",
        JOBS,
        "Show the time that jobs spent in each state: your unfinished ones by default.",
        _bhist,
        (
            Option("-a", "", "all states, with jobs that ended in the last week"),
            Option("-d", "", "finished jobs"),
            Option("-e", "", "jobs that ended as EXIT"),
            Option("-p", "", "pending jobs"),
            Option("-r", "", "running jobs"),
            Option("-s", "", "suspended jobs"),
            Option("-n", "N", "search all of the history, whatever N is"),
            Option("-w", "", "cut no names"),
            Option("-b", "", "as -l"),
            *_LONG,
            *_PERIOD_OPTIONS,
            *FILTERS,
        ),
    ),
    Command(
        "bacct",
        JOBS,
        "Sum up what finished jobs used: yours by default.",
        _bacct,
        (
            Option("-d", "", "jobs that ended as DONE"),
            Option("-e", "", "jobs that ended as EXIT"),
            Option("-w", "", "accepted: no name is cut"),
            *_LONG,
            *_PERIOD_OPTIONS,
            *FILTERS,
        ),
    ),
)
