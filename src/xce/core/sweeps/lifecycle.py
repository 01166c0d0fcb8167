"""How the state transitions of a sweep and of its chunks differ from those of an ordinary job."""

from xce.core.jobs.lifecycle import FATAL_SIGNALS, Lifecycle, LifecycleContext
from xce.core.scheduler.queue.request_classes import Waits
from xce.core.scheduler.resources.ledger import Charges
from xce.core.scheduler.session import Readiness
from xce.core.sweeps.manager import SweepManager
from xce.model.errors import WrongState
from xce.model.job import Ending, EventKind, Job, Outcome, Run, State, Term, Usage
from xce.model.orders import AttemptId, Report, Signal
from xce.model.reasons import Reason


class ChunkLifecycle(Lifecycle):
    """The transitions of a chunk request and of a running chunk. Users never see these records."""

    def __init__(self, context: LifecycleContext, sweeps: SweepManager) -> None:
        super().__init__(context)
        self._sweeps = sweeps

    def publish(self, job: Job) -> None:
        """Chunks appear neither in the event stream nor to plugins."""

    def restore(self, job: Job) -> None:
        self._sweeps.restore_chunk(job)

    def readiness(self, job: Job) -> Readiness:
        return "ready" if self._sweeps.states[job.id].wants_chunks else "nothing_to_schedule"

    def set_aside(self, job: Job) -> None:
        self._sweeps.dequeue_request(job)

    def starting_label(self, job: Job) -> str:
        return job.label

    def start(self, job: Job, run: Run, waits: Waits, charges: Charges) -> Job:
        return self._sweeps.start_chunk(job, run)

    def report(self, job: Job, report: Report) -> None:
        self._sweeps.report(job, report)
        self._propagate()

    def preempt(self, job: Job, by: str, detail: str, *, requeue: bool) -> None:
        """A preempted chunk is suspended, which frees its slot at once, and then ended so other hosts take over."""
        super().preempt(job, by, detail, requeue=requeue)
        if by and not requeue:
            self.terminate(job, Ending(Term.PREEMPT, State.PEND, detail))

    def vacate_host(self, job: Job, why: str, *, evict: bool) -> None:
        """A chunk is always ended, since other hosts can run its items."""
        self.preempt(job, "", why, requeue=True)

    def ended(self, job: Job, outcome: Outcome, usage: Usage | None) -> None:
        self._sweeps.chunk_ended(job, outcome, usage)


class SweepLifecycle(Lifecycle):
    """The transitions of a sweep's own record. It has no processes, so it passes each action on to its chunks."""

    holds_resources = False

    def __init__(self, context: LifecycleContext, sweeps: SweepManager, chunks: ChunkLifecycle) -> None:
        super().__init__(context)
        self._sweeps, self._chunks = sweeps, chunks

    def submit(self, job: Job) -> None:
        self._sweeps.add(job)
        super().submit(job)

    def restore(self, job: Job) -> None:
        self._sweeps.add(job)
        super().restore(job)

    def pending_reasons(self, job: Job) -> list[Reason]:
        return self._sweeps.reasons(job)

    def check_can_force(self, job: Job) -> None:
        raise WrongState("A sweep cannot be forced to run")

    def check_can_requeue(self, job: Job) -> None:
        raise WrongState(f"A sweep cannot be requeued. 'xce map --rerun {job.id}' runs what did not succeed")

    def modified(self, job: Job, *, limits_changed: bool) -> None:
        """The change applies to the chunks that start from now on."""
        self._sweeps.mark_changed(job)

    def signal(self, job: Job, number: int, by: str) -> None:
        """A fatal signal kills the sweep, since the next item would only replace the one that it ends."""
        if number in FATAL_SIGNALS:
            self.kill(job, by, State.EXIT)
        else:
            self._outbox.orders += [Signal(AttemptId.of(chunk), number) for chunk in self._sweeps.chunks_of(job)]

    def suspend(self, job: Job, what: EventKind, by: str, state: State, detail: str = "") -> None:
        self.add_event(job, what, by, detail, state)
        self._sweeps.mark_changed(job)
        for chunk in self._sweeps.chunks_of(job):
            if not chunk.ending:
                self._chunks.suspend(chunk, EventKind.STOPPED, by, State.USUSP)

    def resume(self, job: Job, by: str = "") -> None:
        self._record_resumption(job, by)
        self._sweeps.mark_changed(job)
        for chunk in self._sweeps.chunks_of(job):
            if chunk.state is State.USUSP and chunk.preempted:
                self._chunks.suspend(chunk, EventKind.RESUMED, by, State.SSUSP)
            elif chunk.state is State.USUSP:
                self._chunks.resume(chunk, by)

    def _stop_processes(self, job: Job, ending: Ending) -> None:
        self._sweeps.mark_changed(job)
        for chunk in self._sweeps.chunks_of(job):
            self._chunks.terminate(chunk, ending)

    def remove(self, job: Job) -> None:
        """Even with `bkill -r`, a sweep finishes only when its chunks have."""
