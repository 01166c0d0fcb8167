"""Submits a sweep and follows its progress, for the Python API and `xce map`."""

import os
from collections.abc import Iterator
from contextlib import suppress
from heapq import heappop, heappush
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from xce.api.connection import Connection
from xce.model.errors import XceError
from xce.model.items import Items, Printed, unpack_output
from xce.model.sweep import Failure
from xce.protocol.sweeps import SweepStatus, SweepSubmission, SweepUpdate

TIMEOUT = 300  # seconds for a daemon or a leader to come back
_INTERVAL = 0.5
_UPLOAD_BYTES = 2 * 2**20  # a request is full once it has this much


class Update(NamedTuple):
    """A sweep's status, with the output and failures that are new since the last update."""

    progress: SweepStatus
    printed: list[Printed]  # each item's output comes once, and whole
    failures: list[Failure]
    was_released: bool


def submit(connection: Connection, sweep: SweepSubmission, items: Items) -> int:
    """Upload the items and submit the sweep. Returns the job's id once it is in the journal."""
    pieces, batch, size = items.pieces(), list[bytes](), 0
    for block in items.blocks.values():
        if size >= _UPLOAD_BYTES:
            connection.ask("sweep_store", chunks=msgspec.to_builtins(batch))
            batch, size = [], 0
        batch.append(block)
        size += len(block)
    sweep = replace(sweep, pieces=pieces, chunks=tuple(batch))
    try:
        msgspec.json.encode(replace(sweep, chunks=()))
    except UnicodeEncodeError:
        raise XceError("Names and requirements must be UTF-8") from None
    return int(connection.ask("sweep_submit", sweep=msgspec.to_builtins(sweep), key=os.urandom(16).hex()))


def rerun(connection: Connection, job: int) -> int:
    """Submit a finished sweep's items that failed or never ran, as a new sweep."""
    return int(connection.ask("sweep_rerun", job=job, key=os.urandom(16).hex()))


def follow(
    connection: Connection, job: int, *, in_order: bool = False, output: bool = True, is_waiting: bool = False
) -> Iterator[Update]:
    """Yield updates from the sweep's start to its end, at least twice a second.

    The cluster deletes the output once the iterator is exhausted. `is_waiting` is as for `Connection.ask`.
    """
    cursor, has_printed, buffered = 0, False, list[Printed]()
    while True:
        reply = connection.wait(
            "sweep_follow", is_waiting=is_waiting, job=job, cursor=cursor, wait=_INTERVAL, output=output
        )
        update = msgspec.convert(reply, SweepUpdate)
        printed = [each for packed in update.output for each in unpack_output(packed)]
        cursor, is_waiting, has_printed = update.cursor, True, has_printed or bool(printed)
        if in_order:
            for each in printed:
                heappush(buffered, each)
            printed = []
            while buffered and buffered[0].number < update.settled_below:
                printed.append(heappop(buffered))
        yield Update(update.progress, printed, update.failures, update.was_released)
        if update.is_last:
            break
    if has_printed:
        with suppress(XceError):  # at worst the output is kept for longer
            connection.ask("sweep_release", job=job)
