"""Explains a started or finished job: its waits, why its host was chosen, what it used, and why it ended."""

import shlex
import signal
from collections.abc import Mapping
from contextlib import suppress

from xce.core.queries import TAKEN_BACK, WINDOW_CLOSED
from xce.core.scheduler.inspect import describe_choice, describe_hosts
from xce.explain.explanation import Cause, Receipt, Use, Wait
from xce.explain.text import Clock
from xce.model.container import RUNTIME_FAILED
from xce.model.job import CLIENT_LOST, OUTGROWN, Event, EventKind, Job, State, Term
from xce.model.reasons import Code
from xce.util.text import duration

_EVENTS_SHOWN = 10
_HOSTS_SHOWN = 5
_NOT_FOUND = 127  # the shell's exit code
_LEAST_MEASURED = 1.0  # seconds, below which the use of CPUs says nothing
_WAITED = {
    Code.NEW: "for the next scheduling session",
    Code.HELD: "on hold",
    Code.DEPENDENCY: "for its dependency",
    Code.BEGIN_TIME: "for its begin time",
    Code.PRE_EXEC_FAILED: "to try its pre-execution command again",
    Code.REQUEUED: "between reruns",
    Code.ARRAY_LIMIT: "for its array's running limit",
    Code.JOB_GROUP_LIMIT: "for its job group's limit",
    Code.SCHEDULING_DELAY: "for its queue's scheduling delay",
    Code.QUEUE_INACTIVE: "for its queue to be activated",
    Code.RUN_WINDOW: "for its queue's run window",
    Code.DISPATCH_WINDOW: "for its queue's dispatch window",
    Code.HOST_DISPATCH_WINDOW: "for a host's dispatch window",
    Code.HOST_SHORT_OF_MEMORY: "for a host that was short of memory",
    Code.INVALID: "for something that the configuration lacked",
    Code.LIMIT: "for room under limit {}",
    Code.HOST_LIMIT: "for room under a limit on hosts {}",
    Code.SHARED: "for {}",
    Code.RESOURCE: "for {}",
    Code.ORDER: "behind earlier jobs",
    Code.RESERVED: "behind another job's reservation",
    Code.ADVANCE_RESERVATION: "for an advance reservation to end",
    Code.HOST_ENDS: "for a host that lasts long enough",
    Code.ADVANCE_RESERVATION_INACTIVE: "for its advance reservation to begin",
    Code.ADVANCE_RESERVATION_FULL: "for slots of its advance reservation",
    Code.PREEMPTING: "for the jobs that it preempted to end",
    Code.SELECT: "for a host that it may use",
    Code.ACCEPT_INTERVAL: "for a host's accept interval",
    Code.EXCLUSIVE: "for hosts of its own",
    Code.SLOTS: "for free slots",
    Code.GPU: "for GPUs",
    Code.AFFINITY: "for free cores",
    Code.SPAN: "for hosts that fit its layout",
    Code.SEARCH_LIMIT: "for a search that was cut off",
    Code.NO_ALLOCATOR: "for an allocator that accepts it",
    Code.PLUGIN: "at a plugin's request",
    Code.ERROR: "on a failure in the scheduler",
    "unrecorded": "on causes that were lost in a restart",
}
_ENDED = {
    Term.OWNER: "its owner killed it",
    Term.ADMIN: "an administrator killed it",
    Term.RUNLIMIT: "it reached its run limit",
    Term.MEMLIMIT: "it went over its memory limit",
    Term.CPULIMIT: "it reached its CPU time limit",
    Term.SWAP: "it went over its swap limit",
    Term.PROCESSLIMIT: "it went over its process limit",
    Term.THREADLIMIT: "it went over its thread limit",
    Term.DEADLINE: "its termination time came",
    Term.PREEMPT: "it was preempted",
    Term.REQUEUE: "it was requeued",
    Term.CWD_NOTEXIST: "its working directory could not be entered",
    Term.PRE_EXEC_FAIL: "its pre-execution command failed",
    Term.ORPHAN: "its dependency could never be met",
    Term.LOST: "its host, or the process that watched it, was lost",
}


def waits(job: Job) -> list[Wait]:
    """The job's waits by cause, longest first."""
    longest_first = sorted(job.waits, key=lambda wait: -wait[1])
    return [Wait(cause, waited(cause), round(seconds, 3)) for cause, seconds in longest_first]


def waited(cause: str) -> str:
    """The end of "It waited ..."."""
    code, _, subject = cause.partition(":")
    return _WAITED.get(code, "on other causes").format(subject).rstrip()


def summary(job: Job, clock: Clock) -> str:
    ran, hosts = duration(job.run_time(clock.now)), describe_hosts(job.run.allocation) if job.run else ""
    if job.outcome and not job.run:
        if job.attempt:
            times = "once" if job.attempt == 1 else f"{job.attempt:,} times"
            return f"Job {job.label} started {times}, was requeued, and ended while it waited: {ending(job)}."
        return f"Job {job.label} never started: {ending(job)}."
    if job.outcome:
        if job.state is State.DONE and not job.outcome.term:
            return f"Job {job.label} succeeded after {ran} on {hosts}."
        return f"Job {job.label} ended after {ran} on {hosts}: {ending(job)}."
    if job.ending:
        return (
            f"Job {job.label} is being ended after {ran} on {hosts}: {why_ended(job.ending.term, job.ending.detail)}."
        )
    if causes := suspension(job):
        return f"Job {job.label} is suspended after {ran} on {hosts}: {causes[0].text}."
    return f"Job {job.label} has been running for {ran} on {hosts}."


