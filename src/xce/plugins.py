"""The public interface for scheduler plugins.

A package offers a plugin through the entry points `xce.allocators`, `xce.pickers` or `xce.observers`, and the
configuration chooses it by name.
"""

from typing import Protocol

from xce.config.schema import Queue
from xce.core.scheduler.placement.allocators import Allocator, Ask, Offer, Pend, Plan
from xce.core.scheduler.queue.pickers import Picker
from xce.model.job import Allocation, Job, Usage


class Observer(Protocol):
    """A plugin that is told about jobs and queues.

    Any plugin may have any of these hooks. They must not change what they are given.
    """

    def prepare_allocation(self, job: Job, allocation: Allocation) -> None:
        """Called before a job starts, and before others are preempted for it. Raise `Pend` to keep it waiting."""

    def job_updated(self, job: Job) -> None: ...

    def queue_updated(self, queue: Queue) -> None: ...

    def usage_reported(self, job: Job, usage: Usage) -> None: ...


__all__ = ["Allocation", "Allocator", "Ask", "Job", "Observer", "Offer", "Pend", "Picker", "Plan", "Queue", "Usage"]
