"""The keys of advance reservations, and of the policies that let users make them."""

from typing import Annotated

from msgspec import Struct

from xce.config import values as v
from xce.config.keys import Key, Ref
from xce.config.schema.hosts import MAX_SLOTS


class ReservationTable(Struct, frozen=True, omit_defaults=True):
    """An advance reservation that the configuration declares: `[advance_reservations.NAME]`."""

    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """The reserved hosts."""
    users: Annotated[tuple[str, ...], Key(v.names, "nobody")] = ()
    """Users and groups who may name it with `bsub -U`. Without any, it is for maintenance."""
    slots: Annotated[dict[str, int], Key(lambda value: v.named(v.whole(1, MAX_SLOTS), value), "all")] = {}
    """The reserved slots on hosts that are reserved only in part: `{ n1 = 4 }`."""
    windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows)] = ()
    """When it recurs."""
    begin: Annotated[float | None, Key(v.date_time)] = None
    """When a one-time reservation begins, such as `2030-01-31 18:00:00`."""
    end: Annotated[float | None, Key(v.date_time)] = None
    """When it ends."""
    open: Annotated[bool, Key(v.flag)] = False
    """True: its jobs run on as ordinary jobs when it ends, instead of being killed."""
    description: Annotated[str, Key(v.text)] = ""
    """Shown by `brsvs -l`."""


class ReservationPolicy(Struct, frozen=True):
    """Lets users who are not administrators run `brsvadd`: `[advance_reservation_policies.NAME]`."""

    users: Annotated[tuple[str, ...], Key(v.names, "all")] = ()
    """Users and groups who may reserve."""
    except_users: Annotated[tuple[str, ...], Key(v.names)] = ()
    """Users and groups among `users` who may not."""
    hosts: Annotated[tuple[str, ...], Key(Ref.HOSTS, "all")] = ()
    """The hosts that they may reserve."""
    windows: Annotated[tuple[tuple[int, int], ...], Key(v.windows, "always")] = ()
    """Their reservations must lie within these."""
