"""Follows a sweep for `xce map`: prints its output and progress, and handles signals.

Only the items' own output goes to stdout.
"""

import os
import re
import shlex
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from json import dumps

from xce.api import sweeps
from xce.api.connection import Connection
from xce.api.sweeps import Update
from xce.model.errors import XceError
from xce.model.job import FINISHED, State
from xce.model.sweep import Failure
from xce.protocol.sweeps import SweepStatus
from xce.util.text import counted, duration

FAILURES_SHOWN = 20
_STDERR_LINES = 3
_RATE_WINDOW = 60  # seconds
_REDRAW_AFTER = 0.1
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


class RateMeter:
    """Measures the recent rate in items per second.

    Counts arrive in batches, so the rate holds between them and falls only in a long stall.
    """

    def __init__(self) -> None:
        self._steps: deque[tuple[float, int]] = deque([(0.0, 0)])

    def rate(self, now: float, count: int) -> float:
        steps = self._steps
        if count != steps[-1][1]:
            steps.append((now, count))
        while len(steps) > 2 and steps[-1][0] - steps[1][0] > _RATE_WINDOW:
            steps.popleft()
        (began, before), measured = steps[0], steps[-1][0] - steps[0][0]
        return max(0, count - before) / max(measured, now - began - measured) if measured > 0 else 0.0


class ProgressDisplay:
    """Prints a sweep's output, a progress line on a terminal, and the final summary."""

    def __init__(self, job: int, *, keeps_every_failure: bool, tags: bool) -> None:
        self.failures: list[Failure] = []
        self._job, self._keeps_every_failure, self._tags = job, keeps_every_failure, tags
        self._is_terminal = sys.stderr.isatty()
        self._has_line = False
        self._is_mid_line = False  # an item's output did not end its line, which must not be wiped
        self._drawn_at = 0.0
        self._meter = RateMeter()
        self._said: set[str] = set()

    def show(self, update: Update) -> None:
        progress = update.progress
        if update.was_released:
            self._say_once(f"The output of sweep {self._job} was already delivered, and is no longer kept.")
        if update.printed:
            self._print(update)
        self.failures += update.failures
        if not self._keeps_every_failure:
            self.failures = sorted(self.failures, key=lambda failure: failure.number)[:FAILURES_SHOWN]
        if progress.picks:
            picks = "".join(f"\n  {_escape_controls(line)}" for line in progress.picks)
            hint = f"It continues once a host is eligible. 'bkill {self._job}' ends it."
            self._say_once(f"Sweep {self._job} waits: {_escape_controls(progress.why)}.{picks}\n{hint}")
        if self._is_terminal and not self._is_mid_line and time.monotonic() - self._drawn_at >= _REDRAW_AFTER:
            self._draw(progress_line(progress, self._meter.rate(progress.seconds, _ran(progress))))

    def _print(self, update: Update) -> None:
        self.clear()
        for _, stdout, stderr, item in update.printed:
            if self._tags:
                stdout, stderr = _tagged(stdout, item), _tagged(stderr, item)
            sys.stdout.buffer.write(stdout)
            if stderr:
                sys.stdout.buffer.flush()
                sys.stderr.buffer.write(stderr)
                sys.stderr.buffer.flush()
            if last := stderr or (stdout if self._is_terminal and sys.stdout.isatty() else b""):
                self._is_mid_line = not last.endswith(b"\n")
        sys.stdout.buffer.flush()

    def _draw(self, line: str) -> None:
        with suppress(OSError):
            line = line[: (os.get_terminal_size(2).columns or 200) - 1]
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        self._has_line, self._drawn_at = True, time.monotonic()

    def clear(self) -> None:
        if self._has_line:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._has_line, self._drawn_at = False, 0.0

    def say(self, text: str) -> None:
        self.clear()
        print("\n" * self._is_mid_line + text, file=sys.stderr, flush=True)
        self._is_mid_line = False

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def conclude(self, progress: SweepStatus) -> None:
        job, unfinished = self._job, progress.items - progress.done - progress.failed
        for failure in self.failures:
            self.say(failure_text(failure))
        if progress.failed > len(self.failures):
            self.say(f"and {progress.failed - len(self.failures):,} more; 'xce map --attach {job} --json' lists all.")
        counts = f"Sweep {job}: {progress.done:,} done" + f", {progress.failed:,} failed" * bool(progress.failed)
        counts += f", {unfinished:,} not run" * bool(unfinished) + f", in {duration(progress.seconds)}."
        if progress.done < progress.items:
            self.say(" ".join(filter(None, (counts, progress.why, f"'xce map --rerun {job}' runs only the rest."))))
        elif self._is_terminal:
            self.say(counts)


def _tagged(output: bytes, item: bytes) -> bytes:
    lines = output.removesuffix(b"\n").split(b"\n") if output else []
    return b"".join([b"%s\t%s\n" % (item, line) for line in lines])


