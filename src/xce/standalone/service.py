"""A private cluster's service: one engine and one host agent in the same process, and the configuration file."""

import asyncio
import logging
import os
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from xce.client import wire
from xce.commands.conf_files import conf_files
from xce.commands.effects import Peek
from xce.config import read_config
from xce.config.differences import checksums, describe_differences
from xce.config.schema import Config, Host
from xce.journal import Journal, JournalDamaged
from xce.model.audit import CONFIGURATION, DAEMON
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.orders import Ended, Report
from xce.protocol.launcher import Settings, StartTask
from xce.server.clients.connection import Connection
from xce.server.clients.waiting import wait_until_finished
from xce.server.elim_reports import elim_settings, per_host_resources, problems_of, read_elim_values, shared_resources
from xce.server.engine import Engine, load_controller, utc_offset
from xce.server.host_reports import read_site_values
from xce.server.process.home import Home, Options, read_config_file
from xce.server.service import Service, launcher_settings
from xce.standalone.ports import JournalLog, LocalTransport
from xce.util.system import write_atomic
from xce.worker.host_agent import HostAgent
from xce.worker.probes.elims import Elims
from xce.worker.probes.report_script import ReportScript
from xce.worker.shortages import read_shortages
from xce.worker.spool import peek_path

log = logging.getLogger("xce")

LOAD_INTERVAL = 5  # seconds between load samples, and between runs of the report script
# Results share a commit while so many short jobs wait for a CPU that a free slot would gain nothing.
_RESULT_WINDOW = 0.03  # see `xce.worker.launcher.result_batch`
_NEW_JOBS_PER_CPU = 3


