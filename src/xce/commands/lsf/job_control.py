"""The commands that act on jobs: bkill, bstop, bresume, brequeue, brun, btop, bbot, bmod and bswitch."""

import signal
from collections.abc import Callable, Generator
from functools import partial
from itertools import islice
from typing import Any

from msgspec.structs import replace

from xce.commands import values
from xce.commands.command import FAILURE, PAUSE, Command, CommandContext, collect, error_message
from xce.commands.effects import Effect, Err, Out, Steps
from xce.commands.esub.hooks import find_hooks
from xce.commands.parsing import Option, clip
from xce.commands.selectors import FILTERS, JOBS, JobSelector, cleaned_test, parse_refs
from xce.commands.submit.modification import BMOD_OPTIONS, apply_changes, parse_changes
from xce.model.errors import NoSuchJob, WrongState, XceError
from xce.model.job import FINISHED, STARTED, WAITING, State
from xce.model.selection import JobRef
from xce.model.spec import MAX_TASKS

JOBS_IN_STEP = 200
MAX_POSITION = 10_000

_UNFINISHED = WAITING | STARTED
_SUSPENDED = frozenset({State.PSUSP, State.USUSP, State.SSUSP})
_STAT = {"run": frozenset({State.RUN}), "pend": WAITING, "susp": frozenset({State.USUSP, State.SSUSP})}
_NO_ID = "Job ID or one of '-J', '-u', '-q', '-g' and '-m' must be specified; 0 stands for all of your jobs"

Action = Callable[[JobRef], None]
Parts = Callable[[JobRef], list[JobRef]]
Targets = Generator[Effect, Any, list[JobRef]]


def _whole(ref: JobRef) -> list[JobRef]:
    return [ref]


def _targets(context: CommandContext, operands: list[str], states: frozenset[State]) -> Targets:
    """Find the jobs that a command acts on, by LSF's rules. Other clients are served during a long search.

    Filters other than -J select only the latest matching job, unless the id 0 is given. With any other id, -u, -q, -m
    and -J have no effect.
    """
    if operands and "0" not in " ".join(operands).split():
        options = [option for option in context.options if option.name not in ("-u", "-q", "-m", "-J")]
        context = CommandContext(context.call, context.cluster, options, operands)
    filtered = context.has("-stat", *(option.name for option in FILTERS))
    if not operands and not filtered:
        raise XceError(_NO_ID)
    selector = JobSelector(context, (yield from collect(parse_refs(operands))), states, skip_cleaned=True)
    if selector.refs and not filtered:
        return selector.refs
    in_part = context.has("-m", "-stat", "-q") or selector.indices is not None or any(r.indices for r in selector.refs)
    refs = yield from selector.find_refs(whole_arrays=not in_part)
    if refs and not operands and not context.has("-J", "-stat"):
        latest = max(ref.id for ref in refs)
        refs = [ref for ref in refs if ref.id == latest]
    if not refs and not selector.missing:
        name = context.values.get("-J")
        raise NoSuchJob() if name is None else NoSuchJob(f"Job <{name}> is not found")
    return refs + selector.missing


def _each(
    context: CommandContext, targets: Targets, act: Action, reply: str, error_suffix: str = "", parts: Parts = _whole
) -> Steps:
    """Apply `act` to each job in steps, print a line for each, and continue after errors."""
    refs = yield from targets
    code, rest, is_cleaned = 0, iter(refs), cleaned_test(context)
    while step := list(islice(rest, JOBS_IN_STEP)):
        done, failed, cause = [], [], None
        for ref in step:
            try:
                if is_cleaned(ref):
                    raise NoSuchJob()
                yield from _in_parts(act, parts(ref))
                done.append(reply.replace("{}", str(ref), 1) + "\n")
            except XceError as error:
                failed.append(f"Job <{ref}>: {error_message(str(error), error_suffix)}\n")
                cause = cause or error
            if context.cluster.needs_commit:
                yield PAUSE
        if done:
            yield Out("".join(done))
        if failed:
            yield Err("".join(failed), cause)
            code = FAILURE
    return code


def _in_parts(act: Action, parts: list[JobRef]) -> Generator[Effect, Any, None]:
    """Apply `act` to the parts of one job, with a pause between them. It is enough that one has suitable elements."""
    errors: list[XceError] = []
    for number, part in enumerate(parts):
        if number:
            yield PAUSE
        try:
            act(part)
        except (NoSuchJob, WrongState) as error:
            errors.append(error)
        except XceError as error:
            if len(errors) == number:
                raise
            raise XceError(f"Only some of its elements have been changed. {error}") from None
    if len(errors) == len(parts):
        raise next((error for error in errors if isinstance(error, WrongState)), errors[0])


