"""Snapshots of the journal, in a stream of their own. They start a new replica, and allow old records to be purged.

Files are read and written in threads, so that a large one delays no heartbeat.
"""

import asyncio
import os
import zlib
from hashlib import blake2b
from pathlib import Path
from typing import BinaryIO

from msgspec import DecodeError, Struct, msgpack

from xce.cluster.replication.chain import BrokenChain, Position
from xce.cluster.replication.streams import MARK, FencedLog
from xce.cluster.transport.bus import MAX_PAYLOAD, Bus


class Manifest(Struct, frozen=True):
    """Describes a snapshot. It is written after the last chunk, so a partial upload is never used."""

    position: Position
    chunks: tuple[int, int]  # their first and last sequence
    digest: bytes


class Snapshots:
    """Uploads and downloads snapshots. Only the latest is kept."""

    def __init__(self, bus: Bus) -> None:
        self.log = FencedLog(bus, bus.node.subjects.snapshots)

    async def latest(self) -> Manifest | None:
        found = await self.log.latest(MARK)
        try:
            return None if found is None else msgpack.decode(found.data, type=Manifest)
        except DecodeError as error:
            raise BrokenChain(f"The snapshot's manifest cannot be read: {error}") from None

    async def upload(self, path: Path, position: Position) -> None:
        """Store a snapshot and purge older ones. Appends are fenced, so a deposed leader cannot replace a newer one."""
        before = last = (await self.log.extent()).last
        newest = await self.latest()
        if newest and newest.position.sequence >= position.sequence:
            return
        digest = blake2b()
        with path.open("rb") as file:
            while chunk := await asyncio.to_thread(_pack, file):
                digest.update(chunk)
                last = await self.log.append(last, chunk)
        await self.log.append(last, msgpack.encode(Manifest(position, (before + 1, last), digest.digest())), MARK)
        await self.log.purge(before + 1)

    async def download(self, manifest: Manifest, path: Path) -> None:
        digest = blake2b()
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            for sequence in range(manifest.chunks[0], manifest.chunks[1] + 1):
                chunk = await self.log.read(sequence)
                if chunk is None:
                    raise BrokenChain("The snapshot is incomplete, or a newer one has just replaced it")
                digest.update(chunk)
                await asyncio.to_thread(_unpack, chunk, file)
            if digest.digest() != manifest.digest:
                raise BrokenChain("The snapshot is damaged: its hash is wrong")
            file.flush()
            await asyncio.to_thread(os.fsync, file.fileno())


def _pack(file: BinaryIO) -> bytes:
    block = file.read(MAX_PAYLOAD)
    return block and zlib.compress(block, 1)


def _unpack(chunk: bytes, file: BinaryIO) -> None:
    try:
        file.write(zlib.decompress(chunk))
    except zlib.error as error:
        raise BrokenChain(f"The snapshot is damaged: {error}") from None
