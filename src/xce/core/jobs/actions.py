"""What owners and administrators do to jobs: kill, signal, stop, resume, requeue, move, force, post and modify."""

import signal
from collections.abc import Callable, Iterable, Mapping
from heapq import nlargest, nsmallest
from itertools import islice
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from xce.core.dependencies.tracker import Dependencies
from xce.core.jobs.admission import Admission, check_times
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.lifecycle import Lifecycle
from xce.core.jobs.store import JobStore
from xce.core.scheduler.placement.forced import forced_allocation
from xce.core.scheduler.queue.request_classes import job_order, place_of
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.resources.ledger import Charge, Quota
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.errors import NoSuchJob, NotPermitted, WrongState, XceError
from xce.model.job import FINISHED, STARTED, WAITING, Ending, Event, EventKind, Job, Message, Run, State, Term
from xce.model.orders import AttemptId, SetLimits, Signal
from xce.model.selection import JobRef
from xce.model.spec import JobSpec, Program, Request

Part = TypeVar("Part", bound=Struct)

_UNFINISHED = WAITING | STARTED
_FATAL = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
_CHANGEABLE_ONCE_STARTED = frozenset(
    {"queue", "project", "group", "priority", "run_limit", "run_estimate", "mem_limit"}
    | {
        "name",
        "description",
        "job_group",
        "array_limit",
        "deadline",
        "rerunnable",
        "requeue_exit_values",
        "notify",
        "notify_address",
        "mail_report",
        "ignored",
        "window_signal",
        "pending_limit",
        "eligible_pending_limit",
    }
)
# Whoever could change these could act as the job's owner.
_OWNERS_OWN = frozenset(
    name
    for name in (*Program.__struct_fields__, "notify_address")
    if not name.endswith("_limit") and name not in ("warning", "mail_report")
)

MAX_MESSAGES = 128  # of one job
MAX_MESSAGE_LENGTH = 512

_WAYS_TO_REQUEUE = {State.EXIT: "brequeue -e runs failed jobs again", State.DONE: "brequeue -d runs done jobs again"}


