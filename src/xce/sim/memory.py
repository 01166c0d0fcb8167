"""The memory that replayed jobs asked for, reserved and used."""

from functools import lru_cache

from msgspec import Struct

from xce.config.schema import Config
from xce.model.job import Job
from xce.resreq import Primary, ResreqError, Usage, canonical, parse


class MemoryUse(Struct, frozen=True, array_like=True, gc=False):
    """One job's memory, in bytes. 0: none was asked for, or the peak is not known."""

    asked: int
    reserved: int  # at its start
    peak: int


class MemoryTotals:
    """The byte-seconds of a replay. A job that peaked above its reservation counts as reserving its peak."""

    def __init__(self) -> None:
        self.asked = self.reserved = self.used = 0.0
        self.undersized = 0

    def add(self, use: MemoryUse, seconds: float) -> None:
        self.asked += use.asked * seconds
        self.reserved += max(use.reserved, use.peak) * seconds
        self.used += use.peak * seconds
        self.undersized += 0 < use.reserved < use.peak

    def facts(self) -> dict[str, int]:
        return {name: round(getattr(self, name)) for name in ("asked", "reserved", "used", "undersized")}


def memory_use(job: Job, config: Config, ignored_requirement: str) -> MemoryUse | None:
    """A finished job's memory. `ignored_requirement` is the logged one, if it was submitted without that."""
    assert job.run
    run, peak = job.run, job.usage.peak_mem if job.usage else 0
    if run.asked_mem:
        return MemoryUse(run.asked_mem, run.predicted_mem, peak)
    if ignored_requirement and (usage := _memory_usage(ignored_requirement)):
        is_per_task = (usage.scope or config.default_scope("mem")) == "task"
        asked = usage.amount * (run.allocation.tasks if is_per_task else 1)
    else:
        asked = run.allocation.memory
    return MemoryUse(asked, asked, peak) if asked or peak else None


@lru_cache(maxsize=4096)
def only_memory(requirement: str) -> tuple[str, ...]:
    """The requirements of a job that keeps only the `rusage[mem]` of this one."""
    usage = _memory_usage(requirement)
    return (canonical(Primary(rusage=((usage,),))),) if usage else ()


@lru_cache(maxsize=4096)
def _memory_usage(requirement: str) -> Usage | None:
    try:
        parsed = parse(requirement)
    except ResreqError:
        return None
    options = parsed.rusage[:1] if isinstance(parsed, Primary) else ()
    return next((usage for option in options for usage in option if usage.resource == "mem"), None)
