"""Starting and stopping tasks."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager


async def first_of(*work: Awaitable[object]) -> None:
    """The others have been cancelled, and have finished, when this returns or raises what the first one raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def heeding_cancellation() -> Iterator[None]:
    """For code that uses `asyncio.wait_for`, which before Python 3.12 swallows a cancellation that meets its result."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError
