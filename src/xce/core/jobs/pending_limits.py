"""Limits on the number of pending jobs: of a user, of a group, and of the cluster."""

from collections.abc import Mapping

from xce.config.schema import Config
from xce.model.errors import PendingLimitReached


class PendingLimits:
    """Checks a submission against the limits on pending jobs in one version of the configuration."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._groups = [
            (name, frozenset(group.members), group.max_pending_jobs)
            for name, group in config.groups.items()
            if group.max_pending_jobs is not None
        ]
        limits = (config.max_pending_jobs, config.max_pending_jobs_per_user, *config.user_max_pending_jobs.values())
        self.exist = bool(self._groups) or any(limit is not None for limit in limits)

    def check(self, user: str, count: int, total: int, by_user: Mapping[str, int]) -> None:
        """Raise unless there is room for `count` more of the user's jobs beside those that are pending."""
        _check(f"user {user}", self._config.pending_limit(user), by_user.get(user, 0), count)
        for name, members, limit in self._groups:
            if user in members:
                _check(f"group {name}", limit, sum([by_user[each] for each in by_user if each in members]), count)
        _check("the cluster", self._config.max_pending_jobs, total, count)


def _check(owner: str, limit: int | None, pending: int, count: int) -> None:
    if limit is not None and pending + count > limit:
        more = f", and this would add {count:,}" if count > 1 else ""
        error = PendingLimitReached(f"Pending job threshold reached: {owner} may have {limit:,}, has {pending:,}{more}")
        error.is_temporary = count <= limit
        raise error
