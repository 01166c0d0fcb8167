"""An external sort, which holds a log of any length in constant memory."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import chain, islice
from typing import Any, BinaryIO, Generic, TypeVar

from msgspec import msgpack

T = TypeVar("T")

BATCH = 8192  # items that are sorted in memory
BLOCK = 128  # items that are read at once from each sorted run


class Spool(Generic[T]):
    """A sequence that spills to a temporary file. It can be read many times, stably sorted by `key`."""

    def __init__(self, kind: type[T], key: Callable[[T], Any]) -> None:
        self._decode = msgpack.Decoder(list[kind]).decode  # type: ignore[valid-type]
        self._key = key
        self._batch: list[T] = []
        self._file: BinaryIO | None = None
        self._runs: list[list[int]] = []  # the file offsets of each run's blocks, and of its end
        self._last_key: Any = None
        self._written = 0

    def __len__(self) -> int:
        return self._written + len(self._batch)

    def add(self, item: T) -> None:
        self._batch.append(item)
        if len(self._batch) >= BATCH:
            self._write()

    def extend(self, items: Iterable[T]) -> None:
        rest = iter(items)
        while True:
            self._batch.extend(islice(rest, BATCH - len(self._batch)))
            if len(self._batch) < BATCH:
                return
            self._write()

    def __iter__(self) -> Iterator[T]:
        if self._batch and self._runs:
            self._write()
        if not self._runs:
            return iter(sorted(self._batch, key=self._key))
        runs = [chain.from_iterable(self._blocks(offsets)) for offsets in self._runs]
        return runs[0] if len(runs) == 1 else merge(*runs, key=self._key)

    def _write(self) -> None:
        batch, self._batch = self._batch, []
        batch.sort(key=self._key)
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        if not self._runs or self._key(batch[0]) < self._last_key:
            self._runs.append([self._file.tell()])
        for start in range(0, len(batch), BLOCK):
            self._file.write(msgpack.encode(batch[start : start + BLOCK]))
            self._runs[-1].append(self._file.tell())
        self._file.flush()
        self._last_key = self._key(batch[-1])
        self._written += len(batch)

    def _blocks(self, offsets: list[int]) -> Iterator[list[T]]:
        assert self._file
        for place in range(1, len(offsets)):
            start = offsets[place - 1]
            yield self._decode(os.pread(self._file.fileno(), offsets[place] - start, start))
