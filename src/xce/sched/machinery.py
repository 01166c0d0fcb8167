"""All that the scheduler derives from one version of the configuration."""

from xce.model.config import Config
from xce.sched.books import ResourceLedgers
from xce.sched.compiler import Compiler
from xce.sched.fairshare import FairShare
from xce.sched.hosts import HostTable, Mask
from xce.sched.limits import Limits
from xce.sched.occupancy import RunningJobs
from xce.sched.placer import Placer
from xce.sched.ranking import Ranking
from xce.sched.registry import Plugins


class SchedulerState:
    def __init__(self, config: Config, plugins: Plugins, fair_share: FairShare) -> None:
        self.config, self.plugins = config, plugins
        self.table = HostTable(config)
        self.ledgers = ResourceLedgers(self.table)
        self.limits = Limits(self.ledgers)
        self.ranking = Ranking(self.ledgers)
        self.running_jobs = RunningJobs(self.ledgers, self.limits, self.ranking, fair_share)
        self.placer = Placer(self.ledgers, self.ranking, self.running_jobs)
        self.compiler = Compiler(self.ledgers, self.limits, self.ranking, plugins.allocators)
        self.host_states = 0  # rises whenever a host is barred or admitted again
        self.preempting = {name for name, queue in config.queues.items() if queue.preempts}

    def bar(self, host: int, kind: Mask, barred: bool) -> None:
        """Set the host's entry in one of the table's masks. Demands compiled before this are out of date."""
        kind[host] = barred
        self.host_states += 1
        self.compiler = Compiler(self.ledgers, self.limits, self.ranking, self.plugins.allocators)
        self.running_jobs.host_changed(host)
