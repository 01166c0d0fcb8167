"""What held jobs back in a session, beyond what the live ledger shows."""

from msgspec import Struct

from xce.core.scheduler.queue.request_classes import RequestClass
from xce.model.reasons import Reason


class SessionResult(Struct):
    by_class: dict[RequestClass, Reason] = {}
    by_job: dict[tuple[int, int], Reason] = {}
    skipped_reserved: bool = False  # a line that was skipped may belong in `by_class`
    barrier: Reason | None = None
    wake_at: float | None = None  # when a blocked job's next alternative comes into play
    preempted: bool = False  # victims may have left more room than was needed, for a job that had been passed
    # The live ledger's version when a job was first refused that any change might help, as with `select[mem<8G]`.
    volatile_at: int | None = None
    version: int | None = None  # of the live ledger when the session ended

    @property
    def calls_for_another(self) -> bool:
        return self.preempted or self.volatile_at not in (None, self.version)
