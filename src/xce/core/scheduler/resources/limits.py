"""Resource limits: which of them apply to a job, and how much of each is in use."""

from collections.abc import Iterator

from xce.config.schema import Limit
from xce.core.scheduler.resources.ledger import EVERY_ENTRY, POOLS, Ledger, Quota, ResourceLedgers, Sparse
from xce.model.spec import Request
from xce.protocol.cluster import LimitUse

Consumer = tuple[tuple[str, str], ...]


class Limits:
    """Turns the configured limits into quotas. A consumer's accounts are opened when its first job arrives."""

    def __init__(self, ledgers: ResourceLedgers) -> None:
        self._ledgers = ledgers
        self._config = ledgers.table.config
        self._quotas: dict[tuple[str, Consumer], list[Quota]] = {}
        self._resolved: dict[tuple[str, ...], tuple[Quota, ...]] = {}

    def quotas(self, request: Request) -> tuple[Quota, ...]:
        if not self._config.limits:
            return ()
        key = (request.user, request.group, request.queue, request.project, request.application)
        if key not in self._resolved:
            self._resolved[key] = tuple(
                quota
                for limit in self._config.limits
                for consumer in self._consumers(limit, request)
                for quota in self._open(limit, consumer)
            )
        return self._resolved[key]

    def _consumers(self, limit: Limit, request: Request) -> Iterator[Consumer]:
        # Naming one group with -G must not escape the limits of the user's other groups.
        groups = dict.fromkeys(
            [*self._config.groups_of(request.user), *filter(None, [self._config.named_group(request)])]
        )
        matching = [group for group in groups if not limit.groups or group in limit.groups]
        if (
            (limit.users and request.user not in limit.users and not groups.keys() & limit.users)
            or self._config.is_among(request.user, limit.except_users)
            or (limit.groups and not matching)
            or (limit.queues and request.queue not in limit.queues)
            or (limit.projects and request.project not in limit.projects)
            or request.project in limit.except_projects
            or (limit.applications and request.application not in limit.applications)
            or (not request.application and "application" in limit.per)
        ):
            return
        # Where a site declares its projects, one that a user makes up must not get an amount of its own.
        is_own = limit.projects or not self._config.projects
        project = request.project if is_own else self._config.charged_project(request)
        for group in matching if "group" in limit.per else [""]:
            values = {"user": request.user, "group": group, "queue": request.queue, "project": project}
            values["application"] = request.application
            yield tuple((dimension, values[dimension]) for dimension in limit.per if dimension != "host")

    def _open(self, limit: Limit, consumer: Consumer) -> list[Quota]:
        if (limit.name, consumer) not in self._quotas:
            ledgers, quotas = self._ledgers, []
            for resource, allowed in limit.amounts.items():
                is_shared = resource in ledgers.pools
                hosts = ledgers.table.mask(limit.hosts) if limit.hosts and not is_shared else None
                if "host" in limit.per and not is_shared:
                    account, pool = ledgers.open_account(Sparse(allowed)), EVERY_ENTRY
                    ledgers.capped.add(account)
                else:
                    account, pool = POOLS, ledgers.open_pool(allowed)
                quotas.append(Quota(limit.name, consumer, resource, allowed, hosts, account, pool))
            self._quotas[limit.name, consumer] = quotas
        return self._quotas[limit.name, consumer]

    def follow_hosts(self) -> None:
        """Update the hosts on which each quota applies, after a host was added, changed or removed."""
        masks = {limit.name: self._ledgers.table.mask(limit.hosts) for limit in self._config.limits if limit.hosts}
        for (limit, _), quotas in self._quotas.items() if masks else ():
            for quota in quotas:
                if quota.hosts is not None:
                    quota.hosts = masks[limit]

    def in_use(self) -> list[LimitUse]:
        every = (quota for quotas in self._quotas.values() for quota in quotas)
        return [use for quota in every for use in self.use_of(quota, self._ledgers.live) if use.used]

    def use_of(self, quota: Quota, ledger: Ledger) -> Iterator[LimitUse]:
        account = ledger.free[quota.account]
        for entry in sorted(account) if isinstance(account, Sparse) else [quota.pool]:
            host = {"host": self._ledgers.table.names[entry]} if isinstance(account, Sparse) else {}
            used = quota.allowed - account[entry]
            yield LimitUse(quota.limit, dict(quota.consumer) | host, quota.resource, used, quota.allowed)
