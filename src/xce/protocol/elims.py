"""What a machine is told about its elims, and what it reports of them."""

from msgspec import Struct


class ElimSettings(Struct, frozen=True, omit_defaults=True):
    """What a machine's elims are to report. With no resources, none runs."""

    folder: str = ""
    resources: tuple[str, ...] = ()
    is_master: bool = False
    max_restarts: int | None = None
    block_time: float = 0
    environment: dict[str, str] = {}  # with which LSF's commands find the cluster


class ElimReport(Struct, frozen=True, omit_defaults=True):
    """The current values of a machine's elims, and their faults."""

    values: dict[str, str] = {}
    missing: dict[str, str] = {}  # for each other resource of the settings, why it has no value
    problems: list[str] = []  # each names its file
