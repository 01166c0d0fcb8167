"""What held jobs back in a session, beyond what the live ledger shows."""

from msgspec import Struct

from xce.model.reasons import Reason
from xce.sched.lines import Line


class Findings(Struct):
    by_line: dict[Line, Reason] = {}
    by_job: dict[tuple[int, int], Reason] = {}
    barrier: Reason | None = None
    wake_at: float | None = None  # when a blocked job's next alternative comes into play
    preempted: bool = False  # victims may have left more room than was needed, for a job that had been passed
    version: int | None = None  # of the live ledger when the session ended