class JobActions:
    def __init__(
        self,
        records: JobStore,
        dependencies: Dependencies,
        eligibility: Eligibility,
        lifecycle: Lifecycle,
        scheduler: Scheduler,
        timers: Timers,
    ) -> None:
        self._records, self._dependencies, self._eligibility = records, dependencies, eligibility
        self._lifecycle, self._scheduler, self._timers = lifecycle, scheduler, timers

    def _check_owner(self, by: str, job: Job) -> None:
        if by != job.spec.request.user and by not in self._scheduler.config.admins:
            raise NotPermitted()

    def _targets(self, by: str, ref: JobRef, states: Iterable[State] = _UNFINISHED, otherwise: str = "") -> list[Job]:
        jobs = self._records.unfinished(ref)
        if not jobs:
            raise WrongState("Job has already finished") if self._records.finished(ref) else NoSuchJob()
        self._check_owner(by, jobs[0])
        jobs = [job for job in jobs if job.state in states]
        if not jobs:
            raise WrongState(otherwise)
        return jobs

    def _take(self, job: Job, ref: JobRef) -> Job:
        """Withdraw the elements of a waiting record that `ref` names. The others go on waiting."""
        self._eligibility.withdraw(job)
        if job.indices is None or ref.indices is None:
            return job
        chosen, rest = job.indices.split(ref.indices)
        if not rest:
            return job
        part = self._records.split(job, chosen, rest)
        self._eligibility.admit(job)
        return part

    def _change_waiting(self, job: Job, ref: JobRef, change: Callable[[Job], None]) -> None:
        job = self._take(job, ref)
        change(job)
        self._eligibility.admit(job)

    def kill(self, by: str, ref: JobRef, as_done: bool, reason: str = "", at_once: bool = False) -> None:
        lifecycle, then = self._lifecycle, State.DONE if as_done else State.EXIT
        for job in self._targets(by, ref):
            if job.run is None:
                self._kill_waiting(by, job, ref, then, reason)
                continue
            if lifecycle.can_terminate(job, _killer(by, job)):
                lifecycle.note(job, EventKind.KILLED, by, reason)
                lifecycle.terminate(job, Ending(_killer(by, job), then, by=by))
            if at_once and not job.progress:
                lifecycle.remove(job)

    def _kill_waiting(self, by: str, job: Job, ref: JobRef, then: State, reason: str = "") -> None:
        job = self._take(job, ref)
        self._lifecycle.note(job, EventKind.KILLED, by, reason)
        self._lifecycle.finish_unstarted(job, then, _killer(by, job))

    def signal(self, by: str, ref: JobRef, number: int) -> None:
        if number == signal.SIGSTOP or (number == signal.SIGTSTP and self._is_parallel(ref)):
            return self.stop(by, ref)
        if number == signal.SIGCONT:
            return self.resume(by, ref)
        for job in self._targets(by, ref, _UNFINISHED if number in _FATAL else STARTED, "Job has not started yet"):
            if job.run is None:
                self._kill_waiting(by, job, ref, State.EXIT)
            elif job.progress and number in _FATAL:  # the next item would only take the place of the one that it ends
                self.kill(by, ref, as_done=False)
            elif job.progress:
                self._lifecycle.sweeps.signal(job, number)
            else:
                self._lifecycle.note(job, EventKind.SIGNALLED, by, _signal_name(number))
                self._lifecycle.orders.append(Signal(AttemptId.of(job), number))
        return None

    def _is_parallel(self, ref: JobRef) -> bool:
        return any(
            job.run and not job.progress and job.run.allocation.tasks > 1 for job in self._records.unfinished(ref)
        )

    def stop(self, by: str, ref: JobRef) -> None:
        lifecycle = self._lifecycle
        for job in self._targets(by, ref, (State.PEND, State.RUN, State.SSUSP), "Job is already suspended"):
            if job.run is None:
                self._change_waiting(job, ref, lambda job: lifecycle.note(job, EventKind.HELD, by, state=State.PSUSP))
            elif not job.ending:
                lifecycle.suspend(job, EventKind.STOPPED, by, State.USUSP)

    def resume(self, by: str, ref: JobRef) -> None:
        lifecycle = self._lifecycle
        for job in self._targets(by, ref, (State.PSUSP, State.USUSP), "Job has not been suspended by a user"):
            if job.run is None:
                self._change_waiting(
                    job, ref, lambda job: lifecycle.note(job, EventKind.RELEASED, by, state=State.PEND)
                )
            elif job.preempted:
                lifecycle.suspend(job, EventKind.RESUMED, by, State.SSUSP, "It waits for its slots.")
            else:
                lifecycle.resume(job, by)

    def requeue(
        self, by: str, ref: JobRef, states: frozenset[State], hold: bool, admission: Admission, is_forced: bool = False
    ) -> None:
        records, then = self._records, State.PSUSP if hold else State.PEND
        jobs = records.unfinished(ref)
        jobs += records.finished(ref) if states & FINISHED or not jobs else []
        if not jobs:
            raise NoSuchJob()
        self._check_owner(by, jobs[0])
        chosen = [job for job in jobs if job.state in states - WAITING]
        if not chosen:
            now_is = ", ".join(sorted({job.state for job in jobs}))
            ways = [way for state, way in _WAYS_TO_REQUEUE.items() if any(job.state is state for job in jobs)]
            raise WrongState("; ".join([f"Job is in {now_is}, not in {' or '.join(sorted(states))}", *ways]))
        if chosen[0].progress:
            raise WrongState(f"A sweep cannot be requeued. 'xce map --rerun {ref.id}' runs what did not succeed")
        if chosen[0].spec.program.interactive:
            raise WrongState("An interactive job cannot be requeued")
        if not is_forced and (count := sum(_count_named(job, ref) for job in chosen if job.outcome)):
            admission.check_pending(chosen[0].spec.request.user, count, records)
        # A finished job comes back on today's terms, as a new one would.
        specs = {j.key: admission.admit(_without_failures(j.spec), self._timers.now) for j in chosen if j.outcome}
        for job in chosen:
            if outcome := job.outcome:
                how = f"as {job.state}" + (f", with code {outcome.exit_code}" if outcome.exit_code else "")
                revived = records.revive(job, ref.indices, then)
                revived.events += (Event(outcome.ended, EventKind.ENDED, job.state, "", how),)
                revived.spec, revived.retries, revived.pre_exec_failures = specs[job.key], 0, 0
                revived.retry_at = None
                self._lifecycle.requeue(revived, then, "", by)
            else:
                self._lifecycle.terminate(job, Ending(Term.REQUEUE, then, by=by))

    def move(self, by: str, ref: JobRef, to_top: bool, position: int = 1) -> None:
        """An owner reorders only their own jobs; an administrator's job passes everybody's."""
        jobs = self._targets(by, ref, WAITING, "Job has already started")
        lines = self._scheduler.pending.classes.values()
        if to_top and by not in self._scheduler.config.admins:
            own = (by, jobs[0].spec.request.queue)  # an old job in another queue must not lend its place
            ends = [line.entries[0].position for line in lines if (line.request.user, line.request.queue) == own]
        else:
            ends = [line.entries[0 if to_top else -1].position for line in lines]
        places = [*ends, *map(place_of, jobs)]
        place = (min(places) - 1 or -1) if to_top else (max(places) + 1 or 1)

        def move(job: Job) -> None:
            job.rank = place
            self._lifecycle.note(job, EventKind.MOVED, by, where)

        end, step = ("top", -1) if to_top else ("bottom", 1)
        where = f"to the {end}" if position == 1 else f"to position {position} from the {end}"
        outer = self._nearest_the_end(by, jobs, to_top, position - 1)
        for job in jobs:
            self._change_waiting(job, ref, move)
        for job in reversed(outer):  # they stay between it and the end, in their order
            place = place + step or step
            self._eligibility.withdraw(job)
            job.rank = place
            self._records.touch(job)
            self._eligibility.admit(job)

    def _nearest_the_end(self, by: str, moved: list[Job], to_top: bool, count: int) -> list[Job]:
        """The first or last eligible jobs of the moved one's queue: everybody's for an administrator."""
        queue, is_admin, keys = moved[0].spec.request.queue, by in self._scheduler.config.admins, {j.key for j in moved}
        entries = (
            entry
            for line in (self._scheduler.pending.classes.values() if count else ())
            if line.request.queue == queue and (is_admin or line.request.user == by)
            for entry in islice(line.entries if to_top else reversed(line.entries), count + len(keys))
            if not entry.job.chunk and entry.job.key not in keys
        )
        return [entry.job for entry in (nsmallest if to_top else nlargest)(count, entries, key=job_order)]

    def force(
        self,
        by: str,
        ref: JobRef,
        hosts: Mapping[str, int | None],
        by_free_slots: bool,
        ignore_run_windows: bool,
        admission: Admission,
    ) -> None:
        """Start one waiting or finished job now. Nothing changes unless it does start."""
        scheduler, now = self._scheduler, self._timers.now
        job = self._job_to_force(ref)
        for host in hosts:
            self._check_can_force_on(host)
        spec = admission.admit(_without_failures(job.spec), now) if job.outcome else job.spec
        try:
            demand = scheduler.scheduler_state.compiler.compile(spec.request)
        except PluginError as error:
            raise XceError(str(error)) from None
        allocation = forced_allocation(scheduler.scheduler_state.ledgers, demand, hosts, by_free_slots)
        if job.outcome:
            self.requeue(by, ref, FINISHED, False, admission, is_forced=True)
        job = self._take(self._records.unfinished(ref)[0], ref)
        if job.state is State.PSUSP:
            self._lifecycle.note(job, EventKind.RELEASED, by, state=State.PEND)
        job.condition = None
        run = Run(now, allocation, forced_by=by, ignores_run_windows=ignore_run_windows)
        self._lifecycle.start(job, run, {}, ())

    def _job_to_force(self, ref: JobRef) -> Job:
        job = self._records.any_unfinished(ref.id) or next(self._records.each_finished(ref.id), None)
        if job and job.indices and not (ref.indices and len(ref.indices) == 1):
            raise XceError(f"Name one element of the array, such as {ref.id}[{job.index}]")
        job = next(iter(self._records.find(ref)), None)
        if job is None:
            raise NoSuchJob()
        if job.progress:
            raise WrongState("A sweep cannot be forced to run")
        if job.state in STARTED:
            raise WrongState("Job has already started")
        return job

    def _check_can_force_on(self, host: str) -> None:
        scheduler = self._scheduler
        scheduler.config.known_hosts((host,))
        if host not in scheduler.config.hosts:
            raise XceError(f"{host} is a host group; name its hosts")
        if host in scheduler.unavailable:
            raise XceError(f"Host {host} is unavailable")
        if host in scheduler.reclaimed:
            raise XceError(f"Host {host} is busy, because its owner needs it")

    def post(self, by: str, ref: JobRef, index: int, text: str) -> None:
        """Set a message of each unfinished element that `ref` names, or else of one finished job or element."""
        if not 0 <= index < MAX_MESSAGES:
            raise XceError(f"A message's index must be from 0 to {MAX_MESSAGES - 1}")
        if len(text) > MAX_MESSAGE_LENGTH:
            raise XceError(f"A message may have {MAX_MESSAGE_LENGTH} characters, and this has {len(text):,}")
        message = Message(index, by, self._timers.now, text)

        def post(job: Job) -> None:
            messages = {each.index: each for each in (*job.messages, message)}
            job.messages = tuple(messages[each] for each in sorted(messages))
            self._records.touch(job)

        if self._records.unfinished(ref):
            for job in self._targets(by, ref):
                self._change_waiting(job, ref, post) if job.count > 1 and ref.indices else post(job)
        else:
            job = self._split_finished(by, ref)
            post(job)
            self._records.rewrite_finished(job)

    def _split_finished(self, by: str, ref: JobRef) -> Job:
        """A copy of a finished record, for the one job or element that `ref` names."""
        first = next(self._records.each_finished(ref.id), None)
        if first and first.indices and not (ref.indices and len(ref.indices) == 1):
            raise WrongState(f"Job has already finished; name one element, such as {ref.id}[{first.index}]")
        job = next(iter(self._records.finished(ref)), None)
        if job is None:
            raise NoSuchJob()
        self._check_owner(by, job)
        if job.indices is None or ref.indices is None:
            return replace(job)
        chosen, rest = job.indices.split(ref.indices)
        if rest:
            self._records.rewrite_finished(replace(job, indices=rest))
        return replace(job, indices=chosen)

    def modify(self, by: str, ref: JobRef, change: Callable[[JobSpec], JobSpec], admission: Admission) -> None:
        jobs = self._targets(by, ref)
        is_under_way = all(job.run for job in jobs)
        edits = []
        for job in jobs:
            changes = _changes_to(job.spec.as_submitted(), change)
            _check_changeable(by, ref, job.spec, changes)
            live = {name: value for name, value in changes.items() if name in _CHANGEABLE_ONCE_STARTED}
            if live != changes and is_under_way:
                raise WrongState("Job has started: only its limits, queue, project, priority and labels can change now")
            if changes := live if job.run else changes:
                edits.append((job, changes, self._changed_spec(job, changes, admission)))
        for job, _, new in edits:
            if job.run and not job.progress:
                self._check_share_account(by, job.spec.request, new.request)
        self._check_room([(job, new.request) for job, _, new in edits if job.run and not job.progress])
        condition = None
        if spec := next((new for _, changes, new in edits if changes.get("dependency")), None):
            assert spec.dependency
            now = self._timers.now
            condition = self._dependencies.resolve(spec.request.user, spec.dependency, now, spec.array, ref.id)
        for job, changes, new in edits:
            if job.run is None:
                taken = self._take(job, ref)
                taken.condition = condition if "dependency" in changes else taken.condition
                self._apply(taken, new, by, changes)
                self._eligibility.admit(taken)
            elif job.progress:  # its next leases follow
                self._apply(job, new, by, changes)
                self._eligibility.stirred.add(job.id)
            else:
                self._apply(job, new, by, changes)
                self._scheduler.update(job)
                if changes.keys() & {"run_limit", "mem_limit", "queue"}:
                    self._lifecycle.orders.append(
                        SetLimits(AttemptId.of(job), new.request.run_limit, new.request.mem_limit)
                    )

    def _changed_spec(self, job: Job, changes: dict[str, Any], admission: Admission) -> JobSpec:
        old = job.spec.as_submitted() if "queue" in changes else job.spec
        spec = replace(
            _with(old, changes),
            request=_with(old.request, changes),
            program=_with(old.program, changes),
            inherited=tuple(limit for limit in old.inherited if limit not in changes),
        )
        if "requeue_exit_values" in changes and not job.run:
            spec = replace(spec, request=replace(spec.request, excluded_hosts=()))
        if spec.request != job.spec.request:
            spec = admission.completed(spec)
            if spec.request.queue != old.request.queue:
                admission.check_open(spec.request.queue)
                if job.run and not job.progress:
                    self._check_switch(job, spec)
        if changes.keys() & {"begin", "deadline"}:
            check_times(spec, self._timers.now)
        return spec

    def _check_switch(self, job: Job, spec: JobSpec) -> None:
        """A started job keeps its hosts and tasks, and a change of queue must not be the end of it."""
        assert job.run
        config, allocation, request = self._scheduler.config, job.run.allocation, spec.request
        queue = config.queues[request.queue]
        if queue.hosts and not config.expand_hosts(queue.hosts).issuperset(allocation.tasks_by_host()):
            raise XceError(f"The job runs on a host that is not used by the queue {queue.name}")
        if queue.max_tasks and allocation.tasks > queue.max_tasks:
            raise XceError(
                f"The job runs {allocation.tasks:,} tasks, and queue {queue.name} allows {queue.max_tasks:,}"
            )
        used = {"run_limit": job.run_time(self._timers.now), "mem_limit": job.usage.mem if job.usage else 0}
        for limit in spec.inherited:
            if used[limit] >= getattr(request, limit):
                raise XceError(
                    f"The job is past the {limit.replace('_', '').upper()} that queue {queue.name} would set"
                )

    def _check_share_account(self, by: str, old: Request, new: Request) -> None:
        """A user could otherwise start jobs on one project's or group's shares, and have another pay for them."""
        config, consumer = self._scheduler.config, self._scheduler.fair_share.consumer
        is_fair = any((queue.picker or config.picker) == "fairshare" for queue in config.queues.values())
        if is_fair and by not in config.admins and consumer(old) != consumer(new):
            raise NotPermitted("Job has started: only an administrator may move its use to another project or group")

    def _check_room(self, moves: list[tuple[Job, Request]]) -> None:
        """Started jobs may not move to where a limit has no room for them all."""
        scheduler_state = self._scheduler.scheduler_state
        wanted: dict[Quota, list[Charge]] = {}
        for job, request in moves:
            assert job.run
            allocation, before = job.run.allocation, job.spec.request
            for quota in scheduler_state.limits.quotas(request):
                if quota not in scheduler_state.limits.quotas(before):
                    wanted.setdefault(quota, []).extend(scheduler_state.ledgers.against(quota, allocation, 0))
        for quota, charges in wanted.items():
            if not scheduler_state.ledgers.live.covers(charges):
                raise XceError(f"There is no room for the job under {quota.label}")

    def _apply(self, job: Job, spec: JobSpec, by: str, changes: dict[str, Any]) -> None:
        before, job.spec = job.spec, spec
        if changes.keys() == {"queue"}:
            self._lifecycle.note(
                job, EventKind.SWITCHED, by, f"from <{before.request.queue}> to <{spec.request.queue}>"
            )
        else:
            self._lifecycle.note(job, EventKind.MODIFIED, by, ", ".join(changes).replace("_", " "))
        self._records.note_name(job)
        self._lifecycle.announce(job)
        if "deadline" in changes:
            self._lifecycle.watch_deadline(job)


