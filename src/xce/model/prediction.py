"""Predictions of a job's run time and peak memory, and the stored form of the history behind them."""

from enum import IntEnum

from msgspec import Struct

from xce.model.job import Job
from xce.util.text import duration, one_line, size

FROM_COMMAND = 1  # the bit of a group's key which says that it is a digest of a command, which other users may not see


class Similarity(IntEnum):
    """What a group of one user's jobs has in common, most specific first. The values are stored.

    The request includes the profile. A job without a name goes by the program that it runs.
    """

    ARRAY = 0
    COMMAND = 1  # the name, the command and the request
    NAME_AND_REQUEST = 2
    NAME = 3
    REQUEST = 4
    USER = 5


class Estimate(Struct, frozen=True, gc=False):
    """A predicted amount, and the finished jobs that it comes from."""

    value: int  # seconds or bytes, rounded to a step
    jobs: int
    similarity: Similarity


class Prediction(Struct, frozen=True, gc=False):
    """What a job is expected to need. None means that too few similar jobs have finished."""

    run_time: Estimate | None
    memory: Estimate | None  # the largest recent peak
    name: str  # without its varying parts
    program: str = ""  # stands in for an empty `name`; other users may not see it

    def describe(self, job: Job, *, is_own: bool, may_see_command: bool) -> str:
        """Explain it to a user: "about 12 min and 3 GB, from your last 40 `align` jobs"."""
        name = one_line(self.name or self.program * may_see_command)
        whose = "your" if is_own else f"{job.spec.request.user}'s"

        def source(similarity: Similarity, jobs: int) -> str:
            if similarity is Similarity.ARRAY:
                return f"from {jobs:,} finished element{'s' * (jobs != 1)} of this array"
            kind = "" if similarity > Similarity.NAME else f"`{name}` " if name else "similar "
            last = f"{jobs:,} {kind}jobs" if jobs != 1 else f"{kind}job"
            return f"from {whose} last {last}{_QUALIFIERS.get(similarity, '')}"

        time, memory = self.run_time, self.memory
        if time and memory and time.similarity is memory.similarity:
            origin = source(time.similarity, max(time.jobs, memory.jobs))
            return f"about {duration(time.value)} and {size(memory.value)}, {origin}"
        parts = [f"about {duration(time.value)}, {source(time.similarity, time.jobs)}"] if time else []
        parts += [f"about {size(memory.value)}, {source(memory.similarity, memory.jobs)}"] if memory else []
        if not (time and memory):
            unknown = "memory unknown" if time else "run time unknown" if memory else "unknown"
            parts.append(f"{unknown}: too few similar jobs have finished, so its request stands")
        return "; ".join(parts)


_QUALIFIERS = {
    Similarity.NAME: " with any request",
    Similarity.REQUEST: " with the same request",
    Similarity.USER: " of any kind",
}


class MemoryAdvice(Struct, frozen=True, gc=False):
    """A smaller memory request that is safe for a job. Sizes are bytes."""

    asked: int  # by the job's smallest run
    better: int  # likewise
    amount: int  # for `rusage[mem]`
    suffix: str  # of that amount, such as "/task"; empty for the cluster's default
    peak: int  # the largest of the similar jobs
    jobs: int
    is_applied: bool  # XCE has lowered the job's reservation, or will when the job starts

    @property
    def rusage(self) -> str:
        """The better request as a requirement, such as `rusage[mem=3GB]`."""
        amount = f"{self.amount // 2**20}MB" if self.amount % 2**30 else f"{self.amount // 2**30}GB"
        return f"rusage[mem={amount}{self.suffix}]"


class StoredGroup(Struct, frozen=True, array_like=True, gc=False):
    """The statistics of one group of similar jobs, as the journal stores them."""

    user: str
    key: int  # a digest of what the jobs have in common
    statistics: bytes | None  # None deletes the group