def _last_first(context: CommandContext) -> Parts:
    """Parts in an order in which an array's waiting elements do not take the slots that its running ones free."""
    return lambda ref: context.cluster.parts(ref, with_finished=False)[::-1]


def _bkill(context: CommandContext) -> Steps:
    cluster, user = context.cluster, context.call.user
    if context.has("-l"):
        yield Out(" ".join(s.name.removeprefix("SIG") for s in sorted(signal.Signals) if s < signal.SIGRTMIN) + "\n")
        return 0
    states = _STAT.get(context.values["-stat"]) if context.has("-stat") else _UNFINISHED
    if states is None:
        raise XceError("-stat takes run, pend or susp")
    if not context.has("-s"):
        reason = values.label(context.values.get("-C", ""))

        def kill(ref: JobRef) -> None:
            cluster.kill(user, ref, as_done=context.has("-d"), reason=reason, at_once=context.has("-r"))

        targets = _targets(context, context.operands, states)
        return (yield from _each(context, targets, kill, "Job <{}> is being terminated", parts=_last_first(context)))
    if context.has("-r"):
        raise XceError("-r cannot be used with -s")
    number = values.signal_number(context.values["-s"])

    def send(ref: JobRef) -> None:
        cluster.signal(user, ref, number)

    targets = _targets(context, context.operands, states)
    return (yield from _each(context, targets, send, "Job <{}> is being signaled", parts=_last_first(context)))


def _bstop(context: CommandContext) -> Steps:
    targets = _targets(context, context.operands, _UNFINISHED - {State.PSUSP, State.USUSP})

    def stop(ref: JobRef) -> None:
        context.cluster.stop(context.call.user, ref)

    return _each(context, targets, stop, "Job <{}> is being stopped", parts=_last_first(context))


def _bresume(context: CommandContext) -> Steps:
    targets = _targets(context, context.operands, _SUSPENDED - {State.SSUSP})

    def resume(ref: JobRef) -> None:
        context.cluster.resume(context.call.user, ref)

    parts = partial(context.cluster.parts, with_finished=False)
    return _each(context, targets, resume, "Job <{}> is being resumed", parts=parts)


def _brequeue(context: CommandContext) -> Steps:
    flags = {"-d": {State.DONE}, "-e": {State.EXIT}, "-r": STARTED, "-a": STARTED | FINISHED}
    states = frozenset[State]().union(*(flags[name] for name in context.values if name in flags)) or STARTED

    def requeue(ref: JobRef) -> None:
        context.cluster.requeue(context.call.user, ref, states=states, hold=context.has("-H"))

    targets = _targets(context, context.operands, states)
    parts = partial(context.cluster.parts, with_finished=bool(states & FINISHED))
    return _each(context, targets, requeue, "Job <{}> is being requeued", parts=parts)


def _mover(end: str) -> Callable[[CommandContext], Steps]:
    def move(context: CommandContext) -> Steps:
        if len(context.operands) > 2:
            raise XceError("Give one job, and at most one position")
        try:
            position = values.integer(context.operands[1], MAX_POSITION) if context.operands[1:] else 1
        except XceError as error:
            raise XceError(f"Position: {error}") from None
        return _each(
            context,
            _targets(context, context.operands[:1], WAITING),
            lambda ref: context.cluster.move(context.call.user, ref, to_top=end == "top", position=position),
            f"Job <{{}}> has been moved to position {position} from {end}.",
        )

    return move


def _brun(context: CommandContext) -> Steps:
    if len(context.operands) != 1:
        raise XceError("Give one job ID, or one element of an array")
    hosts = _hosts_with_tasks(context.values.get("-m", ""))

    def force(ref: JobRef) -> None:
        context.cluster.force(
            context.call.user, ref, hosts, by_free_slots=context.has("-c"), ignore_run_windows=context.has("-f")
        )

    return _each(context, collect([JobRef.parse(context.operands[0])]), force, "Job <{}> is being forced to run.")


def _hosts_with_tasks(text: str) -> dict[str, int | None]:
    """Parse brun's `HOST[#TASKS] ...`. A host that is named n times gets n tasks."""
    counts: dict[str, list[int | None]] = {}
    for word in text.split():
        name, has_count, count = word.partition("#")
        try:
            counts.setdefault(name, []).append(values.integer(count, MAX_TASKS) if has_count else None)
        except XceError as error:
            raise XceError(f"-m {clip(word)}: {error}") from None
    if not counts:
        raise XceError("The hosts must be specified with -m")
    return {name: given[0] if len(given) == 1 else sum(n or 1 for n in given) for name, given in counts.items()}


