"""Helpers that keep long loops from blocking the event loop."""

import asyncio
import time
from collections.abc import Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

SLICE = 0.01  # seconds
# A bsub needs up to 15 iterations of the event loop, from its connection to its reply. Long work pauses for more than
# that after each slice, or the bsub would wait for one slice at each of its iterations.
PAUSE_ITERATIONS = 24
LONGEST_POLL = 25.0  # seconds for which a request waits before the client must ask again


class TimeSlice:
    """Lets a long loop yield to other tasks whenever it has run for `SLICE` seconds."""

    def __init__(self) -> None:
        self._since = time.monotonic()

    async def yield_if_due(self) -> None:
        if time.monotonic() - self._since > SLICE:
            await let_others_run()
            self._since = time.monotonic()


async def in_slices(steps: Generator[None, None, T]) -> T:
    """Run a generator to its end and return its result. Other tasks run between its steps."""
    time_slice = TimeSlice()
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        await time_slice.yield_if_due()


async def let_others_run() -> None:
    """Pause long work, so that the short commands that have arrived can finish."""
    for _ in range(PAUSE_ITERATIONS):
        await asyncio.sleep(0)


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of at most `size` items."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
