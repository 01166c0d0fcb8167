"""The base class of a private daemon and of a cluster's leader, as commands and requests see them."""

import asyncio
import os
import resource
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property

from msgspec.structs import replace

from xce.client.command import COMMANDS
from xce.commands.conf_files import conf_environment
from xce.commands.effects import Peek, Statistics
from xce.config.membership import Membership
from xce.config.schema import Config
from xce.model.job import Job
from xce.protocol.launcher import Settings, StartTask
from xce.server.clients.connection import Connection
from xce.server.clients.interactive import InteractiveRelay
from xce.server.clients.remote_tasks import TaskRelay
from xce.server.engine import Engine
from xce.server.metrics import PERIOD
from xce.server.process.home import Home, Options
from xce.server.unix_groups import UnixGroups
from xce.util.system import user_name
from xce.worker.probes.hardware import probe_host


class Service(ABC):
    """What commands and request handlers use: the engine, and the operations that differ between the two modes."""

    engine: Engine
    is_one_machine: bool
    leader: str | None = None  # this machine's name in a shared cluster
    private_config_file: str | None = None  # the file that a private cluster's owner edits

    def __init__(self, home: Home, options: Options) -> None:
        self.home = home
        self.options = options
        self.user = user_name(os.geteuid())
        self.machine = probe_host()
        self.started = time.time()
        self.stopping = asyncio.Event()

    @cached_property
    def interactive_relay(self) -> InteractiveRelay:
        return InteractiveRelay(self.engine, self.is_reachable, is_one_machine=self.is_one_machine)

    @cached_property
    def task_relay(self) -> TaskRelay:
        return TaskRelay(self)

    @cached_property
    def unix_groups(self) -> UnixGroups:
        return UnixGroups(self.engine)

    @abstractmethod
    def start_task(self, job: Job, order: StartTask) -> None:
        """Have the job's shepherd on a host connect back for a task. Raises WrongState if it never will."""

    @abstractmethod
    async def reconfigure(self, by: str, comment: str = "") -> str | None:
        """Read the configuration again, and return any note for the caller. A ConfigError changes nothing."""

    @abstractmethod
    async def check_config(self) -> str | None:
        """Raise the ConfigError that `reconfigure` would, or return any note for the caller. Nothing changes."""

    @abstractmethod
    async def peek(self, client: Connection, effect: Peek) -> str | None:
        """Send a job's output to the client. Return why that cannot be done, if it cannot."""

    @abstractmethod
    def describe(self) -> dict[str, object]:
        """Return this mode's own fields for `xce status`."""

    def notes(self) -> list[str]:
        """Return warnings for users at a terminal, such as a changed configuration that is not yet in use."""
        return []

    @abstractmethod
    def elim_problems(self) -> list[str]:
        """Return a sentence for each elim that is failing, and for each dynamic resource that has no value."""

    def is_reachable(self, host: str) -> bool:
        """Return whether a command on this machine can reach the daemon."""
        return True

    def client_hosts(self) -> int:
        """Return the number of reachable machines that run no jobs."""
        return 0

    def statistics(self, finished_since: float | None) -> Statistics:
        """Return the figures for `badmin showstatus` and `badmin perfmon view`."""
        return Statistics(
            started=self.started,
            pid=os.getpid(),
            client_hosts=self.client_hosts(),
            finished=0 if finished_since is None else self.engine.journal.count_finished(finished_since),
            period=PERIOD,
            rates=self.engine.perfmon.rates(time.monotonic()),
            open_files=len(os.listdir("/proc/self/fd")),
            max_open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
        )

    def membership(self) -> Membership | None:
        """Return a shared cluster's membership, or None for a private cluster."""
        return None

    def environment(self, conf_dir: str) -> dict[str, str]:
        """Return the variables with which a shell or a job finds this cluster."""
        return conf_environment(conf_dir)


def launcher_settings(config: Config, environment: Mapping[str, str]) -> Settings:
    """Return the part of the configuration that a launcher needs."""
    encoded = {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}
    settings = Settings(config.name, config.kill_grace, config.job_report, encoded, root_jobs=config.root_jobs)
    settings = replace(settings, confine_jobs=config.confine_jobs, commands=COMMANDS)
    return replace(settings, keep_output=config.output_period, job_shell=config.job_shell, strict_lsf=config.strict_lsf)
