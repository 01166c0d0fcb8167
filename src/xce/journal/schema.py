"""The journal's file: its tables and checksums, and how it is created, opened, checked and copied.

Each row ends with a checksum of its other columns, since SQLite does not detect a corrupted value.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from msgspec import DecodeError, msgpack

from xce.model.changes import ClusterState
from xce.model.errors import XceError
from xce.util.system import sync

Row = tuple[Any, ...]

CLUSTER_STATE = "standing"  # its name in the table of facts

_encode = msgpack.Encoder().encode


def write(database: sqlite3.Connection, table: str, rows: Iterable[Row], existing: str = "REPLACE") -> None:
    """Insert rows with checksums. Values must have their columns' types, or they would read back differently."""
    if sealed := [(*row, crc32(_encode(row))) for row in rows]:
        database.executemany(f"INSERT OR {existing} INTO {table} VALUES ({', '.join('?' * len(sealed[0]))})", sealed)


def stream(database: sqlite3.Connection, table: str, clauses: str = "", *values: object) -> Iterator[Row]:
    """Yield verified rows without their checksums. The cursor stays open, so finish iterating before a commit."""
    for stored in database.execute(f"SELECT * FROM {table} {clauses}", values):
        row = stored[:-1]
        if crc32(_encode(row)) != stored[-1]:
            raise _mismatch(table, row)
        yield row


def live_records(database: sqlite3.Connection, size: int, skipped: int) -> Iterator[list[bytes]]:
    """As `stream`, but faster: yield the records of the table `live` in key order, so many at a time."""
    cursor = database.execute("SELECT * FROM live ORDER BY id, last LIMIT -1 OFFSET ?", (skipped,))
    while rows := cursor.fetchmany(size):
        records = [record for id, last, record, checksum in rows if crc32(_encode((id, last, record))) == checksum]
        if len(records) < len(rows):
            raise _mismatch("live", next(row for row in rows if crc32(_encode(row[:-1])) != row[-1]))
        yield records


def _mismatch(table: str, row: Row) -> sqlite3.DatabaseError:
    name = f"job {row[0]!a:.20}" if table in ("live", "history") else f"the row {row[0]!a:.60}"
    return sqlite3.DatabaseError(f"{name} in the table {table} does not match its checksum")


def read(database: sqlite3.Connection, table: str, clauses: str = "", *values: object) -> list[Row]:
    return list(stream(database, table, clauses, *values))


def first(database: sqlite3.Connection, table: str, clauses: str, *values: object) -> Row | None:
    found = read(database, table, f"{clauses} LIMIT 1", *values)
    return found[0] if found else None


def has_table(database: sqlite3.Connection, table: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchall())


def cluster_state(facts: Mapping[str, bytes]) -> ClusterState:
    """Decode the cluster's state from the table of facts. A new journal has none, and gets the defaults."""
    stored = facts.get(CLUSTER_STATE)
    return msgpack.decode(stored, type=ClusterState) if stored else ClusterState()


APPLICATION_ID = int.from_bytes(b"XCEJ")
FORMAT_VERSION = 1
MARK_SUFFIX = "-mark"  # see `xce.journal.commit_mark`

_GARBLED = ("Could not decode", "malformed database schema")  # the second is no DatabaseError in old versions
_CHECKS_ONE_TABLE = (3, 33)  # the first SQLite whose quick_check takes a table's name
_SMALL_FILE = 32 * 2**20  # bytes that an older one checks whole at a start