def _count_named(job: Job, ref: JobRef) -> int:
    return len(job.indices.split(ref.indices)[0] or ()) if job.indices and ref.indices else job.count


def _without_failures(spec: JobSpec) -> JobSpec:
    """The spec as it was asked for, without the hosts that earlier attempts failed on."""
    asked = spec.as_submitted()
    return replace(asked, request=replace(asked.request, avoided_hosts=(), excluded_hosts=()))


def _changes_to(old: JobSpec, change: Callable[[JobSpec], JobSpec]) -> dict[str, Any]:
    """The new values, by the names of their fields in the spec, its request or its program."""
    new = change(old)
    changes = _differences(old, new) | _differences(old.request, new.request) | _differences(old.program, new.program)
    return {name: value for name, value in changes.items() if name not in ("request", "program")}


def _check_changeable(by: str, ref: JobRef, spec: JobSpec, changes: dict[str, Any]) -> None:
    if fixed := changes.keys() & {"user", "array", "hold", "interactive"}:
        raise XceError(f"A job's {' and '.join(sorted(fixed))} cannot be changed")
    if by != spec.request.user and changes.keys() & _OWNERS_OWN:
        raise NotPermitted("User permission denied: only a job's owner may change what it runs, reads or writes")
    if spec.sweep and changes.keys() & Program.__struct_fields__:
        raise XceError("A sweep's command, directory and streams cannot be changed")
    if "array_limit" in changes and ref.indices:
        raise XceError("The limit on running elements belongs to the whole array")


def _killer(by: str, job: Job) -> Term:
    return Term.OWNER if by == job.spec.request.user else Term.ADMIN


def _differences(old: Struct, new: Struct) -> dict[str, Any]:
    return {name: getattr(new, name) for name in old.__struct_fields__ if getattr(old, name) != getattr(new, name)}


def _with(part: Part, changes: dict[str, Any]) -> Part:
    return replace(part, **{name: value for name, value in changes.items() if name in part.__struct_fields__})


def _signal_name(number: int) -> str:
    return next((each.name.removeprefix("SIG") for each in signal.Signals if each == number), str(number))