def suspension(job: Job) -> list[Cause]:
    stops = [event for event in job.events if event.what in (EventKind.PREEMPTED, EventKind.STOPPED)]
    if job.state is State.USUSP:
        return [Cause("stopped", f"{stops[-1].by if stops else 'a user'} stopped it, and bresume lets it go on")]
    if job.state is not State.SSUSP:
        return []
    last = next((event for event in reversed(stops) if event.state is State.SSUSP), None)
    if last and last.detail.startswith(TAKEN_BACK):
        return [Cause(Code.HOST_BUSY, f"t{last.detail[1:-1]}; it goes on when the host is idle")]
    if last and last.detail.startswith(OUTGROWN):
        return [Cause(Code.HOST_SHORT_OF_MEMORY, f"i{last.detail[1:-1]}; it goes on when there is room")]
    if last and last.what is EventKind.STOPPED:
        return [
            Cause(Code.RUN_WINDOW, f"queue {job.spec.request.queue} left its run window, and it goes on in the next")
        ]
    by = last.detail.removeprefix("Displaced by ").rstrip(".") if last else "another job"
    return [Cause("preempted", f"it was preempted by {by}, and goes on when its slots are free")]


def receipt(job: Job, clock: Clock, is_privileged: bool) -> Receipt:
    run, outcome = job.run, job.outcome
    hosts = run.allocation.tasks_by_host() if run else {}
    choice = describe_choice(run.choice) if run and run.choice else ""
    ended = ""
    if outcome:
        term = f" ({outcome.term})" if outcome.term else ""
        how = f": {outcome.detail}" if outcome.detail and is_privileged else f": {ending(job)}"
        ended = f"at {clock.at(outcome.ended)}{term}{how}"
    container = job.spec.program.container
    inside = f"{container} (from {job.spec.sources().get('container')})" if container else ""
    return Receipt(hosts, choice, _use(job, clock.now), events(job, clock, is_privileged), ended, inside)


def unavailable_hosts(job: Job, unavailable: Mapping[str, str]) -> list[str]:
    """Notes on an unfinished job's unavailable hosts, and on what will happen to the job."""
    hosts = list(job.run.allocation.tasks_by_host()) if job.run and not job.outcome else []
    notes = [f"Host {host} is unavailable. {unavailable[host].rstrip('.')}." for host in hosts if host in unavailable]
    if not notes or job.ending or hosts[0] not in unavailable:
        return notes[:_HOSTS_SHOWN]
    if job.spec.rerunnable:
        outlook = "The job may run twice (-r), so it starts again elsewhere once the host's lease is over."
    else:
        outlook = "The job may not run twice, so it stays as it is until the host returns or bkill ends it."
    return [*notes[:_HOSTS_SHOWN], outlook]


def hints(job: Job) -> list[str]:
    failed = job.state is State.EXIT and job.run and job.outcome and job.outcome.exit_code is not None
    return (
        [f"For what it printed: bpeek {shlex.quote(job.label)}"] if failed and not job.spec.program.interactive else []
    )


def events(job: Job, clock: Clock, is_privileged: bool) -> list[str]:
    """The latest events. Their details may hold paths, which only the owner and the administrators may read."""

    def line(event: Event) -> str:
        by = f" by {'job ' * (event.what is EventKind.PREEMPTED)}{event.by}" if event.by else ""
        return f"{clock.at(event.time)} {event.what}{by}" + (
            f": {event.detail}" if event.detail and is_privileged else ""
        )

    return [line(event) for event in job.events[-_EVENTS_SHOWN:]]


def why_ended(term: Term, detail: str) -> str:
    if term is Term.PREEMPT and detail.startswith(WINDOW_CLOSED):
        return "its queue's run window closed"
    if term is Term.LOST and detail.startswith(CLIENT_LOST):
        return "its bsub did not reconnect after an outage"
    return _ENDED.get(term, "XCE ended it")


def ending(job: Job) -> str:
    assert job.outcome
    outcome = job.outcome
    if outcome.term:
        return why_ended(outcome.term, outcome.detail)
    if outcome.signal:
        with suppress(ValueError):
            return f"{signal.Signals(outcome.signal).name} killed it"
        return f"signal {outcome.signal} killed it"
    if outcome.exit_code == RUNTIME_FAILED and outcome.detail and job.spec.program.container:
        return "its container could not be started"
    if outcome.exit_code == _NOT_FOUND and outcome.detail:
        return f"a command was not found (exit code {_NOT_FOUND})"
    return "its command could not be run" if outcome.exit_code is None else f"it exited with code {outcome.exit_code}"


def _use(job: Job, now: float) -> list[Use]:
    if job.run is None:
        return []
    request, usage, ran, buckets = job.spec.request, job.usage, job.run_time(now), job.run.allocation.buckets
    # Use is measured where the command runs, so it is set against what was reserved there.
    first_host = [bucket for bucket in buckets if bucket.host == buckets[0].host]
    reserved = sum(hold.amount for bucket in first_host for hold in bucket.holds if hold.resource == "mem")
    cores = round(usage.cpu_time / ran, 2) if usage and usage.cpu_time and ran >= _LEAST_MEASURED else None
    return [
        Use("mem", job.run.asked_mem or reserved or request.mem_limit, (usage and usage.peak_mem) or None),
        Use("time", request.run_limit or request.run_estimate, round(ran, 3)),
        Use("cpu", sum(bucket.tasks for bucket in first_host), cores),
    ]
