"""Users' actions on jobs: bkill, bstop, bresume, brequeue, btop, bbot, brun and bpost."""

import signal
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from heapq import nlargest, nsmallest
from itertools import islice

from msgspec.structs import replace

from xce.core.job_kinds import Lifecycles
from xce.core.jobs.admission import Admission
from xce.core.jobs.eligibility import Eligibility
from xce.core.jobs.lifecycle import FATAL_SIGNALS, kill_term
from xce.core.jobs.store import JobStore
from xce.core.scheduler.placement.forced import forced_allocation
from xce.core.scheduler.queue.request_classes import RequestClass, job_order, place_of
from xce.core.scheduler.request.compiler import PluginError
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.errors import NoSuchJob, NotPermitted, WrongState, XceError
from xce.model.job import FINISHED, STARTED, WAITING, Ending, Event, EventKind, Job, Message, Run, State, Term
from xce.model.selection import JobRef
from xce.model.spec import JobSpec

_UNFINISHED = WAITING | STARTED
MAX_MESSAGES = 128  # of one job
MAX_MESSAGE_LENGTH = 512

_WAYS_TO_REQUEUE = {State.EXIT: "brequeue -e runs failed jobs again", State.DONE: "brequeue -d runs done jobs again"}


class JobActions:
    """Checks users' requests about existing jobs, and applies them to each record that they name."""

    def __init__(
        self,
        store: JobStore,
        eligibility: Eligibility,
        lifecycles: Lifecycles,
        admission: Admission,
        scheduler: Scheduler,
        timers: Timers,
    ) -> None:
        self._store, self._eligibility, self._lifecycle_of = store, eligibility, lifecycles.of
        self._admission, self._scheduler, self._timers = admission, scheduler, timers

    def check_owner(self, by: str, job: Job, *, as_group_owner: bool = False) -> None:
        if by != job.spec.request.user and not self._scheduler.config.administers(by, job.spec.request.queue):
            tree = self._eligibility.group_limits.tree
            if not (self._scheduler.config.strict_lsf and as_group_owner and tree.is_owner(by, job.spec.job_group)):
                raise NotPermitted()

    def targets(
        self,
        by: str,
        ref: JobRef,
        states: Iterable[State] = _UNFINISHED,
        otherwise: str = "",
        *,
        as_group_owner: bool = False,
    ) -> list[Job]:
        """The unfinished records of `ref` that are in `states`. If there are none, raise with the text `otherwise`.

        `as_group_owner` is for the actions that LSF also allows the owner of the job's group.
        """
        jobs = self._store.unfinished(ref)
        if not jobs:
            raise WrongState("Job has already finished") if self._store.finished(ref) else NoSuchJob()
        for job in jobs:  # an array's elements may be in different queues
            self.check_owner(by, job, as_group_owner=as_group_owner)
        jobs = [job for job in jobs if job.state in states]
        if not jobs:
            raise WrongState(otherwise)
        return jobs

    def _change_waiting(self, job: Job, ref: JobRef, change: Callable[[Job], None]) -> None:
        job = self._eligibility.withdraw_elements(job, ref)
        change(job)
        self._eligibility.admit(job)

    def kill(self, by: str, ref: JobRef, as_done: bool, reason: str = "", at_once: bool = False) -> None:
        then = State.DONE if as_done else State.EXIT
        for job in self.targets(by, ref, as_group_owner=True):
            if job.run is None:
                self._kill_waiting(by, job, ref, then, reason)
                continue
            lifecycle = self._lifecycle_of(job)
            lifecycle.kill(job, by, then, reason)
            if at_once:
                lifecycle.remove(job)

    def end_without_client(self, job: Job, detail: str) -> None:
        if job.run:
            self._lifecycle_of(job).terminate(job, Ending(Term.LOST, State.EXIT, detail))
        else:
            job = self._eligibility.withdraw_elements(job, JobRef(job.id))
            self._lifecycle_of(job).finish_unstarted(job, State.EXIT, Term.LOST, detail)

    def _kill_waiting(self, by: str, job: Job, ref: JobRef, then: State, reason: str = "") -> None:
        job = self._eligibility.withdraw_elements(job, ref)
        self._lifecycle_of(job).add_event(job, EventKind.KILLED, by, reason)
        self._lifecycle_of(job).finish_unstarted(job, then, kill_term(by, job))

    def signal(self, by: str, ref: JobRef, number: int) -> None:
        if number == signal.SIGSTOP or (number == signal.SIGTSTP and self._is_parallel(ref)):
            return self.stop(by, ref)
        if number == signal.SIGCONT:
            return self.resume(by, ref)
        for job in self.targets(
            by, ref, _UNFINISHED if number in FATAL_SIGNALS else STARTED, "Job has not started yet", as_group_owner=True
        ):
            if job.run is None:
                self._kill_waiting(by, job, ref, State.EXIT)
            else:
                self._lifecycle_of(job).signal(job, number, by)
        return None

    def _is_parallel(self, ref: JobRef) -> bool:
        jobs = self._store.unfinished(ref)
        return any(job.run and job.run.allocation.tasks > 1 and self._lifecycle_of(job).holds_resources for job in jobs)

    def stop(self, by: str, ref: JobRef) -> None:
        for job in self.targets(
            by, ref, (State.PEND, State.RUN, State.SSUSP), "Job is already suspended", as_group_owner=True
        ):
            lifecycle = self._lifecycle_of(job)
            if job.run is None:
                self._change_waiting(
                    job, ref, partial(lifecycle.add_event, what=EventKind.HELD, by=by, state=State.PSUSP)
                )
            elif not job.ending:
                lifecycle.suspend(job, EventKind.STOPPED, by, State.USUSP)

    def resume(self, by: str, ref: JobRef) -> None:
        for job in self.targets(
            by, ref, (State.PSUSP, State.USUSP), "Job has not been suspended by a user", as_group_owner=True
        ):
            lifecycle = self._lifecycle_of(job)
            if job.run is None:
                self._change_waiting(
                    job, ref, partial(lifecycle.add_event, what=EventKind.RELEASED, by=by, state=State.PEND)
                )
            elif job.preempted:
                lifecycle.suspend(job, EventKind.RESUMED, by, State.SSUSP, "It waits for its slots.")
            else:
                lifecycle.resume(job, by)

    def requeue(self, by: str, ref: JobRef, states: frozenset[State], hold: bool, is_forced: bool = False) -> None:
        store, then = self._store, State.PSUSP if hold else State.PEND
        jobs = store.unfinished(ref)
        jobs += store.finished(ref) if states & FINISHED or not jobs else []
        if not jobs:
            raise NoSuchJob()
        for job in jobs:
            self.check_owner(by, job)
        chosen = [job for job in jobs if job.state in states - WAITING]
        if not chosen:
            now_is = ", ".join(sorted({job.state for job in jobs}))
            ways = [way for state, way in _WAYS_TO_REQUEUE.items() if any(job.state is state for job in jobs)]
            raise WrongState("; ".join([f"Job is in {now_is}, not in {' or '.join(sorted(states))}", *ways]))
        self._lifecycle_of(chosen[0]).check_can_requeue(chosen[0])
        if not is_forced and (count := sum(count_named(job, ref) for job in chosen if job.outcome)):
            self._admission.check_pending(chosen[0].spec.request.user, count)
        # A finished job is admitted under the current configuration, as a new one would be.
        specs = {j.key: self._admission.readmit(j.spec, self._timers.now) for j in chosen if j.outcome}
        for job in chosen:
            if job.outcome:
                self.requeue_finished(by, job, ref, specs[job.key], then)
            else:
                self._lifecycle_of(job).terminate(job, Ending(Term.REQUEUE, then, by=by))

    def requeue_finished(
        self, by: str, job: Job, ref: JobRef, spec: JobSpec, then: State = State.PEND, why: str = ""
    ) -> Job:
        """Queue the elements of a finished record that `ref` names, with an admitted spec. Returns their record."""
        outcome = job.outcome
        assert outcome
        how = f"as {job.state}" + (f", with code {outcome.exit_code}" if outcome.exit_code else "")
        revived = self._store.revive(job, ref.indices, then)
        revived.events += (Event(outcome.ended, EventKind.ENDED, job.state, "", how),)
        revived.spec, revived.retries, revived.pre_exec_failures = spec, 0, 0
        revived.retry_at = None
        self._lifecycle_of(job).requeue(revived, then, why, by)
        return revived

    def move(self, by: str, ref: JobRef, to_top: bool, position: int = 1) -> None:
        """An owner reorders only their own jobs; an administrator's job passes everybody's."""
        jobs = self.targets(by, ref, WAITING, "Job has already started")
        classes = self._eligible_classes()
        if to_top and by not in self._scheduler.config.admins:
            queue = jobs[0].spec.request.queue  # an old job in another queue must not give it its position
            is_admin = self._scheduler.config.administers(by, queue)
            ends = [
                request_class.entries[0].position
                for request_class in classes
                if request_class.request.queue == queue and (is_admin or request_class.request.user == by)
            ]
        else:
            ends = [request_class.entries[0 if to_top else -1].position for request_class in classes]
        places = [*ends, *map(place_of, jobs)]
        place = (min(places) - 1 or -1) if to_top else (max(places) + 1 or 1)

        def move(job: Job) -> None:
            job.rank = place
            self._lifecycle_of(job).add_event(job, EventKind.MOVED, by, where)

        end, step = ("top", -1) if to_top else ("bottom", 1)
        where = f"to the {end}" if position == 1 else f"to position {position} from the {end}"
        outer = self._nearest_the_end(by, jobs, to_top, position - 1)
        for job in jobs:
            self._change_waiting(job, ref, move)
        for job in reversed(outer):  # they stay between it and the end, in their order
            place = place + step or step
            self._eligibility.withdraw(job)
            job.rank = place
            self._store.touch(job)
            self._eligibility.admit(job)

    def _eligible_classes(self) -> list[RequestClass]:
        return [*self._scheduler.pending.classes.values(), *self._eligibility.group_limits.waiting_classes()]

    def _nearest_the_end(self, by: str, moved: list[Job], to_top: bool, count: int) -> list[Job]:
        """The first or last eligible jobs of the moved one's queue: everybody's for an administrator."""
        queue, keys = moved[0].spec.request.queue, {job.key for job in moved}
        is_admin = self._scheduler.config.administers(by, queue)
        entries = (
            entry
            for request_class in (self._eligible_classes() if count else ())
            if request_class.request.queue == queue and (is_admin or request_class.request.user == by)
            for entry in islice(request_class.entries if to_top else reversed(request_class.entries), count + len(keys))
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
    ) -> None:
        """Start one waiting or finished job now. Nothing changes unless it does start."""
        scheduler, now = self._scheduler, self._timers.now
        job = self._job_to_force(ref)
        for host in hosts:
            self._check_can_force_on(host)
        spec = self._admission.readmit(job.spec, now) if job.outcome else job.spec
        try:
            compiled = scheduler.scheduler_state.compiler.compile(spec.request)
        except PluginError as error:
            raise XceError(str(error)) from None
        allocation = forced_allocation(scheduler.scheduler_state.ledgers, compiled, hosts, by_free_slots)
        if job.outcome:
            self.requeue(by, ref, FINISHED, False, is_forced=True)
        job = self._eligibility.withdraw_elements(self._store.unfinished(ref)[0], ref)
        if job.state is State.PSUSP:
            self._lifecycle_of(job).add_event(job, EventKind.RELEASED, by, state=State.PEND)
        job.condition = None
        run = Run(now, allocation, forced_by=by, ignores_run_windows=ignore_run_windows)
        self._lifecycle_of(job).start(job, run, {}, ())

    def _job_to_force(self, ref: JobRef) -> Job:
        job = self._store.any_unfinished(ref.id) or next(self._store.each_finished(ref.id), None)
        if job and job.indices and not (ref.indices and len(ref.indices) == 1):
            raise XceError(f"Name one element of the array, such as {ref.id}[{job.index}]")
        job = next(iter(self._store.find(ref)), None)
        if job is None:
            raise NoSuchJob()
        self._lifecycle_of(job).check_can_force(job)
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
            self._store.touch(job)

        if self._store.unfinished(ref):
            for job in self.targets(by, ref):
                self._change_waiting(job, ref, post) if job.count > 1 and ref.indices else post(job)
        else:
            job = self._split_finished(by, ref)
            post(job)
            self._store.rewrite_finished(job)

    def _split_finished(self, by: str, ref: JobRef) -> Job:
        """A copy of a finished record, for the one job or element that `ref` names."""
        first = next(self._store.each_finished(ref.id), None)
        if first and first.indices and not (ref.indices and len(ref.indices) == 1):
            raise WrongState(f"Job has already finished; name one element, such as {ref.id}[{first.index}]")
        job = next(iter(self._store.finished(ref)), None)
        if job is None:
            raise NoSuchJob()
        self.check_owner(by, job)
        if job.indices is None or ref.indices is None:
            return replace(job)
        chosen, rest = job.indices.split(ref.indices)
        if rest:
            self._store.rewrite_finished(replace(job, indices=rest))
        return replace(job, indices=chosen)


def count_named(job: Job, ref: JobRef) -> int:
    return len(job.indices.split(ref.indices)[0] or ()) if job.indices and ref.indices else job.count
