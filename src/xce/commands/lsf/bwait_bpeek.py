"""bwait and bpeek: wait for a condition on jobs, and print a job's output."""

from typing import Literal

from xce.commands import values
from xce.commands.command import Command, CommandContext
from xce.commands.effects import Err, Out, Peek, ResumePoint, Steps, Wait
from xce.commands.parsing import Option
from xce.commands.selectors import FILTERS, RECENT, JobSelector, parse_refs
from xce.model.dependency import job_ids
from xce.model.errors import NoSuchJob, NotPermitted, WrongState, XceError
from xce.protocol.cluster import Truth

TIMED_OUT = 1
NEVER_SATISFIED = 2
_CHECK_ONLY = -1  # as a Peek's `last`: copy nothing, and only say whether the stream has a readable file of its own


def _bwait(context: CommandContext) -> Steps:
    cluster = context.cluster
    if not context.has("-w"):
        raise XceError("A condition must be specified, such as -w 'ended(7)'")
    written = values.ascii_punctuation(context.values["-w"])
    try:
        until = cluster.now + values.duration(context.values["-t"]) if context.has("-t") else None
    except XceError as error:
        raise XceError(f"-t: {error}") from None
    if until is not None and (waited := context.call.environment.get("XCE_WAITED", "")).isdecimal():
        until -= int(waited[:9])  # seconds that the client waited before it reconnected
    condition = cluster.resolve(context.call.user, written)
    jobs = job_ids(condition)
    if context.call.resume is not None and cluster.truth(condition) is Truth.NOT_YET:
        yield ResumePoint("waiting", until)
    while (truth := cluster.truth(condition)) is Truth.NOT_YET:
        if until is not None and cluster.now >= until:
            yield Err(f"{written}: Wait condition is not satisfied before the timeout\n")
            return TIMED_OUT
        yield Wait(jobs, until, lambda: cluster.truth(condition) is not Truth.NOT_YET)
    if truth is Truth.NEVER:
        yield Err(f"{written}: Wait condition is never satisfied\n")
        return NEVER_SATISFIED
    return 0


def _bpeek(context: CommandContext) -> Steps:
    if len(context.operands) > 1:
        raise XceError("Give one job at a time")
    call, follow = context.call, context.has("-f")
    resumed_stream, _, resumed_job = (call.resume or "").partition(" ")
    refs = parse_refs([resumed_job] if resumed_job else context.operands)
    selector = JobSelector(context, refs, since=context.cluster.now - RECENT)
    job = max(selector.records(), key=lambda job: (job.id, job.run is not None, job.index), default=None)
    if job is None:
        raise NoSuchJob(f"Job <{selector.missing[0]}> is not found") if selector.missing else NoSuchJob()
    if not context.may_see(job):
        raise NotPermitted(f"Job <{job.label}>: User permission denied")
    if job.progress:
        raise WrongState(f"Job <{job.label}> is a sweep: 'xce map --attach {job.id}' prints its output")
    if job.run is None and job.outcome and job.attempt:
        raise WrongState(f"Job <{job.label}>: Job was requeued, and ended before it started again")
    if job.run is None:
        raise WrongState(f"Job <{job.label}>: " + ("Job ended before it started" if job.outcome else "Not yet started"))
    if job.spec.program.interactive and not job.spec.program.stdout:
        raise WrongState(f"Job <{job.label}> is interactive: its output goes to its bsub, and is not kept")
    last = values.integer(context.values["-c"], 2**53) if context.has("-c") else 0
    program = job.spec.program
    streams: list[Literal["stdout", "stderr"]] = ["stdout"]
    if program.stderr is not None:
        streams.append("stderr")
    is_resumable = follow and call.resume is not None
    for name in streams[resumed_stream == "stderr" :]:
        # The same name is two files if it is a directory, which only the execution host can tell.
        is_same_name = name == "stderr" and program.stderr == program.stdout
        if is_same_name and name != resumed_stream and (yield Peek(job, name, last=_CHECK_ONLY)):
            break
        if is_resumable:
            yield ResumePoint(f"{name} {job.label}")
        yield Out(("\n" if name == "stderr" else "") + f"<< output from {name} >>\n")
        offset = call.resume_offset if name == resumed_stream else None
        if problem := (yield Peek(job, name, follow, last, is_resumable, bool(call.resume), offset)):
            raise XceError(f"Job <{job.label}>: {problem}")
    return 0


BWAIT_BPEEK = (
    Command(
        "bwait",
        "",
        "Wait for a condition on jobs. Exits with 0 when it holds, 1 on timeout and 2 if it never can.",
        _bwait,
        (
            Option("-w", "CONDITION", "as for bsub -w: done(7) && ended(prep)"),
            Option("-t", "MINUTES", "give up after this long"),
        ),
    ),
    Command(
        "bpeek",
        "[ID | ID[INDEX]]",
        "Print a job's output, while it runs or afterwards: your latest job's by default.",
        _bpeek,
        (
            Option("-f", "", "keep printing until the job ends"),
            Option("-c", "BYTES", "begin this far before the end"),
            *FILTERS,
        ),
    ),
)
