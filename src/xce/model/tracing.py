"""The settings of `xce trace on`, which the journal keeps."""

from typing import Literal

from msgspec import Struct

from xce.model.indices import Indices
from xce.model.job import Job
from xce.model.selection import JobRef

Level = Literal["summary", "full"]

DEFAULT_LINES = 200


class TraceSettings(Struct, frozen=True):
    """Which jobs are traced, and in how much detail."""

    jobs: tuple[JobRef, ...] | None = None  # None: all
    level: Level = "full"
    lines: int = DEFAULT_LINES

    def chosen(self, job: Job) -> Indices | bool:
        """Whether a job is traced, or which of its array elements are."""
        refs = [JobRef(job.id)] if self.jobs is None else [ref for ref in self.jobs if ref.id == job.id]
        if any(ref.indices is None for ref in refs):
            return True if job.chunk else job.indices or True
        if not refs or job.indices is None:
            return False
        picked = {index for ref in refs if ref.indices for index in job.indices.split(ref.indices)[0]}
        return Indices.of(sorted(picked)) or False