def _ran(progress: SweepStatus) -> int:
    return min(progress.items, progress.done + progress.failed + progress.unreported)


def progress_line(progress: SweepStatus, rate: float) -> str:
    ran = _ran(progress)
    parts = [f"Sweep {progress.job}", f"{ran:,}/{progress.items:,} ({100 * ran // max(1, progress.items)}%)"]
    if progress.failed:
        parts.append(f"{progress.failed:,} failed")
    if progress.state is State.RUN:
        if rate and ran >= progress.leases:  # the first few say little about the rest
            parts += [
                f"{rate:,.0f}/s" if rate >= 10 else f"{rate:.2g}/s",
                f"{duration((progress.items - ran) / rate)} left",
            ]
        parts.append(f"{progress.leases:,} at once on {counted(progress.hosts, 'host')}")
    elif progress.state not in FINISHED:
        parts.append(f"waiting: {_escape_controls(progress.why)}" if progress.why else progress.state.value)
    return "  ".join(parts)


def failure_text(failure: Failure) -> str:
    item = f" {_escape_controls(shlex.quote(failure.item.decode(errors='backslashreplace')))}" if failure.item else ""
    how = failure.detail or f"Exit code {failure.exit_code}."
    tries = f" {failure.tries} times, last" if failure.tries > 1 else ""
    lines = failure.stderr.decode(errors="backslashreplace").strip().splitlines()[-_STDERR_LINES:]
    head = f"Item{item} (number {failure.number}) failed{tries} on {failure.host}. {_escape_controls(how)}"
    return "\n    ".join([head, *map(_escape_controls, lines)])


def summary(progress: SweepStatus, failures: list[Failure]) -> dict[str, object]:
    return {
        "job": progress.job,
        "state": progress.state.value,
        "items": progress.items,
        "done": progress.done,
        "failed": progress.failed,
        "seconds": progress.seconds,
        "failures": [
            {
                "number": each.number,
                "item": os.fsdecode(each.item),
                "exit_code": each.exit_code,
                "detail": each.detail,
                "stderr": each.stderr.decode(errors="replace"),
                "host": each.host,
                "tries": each.tries,
            }
            for each in sorted(failures, key=lambda failure: failure.number)
        ],
    }


def _escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


NOT_FOUND = 127


class _Detached(BaseException):
    pass


def follow_sweep(connection: Connection, job: int, *, in_order: bool, tags: bool, json: bool, is_ours: bool) -> int:
    """Print a sweep's output until it ends, and return the exit code.

    As with xargs, Ctrl-C kills a sweep that this command started. Other signals leave it running. After Ctrl-C the
    remaining output is still printed, because a rerun skips the items that are done.
    """
    display, was_stopped = ProgressDisplay(job, keeps_every_failure=json, tags=tags), False

    def stop(*_: object) -> None:
        nonlocal was_stopped
        was_stopped = True
        _handle_signal(signal.SIGINT, _detach)
        connection.ask("sweep_kill", job=job)

    def reattach_hint() -> str:
        if was_stopped:
            return f"Sweep {job} is being stopped. 'xce map --attach {job}' prints all its output."
        return f"Sweep {job} keeps running. 'xce map --attach {job}' follows it, and 'bkill {job}' stops it."

    _handle_signal(signal.SIGINT, stop if is_ours else _detach)
    _handle_signal(signal.SIGQUIT, _detach)
    _handle_signal(signal.SIGTERM, _detach)
    try:
        for update in sweeps.follow(connection, job, in_order=in_order, output=not json, is_waiting=is_ours):
            display.show(update)
    except _Detached as detached:
        display.say(reattach_hint())
        return _exit_for(*detached.args)
    except BrokenPipeError:
        if is_ours:
            connection.ask("sweep_kill", job=job)
        raise
    except OSError as error:
        raise XceError(f"Cannot write the output: {error.strerror}. {reattach_hint()}") from None
    finally:
        display.clear()
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            _handle_signal(number, signal.SIG_DFL)
    progress = update.progress
    if json:
        print(dumps(summary(progress, display.failures)))
    else:
        display.conclude(progress)
    if was_stopped:
        return _exit_for(signal.SIGINT)
    return NOT_FOUND if progress.exit_code == NOT_FOUND else int(progress.done < progress.items)


def _handle_signal(number: int, handler: Callable[[int, object], None] | signal.Handlers) -> None:
    if signal.getsignal(number) is not signal.SIG_IGN:  # as it is for a command that a script runs with &
        signal.signal(number, handler)


def _detach(number: int, _: object) -> None:
    raise _Detached(number)


def _exit_for(number: int) -> int:
    """Return the exit code for a signal. On SIGINT, die of it instead, so that a shell stops its loop or script."""
    if number == signal.SIGINT:
        sys.stdout.flush()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    return 128 + number
