"""Opening and closing hosts and queues with `badmin`."""

from xce.config.schema import Config, Host
from xce.core.hosts.quarantine import Quarantine
from xce.core.outbox import Outbox
from xce.core.scheduler.scheduler import Scheduler
from xce.model.changes import ClusterState


class Administration:
    """Keeps the host and queue states that administrators have set, which override the configuration."""

    def __init__(
        self, scheduler: Scheduler, cluster_state: ClusterState, outbox: Outbox, quarantine: Quarantine
    ) -> None:
        self._scheduler, self._state, self._outbox, self._quarantine = scheduler, cluster_state, outbox, quarantine

    def set_host(self, name: str, closed: bool, comment: str) -> None:
        """Close or open a host or host group. Opening also ends a quarantine."""
        for host in self._scheduler.config.known_hosts((name,)):
            self._state.closed_hosts[host] = closed
            _set_comment(self._state.host_comments, host, comment)
            self._scheduler.set_closed(host, closed)
            if not closed:
                self._quarantine.release(host)
        self._outbox.changes.cluster_state = self._state

    def set_queue(self, name: str, is_open: bool | None, is_active: bool | None, comment: str) -> None:
        self._scheduler.config.known_queue(name)
        if is_open is not None:
            self._state.open_queues[name] = is_open
            _set_comment(self._state.queue_open_comments, name, comment)
        if is_active is not None:
            self._state.active_queues[name] = is_active
            _set_comment(self._state.queue_active_comments, name, comment)
        self._outbox.changes.cluster_state = self._state
        self._scheduler.queue_changed(name)

    def follow_host(self, name: str, before: Host | None, after: Host | None) -> None:
        """As `drop_overridden`, for one host that is added, changed or removed."""
        if name in self._state.closed_hosts and (before and before.closed) != (after and after.closed):
            del self._state.closed_hosts[name]
            self._state.host_comments.pop(name, None)
            self._outbox.changes.cluster_state = self._state
        if after is None:
            self._quarantine.forget(name)

    def drop_overridden(self, before: Config, after: Config) -> None:
        """Forget each state that an administrator has set and that a new configuration changes."""
        state = self._state
        for overrides, comments, old, new, setting in (
            (state.closed_hosts, state.host_comments, before.hosts, after.hosts, "closed"),
            (state.open_queues, state.queue_open_comments, before.queues, after.queues, "open"),
            (state.active_queues, state.queue_active_comments, before.queues, after.queues, "active"),
        ):
            for name in list(overrides):
                if getattr(old.get(name), setting, None) != getattr(new.get(name), setting, None):
                    del overrides[name]
                    comments.pop(name, None)


def _set_comment(comments: dict[str, str], name: str, comment: str) -> None:
    if comment:
        comments[name] = comment
    else:
        comments.pop(name, None)
