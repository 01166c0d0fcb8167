"""Keeps the garbage collector's pauses short while the queue is long.

A full collection walks every tracked object, and each distinct pending request has dozens. What survives a slow one
is frozen, so the next walks only what is newer. Frozen objects are still freed when their last reference goes; only
cycles among them wait until the queue is short again.
"""

import gc
import time

SLOW_COLLECTION = 0.02  # seconds of CPU
SHORT_QUEUE = 1000  # pending jobs


class Collector:
    """Switches to incremental garbage collection while many jobs are pending."""

    def __init__(self) -> None:
        self._began = 0.0
        self._is_long = False
        self._young_seconds = 0.0  # spent on young objects since the last full collection

    def follow(self, pending: int) -> None:
        """Call at every turn, with the number of pending jobs."""
        if pending > 2 * SHORT_QUEUE and not self._is_long:
            self._is_long = True
            gc.callbacks.append(self._on_collection)
        elif pending < SHORT_QUEUE and self._is_long:
            self._is_long = False
            gc.callbacks.remove(self._on_collection)
            gc.unfreeze()
        if self._is_long:
            self._collect()

    def _collect(self) -> None:
        """Collect now. Python does so only as objects grow in number, so those that a reload replaces would pile up."""
        began = time.thread_time()
        gc.collect(1)
        self._young_seconds += time.thread_time() - began
        if self._young_seconds > SLOW_COLLECTION:
            self._young_seconds = 0.0
            gc.collect()

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > SLOW_COLLECTION and info["generation"] == 2:
            gc.freeze()


COLLECTOR = Collector()  # one for the process, like the collector itself
