"""Runs the site's script, which adds resources to a host's report: `NAME VALUE` or `NAME=VALUE` on each line."""

import asyncio
import logging
import os
import re
import signal
from contextlib import suppress

from xce.cluster.node import Node

log = logging.getLogger("xce")

TIME_LIMIT = 60
MAX_OUTPUT = 64 * 1024
_LINE = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(\S.*)")


def read_report(output: bytes) -> dict[str, str]:
    lines = output.decode("utf-8-sig", errors="replace").splitlines()
    return {found[1]: found[2].rstrip() for line in lines if (found := _LINE.match(line))}


class SiteReport:
    def __init__(self, node: Node) -> None:
        self.values: dict[str, str] = {}  # kept through a failure: the last word is the best guess
        self._node = node

    async def run(self) -> None:
        logged = None
        while command := self._node.settings.report_script:
            try:
                self.values, logged = read_report(await self._output(command)), None
            except (OSError, ValueError) as error:
                if (problem := str(error) or f"it took more than {TIME_LIMIT} s") != logged:
                    log.warning("The report script failed: %s", logged := problem)
            await asyncio.sleep(self._node.timing.heartbeat)
        await asyncio.Future()

    async def _output(self, command: str) -> bytes:
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            cwd=self._node.folder,
            start_new_session=True,
        )
        assert process.stdout
        try:
            async with asyncio.timeout(TIME_LIMIT):
                try:
                    await process.stdout.readexactly(MAX_OUTPUT + 1)
                except asyncio.IncompleteReadError as end:
                    if code := await process.wait():
                        raise ValueError(f"exit code {code}") from None
                    return end.partial
                raise ValueError(f"it printed more than {MAX_OUTPUT // 1024} KiB")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
