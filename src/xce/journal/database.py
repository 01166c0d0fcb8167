"""The journal's file: its format, and how it is made and recognised."""

import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from xce.model.errors import XceError
from xce.system import sync

APPLICATION_ID = int.from_bytes(b"XCEJ")
FORMAT_VERSION = 1

# A record is a `Job` in MessagePack. (id, last) is its key; the other columns repeat fields that queries filter on.
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE live (id INTEGER, last INTEGER, record BLOB NOT NULL, PRIMARY KEY (id, last)) WITHOUT ROWID;
CREATE TABLE history (
    id INTEGER, last INTEGER, first INTEGER NOT NULL, ended REAL NOT NULL, state TEXT NOT NULL, user TEXT NOT NULL,
    queue TEXT NOT NULL, project TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, PRIMARY KEY (id, last)
) WITHOUT ROWID;
CREATE INDEX history_ended ON history (ended);
CREATE INDEX history_user ON history (user);
CREATE INDEX history_name ON history (name);
CREATE INDEX history_ranges ON history (id, last) WHERE first < last;
CREATE TABLE contents (digest BLOB PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE submissions (key TEXT PRIMARY KEY, id INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE past_use (
    project TEXT, user_group TEXT, user TEXT, amount REAL NOT NULL, time REAL NOT NULL,
    PRIMARY KEY (project, user_group, user)
) WITHOUT ROWID;
CREATE TABLE transitions (last INTEGER PRIMARY KEY, batch BLOB NOT NULL);
CREATE TABLE levels (
    step INTEGER PRIMARY KEY, time REAL NOT NULL, slots INTEGER NOT NULL, waiting INTEGER NOT NULL,
    slot_seconds REAL NOT NULL, waiting_seconds REAL NOT NULL
);
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
"""


class JournalError(XceError):
    """The journal cannot be read or written."""


def damaged(path: Path, cause: object) -> JournalError:
    return JournalError(
        f"The journal {path} is damaged ({cause}) and was left as it is. Restore it, or move it away to start afresh"
    )


def open_database(path: Path, *, synced: bool = True) -> sqlite3.Connection:
    try:
        if not path.exists():
            _create(path)
        _check(path)
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)  # one thread at a time
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216;"
            f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'};"
        )
    except (sqlite3.OperationalError, OSError) as error:
        raise JournalError(f"Cannot open the journal {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise damaged(path, error) from error
    return database


def check_journal(path: Path) -> None:
    """Raise JournalError unless `path` is a journal that this XCE can read. It is not changed."""
    try:
        _check(path)
    except (sqlite3.OperationalError, OSError) as error:
        raise JournalError(f"Cannot open the journal {path}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise damaged(path, error) from error


def copy_journal(source: Path, target: Path) -> None:
    """A consistent copy of what is committed, even while a daemon goes on writing."""
    check_journal(source)
    set_aside(target, None)
    target.touch(0o600)
    try:
        with closing(_read_only(source)) as original, closing(sqlite3.connect(target)) as copy:
            original.backup(copy)
    except sqlite3.Error as error:
        set_aside(target, None)
        raise JournalError(f"Cannot copy the journal {source} to {target}: {error}") from error


def set_aside(path: Path, place: Path | None) -> None:
    """Move or delete a closed journal with its log, which SQLite would play into the next file of that name."""
    for suffix in ("-shm", "-wal", ""):
        if place:
            Path(f"{place}{suffix}").unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                os.rename(f"{path}{suffix}", f"{place}{suffix}")
        else:
            Path(f"{path}{suffix}").unlink(missing_ok=True)


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _create(path: Path) -> None:
    """The file appears whole or not at all, so an empty one means damage, never a fresh start that reuses ids."""
    draft = Path(f"{path}.new")
    for leftover in (draft, Path(f"{path}-wal"), Path(f"{path}-shm")):
        leftover.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft, isolation_level=None)) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {_SCHEMA} COMMIT;")
    draft.rename(path)
    sync(path.parent)


def _check(path: Path) -> None:
    if path.stat().st_size == 0:  # SQLite would take it for a new database, and delete its log
        raise damaged(path, "it is empty")
    with closing(_read_only(path)) as database:
        if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise damaged(path, "it is not an XCE journal")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise JournalError(
                f"The journal {path} has format {version}, and this XCE reads up to {FORMAT_VERSION}. Upgrade XCE"
            )
        database.execute("SELECT count(*) FROM facts").fetchone()
