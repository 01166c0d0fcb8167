"""The built-in resources, and the integer units of resource amounts."""

from collections.abc import Mapping
from enum import Enum

MB = 2**20
FIXED_POINT = 1000
GPUS = "ngpus_physical"


class Kind(Enum):
    """The type of a resource."""

    BOOLEAN = "boolean"
    STRING = "string"
    STATIC = "static number"
    LOAD = "load index"
    CONSUMABLE = "host resource"
    SHARED = "shared resource"


Known = Mapping[str, Kind]

RISING = ("r15s", "r1m", "r15m", "ut", "pg", "io", "ls")

BUILT_IN: Known = {
    **dict.fromkeys((*RISING, "it"), Kind.LOAD),
    **dict.fromkeys(("slots", "mem", "swp", "tmp", GPUS), Kind.CONSUMABLE),
    **dict.fromkeys(("ncpus", "nprocs", "ncores", "nthreads", "ndisks", "ngpus", "cpuf", "rexpri"), Kind.STATIC),
    **dict.fromkeys(("maxmem", "maxswp", "maxtmp", "maxslots", "gpu_mtotal0", "gpu_maxfactor"), Kind.STATIC),
    **dict.fromkeys(("type", "model", "hname", "status", "gpu_model0"), Kind.STRING),
    **dict.fromkeys(("server", "affinity"), Kind.BOOLEAN),
}

ALIASES = {"swap": "swp", "idle": "it", "login": "ls", "cpu": "r1m"} | dict.fromkeys(
    ("ngpus_shared", "ngpus_excl_p", "ngpus_excl_t"), GPUS
)

SIZES = frozenset({"mem", "swp", "tmp", "maxmem", "maxswp", "maxtmp", "gpu_mtotal0"})
COUNTS = frozenset({"slots", "jobs", GPUS})


def is_rising(resource: str, known: Known) -> bool:
    """Whether it is a load index that grows when a host is busy: `order` puts the lowest first, and `rusage` adds."""
    return known.get(resource) is Kind.LOAD and resource != "it"


def scale(resource: str) -> int:
    """Return the internal units in one written unit.

    Sizes are held in bytes, counts as they are, and the rest in thousandths.
    """
    return MB if resource in SIZES else 1 if resource in COUNTS else FIXED_POINT
