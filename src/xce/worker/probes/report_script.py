"""Runs the site's `report_script`, like LSF's ELIM. It prints `NAME VALUE` or `NAME=VALUE` on each line."""

import asyncio
import logging
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger("xce")

TIME_LIMIT = 60
MAX_OUTPUT = 64 * 1024
_LINE = re.compile(r"\s*(\w+)(?:\s*=\s*|\s+)(\S.*)")


def read_report(output: bytes) -> dict[str, str]:
    """Parse the script's output into values by resource name. Other lines are skipped."""
    lines = output.decode("utf-8-sig", errors="replace").splitlines()
    return {found[1]: found[2].rstrip() for line in lines if (found := _LINE.match(line))}


class ReportScript:
    """Runs a shell command in `folder` every `interval` seconds, and keeps the values that it last printed."""

    def __init__(
        self, command: str | None, folder: Path, interval: float, on_change: Callable[[], None] = lambda: None
    ) -> None:
        self.values: dict[str, str] = {}  # kept when a run fails
        self._command, self._folder, self._interval, self._on_change = command, folder, interval, on_change
        self._has_new_command = asyncio.Event()

    def set_command(self, command: str | None) -> None:
        """Switch to another command, or to none. The old one's values are dropped."""
        if command != self._command:
            self._command, self.values = command, {}
            self._has_new_command.set()

    async def run(self) -> None:
        logged = None
        while True:
            self._has_new_command.clear()
            if command := self._command:
                try:
                    values, logged = read_report(await self._output(command)), None
                except (OSError, ValueError) as error:
                    if (problem := str(error) or f"it took more than {TIME_LIMIT} s") != logged:
                        log.warning("The report script failed: %s", logged := problem)
                else:
                    if command == self._command and values != self.values:
                        self.values = values
                        self._on_change()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval if self._command else None):
                    await self._has_new_command.wait()

    async def _output(self, command: str) -> bytes:
        process = await asyncio.create_subprocess_shell(
            command,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            cwd=self._folder,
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
