"""The per-process resource limits of a job: -C, -D, -F and -S, the submitting shell's with -ul, and its queue's."""

import resource
from collections.abc import Mapping
from typing import NamedTuple

from xce.model.job import Job
from xce.model.spec import Program

_NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
_RESOURCES: dict[str, int] = {name: getattr(resource, f"RLIMIT_{name}") for name in _NAMES}


class Limit(NamedTuple):
    """The limits to set for one resource; -1 is unlimited."""

    soft: int
    hard: int


def limits_of(job: Job) -> dict[int, Limit]:
    """A started job's limits by resource."""
    assert job.run
    hard = dict(job.run.hard_limits)
    soft = hard | _soft_limits(job.spec.program)
    return {_RESOURCES[name]: Limit(limit, hard.get(name, -1)) for name, limit in soft.items() if name in _RESOURCES}


def _soft_limits(program: Program) -> dict[str, int]:
    """As in LSF, an option overrides the shell's limit."""
    limits = dict(program.user_limits)
    for name, option in (("CPU", program.cpu_limit), ("AS", program.swap_limit), ("NPROC", program.process_limit)):
        if option is not None:  # these limit the whole job instead
            limits.pop(name, None)
    options = {
        "CORE": program.core_limit,
        "DATA": program.data_limit,
        "FSIZE": program.file_limit,
        "STACK": program.stack_limit,
    }
    return limits | {name: limit for name, limit in options.items() if limit is not None}


def apply(limits: Mapping[int, Limit]) -> None:
    """Set this process's limits, each to its present hard limit at most. Only a shepherd's child may call it."""
    for kind, limit in limits.items():
        hard = _lower(limit.hard, resource.getrlimit(kind)[1])
        resource.setrlimit(kind, (_lower(limit.soft, hard), hard))


def _lower(one: int, other: int) -> int:
    return min(one, other) if one >= 0 and other >= 0 else max(one, other)
