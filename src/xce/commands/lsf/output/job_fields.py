"""The fields of `bjobs -o`. An empty value prints as `-`, and as "" in JSON."""

import os.path

from xce.commands.command import CommandContext
from xce.commands.lsf.output import display, reasons, text
from xce.commands.lsf.output.formats import Field, Listing, Size, nothing
from xce.commands.lsf.output.job_settings import resolved
from xce.model.job import FINISHED, STARTED, WAITING, EventKind, Job, State
from xce.model.paths import fill_directory, fill_file
from xce.util.text import one_line

HIDDEN = "(hidden)"
UNKNOWN = "UNKWN"


def private(job: Job, context: CommandContext, value: bytes | None) -> str:
    """Format a value that only the job's owner and administrators may see."""
    return one_line(value) if not value or context.may_see(job) else HIDDEN


def shown_state(job: Job, context: CommandContext) -> str:
    return UNKNOWN if job.run and context.cluster.is_unreachable(job) else job.state


def shown_name(job: Job, context: CommandContext) -> str:
    """Return the job's name without array indices. An unnamed job is shown by its command."""
    spec = job.spec
    return one_line(spec.name) if spec.name or spec.array else private(job, context, spec.program.command)


def shown_path(job: Job, context: CommandContext, path: bytes | None) -> str:
    return private(job, context, path and fill_file(job, path))


def shown_directory(job: Job, context: CommandContext, path: bytes | None) -> str:
    return private(job, context, path and fill_directory(job, path))


def exec_cwd(job: Job, context: CommandContext) -> str:
    program = job.spec.program
    directory = private(job, context, program.submit_dir)
    if program.cwd and context.may_see(job):
        return os.path.normpath(os.path.join(directory, shown_directory(job, context, program.cwd)))
    return directory


def shown_image(job: Job, context: CommandContext) -> str:
    container = resolved(job, context.cluster.resolver)[0].program.container
    return container.image if container else ""


def _container_name(job: Job, _: CommandContext) -> str:
    """Only Podman names its containers."""
    container = job.spec.program.container
    return job.container_name if job.run and container and container.is_podman else ""


def idle_factor(job: Job, context: CommandContext) -> str:
    """CPU time for each second of run time."""
    run_time = job.run_time(context.cluster.now)
    return f"{job.usage.cpu_time / run_time if run_time else 0:.2f}" if job.usage else ""


def _expected_run_time(job: Job) -> tuple[int, str] | None:
    """Return a started job's run time estimate (E) or else its run limit (L)."""
    request = job.spec.request
    if job.run is None:
        return None
    if request.run_estimate is not None:
        return request.run_estimate, "E"
    return None if request.run_limit is None else (request.run_limit, "L")


def _time_left(job: Job, context: CommandContext) -> tuple[float, str] | None:
    expected = _expected_run_time(job) if job.state in STARTED else None
    return expected and (max(0, expected[0] - job.run_time(context.cluster.now)), expected[1])


def _finish_time(job: Job, context: CommandContext) -> str | None:
    if job.outcome:
        return display.field_time(context, job.outcome.ended)
    left = _time_left(job, context)
    return left and f"{display.field_time(context, context.cluster.now + left[0])} {left[1]}"


def _time_left_text(job: Job, context: CommandContext) -> str | None:
    left = _time_left(job, context)
    return left and f"{int(left[0]) // 3600}:{int(left[0]) // 60 % 60:02} {left[1]}"


def _complete(job: Job, context: CommandContext) -> str | None:
    expected = _expected_run_time(job)
    if expected is None:
        return None
    return f"{min(100, 100 * job.run_time(context.cluster.now) / max(expected[0], 1)):.2f}% {expected[1]}"


def pend_time(job: Job, now: float) -> float:
    return max(0, (job.run.started if job.run else job.outcome.ended if job.outcome else now) - job.submitted)


def slots(job: Job) -> int | None:
    return sum(bucket.slots for bucket in job.run.allocation.buckets) if job.run else None


def _alloc_slot(job: Job, _: CommandContext) -> str:
    return ":".join(b.host for b in job.run.allocation.buckets for _ in range(b.slots)) if job.run else ""


def _gpu_count(job: Job, _: CommandContext) -> int | None:
    return (sum(len(bucket.gpus) for bucket in job.run.allocation.buckets) or None) if job.run else None


def _gpu_alloc(job: Job, _: CommandContext) -> str:
    buckets = job.run.allocation.buckets if job.run else ()
    return ";".join(f"{bucket.host}:{','.join(bucket.gpus)}" for bucket in buckets if bucket.gpus)


