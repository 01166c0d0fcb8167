"""bhist: the event history of jobs, and the time that they spent in each state."""

from collections import defaultdict

from xce.commands.command import FAILURE, Command, CommandContext, stream
from xce.commands.effects import Err, Steps
from xce.commands.lsf.output import display, text
from xce.commands.lsf.output.job_fields import exec_cwd, shown_name
from xce.commands.lsf.output.long_form import JOBS_IN_CHUNK, LongForm, elements, ruled
from xce.commands.parsing import Option
from xce.commands.selectors import FILTERS, JOBS, PERIOD_OPTIONS, PERIODS, JobSelector, earliest, in_periods, parse_refs
from xce.config.times import WEEK
from xce.model.job import FINISHED, STARTED, WAITING, Event, EventKind, Job, State

_TIMED = (State.PEND, State.PSUSP, State.RUN, State.USUSP, State.SSUSP)
_HEADER = (
    "Summary of time in seconds spent in various states:\n"
    "{} USER    JOB_NAME  PEND    PSUSP   RUN     USUSP   SSUSP   UNKWN   TOTAL\n"
)
_EVENT_TEXTS = {
    EventKind.HELD: "Suspended while pending",
    EventKind.RELEASED: "Released to the queue",
    EventKind.STOPPED: "Suspended",
    EventKind.PREEMPTED: "Preempted",
    EventKind.RESUMED: "Resumed",
    EventKind.SIGNALLED: "Signal requested",
    EventKind.KILLED: "Signal <KILL> requested",
    EventKind.MODIFIED: "Parameters of Job are changed",
    EventKind.SWITCHED: "Switched to another queue",
    EventKind.MOVED: "Job moved",
    EventKind.STARTED: "Dispatched",
    EventKind.ENDED: "Ended",
    EventKind.REQUEUED: "Requeued",
}


def _split_at_start(job: Job) -> tuple[tuple[Event, ...], tuple[Event, ...]]:
    """Split a job's events at its latest start. It goes by state, because several events may share a timestamp."""
    if job.run is None:
        return job.events, ()
    before = max((place + 1 for place, event in enumerate(job.events) if event.state in WAITING), default=0)
    return job.events[:before], job.events[before:]


def _seconds_by_state(job: Job, now: float) -> list[int]:
    """Return the seconds in each of bhist's state columns, followed by UNKWN and the total."""
    before, after = _split_at_start(job)
    changes = [(event.time, event.state) for event in before]
    if job.run:
        changes += [(job.run.started, State.RUN), *((event.time, event.state) for event in after)]
    held = before[0].what is EventKind.RELEASED if before else job.state is State.PSUSP
    since, state = job.submitted, State.PSUSP if held else State.PEND
    spent: dict[State, float] = defaultdict(float)
    for moment, following in [*changes, (job.outcome.ended if job.outcome else now, job.state)]:
        spent[state] += max(0, moment - since)
        since, state = moment, following
    seconds = [round(spent[state]) for state in _TIMED]
    return [*seconds, 0, sum(seconds)]


def _bhist(context: CommandContext) -> Steps:
    flags = {"-a": frozenset(State), "-d": FINISHED, "-e": {State.EXIT}, "-p": WAITING, "-r": {State.RUN}}
    flags["-s"] = {State.PSUSP, State.USUSP, State.SSUSP}
    states = frozenset[State]().union(*(flags[name] for name in context.values if name in flags))
    any_state = (context.operands and "0" not in context.operands) or context.has(*PERIODS)
    hours, width = display.history_hours(context), display.job_id_width(context)
    since = (
        earliest(context) if context.has("-n", *PERIODS) else context.cluster.now - (hours * 3600 if hours else WEEK)
    )
    selector = JobSelector(
        context, parse_refs(context.operands), states or (None if any_state else WAITING | STARTED), since
    )
    jobs = (job for record in in_periods(context, selector.records()) for job in elements(record))
    if context.has("-l", "-b", "-UF"):
        listed = yield from stream(ruled(_long_entry(job, context) for job in jobs), size=JOBS_IN_CHUNK)
    else:
        listed = yield from stream((_row(job, context, width) for job in jobs), _HEADER.format("JOBID".ljust(width)))
    if not listed:
        yield Err("No matching job found\n")
    return 0 if listed else FAILURE


def _row(job: Job, context: CommandContext, id_width: int) -> str:
    user, name = job.spec.request.user, shown_name(job, context) + (f"[{job.index}]" if job.indices else "")
    if not context.has("-w"):
        user, name = user[:7], text.tail(name, 9)
    seconds = " ".join(f"{count:<7}" for count in _seconds_by_state(job, context.cluster.now))
    return f"{job.id:<{id_width}} {user:<7} {name:<9} {seconds.rstrip()}\n"


def _long_entry(job: Job, context: CommandContext) -> str:
    form, now = LongForm(job, context), context.cluster.now

    def event_line(event: Event) -> str:
        who = "job" if event.what is EventKind.PREEMPTED else "user or administrator"
        message = _EVENT_TEXTS.get(event.what, event.what) + (f" by {who} <{event.by}>" if event.by else "")
        if event.what is EventKind.STARTED:
            return form.event(event.time, f"{message} to <{event.detail}>")
        why = event.detail.rstrip(".") if context.may_see(job) else ""
        return form.event(event.time, f"{message}: {why}" if why else message)

    before, after = _split_at_start(job)
    lines = [form.heading(status=False), form.submitted(queue=True, tasks="Processors Requested")]
    lines += [limits + "\n" if (limits := form.limits()) else "", *map(event_line, before)]
    if run := job.run:
        requirement = [f"Effective RES_REQ <{run.allocation.requirement}>"] if run.allocation.requirement else []
        lines.append(form.event(run.started, f"Dispatched to {form.hosts()}", *requirement))
        if job.usage and job.usage.pid:
            lines.append(form.event(run.started, f"Starting (Pid {job.usage.pid})"))
        lines.append(form.event(run.started, "Running", f"Execution CWD <{exec_cwd(job, context)}>"))
    until = display.event_time(context, job.outcome.ended if job.outcome else now)
    lines += [*map(event_line, after), form.ended(";"), form.memory()]
    lines.append(f"\nSummary of time in seconds spent in various states by  {until}\n")
    header = "  PEND     PSUSP    RUN      USUSP    SSUSP    UNKWN    TOTAL"
    return "".join([*lines, *text.table(header, " " + " {:<8}" * 7, [_seconds_by_state(job, now)])])


BHIST = Command(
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
        Option("-w", "", "do not truncate names"),
        Option("-b", "", "as -l"),
        Option("-l", "", "full details of each job"),
        Option("-UF", "", "as -l, without wrapping long lines"),
        *PERIOD_OPTIONS,
        *FILTERS,
    ),
)
