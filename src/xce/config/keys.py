"""Declares configuration keys on the fields of a structure, and builds a table's reader from those declarations.

A key is a field of a class in `xce.config.schema`, with its type, reader, default and meaning:

    max_requeues: Annotated[int, Key(v.whole())] = 5
    '''The most automatic reruns of one job.'''

`python -m tools.reference` writes the same declarations to docs/reference/configuration.md.
"""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from msgspec import Struct

from xce.config import values as v


class Ref(Enum):
    """A reader that depends on what other tables declare. The loader supplies it once it has read those."""

    GROUPS = auto()
    QUEUES = auto()
    APPLICATION = auto()
    APPLICATIONS = auto()
    HOSTS = auto()  # hosts, ranges and host groups
    HOST_RESOURCES = auto()  # a table of values of the site's resources
    STRING_RESOURCE = auto()
    SHARE_ASSIGNMENTS = auto()
    REQUIREMENT = auto()


Refs = Mapping[Ref, v.Reader[Any]]


class Key(NamedTuple):
    """Marks a field as a key of the configuration file."""

    reader: v.Reader[Any] | Ref
    default: str | None = None  # what the manual says, where the field's own default does not tell it
    name: str | None = None  # in the file, if it is not the field's


@cache
def keys_of(struct: type[Struct]) -> dict[str, Key]:
    """The keys that a structure declares, by field name."""
    hints = get_type_hints(struct, include_extras=True).items()
    return {field: key for field, hint in hints for key in getattr(hint, "__metadata__", ()) if isinstance(key, Key)}


def readers_of(*structs: type[Struct], refs: Refs | None = None) -> dict[str, v.Reader[Any]]:
    """The reader of each key that the structures declare, by the key's name in the file."""
    return {
        key.name or field: (refs or {})[key.reader] if isinstance(key.reader, Ref) else key.reader
        for struct in structs
        for field, key in keys_of(struct).items()
    }


def table_reader(*structs: type[Struct], refs: Refs | None = None) -> v.Reader[v.Table]:
    """A reader of a table that has these structures' keys. It returns only those that the file gives."""
    return v.record(readers_of(*structs, refs=refs))
