"""A sweep's items: reading them, storing them in compressed blocks, and packing their output."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import IO, NamedTuple

from msgspec import msgpack

from xce.model.errors import XceError
from xce.model.spec import digest
from xce.model.sweep import MAX_ITEMS, MAX_PIECES, Piece
from xce.util.compression import zstd
from xce.util.encoding import UTF8, declared_encoding

MAX_ITEM_BYTES = 100_000  # the kernel rejects an argument longer than 128 KiB
MAX_LIST_BYTES = 2**30
MAX_BLOCK_BYTES = 8 * 2**20

_READ_SIZE = 2**16  # less than MAX_ITEM_BYTES, so that only an item which spans two reads can be too long
_LONG_RANGE = 10_000
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18})(?:\s*:\s*([0-9]{1,18}))?)?\s*")
_BLANK_LINES = re.compile(rb"\n[ \t\n]*\n")
_EMPTY_ITEMS = re.compile(rb"\0\0+")


class Printed(NamedTuple):
    """One item's output."""

    number: int
    stdout: bytes
    stderr: bytes
    item: bytes


class Items:
    """Builds a list of items. They are stored in blocks: the items, each ended by NUL, compressed."""

    def __init__(self) -> None:
        self.blocks: dict[bytes, bytes] = {}  # by digest
        self._pieces: list[Piece] = []
        self._text = bytearray()
        self._size = 0

    @classmethod
    def of(cls, items: Iterable[bytes]) -> "Items":
        result = cls()
        for item in items:
            if b"\0" in item or len(item) > MAX_ITEM_BYTES:
                raise XceError(f"An item may have {MAX_ITEM_BYTES:,} bytes, and no NUL: {item[:40]!r}")
            result.add_text(item + b"\0")
        return result

    def add_text(self, text: bytes) -> None:
        self._size += len(text)
        if self._size > MAX_LIST_BYTES:
            raise XceError(f"A list of items may have {MAX_LIST_BYTES // 2**30} GiB. Split it into several sweeps")
        self._text += text
        if len(self._text) >= _READ_SIZE // 2 + self._size // 256:  # blocks grow, so that a long list has few
            self._end_block()

    def add_numbers(self, piece: Piece) -> None:
        """Short ranges are written out, so that the pieces stay few however many ranges there are."""
        if piece.count < _LONG_RANGE and (self._pieces or self._text):
            self.add_text(b"".join(item + b"\0" for item in items_in(piece, None, 0, piece.count)))
        elif piece.count:
            self._end_block()
            self._pieces.append(piece)

    def pieces(self) -> tuple[Piece, ...]:
        self._end_block()
        check_size(self._pieces)
        return tuple(self._pieces)

    def __iter__(self) -> Iterator[bytes]:
        for piece in self.pieces():
            yield from items_in(piece, piece.block and self.blocks[piece.block], 0, piece.count)

    def _end_block(self) -> None:
        if self._text:
            block = zstd.compress(self._text, 1)
            self.blocks[name := digest(block)] = block
            self._pieces.append(Piece(self._text.count(0), name))
            self._text.clear()


def check_size(pieces: Sequence[Piece]) -> None:
    if len(pieces) > MAX_PIECES or sum([piece.count for piece in pieces]) > MAX_ITEMS:
        raise XceError(f"A sweep may have {MAX_ITEMS:,} items, in at most {MAX_PIECES:,} long ranges")


def parse_ranges(text: str) -> Items:
    """Read `1-100`, `0-99:3,200` or `001-100`, whose zeros are kept. `1-0` is empty, as `seq 1 0` is."""
    items = Items()
    for written in text.split(","):
        match = _RANGE.fullmatch(written)
        if not match:
            raise XceError(f"Items are written as N, FIRST-LAST or FIRST-LAST:STEP, not {written[:40]!r}")
        first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first - 1 or step < 1:
            raise XceError(f"A range of items must be ascending: {written.strip()}")
        width = len(match[1]) if match[1].startswith("0") else 0
        items.add_numbers(Piece(len(range(first, last + 1, step)), None, first, step, width))
    return items