# A record is a `Job` in MessagePack. (id, last) is its key; the other columns repeat fields that queries filter on.
_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE live (
    id INTEGER, last INTEGER, record BLOB NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (id, last)
) WITHOUT ROWID;
CREATE TABLE history (
    id INTEGER, last INTEGER, first INTEGER NOT NULL, ended REAL NOT NULL, state TEXT NOT NULL, user TEXT NOT NULL,
    queue TEXT NOT NULL, project TEXT NOT NULL, name TEXT NOT NULL, record BLOB NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (id, last)
) WITHOUT ROWID;
CREATE INDEX history_ended ON history (ended);
CREATE INDEX history_user ON history (user);
CREATE INDEX history_name ON history (name);
CREATE INDEX history_ranges ON history (id, last) WHERE first < last;
CREATE TABLE contents (digest BLOB PRIMARY KEY, content BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE submissions (key TEXT PRIMARY KEY, id INTEGER NOT NULL, checksum INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE past_use (
    project TEXT, user_group TEXT, user TEXT, amount REAL NOT NULL, time REAL NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (project, user_group, user)
) WITHOUT ROWID;
CREATE TABLE transitions (last INTEGER PRIMARY KEY, batch BLOB NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE levels (
    step INTEGER PRIMARY KEY, time REAL NOT NULL, slots INTEGER NOT NULL, waiting INTEGER NOT NULL,
    slot_seconds REAL NOT NULL, waiting_seconds REAL NOT NULL, checksum INTEGER NOT NULL
);
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB NOT NULL, checksum INTEGER NOT NULL) WITHOUT ROWID;
"""
_TABLES = ("live", "history", "contents", "submissions", "past_use", "transitions", "levels", "facts")
_OPTIONAL_TABLES = ("audit", "predictions")  # created when they are first written


class JournalError(XceError):
    """The journal cannot be read or written."""


class JournalDamaged(JournalError):
    """The journal is corrupt. Unlike a full disk, this is permanent."""


def damaged(path: Path, cause: object) -> JournalDamaged:
    cause = "".join(letter for letter in " ".join(str(cause).split())[:200] if letter.isprintable())
    return JournalDamaged(
        f"The journal {path} is damaged ({cause}) and was left as it is. Restore it, or move it away to start afresh"
    )


@contextmanager
def trying_to(verb: str, path: Path) -> Iterator[None]:
    """Convert errors from SQLite and the decoders into JournalError."""
    try:
        yield
    except (sqlite3.Error, OSError, DecodeError, UnicodeDecodeError) as error:
        is_garbled = isinstance(error, DecodeError | UnicodeDecodeError) or str(error).startswith(_GARBLED)
        if is_garbled or type(error) is sqlite3.DatabaseError:  # its subclasses mean a disk or SQL error
            raise damaged(path, error) from error
        raise JournalError(f"Cannot {verb} the journal {path}: {error}") from error


def prepare_database(path: Path) -> None:
    """Create the journal if there is none, and check its format."""
    with trying_to("open", path):
        if not path.exists():
            _create(path)
        _check(path)


def open_database(path: Path, *, synced: bool = True) -> sqlite3.Connection:
    with trying_to("open", path):
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)  # one thread at a time
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 16777216;"
            f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'};"
        )
    return database


def close_untouched(database: sqlite3.Connection, path: Path) -> None:
    """Close a damaged journal without a checkpoint, by leaving a read-only connection to close last."""
    with suppress(sqlite3.Error), closing(read_only(path)) as last:
        last.execute("PRAGMA user_version").fetchall()
        database.close()
    database.close()


def check_pages(database: sqlite3.Connection, pragma: str) -> None:
    """Run SQLite's own integrity check, which finds missing rows that no checksum can."""
    verdict = database.execute(f"PRAGMA {pragma}").fetchall()[0][0]
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.removeprefix("*** in database main ***"))


def check_tables(database: sqlite3.Connection, path: Path, tables: tuple[str, ...]) -> None:
    """Check the pages of these tables. An old SQLite can only check all, so there a large file is left unchecked."""
    if sqlite3.sqlite_version_info >= _CHECKS_ONE_TABLE:
        for table in tables:
            check_pages(database, f"quick_check({table})")
    elif path.stat().st_size <= _SMALL_FILE:
        check_pages(database, "quick_check(1)")


def check_journal(path: Path, known_as: Path | None = None) -> None:
    """Read every page, index and row, and raise JournalError at the first that is damaged. Nothing is changed."""
    with trying_to("read", known_as or path):
        _check(path)
        with closing(read_only(path)) as database:
            check_pages(database, "integrity_check(1)")
            for table in (*_TABLES, *(name for name in _OPTIONAL_TABLES if has_table(database, name))):
                for _ in stream(database, table):
                    pass


def copy_journal(source: Path, target: Path) -> None:
    """Make a consistent copy of what is committed, even while a daemon is writing."""
    with trying_to("open", source):
        _check(source)
    set_aside(target, None)
    target.touch(0o600)
    try:
        with closing(read_only(source)) as original, closing(sqlite3.connect(target)) as copy:
            original.backup(copy)
    except sqlite3.Error as error:
        set_aside(target, None)
        raise JournalError(f"Cannot copy the journal {source} to {target}: {error}") from error


def set_aside(path: Path, place: Path | None) -> None:
    """Move a closed journal to `place`, or delete it. Its WAL goes too, or SQLite would apply it to the next file."""
    for suffix in (MARK_SUFFIX, "-shm", "-wal", ""):
        if place:
            Path(f"{place}{suffix}").unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                os.rename(f"{path}{suffix}", f"{place}{suffix}")
        else:
            Path(f"{path}{suffix}").unlink(missing_ok=True)


def read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def _create(path: Path) -> None:
    """Create the journal atomically, so that an empty file always means damage, and job ids are never reused."""
    draft = Path(f"{path}.new")
    for leftover in (draft, Path(f"{path}-wal"), Path(f"{path}-shm"), Path(f"{path}{MARK_SUFFIX}")):
        leftover.unlink(missing_ok=True)
    with closing(sqlite3.connect(draft, isolation_level=None)) as database:
        database.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {_SCHEMA} COMMIT;")
    draft.rename(path)
    sync(path.parent)


def _check(path: Path) -> None:
    if path.stat().st_size == 0:  # SQLite would take it for a new database, and delete its log
        raise damaged(path, "it is empty")
    with closing(read_only(path)) as database:
        if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise damaged(path, "it is not an XCE journal")
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise JournalError(
                f"The journal {path} has format {version}, and this XCE reads up to {FORMAT_VERSION}. Upgrade XCE"
            )
        with closing(sqlite3.connect(":memory:")) as model:
            model.executescript(_SCHEMA)
            wanted = set(model.execute("SELECT type, name, sql FROM sqlite_master"))
        if not wanted <= set(database.execute("SELECT type, name, sql FROM sqlite_master")):
            raise damaged(path, "its tables are not those of its format")