def _bswitch(context: CommandContext) -> Steps:
    if not context.operands:
        raise XceError("The destination queue must be specified")
    queue = context.cluster.config.known_queue(context.operands[0]).name

    def switch(ref: JobRef) -> None:
        context.cluster.modify(
            context.call.user, ref, lambda spec: replace(spec, request=replace(spec.request, queue=queue))
        )

    return _each(
        context,
        _targets(context, context.operands[1:], _UNFINISHED),
        switch,
        f"Job <{{}}> is switched to queue <{queue}>",
    )


def _bmod(context: CommandContext) -> Steps:
    if not context.operands:
        raise XceError("Job ID must be specified")
    call, cluster = context.call, context.cluster
    hooks = yield from find_hooks(cluster.config, "bmod", call.conf_dir)
    builder = yield from parse_changes(context, has_esubs=bool(hooks))
    if hooks:
        checked = yield from hooks.check_modification(call.key or "", builder)
    modified: dict[int, JobRef] = {}

    def modify(ref: JobRef) -> None:
        cluster.modify(call.user, ref, partial(apply_changes, builder))
        modified[ref.id] = ref

    # Here -J, -q and the like are changes, so only the operands choose jobs.
    targets = _targets(
        CommandContext(context.call, context.cluster, [], context.operands), context.operands, _UNFINISHED
    )
    reply = "Parameters of job <{}> are being changed"
    code = yield from _each(context, targets, modify, reply, BMOD.error_suffix)
    if hooks:
        for ref in modified.values():
            for job in cluster.find(ref)[:1]:
                yield from hooks.report(checked, job)
    if builder.warnings:
        yield Err(builder.warning_text())
    if context.call.stderr_is_terminal and (notices := dict.fromkeys(builder.all_notes())):
        yield Err("".join(f"Note: {notice}.\n" for notice in notices))
    return code


BMOD = Command(
    "bmod",
    JOBS,
    "Change jobs with bsub's options. An option followed by n, such as -Wn, removes that setting.",
    _bmod,
    BMOD_OPTIONS,
    error_suffix="Job not modified.",
)

JOB_CONTROL = (
    Command(
        "bkill",
        JOBS,
        "End jobs, or signal them. Without an id or -J, filters select only the latest job; with 0, all that match.",
        _bkill,
        (
            Option("-s", "SIGNAL", "send this signal, by name or number", True),
            Option("-d", "", "record the job as DONE"),
            Option("-l", "", "list the signals' names"),
            Option("-stat", "STATE", "jobs that are in run, pend or susp"),
            Option("-r", "", "record the end and free the slots at once, without waiting for the processes"),
            Option("-b", "", "accepted: many jobs are always killed in bulk"),
            Option("-C", "REASON", "record why, for bhist -l and bjobs -o kill_reason"),
            *FILTERS,
        ),
    ),
    Command("bstop", JOBS, "Suspend running jobs and hold pending ones.", _bstop, FILTERS),
    Command("bresume", JOBS, "Resume jobs that were stopped or held.", _bresume, FILTERS),
    Command(
        "brequeue",
        JOBS,
        "Send jobs back to their queue: those that have started, by default.",
        _brequeue,
        (
            Option("-r", "", "running and suspended jobs"),
            Option("-d", "", "jobs that ended as DONE"),
            Option("-e", "", "jobs that ended as EXIT"),
            Option("-a", "", "all of these"),
            Option("-H", "", "hold them until bresume"),
            *FILTERS,
        ),
    ),
    Command(
        "brun",
        "ID | ID[INDEX]",
        "Start a pending or finished job now, whatever its requirements and the limits say. For administrators.",
        _brun,
        (
            Option("-m", "HOSTS", "where, as 'HOST[#TASKS] ...'; the hosts are filled in this order", True),
            Option("-c", "", "fill each host up to its free slots, not to all of its slots"),
            Option("-f", "", "do not suspend the job outside its queue's run windows"),
            Option("-b", "", "start from the beginning, as every job does: there are no checkpoints"),
        ),
    ),
    Command("btop", "ID [POSITION]", "Move a pending job to the front, or near it.", _mover("top"), FILTERS),
    Command("bbot", "ID [POSITION]", "Move a pending job to the back, or near it.", _mover("bottom"), FILTERS),
    Command("bswitch", f"QUEUE {JOBS}", "Move unfinished jobs to another queue.", _bswitch, FILTERS),
    BMOD,
)
