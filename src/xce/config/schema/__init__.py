"""A cluster's configuration, and the declaration of every key of its file. Times are seconds and sizes are bytes.

A field with a `Key` is a key of the file, and the docstring below it is its row in the manual: see `xce.config.keys`.
These structures are sent between processes, and plugins see `Queue`, so a field keeps its name and its place.
"""

from xce.config.schema.advance_reservations import ReservationPolicy, ReservationTable
from xce.config.schema.cluster import Backfill, Config, FairShareOrder, ShareLevel, SizeUnit, Weights
from xce.config.schema.hosts import (
    ALLOCATION_TYPES,
    MAX_CPUS,
    MAX_GPUS,
    MAX_SLOTS,
    MAX_TEMPLATE_HOSTS,
    BusyAction,
    Cpu,
    Gpu,
    Host,
    HostHardware,
    OwnerPolicy,
    Provider,
    ProviderType,
    Template,
)
from xce.config.schema.queues import (
    Application,
    JobSettings,
    PreemptAction,
    Queue,
    QueueRole,
    RightSize,
    TerminateCause,
    queue_exit_values,
)
from xce.config.schema.resources import Flexlm, Resource, ResourceType
from xce.config.schema.users import DeclaredJobGroup, Dimension, Group, Limit, Project, User

__all__ = [
    "ALLOCATION_TYPES",
    "MAX_CPUS",
    "MAX_GPUS",
    "MAX_SLOTS",
    "MAX_TEMPLATE_HOSTS",
    "Application",
    "Backfill",
    "BusyAction",
    "Config",
    "Cpu",
    "DeclaredJobGroup",
    "Dimension",
    "FairShareOrder",
    "Flexlm",
    "Gpu",
    "Group",
    "Host",
    "HostHardware",
    "JobSettings",
    "Limit",
    "OwnerPolicy",
    "PreemptAction",
    "Project",
    "Provider",
    "ProviderType",
    "Queue",
    "QueueRole",
    "ReservationPolicy",
    "ReservationTable",
    "Resource",
    "ResourceType",
    "RightSize",
    "ShareLevel",
    "SizeUnit",
    "Template",
    "TerminateCause",
    "User",
    "Weights",
    "queue_exit_values",
]
