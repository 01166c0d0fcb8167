"""The per-process resource limits of a job: those of -C, -D, -F and -S, and the submitting shell's with -ul."""

import resource
from collections.abc import Mapping

from xce.model.spec import Program

_NAMES = ("AS", "CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK")
_RESOURCES: dict[str, int] = {name: getattr(resource, f"RLIMIT_{name}") for name in _NAMES}


def soft_limits(program: Program) -> dict[int, int]:
    """The job's soft limits by resource; -1 is unlimited. As in LSF, an option overrides the shell's limit."""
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
    limits |= {name: limit for name, limit in options.items() if limit is not None}
    return {_RESOURCES[name]: limit for name, limit in limits.items() if name in _RESOURCES}


def apply(limits: Mapping[int, int]) -> None:
    """Set this process's soft limits, each to its hard limit at most. Only a shepherd's child may call it."""
    for kind, soft in limits.items():
        hard = resource.getrlimit(kind)[1]
        is_above = hard != resource.RLIM_INFINITY and not 0 <= soft <= hard
        resource.setrlimit(kind, (hard if is_above else soft, hard))
