"""The launcher's log of running jobs, and of results that the daemon has not yet acknowledged.

It is appended to once per loop iteration, and synced only when the launcher exits. It need only survive a crash of the
process: after a crash of the machine, a new lineage tells the daemon that records may be missing.
"""

import os
from contextlib import suppress
from time import monotonic

from msgspec import DecodeError, Struct, field, msgpack

from xce.model.orders import AttemptId, Ended
from xce.protocol.launcher import Acknowledge, frame, take_frames
from xce.worker.os.linux import read
from xce.worker.spool import LauncherFiles

_COMPACT_AFTER = 2**18  # bytes of obsolete records, after which the file is compacted


class Assigned(Struct, frozen=True, tag="Given"):
    """A log record: this attempt was given to this shepherd."""

    attempt: AttemptId
    shepherd: str = field(name="keeper")


Record = Assigned | Ended | Acknowledge


class LauncherLog:
    """The running attempts and unacknowledged results, in memory and in an append-only file."""

    def __init__(self, layout: LauncherFiles) -> None:
        self.running: dict[AttemptId, str] = {}  # to the shepherd's name
        self.results: dict[AttemptId, Ended] = {}
        self._layout = layout
        self._unwritten = bytearray()
        self._fd: int | None = None  # None: the file is behind, and must be written anew
        self._bytes_until_compaction = 0
        self._retry_at = 0.0
        self.lineage = self._take_lineage()
        if not self._load():
            self.lineage = _new_lineage()
        self._rewrite()

    def __contains__(self, attempt: AttemptId) -> bool:
        return attempt in self.running or attempt in self.results

    @property
    def is_stale(self) -> bool:
        return self._fd is None

    def record(self, record: Record) -> None:
        self._apply(record)
        self._unwritten += frame(record)

    def flush(self) -> None:
        """Append the new records. On a full disk they stay in memory, and the file is rewritten when there is room."""
        if not self._unwritten and self._fd is not None:
            return
        self._bytes_until_compaction -= len(self._unwritten)
        if self._fd is not None:
            written = 0
            with suppress(OSError):
                written = os.write(self._fd, self._unwritten)
            if written < len(self._unwritten):
                self.close()
        self._unwritten.clear()
        if (self._fd is None or self._bytes_until_compaction < 0) and monotonic() >= self._retry_at:
            self._rewrite()

    def save_for_successor(self) -> bool:
        """Save the log and the lineage for the next launcher, and return whether that succeeded."""
        if not self._rewrite(sync=bool(self.results)):
            return False
        with suppress(OSError):
            self._layout.lineage.write_text(f"{self.lineage} {_boot_id()}")
        return True

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None

    def _apply(self, record: Record) -> None:
        match record:
            case Assigned():
                self.running[record.attempt] = record.shepherd
            case Ended():
                self.running.pop(record.attempt, None)
                self.results[record.attempt] = record
            case Acknowledge():
                for attempt in record.attempts:
                    self.results.pop(attempt, None)

    def _take_lineage(self) -> str:
        """Read and delete the saved lineage, or start a new one. Its file exists only after a clean exit."""
        try:
            lineage, _, boot = self._layout.lineage.read_text(errors="replace").partition(" ")
        except FileNotFoundError:
            return _new_lineage()
        self._layout.lineage.unlink()
        return lineage if boot == _boot_id() else _new_lineage()

    def _load(self) -> bool:
        """Load as much of the file as can be read, and return whether it was complete."""
        try:
            content = bytearray(self._layout.job_log.read_bytes())
            decoder = msgpack.Decoder(Record)
            for body in take_frames(content):
                self._apply(decoder.decode(body))
        except (FileNotFoundError, DecodeError):
            return False
        return not content

    def _rewrite(self, *, sync: bool = False) -> bool:
        records = [*(Assigned(*entry) for entry in self.running.items()), *self.results.values()]
        content = b"".join(map(frame, records))
        draft = self._layout.job_log.with_suffix(".new")
        try:
            with draft.open("wb") as file:
                file.write(content)
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            draft.replace(self._layout.job_log)
            fd = os.open(self._layout.job_log, os.O_WRONLY | os.O_APPEND)
        except OSError:
            self._retry_at = monotonic() + 1
            return False
        self.close()
        self._fd, self._bytes_until_compaction = fd, len(content) + _COMPACT_AFTER
        return True


def holds_jobs(layout: LauncherFiles) -> bool:
    """Whether a launcher's log has a running job or an unacknowledged result. It changes nothing."""
    held: set[AttemptId] = set()
    with suppress(FileNotFoundError):
        for record in map(msgpack.Decoder(Record).decode, take_frames(bytearray(layout.job_log.read_bytes()))):
            if isinstance(record, Acknowledge):
                held.difference_update(record.attempts)
            else:
                held.add(record.attempt)
    return bool(held)


def _new_lineage() -> str:
    return os.urandom(8).hex()


def _boot_id() -> str:
    try:
        return read("/proc/sys/kernel/random/boot_id").decode().strip()
    except OSError:
        return ""
