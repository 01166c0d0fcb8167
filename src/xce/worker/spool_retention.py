"""Deletes old job output from one host's spool. A file's modification time is taken as its job's end."""

import asyncio
import logging
import os
import re
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from xce.model.orders import AttemptId
from xce.util.pruning import FIRST_PASS, pass_interval

log = logging.getLogger("xce")

_OUTPUT_FILE = re.compile(r"(\d+)(?:\.(\d+))?\.out")
_POLL_INTERVAL = 2
_BATCH = 500  # files, after which the daemon may stop


async def keep_spool_pruned(
    home: Path, period: Callable[[], float | None], running: Callable[[], Iterable[AttemptId]]
) -> None:
    """Prune the spool periodically. `period` gives the seconds for which output is kept, or None to keep it all."""
    idle, longest = 0.0, float(FIRST_PASS)
    while True:
        await asyncio.sleep(_POLL_INTERVAL)
        idle += _POLL_INTERVAL
        if (seconds := period()) is None or idle < min(longest, pass_interval(seconds)):
            continue
        idle, longest = 0, seconds
        steps = prune_spool(home, time.time() - seconds, {(each.job, each.element) for each in running()})
        try:
            while await asyncio.to_thread(_run_batch, steps):
                pass
        except OSError as error:
            log.warning("Cannot prune the spool: %s", error)


def _run_batch(steps: Iterator[None]) -> bool:
    return bool(list(islice(steps, _BATCH)))


def prune_spool(home: Path, before: float, running: Container[tuple[int, int]]) -> Iterator[None]:
    """Delete the output files of jobs that ended before `before`, yielding after each. Other files are left alone."""
    for folder in _entries(home / "spool"):
        if not (folder.name.isdecimal() and folder.is_dir()):
            continue
        for file in _entries(folder.path):
            found = _OUTPUT_FILE.fullmatch(file.name)
            with suppress(FileNotFoundError, IsADirectoryError):
                if found and (int(found[1]), int(found[2] or 0)) not in running and _is_older(file, before):
                    os.unlink(file)
            yield
        with suppress(OSError):
            if _is_older(folder, before):  # a shepherd may be about to use one that it has just made
                os.rmdir(folder)


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        yield from entries


def _is_older(entry: os.DirEntry[str], moment: float) -> bool:
    return os.lstat(entry).st_mtime < moment
