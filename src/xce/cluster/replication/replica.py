"""A controller's local copy of the journal, which follows the stream as a standby and appends to it as the leader."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from contextlib import closing
from pathlib import Path

from msgspec import msgpack

from xce.cluster.replication.chain import BrokenChain, ChainReader, Position, Record, encode_record
from xce.cluster.replication.snapshots import Snapshots
from xce.cluster.replication.streams import FencedLog
from xce.cluster.transport.bus import Bus
from xce.journal import Journal, copy_journal, set_aside
from xce.model.changes import Changes
from xce.model.job import FINISHED

log = logging.getLogger("xce")

POSITION = "position"
SNAPSHOT_AFTER = 32 * 2**20  # bytes of records, at least
_READ_AHEAD = 32


def position_of(journal: Journal) -> Position | None:
    stored = journal.facts(POSITION).get(POSITION)
    return msgpack.decode(stored, type=Position) if stored else None


def _drop_overwritten(commits: list[Changes]) -> None:
    """Remove from each commit the rows that a later one replaces, such as a short job's while it ran."""
    jobs: set[Hashable] = set()
    groups: set[Hashable] = set()
    users: set[Hashable] = set()
    for changes in reversed(commits):
        latest = {job.key: job for job in changes.jobs}
        changes.jobs = [job for key, job in latest.items() if key not in jobs or job.state in FINISHED]
        changes.predictions = [each for each in changes.predictions if (each.user, each.key) not in groups]
        changes.past_use = [each for each in changes.past_use if (each.project, each.group, each.user) not in users]
        jobs.update(latest)
        groups.update((each.user, each.key) for each in changes.predictions)
        users.update((each.project, each.group, each.user) for each in changes.past_use)


class Replica:
    """A local journal and its position in the stream. Its commits are not synced, because the stream has them."""

    def __init__(self, bus: Bus, path: Path) -> None:
        self._path = path
        self._log = FencedLog(bus, bus.node.subjects.journal)
        self._snapshots = Snapshots(bus)
        self._staged: list[bytes] = []
        self._open()

    def _open(self) -> None:
        self.journal = Journal(self._path, synced=False)
        self._reader = ChainReader(position_of(self.journal) or Position(0, 0, b""))

    @property
    def position(self) -> Position:
        return self._reader.tip

    def close(self) -> None:
        """Close the journal, discarding whatever was staged."""
        self.journal.close()

    # As a standby

    async def catch_up(self) -> None:
        extent = await self._log.extent()
        if self.position.sequence > extent.last:
            raise BrokenChain(f"The stream ends at message {extent.last}, and this copy has {self.position.sequence}")
        if self.position.sequence < extent.first - 1:
            await self._start_from_snapshot(extent.first)
        while (first := self.position.sequence + 1) <= extent.last:
            wanted = range(first, min(first + _READ_AHEAD, extent.last + 1))
            self._apply(await asyncio.gather(*map(self._log.read, wanted)))

    def _apply(self, messages: list[bytes | None]) -> None:
        records: list[Record] = []
        try:
            for message in messages:
                if message is None:
                    raise BrokenChain(f"Message {self.position.sequence + 1} is missing from the stream")
                if record := self._reader.take(message):
                    records.append(record)
                    position = self.position
            _drop_overwritten([record.changes for record in records])
            for record in records[:-1]:
                self.journal.stage(record.changes, record.facts)
            if records:
                self._store(records[-1], position)
            self.journal.commit_staged()
        except BaseException:
            self.close()
            self._open()
            raise

    def _store(self, record: Record, position: Position) -> None:
        self.journal.stage(record.changes, {**record.facts, POSITION: msgpack.encode(position)})

    async def _start_from_snapshot(self, first: int) -> None:
        manifest = await self._snapshots.latest()
        if manifest is None or manifest.position.sequence < first - 1:
            raise BrokenChain(f"The stream begins at message {first}, and no snapshot reaches that far")
        draft = self._path.with_suffix(".fetched")
        await self._snapshots.download(manifest, draft)
        self.close()
        try:
            # After a restore, the copy that is replaced may be the only one with the latest jobs.
            set_aside(self._path, self._path.with_suffix(".previous") if self.position.sequence else None)
            draft.rename(self._path)
        finally:
            self._open()
        log.info("Started from the snapshot at message %d", self.position.sequence)

    # As the leader

    def stage(self, record: Record, *, taking_over: bool = False) -> None:
        """Apply the record locally, so that this process can read it. It is not durable until `commit` returns."""
        epoch = self.position.sequence + 1 if taking_over else self.position.epoch
        self._staged, position = encode_record(record, self.position, epoch)
        self._store(record, position)
        self._reader = ChainReader(position)

    async def commit(self) -> None:
        """Append the staged record to the stream, then commit it locally. After any failure, close the replica."""
        sequence = self.position.sequence - len(self._staged)
        for message in self._staged:
            sequence = await self._log.append(sequence, message)
        self._staged = []
        self.journal.commit_staged()

    async def wants_snapshot(self) -> bool:
        """Whether the records outweigh two snapshots. This keeps snapshots to a fixed share of all writes."""
        size = (await self._log.extent()).size
        return size > SNAPSHOT_AFTER and size > 2 * (await self._snapshots.log.extent()).size

    async def take_snapshot(self, write_record: Callable[[], Awaitable[None]] | None = None) -> None:
        """Replace the records so far with a snapshot.

        `write_record` commits one more. An outdated controller stops at it, and so cannot lead from the snapshot.
        """
        draft = self._path.with_suffix(".snapshot")
        try:
            await asyncio.to_thread(copy_journal, self._path, draft)
            with closing(Journal(draft)) as copy:
                position = position_of(copy)
            assert position
            if write_record:
                await write_record()
            await self._snapshots.upload(draft, position)
        finally:
            set_aside(draft, None)
        await self._log.purge(position.sequence + 1)
        log.info("Took a snapshot at message %d", position.sequence)