def _pend_reason(job: Job, context: CommandContext) -> str:
    return " ".join(reasons.pending_lines(context.cluster.reasons(job))) if job.state in WAITING else ""


def _kill_event(job: Job, part: str) -> str:
    event = next((event for event in reversed(job.events) if event.what is EventKind.KILLED), None)
    return getattr(event, part) if event and job.state in FINISHED else ""


def _exit_code(job: Job, _: CommandContext) -> int | None:
    return job.outcome.exit_code if job.outcome and job.state is State.EXIT else None


def _minutes(seconds: int | None) -> str:
    return "" if seconds is None else f"{seconds / 60:.1f}"


def _moment(context: CommandContext, moment: float | None) -> str:
    return "" if moment is None else display.field_time(context, moment)


def _limit(amount: int | None) -> Size | None:
    return None if amount is None else Size(amount, gap=" ")


def _memory(amount: int) -> Size:
    return Size(amount, gap=" ", suffix="bytes")


def _peak(job: Job) -> Size | None:
    """Return the peak memory, or None for a job that ended before it was measured."""
    return _memory(job.usage.peak_mem) if job.usage and job.usage.peak_mem else None


def _elements(name: str, *states: State) -> Field[Job]:
    def count(job: Job, context: CommandContext) -> int | None:
        if job.indices is None:
            return None
        return sum(n for state, n in context.cluster.counts(job.id).items() if state in states or not states)

    return Field(name, 6, count)


# Its value takes a simulation, so bjobs asks for all its jobs at once and fills in the cells.
ESTIMATED_START: Field[Job] = Field("estimated_start_time", 20, lambda *_: None, ("estart_time",))

