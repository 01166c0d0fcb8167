"""Blocks of job records in memory. Neighbouring jobs have nearly everything in common, so they compress well."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec import msgpack

from xce.model.job import Job
from xce.util.compression import zstd

JOBS_IN_BLOCK = 128
_MAX_BLOCK_BYTES = 128 * 1024  # before compression, since reading one job decompresses its whole block

decode_job = msgpack.Decoder(Job).decode
_decode_records = msgpack.Decoder(list[bytes]).decode


class BlockWriter:
    """Compresses encoded records into blocks."""

    def __init__(self) -> None:
        self._compressor = zstd.ZstdCompressor(1)

    def blocks_of(self, records: list[bytes]) -> Iterator[tuple[bytes, int]]:
        """Yield each block with its number of records. There are several only if the records are long."""
        encoded, half = msgpack.encode(records), len(records) // 2
        if half and len(encoded) > _MAX_BLOCK_BYTES:
            yield from self.blocks_of(records[:half])
            yield from self.blocks_of(records[half:])
        elif records:
            yield self._compressor.compress(encoded, zstd.ZstdCompressor.FLUSH_FRAME), len(records)


@lru_cache(maxsize=16)
def records_in(block: bytes) -> list[bytes]:
    return _decode_records(zstd.decompress(block))
