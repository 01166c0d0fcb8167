"""Helpers for running and cancelling asyncio tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress


async def first_of(*work: Awaitable[object]) -> None:
    """Run all of `work` until one ends, and raise what it raised. The others are cancelled and awaited first."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def in_thread(work: Callable[[], Awaitable[object]]) -> None:
    """Run `work` on an event loop of its own, in a new thread. Cancelling this cancels it, and waits for it."""
    stop: Future[None] = Future()

    async def run() -> None:
        await first_of(work(), asyncio.wrap_future(stop))

    with ThreadPoolExecutor(1) as thread:
        running = asyncio.wrap_future(thread.submit(asyncio.run, run()))
        try:
            await asyncio.shield(running)
        finally:
            with suppress(InvalidStateError):  # `work` has ended
                stop.set_result(None)
            await asyncio.gather(running, return_exceptions=True)


@contextmanager
def heeding_cancellation() -> Iterator[None]:
    """Re-raise a cancellation that was swallowed, as `asyncio.wait_for` can before Python 3.12."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        yield
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError
