"""Finds and runs the other cluster's commands, and keeps them from reaching this one."""

import asyncio
import os
import shutil
import signal
from asyncio.subprocess import PIPE
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xce.client.installed import command_kind
from xce.cluster.elastic.allocations.schedulers import OuterScheduler
from xce.cluster.node import Node
from xce.config.schema import Provider
from xce.model.errors import XceError
from xce.util.text import duration, one_line

_XCE_ROUTES = ("XCE_SERVER", "XCE_HOME")


class Result(NamedTuple):
    """How a command ended."""

    program: str
    code: int
    out: str
    err: str

    @property
    def error(self) -> XceError:
        said = one_line("; ".join((self.err.strip() or self.out.strip()).splitlines()[-4:])[-400:])
        return XceError(f"{self.program} ended with code {self.code}" + (f': "{said}"' if said else ""))


class OuterCommands:
    """Runs commands such as sbatch in `folder`, each for at most `timeout` seconds."""

    def __init__(self, provider: Provider, scheduler: OuterScheduler, node: Node, folder: Path, timeout: float) -> None:
        self._provider, self._scheduler, self._node = provider, scheduler, node
        self._folder, self._timeout = folder, timeout
        self._may_be_xce = any(provider.environment.get(name) for name in _XCE_ROUTES)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in _XCE_ROUTES and not scheduler.unwanted_variables.match(name)
        }
        # A site's wrapper that calls XCE's bsub by mistake then fails, and submits nothing.
        no_route = {} if self._may_be_xce else {"XCE_SERVER": "/nonexistent/not-for-allocations"}
        self._environment = inherited | no_route | provider.environment

    async def run(self, argv: Sequence[str], script: str = "") -> Result:
        name = argv[0]
        path = await asyncio.to_thread(self._locate, name)
        try:
            process = await asyncio.create_subprocess_exec(
                path,
                *argv[1:],
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                cwd=self._folder,
                env=self._environment,
                start_new_session=True,
            )
        except OSError as error:
            raise XceError(f"{path} could not be run: {error.strerror}") from None
        try:
            async with asyncio.timeout(self._timeout):
                out, err = await process.communicate(os.fsencode(script))
                return Result(name, await process.wait(), out.decode(errors="replace"), err.decode(errors="replace"))
        except BaseException as error:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):
                await asyncio.wait_for(process.communicate(), 1)
            if isinstance(error, TimeoutError):
                raise XceError(f"{name} did not finish in {duration(self._timeout)}") from None
            raise

    def _locate(self, name: str) -> str:
        """Find a command beside the first sbatch or bsub that is the other cluster's."""
        provider, submit = self._provider, self._scheduler.submit_program
        if self._leads_to_this_cluster():
            raise XceError(f"the environment of provider {provider.name} names this cluster itself")
        folders = [provider.command_path] if provider.command_path else os.get_exec_path(self._environment)
        found = [path for folder in folders if (path := shutil.which(submit, path=os.path.abspath(folder)))]
        for path in found:
            if self._may_be_xce or not command_kind(path):
                return shutil.which(name, path=os.pathsep.join([os.path.dirname(path), *folders])) or name
        where = f"in {provider.command_path}" if provider.command_path else "on the leader's PATH"
        problem = f"the only {submit} {where} is XCE's own" if found else f"there is no {submit} {where}"
        raise XceError(f"{problem}. Set command_path to the folder of {self._scheduler.title}'s commands")

    def _leads_to_this_cluster(self) -> bool:
        socket, home = (self._provider.environment.get(name) for name in _XCE_ROUTES)
        if folder := os.path.dirname(socket) if socket else home:
            with suppress(OSError):
                return Path(folder, self._node.settings.ca).read_bytes() == self._node.ca.read_bytes()
        return False
