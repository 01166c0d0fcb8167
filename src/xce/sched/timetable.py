"""Started jobs in the order of their expected ends."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from msgspec import Struct

from xce.model.job import Job
from xce.sched.ledger import Charges

_NUMBER = attrgetter("number")


class Tenant(Struct, eq=False, gc=False):
    job: Job
    number: int  # rises with each start
    charges: Charges = ()
    end: float = 0.0
    used_mem: int = 0  # as last reported
    share: tuple[str, str, str] | None = None  # the fair-share account that pays for it
    slots: int = 0


class Timetable:
    """Tenants are grouped by their ends, since a session starts many jobs with the same few limits."""

    def __init__(self) -> None:
        self.ends: list[float] = []  # rising
        self.due: dict[float, list[Tenant]] = {}  # oldest first

    def __bool__(self) -> bool:
        return bool(self.ends)

    def __iter__(self) -> Iterator[Tenant]:
        return chain.from_iterable(map(self.due.__getitem__, self.ends))

    def add(self, tenant: Tenant) -> None:
        together = self.due.get(tenant.end)
        if together is None:
            self.due[tenant.end] = [tenant]
            insort(self.ends, tenant.end)
        elif together[-1].number < tenant.number:
            together.append(tenant)
        else:
            insort(together, tenant, key=_NUMBER)

    def remove(self, tenant: Tenant) -> None:
        together = self.due[tenant.end]
        if len(together) > 1:
            del together[bisect_left(together, tenant.number, key=_NUMBER)]
        else:
            del self.due[tenant.end], self.ends[bisect_left(self.ends, tenant.end)]
