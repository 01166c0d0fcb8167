"""The cluster's ledgers, and the translation from an allocation's names to charges."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xce.model.job import Allocation, Bucket, Hold
from xce.resreq import amount_at
from xce.resreq.names import RISING, Kind, scale
from xce.sched.hosts import HostTable, Mask, capacity
from xce.sched.ledger import ALL_BITS, CPU_BITS, GPU_BITS, POOLS, SLOTS, Cap, Charge, Charges, Ledger, Sparse, cap_of


@dataclass(frozen=True, slots=True, eq=False)
class Quota:
    """One amount of one limit, for one consumer: a pool if it is summed, else an account with an entry per host."""

    limit: str
    consumer: tuple[tuple[str, str], ...]
    resource: str
    allowed: int
    hosts: Mask | None  # where it applies; None: everywhere
    account: int
    pool: int  # the entry, if the account is POOLS

    @property
    def label(self) -> str:
        whose = ", ".join(f"{dimension} {name}" for dimension, name in self.consumer)
        return f"limit {self.limit}" + (f" for {whose}" if whose else "")


class ResourceLedgers:
    def __init__(self, table: HostTable) -> None:
        self.table = table
        slots = array("q", [host.slots for host in table.hosts])
        self.idle = Ledger([slots, array("q"), array("q", [ALL_BITS]) * table.size, Sparse(ALL_BITS)], sum(slots))
        self.drained = self.idle.copy()  # less what programs outside XCE use
        self.live = self.idle.copy()  # less what jobs hold as well
        self.accounts = {"slots": SLOTS}
        self.pools: dict[str, int] = {}
        self.capped = {POOLS}  # the accounts of licences and limits
        for name, kind in table.known.items():
            if kind is Kind.SHARED:
                self.pools[name] = self.open_pool(round((table.config.resources[name].shared or 0) * scale(name)))
            elif kind is Kind.CONSUMABLE and name != "slots":
                self.accounts[name] = self.open_account(array("q", [capacity(host, name) for host in table.hosts]))

    def open_account(self, entries: "array[int] | Sparse") -> int:
        for ledger in (self.idle, self.drained, self.live):
            ledger.free.append(entries.__copy__())
        return len(self.idle.free) - 1

    def open_pool(self, amount: int) -> int:
        for ledger in (self.idle, self.drained, self.live):
            pools = ledger.free[POOLS]
            assert isinstance(pools, array)
            pools.append(amount)
        return len(pools) - 1

    def account(self, resource: str) -> int | None:
        if resource in RISING and resource not in self.accounts:
            self.accounts[resource] = self.open_account(Sparse(0))
        return self.accounts.get(resource)

    def charges(
        self, allocation: Allocation, quotas: Sequence[Quota] = (), elapsed: float = 0, *, with_slots: bool = True
    ) -> Charges:
        """What an allocation holds after `elapsed` seconds. Hosts and resources that are gone cost nothing."""
        charges: list[Charge] = []
        ids, accounts = self.table.ids, self.accounts
        for bucket in allocation.buckets:
            host = ids.get(bucket.host)
            if host is None:
                continue
            if with_slots:
                charges.append((SLOTS, host, bucket.slots))
            for hold in bucket.holds:
                if account := accounts.get(hold.resource) or self.account(hold.resource):
                    charges.append((account, host, _held(hold, elapsed) if hold.phases else hold.amount))
            if bucket.gpus:
                devices = enumerate(self.table.hosts[host].gpus)
                charges.append((GPU_BITS, host, sum(1 << bit for bit, gpu in devices if gpu.id in bucket.gpus)))
            if bucket.cpus:
                charges.append((CPU_BITS, host, sum(1 << cpu for cpu in bucket.cpus)))
        for hold in allocation.shared:
            if hold.resource in self.pools:
                charges.append((POOLS, self.pools[hold.resource], _held(hold, elapsed)))
        for quota in quotas:
            if with_slots or quota.resource != "slots":
                charges += self.against(quota, allocation, elapsed)
        return tuple(charges)

    def caps(self, charges: Charges) -> set[Cap]:
        return {cap_of(account, entry) for account, entry, _ in charges if account in self.capped}

    def against(self, quota: Quota, allocation: Allocation, elapsed: float) -> Iterator[Charge]:
        used: dict[int, int] = {}
        for bucket in allocation.buckets:
            host = self.table.ids.get(bucket.host)
            if host is not None and bucket.tasks and (quota.hosts is None or quota.hosts[host]):
                entry = quota.pool if quota.account == POOLS else host
                used[entry] = 1 if quota.resource == "jobs" else used.get(entry, 0) + _use(bucket, quota, elapsed)
        for hold in allocation.shared:
            if hold.resource == quota.resource and quota.account == POOLS:
                used[quota.pool] = used.get(quota.pool, 0) + _held(hold, elapsed)
        return ((quota.account, entry, amount) for entry, amount in used.items() if amount)


def _held(hold: Hold, elapsed: float) -> int:
    return amount_at(hold.phases, elapsed) if hold.phases else hold.amount


def _use(bucket: Bucket, quota: Quota, elapsed: float) -> int:
    if quota.resource == "slots":
        return bucket.tasks
    return sum(_held(hold, elapsed) for hold in bucket.holds if hold.resource == quota.resource)
