"""Supervises a machine's elims: the site's long-lived programs in `server_dir` that report dynamic resources."""

import asyncio
import logging
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from xce.protocol.elims import ElimReport, ElimSettings
from xce.util.backoff import Backoff
from xce.worker.probes.elim_process import ABORT_VALUE, ElimFailure, run_elim

log = logging.getLogger("xce")

SCAN_INTERVAL = 10  # seconds between two looks for new, changed and removed files
FIRST_DELAY, LONGEST_DELAY = 1, 60  # seconds before a restart; a run as long as the second resets the delay

Stamp = tuple[int, int]  # changes when a file is replaced, written or made executable


class Elims:
    """Keeps each `elim` and `elim.NAME` running while this machine has resources to report."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._settings, self._on_change = ElimSettings(), on_change
        self._has_new_settings = asyncio.Event()
        self._running: dict[str, _Elim] = {}
        self._folder_problem = ""

    def configure(self, settings: ElimSettings) -> None:
        """New settings restart the elims, since they read them from their environment."""
        if settings != self._settings:
            self._settings = settings
            self._has_new_settings.set()

    def report(self) -> ElimReport:
        settings = self._settings
        elims = [elim for elim in self._running.values() if elim.settings == settings]
        values = {name: value for elim in elims for name, value in elim.values.items()}
        problems = [problem for problem in (self._folder_problem, *(elim.problem for elim in elims)) if problem]

        def why_missing(name: str) -> str:
            suspects = [elim for elim in elims if name in elim.names] or [elim for elim in elims if not elim.names]
            found = next((elim.problem for elim in suspects if elim.problem), self._folder_problem)
            return found or f"no elim in {settings.folder} has reported it"

        missing = {name: why_missing(name) for name in settings.resources if name not in values}
        return ElimReport(values, missing, problems)

    async def run(self) -> None:
        try:
            while True:
                self._has_new_settings.clear()
                await self._follow_folder(self._settings)
                with suppress(TimeoutError):
                    async with asyncio.timeout(SCAN_INTERVAL if self._settings.resources else None):
                        await self._has_new_settings.wait()
        finally:
            await self._stop(list(self._running))

    async def _follow_folder(self, settings: ElimSettings) -> None:
        files, problem = dict[str, Stamp](), ""
        if settings.resources and not settings.folder:
            problem = "server_dir under [cluster] is not set, so no elim runs"
        elif settings.resources:
            try:
                files = await asyncio.to_thread(_find_elims, settings.folder)  # a network file system may hang
                problem = "" if files else f"{settings.folder} has no file elim or elim.NAME"
            except OSError as error:
                files = {path: elim.stamp for path, elim in self._running.items() if elim.settings == settings}
                problem = f"{settings.folder} cannot be read: {error.strerror}"
        running = self._running.items()
        await self._stop([path for path, elim in running if (elim.stamp, elim.settings) != (files.get(path), settings)])
        for path in sorted(files.keys() - self._running.keys()):
            self._running[path] = _Elim(path, files[path], settings, self._on_change)
        if problem and problem != self._folder_problem:
            log.warning("%s", problem)
        self._folder_problem = problem
        if settings.resources:
            self._on_change()

    async def _stop(self, paths: list[str]) -> None:
        tasks = [self._running.pop(path).task for path in paths]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Elim:
    """One elim, which is restarted until it aborts or has used up its restarts."""

    def __init__(self, path: str, stamp: Stamp, settings: ElimSettings, on_change: Callable[[], None]) -> None:
        self.stamp, self.settings = stamp, settings
        self.values: dict[str, str] = {}
        self.names: set[str] = set()  # that it has ever reported
        self.problem = ""
        self._path, self._on_change = path, on_change
        self._has_reported = False  # in this run
        self.task = asyncio.create_task(self._keep_running())

    async def _keep_running(self) -> None:
        settings, backoff = self.settings, Backoff(FIRST_DELAY, LONGEST_DELAY)
        environment = {
            **os.environ,
            **settings.environment,
            "LSF_SERVERDIR": settings.folder,
            "LSF_RESOURCES": " ".join(settings.resources),
            "LSF_MASTER": "Y" if settings.is_master else "N",
            "ELIM_ABORT_VALUE": str(ABORT_VALUE),
        }
        for restarts in count():
            began, self._has_reported, ending = time.monotonic(), False, "exited"
            try:
                if await run_elim(self._path, environment, settings.block_time, self._take) == ABORT_VALUE:
                    log.info("%s has nothing to report on this host", self._path)
                    self._set({}, "")
                    return
                if not self._has_reported:  # otherwise its values stand until its next run
                    raise ElimFailure("exited without a report")
            except ElimFailure as failure:
                ending = str(failure)
                self._set({}, f"{self._path} {ending}")
            if restarts == settings.max_restarts:
                self._set({}, f"{self._path} {ending}, and has used up elim_restarts")
                return
            if time.monotonic() - began > LONGEST_DELAY:
                backoff.reset()
            await asyncio.sleep(backoff.next_delay())

    def _take(self, report: dict[str, str]) -> None:
        """An elim may print only what has changed. Names that this machine is not to report are skipped."""
        wanted = {name: report[name] for name in self.settings.resources if name in report}
        self.names.update(wanted)
        earlier, self._has_reported = self.values if self._has_reported else {}, True
        self._set(earlier | wanted, "")

    def _set(self, values: dict[str, str], problem: str) -> None:
        if problem and problem != self.problem:
            log.warning("%s", problem)
        if (values, problem) != (self.values, self.problem):
            self.values, self.problem = values, problem
            self._on_change()


def _find_elims(folder: str) -> dict[str, Stamp]:
    found = {}
    for name in os.listdir(folder):
        if name.partition(".")[0] == "elim" and not name.endswith("~"):
            path = os.path.join(folder, name)
            try:
                status = os.stat(path)
            except OSError:
                found[path] = (0, 0)  # a broken link, which running it will report
            else:
                if stat.S_ISREG(status.st_mode):
                    found[path] = (status.st_ino, status.st_ctime_ns)
    return found