_FIELDS: tuple[Field[Job], ...] = (
    Field("jobid", 7, lambda job, _: job.id, ("id",)),
    Field("jobindex", 8, lambda *_: 0, (), lambda _, index: str(index)),
    Field("stat", 5, shown_state),
    Field("user", 7, lambda job, _: job.spec.request.user),
    Field("user_group", 15, lambda job, _: job.spec.request.group, ("ugroup",)),
    Field("queue", 10, lambda job, _: job.spec.request.queue),
    Field("job_name", 10, shown_name, ("name",), lambda name, index: f"{name}[{index}]", keeps_end=True),
    Field("esub", 20, lambda job, _: " ".join(job.spec.esubs)),
    Field("job_description", 17, lambda job, _: job.spec.description, ("description",)),
    Field("proj_name", 11, lambda job, _: job.spec.request.project, ("proj", "project")),
    Field("job_group", 10, lambda job, _: job.spec.job_group, ("group",)),
    Field("job_priority", 12, lambda job, _: job.spec.request.priority, ("priority",)),
    Field("dependency", 15, lambda job, _: job.spec.dependency),
    Field("command", 15, lambda job, context: private(job, context, job.spec.program.command), ("cmd",)),
    Field("pre_exec_command", 16, lambda job, context: private(job, context, job.spec.program.pre_exec), ("pre_cmd",)),
    Field(
        "post_exec_command", 17, lambda job, context: private(job, context, job.spec.program.post_exec), ("post_cmd",)
    ),
    Field("image", 20, shown_image),
    Field("container_name", 20, _container_name),
    Field("pids", 20, lambda job, _: job.usage and (job.usage.pid or None)),
    Field("exit_code", 10, _exit_code),
    Field("exit_reason", 50, lambda job, _: reasons.termination(job)),
    Field("pend_reason", 11, _pend_reason),
    Field("suspend_reason", 50, lambda job, _: reasons.suspension(job)),
    Field("kill_reason", 50, lambda job, _: _kill_event(job, "detail")),
    Field("kill_issue_user", 15, lambda job, _: _kill_event(job, "by")),
    Field("interactive", 11, lambda job, _: "Y" if job.spec.program.interactive else "N"),
    Field("exclusive", 9, lambda job, _: "Y" if job.spec.request.exclusive else "N"),
    Field("from_host", 11, lambda job, _: job.spec.from_host),
    Field("first_host", 11, lambda job, _: job.run and job.run.allocation.buckets[0].host),
    Field("exec_host", 11, lambda job, context: ":".join(display.exec_hosts(context, job))),
    Field("nexec_host", 10, lambda job, _: len(text.exec_hosts(job)) or None),
    Field("ask_hosts", 30, lambda job, _: " ".join(job.spec.request.hosts)),
    Field("alloc_slot", 20, _alloc_slot),
    Field("nalloc_slot", 10, lambda job, _: slots(job) or 0),
    Field("slots", 5, lambda job, _: slots(job)),
    Field("nreq_slot", 10, lambda job, _: (job.spec.request.tasks or (1, 1))[0]),
    Field("min_req_proc", 12, lambda job, _: (job.spec.request.tasks or (1, 1))[0]),
    Field("max_req_proc", 12, lambda job, _: (job.spec.request.tasks or (1, 1))[1]),
    Field("gpu_num", 10, _gpu_count),
    Field("gpu_alloc", 30, _gpu_alloc),
    Field("submit_time", 15, lambda job, context: display.field_time(context, job.submitted)),
    Field("start_time", 15, lambda job, context: job.run and display.field_time(context, job.run.started)),
    Field("finish_time", 16, _finish_time),
    Field("specified_start_time", 20, lambda job, context: _moment(context, job.spec.begin), ("sstart_time",)),
    Field(
        "specified_terminate_time", 24, lambda job, context: _moment(context, job.spec.deadline), ("sterminate_time",)
    ),
    Field("time_left", 11, _time_left_text),
    Field("%complete", 11, _complete),
    Field("pend_time", 12, lambda job, context: int(pend_time(job, context.cluster.now))),
    Field("run_time", 15, lambda job, context: display.duration(context, int(job.run_time(context.cluster.now)))),
    Field("cpu_used", 10, lambda job, context: job.usage and display.duration(context, job.usage.cpu_time, 1)),
    Field("idle_factor", 11, idle_factor),
    Field("runtimelimit", 12, lambda job, _: _minutes(job.spec.request.run_limit), ("rtlimit",)),
    Field("estimated_run_time", 20, lambda job, _: _minutes(job.spec.request.run_estimate), ("ertime",)),
    Field("mem", 10, lambda job, _: job.usage and _memory(job.usage.mem)),
    Field("max_mem", 10, lambda job, _: _peak(job)),
    Field("memlimit", 10, lambda job, _: _limit(job.spec.request.mem_limit)),
    Field("avg_mem", 10, lambda job, _: _memory(job.usage.avg_mem) if job.usage and job.usage.avg_mem else None),
    Field("swap", 10, lambda job, _: job.usage and _memory(job.usage.peak_swap if job.outcome else job.usage.swap)),
    Field("nthreads", 10, lambda job, _: job.usage and (job.usage.threads or None)),
    Field("swaplimit", 10, lambda job, _: _limit(job.spec.program.swap_limit)),
    Field("corelimit", 10, lambda job, _: _limit(job.spec.program.core_limit)),
    Field("stacklimit", 10, lambda job, _: _limit(job.spec.program.stack_limit)),
    Field("filelimit", 10, lambda job, _: _limit(job.spec.program.file_limit)),
    Field("processlimit", 12, lambda job, _: job.spec.program.process_limit),
    Field("input_file", 10, lambda job, context: shown_path(job, context, job.spec.program.stdin)),
    Field("output_file", 11, lambda job, context: shown_path(job, context, job.spec.program.stdout)),
    Field("error_file", 10, lambda job, context: shown_path(job, context, job.spec.program.stderr)),
    Field("output_dir", 15, lambda job, context: shown_directory(job, context, job.spec.program.outdir)),
    Field("sub_cwd", 10, lambda job, context: private(job, context, job.spec.program.submit_dir)),
    Field("exec_cwd", 10, lambda job, context: job.run and exec_cwd(job, context)),
    Field("combined_resreq", 20, lambda job, context: context.cluster.requirement(job), ("cresreq",)),
    Field("effective_resreq", 20, lambda job, _: job.run and job.run.allocation.requirement, ("eresreq",)),
    _elements("njobs"),
    _elements("npend", State.PEND),
    _elements("nrun", State.RUN),
    _elements("ndone", State.DONE),
    _elements("nexit", State.EXIT),
    Field("application", 13, lambda job, _: job.spec.request.application or None, ("app",)),
    nothing("service_class", "sla"),
    ESTIMATED_START,
    Field("rsvid", 40, lambda job, _: job.spec.request.advance_reservation or None),
    *map(nothing, ("exec_home", "forward_cluster")),
)

JOB_FIELDS = Listing("bjobs", "JOBS", "LSB_BJOBS_FORMAT", "jobid stat:6 name:-20 delimiter=','", _FIELDS)
