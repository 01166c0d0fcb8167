"""One run of an elim: starting it, reading its reports, and ending it with all that it started."""

import asyncio
import errno
import os
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from subprocess import DEVNULL

from xce.util.text import one_line

ABORT_VALUE = 97
MAX_RATE = 64 * 1024  # bytes in a second
MAX_PAIRS = 1000  # in one report
_MAX_VALUE = 200  # characters
_READ_INTERVAL = 0.1  # seconds, which bound the daemon's work for an elim that never sleeps
_GRACE = 1  # seconds from SIGTERM to SIGKILL
# The leader of the elim's process group. Its input ends when the daemon does, even by SIGKILL.
_WATCHDOG = f"trap '' TERM INT HUP; read line; kill -TERM 0; sleep {_GRACE}; kill -KILL 0"


class ElimFailure(Exception):
    """Why a run has ended. The message continues a sentence that starts with the elim's path."""


class ReportParser:
    """Splits an elim's output into reports: a count, and that many names and values. As in LSF, lines do not matter."""

    def __init__(self) -> None:
        self._words: list[bytes] = []  # of the unfinished report
        self._tail = b""  # a word that may go on

    @property
    def unfinished(self) -> bytes:
        return b" ".join([*self._words, self._tail]).strip()

    def feed(self, data: bytes) -> list[dict[str, str]]:
        """Return the reports that `data` completes. Raises ElimFailure."""
        words = (self._tail + data).split()
        self._tail = words.pop() if words and not data[-1:].isspace() else b""
        words, start, reports = self._words + words, 0, []
        while start < len(words):
            count = words[start]
            if not (count.isdigit() and len(count) < 10 and int(count) <= MAX_PAIRS):
                raise ElimFailure(f"printed {_excerpt(b' '.join(words[start:]))} instead of a count, names and values")
            end = start + 1 + 2 * int(count)
            if end > len(words):
                break
            texts = [word.decode(errors="replace")[:_MAX_VALUE] for word in words[start + 1 : end]]
            reports.append(dict(zip(texts[::2], texts[1::2], strict=True)))
            start = end
        self._words = words[start:]
        return reports


async def run_elim(
    path: str, environment: Mapping[str, str], block_time: float, on_report: Callable[[dict[str, str]], None]
) -> int:
    """Run an elim until its output ends, and return 0 or `ABORT_VALUE`. Any other end raises ElimFailure."""
    async with AsyncExitStack() as stack:
        try:
            output, output_fd = await stack.enter_async_context(_pipe())
            errors, errors_fd = await stack.enter_async_context(_pipe())
            try:
                process = await stack.enter_async_context(_started(path, environment, output_fd, errors_fd))
            finally:
                os.close(output_fd)
                os.close(errors_fd)
        except OSError as error:
            hint = ". Check its #! line, and that it has no Windows line ends" if error.errno == errno.ENOENT else ""
            raise ElimFailure(f"cannot be run: {error.strerror}{hint}") from None
        last_errors = bytearray()
        draining = asyncio.create_task(_keep_end(errors, last_errors))
        stack.callback(draining.cancel)
        await _read_reports(output, block_time, on_report)
        with suppress(TimeoutError):
            async with asyncio.timeout(block_time + _GRACE):
                await process.wait()
        await asyncio.wait([draining], timeout=2 * _READ_INTERVAL)
        code = process.returncode
        if code in (0, ABORT_VALUE):
            return code
        ending = "closed its output" if code is None else f"exited with code {code}"
        if code and code < 0:
            ending = f"was killed by signal {-code}"
        last_line = bytes(last_errors).strip().rpartition(b"\n")[2]
        raise ElimFailure(ending + (f" after printing {_excerpt(last_line)}" if last_line else ""))


async def _read_reports(
    output: asyncio.StreamReader, block_time: float, on_report: Callable[[dict[str, str]], None]
) -> None:
    parser = ReportParser()
    deadline: float | None = None  # for the rest of a report that has begun
    second, size = 0, 0
    while True:
        try:
            async with asyncio.timeout(deadline and max(_READ_INTERVAL, deadline - time.monotonic())):
                data = await output.read(2 * MAX_RATE)
        except TimeoutError:
            break
        now = time.monotonic()
        second, size = int(now), len(data) + (size if int(now) == second else 0)
        if size > MAX_RATE:
            raise ElimFailure(f"printed more than {MAX_RATE // 1024} KiB in a second")
        if reports := parser.feed(data or b"\n"):
            on_report({name: value for report in reports for name, value in report.items()})
        if not data:
            if parser.unfinished:
                raise ElimFailure(f"ended its output within the report {_excerpt(parser.unfinished)}")
            return
        if not parser.unfinished:
            deadline = None
        elif reports or deadline is None:
            deadline = now + block_time
        elif now > deadline:
            break
        await asyncio.sleep(_READ_INTERVAL)
    raise ElimFailure(f"did not finish the report {_excerpt(parser.unfinished)} within {block_time:g} s")


async def _keep_end(errors: asyncio.StreamReader, end: bytearray) -> None:
    while data := await errors.read(2 * MAX_RATE):
        end[:] = (end + data)[-1000:]
        await asyncio.sleep(_READ_INTERVAL)


@asynccontextmanager
async def _pipe() -> AsyncIterator[tuple[asyncio.StreamReader, int]]:
    """A pipe's reader, and the descriptor of its other end, which the caller closes."""
    read_fd, write_fd = os.pipe()
    reader = asyncio.StreamReader()
    transport, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(read_fd, "rb", buffering=0)
    )
    try:
        yield reader, write_fd
    finally:
        transport.close()


@asynccontextmanager
async def _started(
    path: str, environment: Mapping[str, str], stdout: int, stderr: int
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run the elim in a new process group, which ends with this block or with the daemon."""
    watchdog = await asyncio.create_subprocess_exec(
        "/bin/sh", "-c", _WATCHDOG, stdin=asyncio.subprocess.PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0
    )

    async def start(*argv: str) -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *argv, stdin=DEVNULL, stdout=stdout, stderr=stderr, env=environment, cwd="/", process_group=watchdog.pid
        )

    process = None
    try:
        try:
            process = await start(path)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            process = await start("/bin/sh", path)  # a script without a #! line
        yield process
    finally:
        try:
            with suppress(ProcessLookupError, TimeoutError):
                os.killpg(watchdog.pid, signal.SIGTERM)
                async with asyncio.timeout(_GRACE):
                    await (process.wait() if process else asyncio.sleep(0))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(watchdog.pid, signal.SIGKILL)
        await watchdog.wait()


def _excerpt(text: bytes) -> str:
    return f"'{one_line(text[:100])}{'...' * (len(text) > 100)}'"