class PrivateService(Service):
    """The daemon of one user on one machine."""

    is_one_machine = True

    def __init__(self, home: Home, options: Options) -> None:
        super().__init__(home, options)
        self._code_stamp = _stamp(Path(__file__))
        self._reported = self.machine  # with the resources that the report script gave it
        self._load: dict[str, float] = {}
        self._elims = Elims(self._on_site_values)
        self._elim_features: dict[str, bool | float | str] = {}  # the booleans and strings that they report
        self._file_config = config = self._read_config()
        journal = Journal(home.journal)
        try:
            controller = load_controller(journal, config)
            journal.count_commits()
            if loss := journal.lost_commits():
                log.error("%s", loss)
        except JournalDamaged:
            journal.close()
            raise
        script = ReportScript(config.report_script, home.path, LOAD_INTERVAL, self._on_site_values)
        self._agent = HostAgent(home.path, self._launcher_settings(config), script, self._on_reports, self._wake)
        transport = LocalTransport(self._agent, journal, self._launcher_settings)
        self.engine = Engine(controller, JournalLog(journal), transport)
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Connect to the launcher and reconcile its jobs. Call it before clients are served."""
        self.home.remember(self.options)
        self._write_conf_files()
        self._configure_elims()
        self._sample_load()
        await self._agent.connect()
        self.engine.current().audit(self.user, DAEMON, self.machine.name, "started")
        self._audit_config(self.user, "loaded", only_changes=True)
        await self.engine.committed()
        loops = (self._elims.run(), self._keep_sampling(), *self._agent.background_loops())
        self._tasks = [asyncio.create_task(loop) for loop in loops]

    async def close(self) -> None:
        """Stop the daemon's work. Running jobs continue under the launcher, and the next daemon gets their results."""
        self.engine.dispatching = False
        for task in self._tasks:
            task.cancel()
        await self.engine.committed()
        await self._agent.close()
        await asyncio.gather(*self._tasks[:1], return_exceptions=True)  # the elims get time to clean up
        self.engine.journal.checkpoint()
        await self.engine.notifier.finish()

    def reload(self, by: str = "", comment: str = "") -> None:
        """Read the configuration file again. A ConfigError changes nothing."""
        config = self._read_config()
        if self._file_config.report_script:  # or the scheduler would carry the old script's values over
            self.engine.current().report_load(self._reporting_host(), self._load)
        try:
            self._apply(config, _declared_only(self._reported, config, self._file_config))
        finally:
            self._configure_elims()
            self._on_site_values()
        self._audit_config(by, "reloaded" if by else "reloaded on SIGHUP", comment)
        log.info("Reloaded the configuration")
        try:
            self._write_conf_files()
        except OSError as error:
            raise XceError(f"The configuration is in use, but lsf.conf could not be updated: {error}") from None

    def reload_or_log(self) -> None:
        try:
            self.reload()
        except XceError as error:
            log.error("%s", error)

    async def reconfigure(self, by: str, comment: str = "") -> None:
        self.reload(by, comment)

    async def check_config(self) -> None:
        self.engine.controller.check_config(self._parse_config(self.home.config_file(self.options))[0])

    async def peek(self, client: Connection, effect: Peek) -> str | None:
        """Send the client the output file's path, since it can read the file itself."""
        path = peek_path(self.home.path, effect.job, effect.stream)
        if path is None:
            return f"The job's {effect.stream} does not go to a file of its own"
        client.post(wire.PEEK, b"%d %s" % (effect.last, path))
        if effect.follow:
            await wait_until_finished(self.engine, effect.job)
        client.post(wire.RELEASE)
        kind, payload = await client.receive(wire.ANSWER + wire.ERROR)
        return os.fsdecode(payload) if kind == wire.ERROR else None

    def start_task(self, job: Job, order: StartTask) -> None:
        if self._agent.launcher is None:
            raise XceError("The launcher is starting")
        self._agent.launcher.send(order)

    def describe(self) -> dict[str, object]:
        launcher, config_file = self._agent.launcher, self.home.config_file(self.options)
        return {
            "config": config_file and str(config_file),
            "notes": self.notes(),
            "log": str(self.home.log),
            "launcher_pid": launcher and launcher.pid,
            "tracking": launcher and launcher.tracking,
        }

    def notes(self) -> list[str]:
        notes = read_shortages(self.home.path)
        if loss := self.engine.journal.lost_commits():
            notes.append(loss)
        path = self.home.config_file(self.options)
        if _stamp(path) != self._config_stamp:
            notes.append(f"{path or 'xce.toml'} has changed since it was read; 'xce config reload' applies it")
        if _stamp(Path(__file__)) != self._code_stamp:
            notes.append("XCE was reinstalled, and the old daemon still runs; 'xce down' ends it, and keeps jobs")
        return notes

    def environment(self, conf_dir: str) -> dict[str, str]:
        return {"XCE_HOME": str(self.home.path), **super().environment(conf_dir)}

    def _read_config(self) -> Config:
        path = self.home.config_file(self.options)
        stamp = _stamp(path)
        config, self._config_text = self._parse_config(path)
        self._config_stamp = stamp
        self.private_config_file = str(path or self.home.path / "xce.toml")
        return config if self.user in config.admins else replace(config, admins=(*config.admins, self.user))

    def _parse_config(self, path: Path | None) -> tuple[Config, bytes]:
        data = read_config_file(path) if path else b""
        return read_config(data, str(path or "xce.toml"), self.machine, self.options.slots), data

    def _audit_config(self, by: str, action: str, comment: str = "", *, only_changes: bool = False) -> None:
        """Record that the file was loaded, and which of its keys differ from those that were loaded last."""
        before, after = self.engine.journal.config_checksums(), checksums(self._config_text)
        if self.options.slots is not None:
            after["--slots"] = self.options.slots
        if not only_changes or after != (before or {}):
            controller, name = self.engine.current(), self.private_config_file or ""
            controller.audit(by, CONFIGURATION, name, action, comment, describe_differences(before or {}, after))
            controller.store_config_checksums(after)

    def _write_conf_files(self) -> None:
        for name, text in conf_files(self.engine.controller.config, str(self.home.conf_dir)).items():
            write_atomic(self.home.conf_dir / name, os.fsencode(text))

    def _launcher_settings(self, config: Config) -> Settings:
        settings = launcher_settings(config, self.environment(str(self.home.conf_dir)))
        min_new_jobs = _NEW_JOBS_PER_CPU * len(os.sched_getaffinity(0))
        return replace(
            settings, daemon_socket=self.home.socket, result_window=_RESULT_WINDOW, min_new_jobs=min_new_jobs
        )

    def _apply(self, config: Config, reported: Host) -> None:
        """Use the file's configuration with the reported resources. What the file gives a host takes precedence."""
        hosts = config.hosts
        if reported.resources and (host := hosts.get(reported.name)):
            hosts = {**hosts, host.name: replace(host, resources={**reported.resources, **host.resources})}
        if self._elim_features:
            hosts = {name: _with_features(host, self._elim_features, config) for name, host in hosts.items()}
        self.engine.reconfigure(replace(config, hosts=hosts))
        self._file_config, self._reported = config, reported

    # The host agent's reports

    def _wake(self) -> None:
        self.engine.wake()

    def _on_reports(self, reports: list[Report]) -> None:
        """Apply usage reports at once. The next turn takes the results from the host agent."""
        self.engine.wake()
        for report in reports:
            if not isinstance(report, Ended):
                with self.engine.logging_errors():
                    self.engine.current().report(report)

    def _on_site_values(self) -> None:
        with self.engine.logging_errors():
            self._report_load()

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(LOAD_INTERVAL)
            with self.engine.logging_errors(), suppress(OSError):
                self._sample_load()

    def _sample_load(self) -> None:
        self.engine.current().set_utc_offset(utc_offset())
        self._load = self._agent.sample_load() if self.machine.name in self._file_config.hosts else {}
        self._report_load()

    def _report_load(self) -> None:
        """Give the controller the latest load indices and the report script's values."""
        config = self._file_config
        self._report_elims()
        free, reported = read_site_values(self._agent.report_script.values, self._reported, config)
        if reported.name in config.hosts:
            if reported is not self._reported:
                self._apply(config, reported)
            self.engine.current().report_load(reported.name, {**self._load, **free})
        elif config.report_script:  # the declared hosts are emulated, so only shared resources apply
            shared = {name: free[name] for name in free if config.resources[name].shared is not None}
            self.engine.current().report_load(self._reporting_host(), shared)

    def _configure_elims(self) -> None:
        config, environment = self._file_config, self.environment(str(self.home.conf_dir))
        self._elims.configure(elim_settings(config, _dynamic(config), True, environment))

    def _report_elims(self) -> None:
        """Every host runs on this machine, and so has its values."""
        config, report = self._file_config, self._elims.report()
        features = read_elim_values(report, _dynamic(config), config).features
        if features != self._elim_features:
            self._elim_features = features
            self._apply(config, self._reported)
        for host in (None, *config.hosts) if _dynamic(config) else ():
            names = shared_resources(config) if host is None else per_host_resources(config, host)
            amounts, _, missing = read_elim_values(report, names, config)
            self.engine.current().report_elim(host, amounts, missing)

    def elim_problems(self) -> list[str]:
        config, report = self._file_config, self._elims.report()
        return problems_of(report, read_elim_values(report, _dynamic(config), config).missing)

    def _reporting_host(self) -> str:
        """Return this machine's name, or the first declared host's if the configuration leaves this machine out."""
        hosts, name = self._file_config.hosts, self.machine.name
        return name if name in hosts else next(iter(hosts), name)


def _dynamic(config: Config) -> list[str]:
    return [name for name, resource in config.resources.items() if resource.elim]


def _with_features(host: Host, features: dict[str, bool | float | str], config: Config) -> Host:
    """Add the elims' booleans and strings that belong to the host, and that still have their declared type."""
    own = {
        name: features[name]
        for name in per_host_resources(config, host.name)
        if name in features
        if config.resources[name].type == ("boolean" if isinstance(features[name], bool) else "string")
    }
    return replace(host, resources={**own, **host.resources})


def _declared_only(reported: Host, config: Config, before: Config) -> Host:
    """Drop the reported resources that a new configuration declares differently, or all if the script has changed."""
    kept = {
        name: value
        for name, value in reported.resources.items()
        if config.report_script == before.report_script and config.resources.get(name) == before.resources.get(name)
    }
    return replace(reported, resources=kept)


def _stamp(path: Path | None) -> tuple[int, int, int] | None:
    """Return a value that changes when the file is written, replaced or removed."""
    if path:
        with suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
    return None
