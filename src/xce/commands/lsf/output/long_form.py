"""The long (`-l`) form of a job, shared by bjobs, bhist and bacct."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from xce.commands.command import CommandContext
from xce.commands.effects import StartTimes
from xce.commands.lsf.messages import messages_block
from xce.commands.lsf.output import display, reasons, text
from xce.commands.lsf.output.formats import Size
from xce.commands.lsf.output.job_fields import (
    exec_cwd,
    idle_factor,
    private,
    shown_directory,
    shown_image,
    shown_path,
    shown_state,
    slots,
)
from xce.commands.lsf.output.job_settings import resolved, sources_block
from xce.model.indices import Indices
from xce.model.job import WAITING, Job, State
from xce.model.spec import DEFAULT_PRIORITY
from xce.util.text import capitalised, one_line

RULE = "-" * 78 + "\n"
JOBS_IN_CHUNK = 40
ARRAY_STATES = (State.PEND, State.DONE, State.RUN, State.EXIT, State.SSUSP, State.USUSP, State.PSUSP)

_THRESHOLDS = f"\n SCHEDULING PARAMETERS:\n{text.LOAD_THRESHOLDS}"


def elements(record: Job) -> Iterator[Job]:
    """Yield a copy of the record for each array element. Later changes to the record do not affect them."""
    record = replace(record)
    if record.indices is None:
        return iter([record])
    return (replace(record, indices=Indices.one(index)) for index in record.indices)


def array_spec(job: Job) -> str:
    """`name[1-9]%2`."""
    spec = job.spec
    return f"{one_line(spec.name)}[{spec.array}]" + (f"%{spec.array_limit}" if spec.array_limit else "")


def ruled(texts: Iterable[str]) -> Iterator[str]:
    return (RULE + entry if place else entry for place, entry in enumerate(texts))


class LongForm:
    """Formats the sections of the long form for one job or array element."""

    def __init__(self, job: Job, context: CommandContext) -> None:
        self._job = job
        self._context = context
        self._wraps = not context.has("-UF")
        self._strict = context.cluster.config.strict_lsf
        self._indent = text.INDENT + " " * len(" YYYY") * display.shows_year(context)

    def _wrapped(self, clauses: list[str], end: str = "") -> str:
        return text.wrapped(clauses, end, cut=self._wraps, indent=self._indent, mid_word=self._strict)

    def event(self, moment: float, *clauses: str, end: str = ";") -> str:
        first, *rest = map(one_line, clauses)
        return self._wrapped([f"{display.event_time(self._context, moment)}: {first}", *rest], end)

    def heading(self, *, status: bool = True, whole_array: bool = False) -> str:
        job, spec, request = self._job, self._job.spec, self._job.spec.request
        clauses = _labelled(
            ("Job", job.id if whole_array else job.label),
            ("Job Name", array_spec(job) if whole_array else f"{spec.name}[{job.index}]" if job.indices else spec.name),
            ("User", request.user),
            ("Project", request.project),
            ("Application", request.application),
            ("User Group", request.group),
            ("Job Group", spec.job_group),
            ("Mail", spec.notify_address),
            ("Status", status and not whole_array and shown_state(job, self._context)),
            ("Queue", status and request.queue),
            ("Job Priority", request.priority != DEFAULT_PRIORITY and request.priority),
            ("Command", private(job, self._context, spec.program.command)),
            ("Job Description", spec.description),
            ("Esub", " ".join(spec.esubs)),
        )
        if spec.program.interactive:
            clauses.insert(-1, "Interactive mode")
        return "\n" + self._wrapped(clauses)

    def submitted(self, *, queue: bool = False, tasks: str = "Task(s)") -> str:
        job, spec, request, program = self._job, self._job.spec, self._job.spec.request, self._job.spec.program
        context, (least, most) = self._context, request.tasks or (1, 1)
        clauses = _labelled(
            ("Submitted from host", spec.from_host or "-"),
            ("to Queue", queue and request.queue),
            ("CWD", private(job, context, program.submit_dir)),
            ("Specified CWD", shown_directory(job, context, program.cwd)),
            ("Input File", shown_path(job, context, program.stdin)),
            ("Output File" + " (overwrite)" * program.overwrite_stdout, shown_path(job, context, program.stdout)),
            ("Error File" + " (overwrite)" * program.overwrite_stderr, shown_path(job, context, program.stderr)),
            ("Output Directory", shown_directory(job, context, program.outdir)),
        )
        clauses += ["Exclusive Execution"] * request.exclusive + ["Re-runnable"] * bool(spec.rerunnable)
        clauses += [f"{least if least == most else f'{least}-{most}'} {tasks}"] * (most > 1)
        clauses += _labelled(
            ("Requested Resources", " ".join(request.requirements)),
            ("Requested GPU", request.gpu),
            ("Requested Hosts", request.host_count),
            ("Reservation", request.advance_reservation),
            ("Specified Hosts", ">, <".join(request.hosts)),
            ("Dependency Condition", spec.dependency),
            ("Specified Start Time", spec.begin and display.event_time(context, spec.begin)),
            ("Specified Termination Time", spec.deadline and display.event_time(context, spec.deadline)),
            ("Pre-execute Command", private(job, context, program.pre_exec)),
            ("Post-execute Command", private(job, context, program.post_exec)),
            ("Requeue Exit Values", spec.requeue_exit_values),
            ("Copy Files", private(job, context, _file_copies(job))),
            ("Run Window Signal", spec.window_signal),
            ("Container Image", shown_image(job, context)),
            ("Login Shell", one_line(program.login_shell)),
            ("Ignored Options", context.may_see(job) and " ".join(spec.ignored)),
        )
        return self.event(job.submitted, *clauses)

    def hosts(self) -> str:
        return " ".join(f"<{host}>" for host in display.exec_hosts(self._context, self._job))

    def started(self) -> str:
        job = self._job
        if job.run is None:
            return ""
        where = f"on Host(s) {self.hosts()}"
        clauses = [f"Started {job.run.allocation.tasks} Task(s) {where}", f"Allocated {slots(job)} Slot(s) {where}"]
        clauses += [f"Execution CWD <{exec_cwd(job, self._context)}>", *_labelled(("Forced by", job.run.forced_by))]
        return self.event(job.run.started, *clauses)

    def ended(self, end: str = ".") -> str:
        job, outcome = self._job, self._job.outcome
        if outcome is None:
            return ""
        used = f" The CPU time used is {job.usage.cpu_time if job.usage else 0:.1f} seconds"
        if job.state is State.DONE:
            return self.event(outcome.ended, "Done successfully." + used, end=end) + self._detail("NOTE")
        if outcome.exit_code is None:
            return self.event(outcome.ended, "Exited", end=end) + self.completed(end)
        exited = f"Exited with exit code {outcome.exit_code}."
        return self.event(outcome.ended, exited + used, end=end) + self.completed(end)

    def completed(self, end: str = ".") -> str:
        job, outcome = self._job, self._job.outcome
        if outcome is None:
            return ""
        message = "; ".join(filter(None, (f"Completed <{job.state.lower()}>", reasons.termination(job))))
        return self.event(outcome.ended, message, end=end) + self._detail("CAUSE")

    def _detail(self, title: str) -> str:
        outcome = self._job.outcome
        detail = outcome.detail.rstrip(".") if outcome and self._context.may_see(self._job) and not self._strict else ""
        return f" {title}: {one_line(detail)}.\n" if detail else ""

    def limits(self) -> str:
        request, program, config = self._job.spec.request, self._job.spec.program, self._context.cluster.config
        times = (("RUNLIMIT", request.run_limit), ("RUNTIME", request.run_estimate), ("CPULIMIT", program.cpu_limit))
        spec = self._job.spec
        waits = {"PENDING TIME LIMIT": spec.pending_limit, "ELIGIBLE PENDING TIME LIMIT": spec.eligible_pending_limit}
        blocks = [f"\n {name}\n {n / 60:.1f} min\n" for name, n in (*times, *waits.items()) if n is not None]
        sizes = {
            "FILELIMIT": program.file_limit,
            "DATALIMIT": program.data_limit,
            "STACKLIMIT": program.stack_limit,
            "CORELIMIT": program.core_limit,
            "MEMLIMIT": request.mem_limit,
            "SWAPLIMIT": program.swap_limit,
        }
        blocks += [f"\n {name}\n {Size(n, gap=' ').shown(config)}\n" for name, n in sizes.items() if n is not None]
        counts = (("PROCESSLIMIT", program.process_limit), ("THREADLIMIT", program.thread_limit))
        blocks += [f"\n {name}\n {count}\n" for name, count in counts if count is not None]
        return "".join(blocks)

    def estimate(self, starts: StartTimes) -> str:
        start, context = starts.get((self._job.id, self._job.index)), self._context
        if start is None or self._job.state is not State.PEND:
            return ""
        message = f"Simulated job start time <{display.event_time(context, start)}>"
        return "\n ESTIMATION:\n" + self.event(context.cluster.now, message)

    def items(self) -> str:
        sweep, progress = self._job.spec.sweep, self._job.progress
        if sweep is None or progress is None:
            return ""
        return f"\n ITEMS:\n {sweep.count} in all, {progress.done} done, {progress.failed} failed;\n"

    def memory(self) -> str:
        usage = self._job.usage
        if not usage or not usage.peak_mem:
            return ""
        average = f"  AVG MEM: {text.memory(usage.avg_mem)}" if usage.avg_mem else ""
        return f"\n MEMORY USAGE:\n MAX MEM: {text.memory(usage.peak_mem)};{average}\n"

    def usage(self) -> str:
        usage = self._job.usage
        if self._context.cluster.is_unreachable(self._job):
            return self.event(self._context.cluster.now, "Unknown; unable to reach the execution host")
        if usage is None or self._job.outcome or self._job.progress:  # a sweep has no processes of its own
            return ""
        collected = self.event(self._context.cluster.now, "Resource usage collected", end=".")
        cpu = f"The CPU time used is {usage.cpu_time:.0f} seconds."
        threads = [f"NTHREAD: {usage.threads}"] * bool(usage.threads) + [f"PROCESSES: {usage.processes}"]
        lines = [
            [f"IDLE_FACTOR(cputime/runtime):   {idle_factor(self._job, self._context)}"],
            [f"MEM: {text.memory(usage.mem)}", f"SWAP: {text.memory(usage.swap)}", *threads],
            *[[f"PGID: {usage.pid}", f"PIDs: {usage.pid}"]] * bool(usage.pid),  # the command leads its own group
        ]
        if self._wraps:
            return collected + "".join(f"{self._indent}{line}\n" for line in (cpu, *map(";  ".join, lines)))
        return f"{collected.rstrip()} {cpu} {' '.join(f'{clause};' for line in lines for clause in line)}\n"


def described(records: Iterable[Job], context: CommandContext, starts: StartTimes) -> Iterator[str]:
    """`bjobs -l` for each element."""
    for record in records:
        why = _reasons(record, context)
        effective = record.run.allocation.requirement if record.run else ""
        requirements = (
            "\n RESOURCE REQUIREMENT DETAILS:\n"
            f" Combined: {one_line(context.cluster.requirement(record)) or '-'}\n"
            f" Effective: {one_line(effective) or '-'}\n"
        )
        spec, hooks = resolved(record, context.cluster.resolver)
        sources = sources_block(spec, hooks, context.cluster.resolver, context.cluster.config)
        prediction = _prediction(record, context)
        for job in elements(replace(record, spec=spec)):
            form = LongForm(job, context)
            history = form.heading() + form.submitted() + form.started() + form.usage() + form.ended()
            yield (
                history
                + why
                + form.estimate(starts)
                + prediction
                + form.items()
                + form.limits()
                + form.memory()
                + sources
                + _THRESHOLDS
                + messages_block(job)
                + requirements
            )


def described_arrays(jobs: Iterable[Job], context: CommandContext) -> Iterator[str]:
    """`bjobs -A -l`, given one element of each array."""
    for job in jobs:
        form, counts = LongForm(job, context), context.cluster.counts(job.id)
        layout = " {:>5}" * (1 + len(ARRAY_STATES))
        row = (sum(counts.values()), *(counts.get(state, 0) for state in ARRAY_STATES))
        counters = "".join(text.table(layout.format("NJOBS", *ARRAY_STATES), layout, [row]))
        yield f"{form.heading(whole_array=True)}{form.submitted()}{form.limits()}\n COUNTERS:\n{counters}"


def _reasons(job: Job, context: CommandContext) -> str:
    if job.state not in WAITING:
        return f" SUSPENDING REASONS:\n {suspension}\n" if (suspension := reasons.suspension(job)) else ""
    lines = [" PENDING REASONS:\n"]
    if context.cluster.config.strict_lsf:
        return "".join([*lines, *(f" {line}\n" for line in reasons.pending_lines(context.cluster.reasons(job)))])
    for reason in context.cluster.reasons(job):
        where = f" ({reason.where})" if reason.where else ""
        lines.append(f" {reasons.pending_line(reason)}\n   {capitalised(one_line(reason.text))}{where}.\n")
    if never := context.never(job):
        lines.append(f" {one_line(never)}.\n")
    return "".join(lines)


def _prediction(job: Job, context: CommandContext) -> str:
    if job.outcome or context.cluster.config.strict_lsf:
        return ""
    prediction = context.cluster.prediction(job)
    if not (prediction.run_time or prediction.memory):
        return ""
    is_own = job.spec.request.user == context.call.user
    described = prediction.describe(job, is_own=is_own, may_see_command=context.may_see(job))
    return f"\n PREDICTION:\n {capitalised(described)}.\n"


def _file_copies(job: Job) -> bytes | None:
    copies = job.spec.program.file_copies
    return b", ".join(b'"%s %s %s"' % (local, operator.encode(), remote) for local, operator, remote in copies) or None


def _labelled(*pairs: tuple[str, object]) -> list[str]:
    return [f"{label} <{one_line(str(value))}>" for label, value in pairs if value]
