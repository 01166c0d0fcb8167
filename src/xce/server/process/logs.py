"""The log: one JSON object on each line, in files of bounded size."""

import asyncio
import json
import logging
import os
import shutil
from contextlib import suppress
from datetime import datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

FILE_BYTES = 10 * 2**20
OLDER_FILES = 2

_POLL_INTERVAL = 10  # seconds
_FIELDS = ("job", "host")  # that a call may give as `extra`


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": record.module,
            "pid": record.process,
            "message": record.getMessage(),
            **{name: getattr(record, name) for name in _FIELDS if hasattr(record, name)},
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_to(path: Path | None) -> None:
    """Send the log to a rotating file, or with None to standard error."""
    handler = RotatingFileHandler(path, "a", FILE_BYTES, OLDER_FILES) if path else logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.INFO)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # a full disk must not flood standard error


async def keep_rotating(path: Path) -> None:
    """Call `rotate` periodically."""
    while True:
        with suppress(OSError):
            rotate(path)
        await asyncio.sleep(_POLL_INTERVAL)


def rotate(path: Path) -> None:
    """Rotate a large log by copy and truncate, since several processes hold it open and it cannot be renamed."""
    if path.stat().st_size >= FILE_BYTES:
        for number in range(OLDER_FILES, 1, -1):
            with suppress(FileNotFoundError):
                os.replace(f"{path}.{number - 1}", f"{path}.{number}")
        shutil.copy(path, f"{path}.1")
        os.truncate(path, 0)
