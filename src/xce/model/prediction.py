"""Predictions of a job's run time and peak memory, and the stored form of the history behind them."""

from enum import IntEnum

from msgspec import Struct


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
    memory: Estimate | None  # enough for its peak, with a margin
    name: str  # without its varying parts; of a job that has none, its program, which other users may not see


class StoredGroup(Struct, frozen=True, array_like=True, gc=False):
    """The statistics of one group of similar jobs, as the journal stores them."""

    user: str
    key: int  # a digest of what the jobs have in common
    statistics: bytes | None  # None deletes the group
