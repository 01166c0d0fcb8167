"""Submitting a sweep and following it, through the daemon's requests."""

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
    progress: SweepStatus
    printed: list[Printed]  # each item's output comes once, and whole
    failures: list[Failure]
    was_released: bool


def submit(link: Connection, sweep: SweepSubmission, items: Items) -> int:
    """Returns the job's id once it is in the journal."""
    pieces, batch, size = items.pieces(), list[bytes](), 0
    for block in items.blocks.values():
        if size >= _UPLOAD_BYTES:
            link.ask("sweep_store", chunks=msgspec.to_builtins(batch))
            batch, size = [], 0
        batch.append(block)
        size += len(block)
    sweep = replace(sweep, pieces=pieces, chunks=tuple(batch))
    try:
        msgspec.json.encode(replace(sweep, chunks=()))
    except UnicodeEncodeError:
        raise XceError("Names and requirements must be UTF-8") from None
    return int(link.ask("sweep_submit", sweep=msgspec.to_builtins(sweep), key=os.urandom(16).hex()))


def rerun(link: Connection, job: int) -> int:
    """Submit a finished sweep's items that failed or never ran, as a new sweep."""
    return int(link.ask("sweep_rerun", job=job, key=os.urandom(16).hex()))


def follow(
    link: Connection, job: int, *, in_order: bool = False, output: bool = True, is_waiting: bool = False
) -> Iterator[Update]:
    """From the sweep's start to its end, with an update at least twice a second. `is_waiting` is as for
    `Connection.ask`.

    Once the last update has been taken and the next is asked for, the cluster lets go of the output.
    """
    cursor, has_printed, held = 0, False, list[Printed]()
    while True:
        reply = link.ask("sweep_follow", is_waiting=is_waiting, job=job, cursor=cursor, wait=_INTERVAL, output=output)
        news = msgspec.convert(reply, SweepUpdate)
        printed = [each for packed in news.output for each in unpack_output(packed)]
        cursor, is_waiting, has_printed = news.cursor, True, has_printed or bool(printed)
        if in_order:
            for each in printed:
                heappush(held, each)
            printed = []
            while held and held[0].number < news.settled_below:
                printed.append(heappop(held))
        yield Update(news.progress, printed, news.failures, news.was_released)
        if news.is_last:
            break
    if has_printed:
        with suppress(XceError):  # then it is only kept for longer
            link.ask("sweep_release", job=job)
