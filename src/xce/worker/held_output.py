"""The output of a pre-execution command, kept in memory until it is known whether the try will be repeated."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from xce.worker.linux import memory_file
from xce.worker.spawning import FileAction

_CHUNK = 2**16
_LAST_LINE_BYTES = 200


class HeldOutput:
    def __init__(self, streams: Mapping[int, int]) -> None:
        """`streams` has the job's descriptors by stream number. Without any, nothing is held."""
        self._streams = streams
        self._held = {stream: memory_file() for stream in (1, 2) if stream in streams}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._held.values():
            os.close(fd)

    def actions(self) -> list[FileAction]:
        """Errors join the output where they have no file of their own."""
        held = self._held
        return [(os.POSIX_SPAWN_DUP2, held.get(stream, held[1]), stream) for stream in (1, 2)] if held else []

    def last_line(self) -> str:
        """Of the errors, or else of the output."""
        for fd in reversed(self._held.values()):
            if end := os.pread(fd, _LAST_LINE_BYTES, max(0, os.fstat(fd).st_size - _LAST_LINE_BYTES)).strip():
                return end.rpartition(b"\n")[2].decode(errors="backslashreplace")
        return ""

    def release(self) -> None:
        """Append what was held to the job's files. A file that takes no output does not fail the job."""
        for stream, fd in self._held.items():
            offset, size = 0, os.fstat(fd).st_size
            with suppress(OSError):
                while offset < size and (data := os.pread(fd, _CHUNK, offset)):
                    offset += os.write(self._streams[stream], data)
