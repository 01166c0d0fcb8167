"""Blocks of job records in memory. Neighbouring jobs have nearly everything in common, so they compress well."""

from functools import lru_cache

from msgspec import msgpack

from xce.model.job import Job
from xce.util.compression import zstd

JOBS_IN_BLOCK = 128
MAX_RECORD_BYTES = 4096  # since reading one job decompresses its whole block

decode_job = msgpack.Decoder(Job).decode
_decode_records = msgpack.Decoder(list[bytes]).decode


class BlockWriter:
    """Compresses encoded records into blocks."""

    def __init__(self) -> None:
        self._compressor = zstd.ZstdCompressor(1)

    def block_of(self, records: list[bytes]) -> bytes:
        """A record above `MAX_RECORD_BYTES` is left out, and its place stays empty."""
        kept = [record if len(record) <= MAX_RECORD_BYTES else b"" for record in records]
        return self._compressor.compress(msgpack.encode(kept), zstd.ZstdCompressor.FLUSH_FRAME)


@lru_cache(maxsize=16)
def records_in(block: bytes) -> list[bytes]:
    return _decode_records(zstd.decompress(block))
