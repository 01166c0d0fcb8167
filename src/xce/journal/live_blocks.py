"""Reads the table of unfinished jobs as blocks (`xce.model.blocks`), for a restart.

Reading, verifying and compressing the rows takes as long as loading them, so a second process does that for a large
table. If it fails for any reason, the caller goes on by itself, and so finds and reports any damage.
"""

import marshal
import os
import sqlite3
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from xce.journal import schema
from xce.model.blocks import JOBS_IN_BLOCK, BlockWriter

MANY_ROWS = 100_000  # fewer are loaded before a second process would have started
_PIPE_BYTES = 2**20  # so that the two processes seldom wait for each other
_END = "end"  # not None, which is how `marshal` reads any stray text that starts with an N


def read(database: sqlite3.Connection, path: Path, opened: os.stat_result) -> Iterator[bytes]:
    """Check the table's pages, and yield its records in key order. `opened` is the status of the database's file."""
    done = 0
    with ExitStack() as stack:
        reader = None
        with suppress(OSError):
            if _wants_reader(database) and os.path.samestat(path.stat(), opened):
                command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()", os.fspath(path)]
                quiet = subprocess.DEVNULL
                reader = stack.enter_context(
                    subprocess.Popen(command, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet, pipesize=_PIPE_BYTES)
                )
                stack.callback(reader.kill)
        schema.check_tables(database, path, ("live",))
        if reader and reader.stdout:
            with suppress(EOFError, ValueError, TypeError):  # its output is cut short, or is not blocks
                while (frame := marshal.load(reader.stdout)) != _END:
                    block, count = frame
                    done += count
                    yield block
                return
    for block, _ in _blocks(database, done):
        yield block


def _wants_reader(database: sqlite3.Connection) -> bool:
    """Whether a second process would save time, and see the same rows."""
    is_large = bool(database.execute("SELECT 1 FROM live LIMIT 1 OFFSET ?", (MANY_ROWS,)).fetchall())
    return is_large and len(os.sched_getaffinity(0)) > 1 and not database.in_transaction


def _blocks(database: sqlite3.Connection, skipped: int) -> Iterator[tuple[bytes, int]]:
    writer = BlockWriter()
    for records in schema.live_records(database, JOBS_IN_BLOCK, skipped):
        yield from writer.blocks_of(records)


def main() -> None:
    """Print each block with its number of records, and then `_END`."""
    with closing(schema.read_only(Path(sys.argv[1]))) as database, open(1, "wb") as output:
        for frame in _blocks(database, 0):
            marshal.dump(frame, output)
        marshal.dump(_END, output)
