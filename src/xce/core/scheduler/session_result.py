"""The result of a scheduling session, apart from the jobs that it started."""

from msgspec import Struct

from xce.core.scheduler.queue.request_classes import RequestClass
from xce.model.reasons import Reason


class SessionResult(Struct):
    """The pending reasons that only the session knew, and whether and when another session is needed."""

    by_class: dict[RequestClass, Reason] = {}  # waiting for a reserved job, or for victims to end
    by_job: dict[tuple[int, int], Reason] = {}  # kept pending by a plugin or an error
    skipped_reserved: bool = False  # a class that was skipped may belong in `by_class`
    barrier: Reason | None = None  # without backfill: the blocked job that all later ones wait for
    wake_at: float | None = None  # when a blocked job's next delayed alternative opens
    preempted: bool = False  # victims may have freed more than was needed, enough for a job considered earlier
    # The live ledger's version at the first failure of a request that any change might help, such as `select[mem<8G]`.
    volatile_at: int | None = None
    version: int | None = None  # of the live ledger when the session ended

    @property
    def calls_for_another(self) -> bool:
        """Whether another session, run at once, might start more jobs."""
        return self.preempted or self.volatile_at not in (None, self.version)
