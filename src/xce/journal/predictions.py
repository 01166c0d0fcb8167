"""The table of the predictor's statistics, with one row for each group of similar jobs."""

import sqlite3

from xce.journal import schema
from xce.model.prediction import StoredGroup

_TABLE = "predictions"
_CREATE = f"""CREATE TABLE IF NOT EXISTS {_TABLE} (
    user TEXT, key INTEGER, statistics BLOB NOT NULL, checksum INTEGER NOT NULL, PRIMARY KEY (user, key)
) WITHOUT ROWID"""


def write(database: sqlite3.Connection, groups: list[StoredGroup]) -> None:
    database.execute(_CREATE)
    schema.write(database, _TABLE, [(each.user, each.key, each.statistics) for each in groups if each.statistics])
    if deleted := [(each.user, each.key) for each in groups if not each.statistics]:
        database.executemany(f"DELETE FROM {_TABLE} WHERE user = ? AND key = ?", deleted)


def read(database: sqlite3.Connection) -> list[StoredGroup]:
    return [StoredGroup(*row) for row in schema.stream(database, _TABLE)] if schema.has_table(database, _TABLE) else []
