"""The scheduler's working state for one version of the configuration."""

from collections.abc import Mapping

from xce.config.schema import Config
from xce.core.scheduler.advance_reservations.calendar import Calendar
from xce.core.scheduler.placement.placer import Placer
from xce.core.scheduler.placement.scoring import Ranking
from xce.core.scheduler.plugins import Plugins
from xce.core.scheduler.queue.fairshare import FairShare
from xce.core.scheduler.request.compiler import Compiler
from xce.core.scheduler.resources.hosts import HostTable, Mask
from xce.core.scheduler.resources.ledger import ResourceLedgers
from xce.core.scheduler.resources.limits import Limits
from xce.core.scheduler.resources.running import RunningJobs
from xce.model.advance_reservation import AdvanceReservation


class SchedulerState:
    """The hosts, ledgers and running jobs, with the compiler and the placer. A reconfiguration replaces it."""

    def __init__(self, config: Config, plugins: Plugins, fair_share: FairShare) -> None:
        self.config, self.plugins = config, plugins
        self.table = HostTable(config)
        self.ledgers = ResourceLedgers(self.table)
        self.limits = Limits(self.ledgers)
        self.ranking = Ranking(self.ledgers)
        self.running_jobs = RunningJobs(self.ledgers, self.limits, self.ranking, fair_share)
        self.placer = Placer(self.ledgers, self.ranking, self.running_jobs)
        self.calendar = Calendar(self.ledgers, self.running_jobs, self.placer)
        self.compiler = Compiler(self.ledgers, self.limits, self.ranking, plugins.allocators)
        self.host_state_version = 0  # rises whenever a host becomes unusable, or usable again
        self.suspended_for_memory: dict[str, set[tuple[int, int]]] = {}  # by host: jobs that may not resume
        self.preempting = {name for name, queue in config.queues.items() if queue.preempts}
        self.predicted_queues = config.predicted_queues

    def set_host_state(self, host: int, kind: Mask, unusable: bool) -> None:
        """Set the host's entry in one of the table's state masks. Requests compiled before this are out of date."""
        kind[host] = unusable
        self.discard_compiled()
        self.running_jobs.host_changed(host)

    def set_host(self, config: Config, name: str, reservations: Mapping[str, AdvanceReservation], now: float) -> None:
        """Take up a configuration that differs only in this host. Only the host's own jobs are charged again.

        The host is left as the configuration has it: with no reported load, and in no state.
        """
        self.config = config
        with self.running_jobs.released_from(name, now):
            host = self.table.set_host(config, name)
            self.ledgers.reset_host(host)
            self.ranking.reset_host(host)
            self.running_jobs.reset_host(host)
            self.limits.follow_hosts()
            self.calendar.reset_host(host, name, reservations)
        self.plugins.set_cluster_slots(self.ledgers.idle.free_slots)
        self.discard_compiled()

    def discard_compiled(self) -> None:
        """Have every request compiled again, since the hosts that it may use could have changed."""
        self.host_state_version += 1
        self.compiler = Compiler(self.ledgers, self.limits, self.ranking, self.plugins.allocators)