def read_items(file: IO[bytes], source: str, *, null: bool = False) -> Items:
    """An item for each line that is not blank or, with `null`, for each string between NULs that is not empty."""
    buffers: Iterator[bytes] = iter(partial(file.read, _READ_SIZE), b"")
    items, rest, end = Items(), b"", b"\0" if null else b"\n"
    for buffer in chain(buffers if null else _as_lines(buffers, source), [end]):
        if len(rest) + len(buffer.partition(end)[0]) > MAX_ITEM_BYTES:
            raise XceError(f"{source} has an item of more than {MAX_ITEM_BYTES:,} bytes, which no command could take")
        whole, found, rest = (rest + buffer).rpartition(end)
        text = end + whole + found
        if null:
            text = _EMPTY_ITEMS.sub(end, text)
        elif b"\n\n" in text or (b" " in text and b"\n " in text) or (b"\t" in text and b"\n\t" in text):
            text = _BLANK_LINES.sub(end, text)
        items.add_text(text[1:].replace(end, b"\0"))
    return items


def _as_lines(buffers: Iterator[bytes], source: str) -> Iterator[bytes]:
    first = next(buffers, b"")
    if (encoding := declared_encoding(first)) != UTF8:
        buffers = _recoded(chain([first], buffers), encoding, source)
    else:
        buffers = chain([first.removeprefix(codecs.BOM_UTF8)], buffers)
    for buffer in buffers:
        if b"\0" in buffer:
            raise XceError(f"{source} has a NUL byte. If NULs separate its items, as after find -print0, add -0")
        yield buffer.replace(b"\r", b"\n")  # the blank line that CRLF leaves is skipped like any other


def _recoded(buffers: Iterator[bytes], encoding: str, source: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(buffers, encoding):
            yield text.encode()
    except UnicodeError:
        raise XceError(
            f"{source} starts with a {encoding.upper()} byte order mark, but is not valid {encoding.upper()}"
        ) from None


def items_in(piece: Piece, block: bytes | None, offset: int, count: int) -> Iterable[bytes]:
    if piece.block is None:
        first = piece.start + offset * piece.step
        return (b"%0*d" % (piece.width, n) for n in range(first, first + count * piece.step, piece.step))
    found = _unpacked(block or b"")
    if len(found) != piece.count:
        raise XceError("The sweep's list of items is damaged")
    return found[offset : offset + count]


@lru_cache(maxsize=1)
def _unpacked(block: bytes) -> list[bytes]:
    try:
        return zstd.ZstdDecompressor().decompress(block, MAX_BLOCK_BYTES).split(b"\0")[:-1]
    except zstd.ZstdError:
        return []


def select_items(pieces: Iterable[Piece], spans: Iterable[range], load: Callable[[bytes], bytes]) -> Iterator[Items]:
    """Build a list of the items whose numbers are in these ascending spans. It is yielded after each step."""
    chosen, ahead, piece, first, block = Items(), iter(pieces), Piece(0), 1, None
    yield chosen
    for span in spans:
        number = span.start
        while number < span.stop:
            while number >= first + piece.count:
                first, piece, block = first + piece.count, next(ahead), None
            offset, count = number - first, min(span.stop, first + piece.count) - number
            if piece.block is None:
                chosen.add_numbers(Piece(count, None, piece.start + offset * piece.step, piece.step, piece.width))
            else:
                block = block or load(piece.block)
                chosen.add_text(b"\0".join(items_in(piece, block, offset, count)) + b"\0")
            number += count
            yield chosen


def pack_output(printed: list[Printed]) -> bytes:
    return zstd.compress(msgpack.encode(printed), 1) if printed else b""


def unpack_output(packed: bytes) -> list[Printed]:
    return msgpack.decode(zstd.decompress(packed), type=list[Printed]) if packed else []
