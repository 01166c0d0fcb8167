"""What the core has produced since the last `Controller.drain`."""

from dataclasses import dataclass, field

from xce.model.changes import Changes
from xce.model.orders import Order


@dataclass(slots=True)
class Outbox:
    """Changes for the journal and orders for the hosts. Changed job records are collected by `JobStore` instead."""

    changes: Changes = field(default_factory=Changes)
    orders: list[Order] = field(default_factory=list)
    has_transitions: bool = True  # false in a replay, where nothing reads them
