"""The wiring of a private cluster: configuration, engine, worker and load reports."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from xce.client import wire
from xce.commands.conf_files import conf_files
from xce.commands.effects import Peek
from xce.config import read_config
from xce.config.schema import Config
from xce.journal import Journal, JournalDamaged
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.orders import AttemptId
from xce.protocol.launcher import StartTask
from xce.server.clients.connection import Connection
from xce.server.clients.waiting import wait_until_finished
from xce.server.engine import utc_offset
from xce.server.notify import Notifier
from xce.server.process.home import Home, Options, read_config_file
from xce.server.service import Service, worker_settings
from xce.server.spool_retention import keep_spool_pruned
from xce.standalone.engine import LocalEngine
from xce.util.system import write_atomic
from xce.worker.client import LauncherClient, Settings
from xce.worker.probes.hardware import LoadSampler
from xce.worker.shortages import read_shortages
from xce.worker.spool import peek_path

log = logging.getLogger("xce")

LOAD_INTERVAL = 5


class PrivateService(Service):
    engine: LocalEngine
    is_one_machine = True

    def __init__(self, home: Home, options: Options) -> None:
        super().__init__(home, options)
        self._code_stamp = _stamp(Path(__file__))
        config = self._read_config()
        self._notifier = Notifier(config.notify_command)
        journal = Journal(home.journal)
        try:
            self.engine = LocalEngine(journal, config, self._notifier.after_commit)
        except JournalDamaged:
            journal.close()
            raise
        self._sampler = LoadSampler()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self.home.remember(self.options)
        self._write_conf_files()
        self._report_load()
        await self._connect_worker()
        await self.engine.settled()
        self._spawn(self._keep_reporting_load())
        self._spawn(self._keep_spool_pruned())

    async def close(self) -> None:
        """Running jobs go on under the launcher, and the next daemon learns how they ended."""
        self.engine.dispatching = False
        for task in self._tasks:
            task.cancel()
        await self.engine.settled()
        worker = self.engine.worker
        self.engine.use_worker(None)
        if worker:
            await worker.close()
        self.engine.journal.checkpoint()
        await self._notifier.finish()

    def reload(self) -> None:
        """A ConfigError changes nothing."""
        config = self._read_config()
        self.engine.current().reconfigure(config)
        self._notifier.command = config.notify_command
        if self.engine.worker:
            self.engine.worker.configure(self._worker_settings())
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

    async def reconfigure(self) -> None:
        self.reload()

    async def check_config(self) -> None:
        self.engine.controller.scheduler.check_config(self._parse_config(self.home.config_file(self.options)))

    async def peek(self, client: Connection, effect: Peek) -> str | None:
        """The client reads the file itself."""
        path = peek_path(self.home.path, effect.job, effect.stream)
        if path is None:
            return f"The job's {effect.stream} does not go to a file of its own"
        client.post(wire.PEEK, b"%d %s" % (effect.last, path))
        if effect.follow:
            await wait_until_finished(self.engine, effect.job)
        client.post(wire.RELEASE)
        kind, payload = await client.receive(wire.ANSWER + wire.ERROR)
        return os.fsdecode(payload) if kind == wire.ERROR else None

    def summon(self, job: Job, order: StartTask) -> None:
        if self.engine.worker is None:
            raise XceError("The launcher is starting")
        self.engine.worker.send(order)

    def describe(self) -> dict[str, object]:
        worker, config_file = self.engine.worker, self.home.config_file(self.options)
        return {
            "config": config_file and str(config_file),
            "notes": self.notes(),
            "log": str(self.home.log),
            "launcher_pid": worker and worker.pid,
            "tracking": worker and worker.tracking,
        }

    def notes(self) -> list[str]:
        notes = read_shortages(self.home.path)
        if loss := self.engine.journal.lost_commits():
            notes.append(loss)
        path = self.home.config_file(self.options)
        if _stamp(path) != self._config_stamp:
            notes.append(f"{path or 'xce.toml'} has changed since it was read; 'xce config reload' applies it")
        if _stamp(Path(__file__)) != self._code_stamp:
            notes.append("XCE was installed anew, and the old daemon still runs; 'xce down' ends it, and keeps jobs")
        return notes

    def environment(self, conf_dir: str) -> dict[str, str]:
        return {"XCE_HOME": str(self.home.path), **super().environment(conf_dir)}

    def _read_config(self) -> Config:
        path = self.home.config_file(self.options)
        stamp = _stamp(path)
        config = self._parse_config(path)
        self._config_stamp = stamp
        self.private_config_file = str(path or self.home.path / "xce.toml")
        return config if self.user in config.admins else replace(config, admins=(*config.admins, self.user))

    def _parse_config(self, path: Path | None) -> Config:
        data = read_config_file(path) if path else b""
        return read_config(data, str(path or "xce.toml"), self.machine, self.options.slots)

    def _write_conf_files(self) -> None:
        for name, text in conf_files(self.engine.controller.config, str(self.home.conf_dir)).items():
            write_atomic(self.home.conf_dir / name, os.fsencode(text))

    def _worker_settings(self) -> Settings:
        settings = worker_settings(self.engine.controller.config, self.environment(str(self.home.conf_dir)))
        return replace(settings, daemon_socket=self.home.socket)

    async def _connect_worker(self) -> None:
        settings = self._worker_settings()
        worker = await LauncherClient.connect(self.home.path, settings, self.engine.take_reports, self._on_worker_lost)
        log.info("The launcher is process %d and tracks jobs by %s", worker.pid, worker.tracking)
        self.engine.use_worker(worker)

    def _on_worker_lost(self) -> None:
        if self.engine.worker:
            log.warning("The launcher went away")
            self.engine.use_worker(None)
            self._spawn(self._replace_worker())

    async def _replace_worker(self) -> None:
        pause = 0.05
        while self.engine.worker is None:
            await asyncio.sleep(pause)
            pause = min(2 * pause, 10)
            try:
                await self._connect_worker()
            except (XceError, OSError) as error:
                log.error("Cannot start a launcher: %s", error)

    async def _keep_reporting_load(self) -> None:
        while True:
            await asyncio.sleep(LOAD_INTERVAL)
            with self.engine.shrugging_off(), suppress(OSError):
                self._report_load()

    async def _keep_spool_pruned(self) -> None:
        engine = self.engine
        await keep_spool_pruned(
            self.home.path,
            lambda: engine.controller.config.output_period,
            lambda: map(AttemptId.of, engine.controller.started()),
        )

    def _report_load(self) -> None:
        controller = self.engine.current()
        controller.utc_offset = utc_offset()
        if self.machine.name in controller.config.hosts:
            controller.report_load(self.machine.name, self._sampler.sample())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _stamp(path: Path | None) -> tuple[int, int, int] | None:
    """Changes when the file is written, replaced or removed."""
    if path:
        with suppress(OSError):
            status = path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
    return None
