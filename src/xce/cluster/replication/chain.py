"""The records of the replicated journal, and the hash chain that links each message to all earlier ones."""

from __future__ import annotations

import zlib
from hashlib import blake2b

from msgspec import DecodeError, Struct, msgpack

from xce.cluster.transport.bus import MAX_PAYLOAD
from xce.model.changes import Changes
from xce.model.errors import XceError

FORMAT = 2
"""A controller stops at the first message of a later format, and cannot lead until it is upgraded.

Raise it in each release whose records hold something that the one before would drop.
"""
_DIGEST_SIZE = 32


class BrokenChain(XceError):
    """The stream or a snapshot is damaged, incomplete, or inconsistent with this replica."""


class Record(Struct, omit_defaults=True):
    """One commit."""

    changes: Changes
    facts: dict[str, bytes | None] = {}  # None deletes one


class Position(Struct, frozen=True):
    """The last message that a journal has applied."""

    sequence: int
    epoch: int  # the sequence at which that message's writer took over
    digest: bytes


class _Fragment(Struct, array_like=True):
    format: int
    epoch: int
    more: bool  # whether the record goes on in the next message
    part: bytes


_decode_fragment = msgpack.Decoder(_Fragment).decode
_decode_record = msgpack.Decoder(Record).decode


def _chain_hash(before: Position, body: bytes) -> bytes:
    return blake2b(body, key=before.digest, salt=before.sequence.to_bytes(8), digest_size=_DIGEST_SIZE).digest()


def encode_record(record: Record, after: Position, epoch: int) -> tuple[list[bytes], Position]:
    """Encode `record` as the messages that follow `after`. Returns them, and the new position."""
    packed = zlib.compress(msgpack.encode(record), 1)
    messages = []
    for start in range(0, len(packed), MAX_PAYLOAD):
        end = start + MAX_PAYLOAD
        body = msgpack.encode(_Fragment(FORMAT, epoch, end < len(packed), packed[start:end]))
        after = Position(after.sequence + 1, epoch, _chain_hash(after, body))
        messages.append(after.digest + body)
    return messages, after


class ChainReader:
    """Verifies the messages that follow `tip`, and reassembles them into records."""

    def __init__(self, tip: Position) -> None:
        self.tip = tip
        self._parts: list[bytes] = []

    def take(self, message: bytes) -> Record | None:
        """Take the next message, and return the record that it completes, if any."""
        sequence, digest, body = self.tip.sequence + 1, message[:_DIGEST_SIZE], message[_DIGEST_SIZE:]
        if digest != _chain_hash(self.tip, body):
            raise BrokenChain(f"Message {sequence} of the journal does not follow from the one before")
        try:
            fragment = _decode_fragment(body)
            if fragment.format > FORMAT:
                raise BrokenChain(f"Message {sequence} of the journal was written by a later XCE. Upgrade this one")
            if fragment.epoch not in (self.tip.epoch, sequence):
                raise BrokenChain(
                    f"Message {sequence} of the journal was written by a controller that was not the leader"
                )
            # A takeover discards a record that the previous leader left incomplete, and so never acknowledged.
            parts = [*(self._parts if fragment.epoch == self.tip.epoch else ()), fragment.part]
            record = None if fragment.more else _decode_record(zlib.decompress(b"".join(parts)))
        except (DecodeError, zlib.error) as error:
            raise BrokenChain(f"Message {sequence} of the journal cannot be read: {error}") from None
        self.tip, self._parts = Position(sequence, fragment.epoch, digest), parts if fragment.more else []
        return record
