"""What a client and the daemon say to each other about a sweep."""

from msgspec import Struct

from xce.model.job import State
from xce.model.sweep import Failure, Piece


class Submission(Struct, frozen=True, omit_defaults=True):
    words: tuple[bytes, ...]  # the command or, with `programs`, their arguments
    directory: bytes
    environment: bytes  # NAME=value entries joined by NUL
    umask: int = 0o022
    programs: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()  # its members; empty: all
    requirements: tuple[str, ...] = ()
    gpu: str | None = None
    queue: str = ""
    project: str = ""
    name: str = ""
    dependency: str | None = None
    retries: int = 0
    timeout: int | None = None  # for each item, in seconds
    mem_limit: int | None = None  # for each item, in bytes
    at_once: int | None = None
    pieces: tuple[Piece, ...] = ()
    chunks: tuple[bytes, ...] = ()  # those that were not sent ahead


class Progress(Struct):
    job: int
    state: State
    items: int
    done: int
    failed: int
    unreported: int = 0  # items that have run in leases which are still out
    leases: int = 0
    hosts: int = 0
    seconds: float = 0  # since its first lease
    why: str = ""  # it waits, or was ended
    picks: list[str] = []  # if no host is eligible


class News(Struct):
    progress: Progress
    cursor: int  # the next batch
    failures: list[Failure] = []
    output: list[bytes] = []  # as `xce.model.items.pack_output` makes it
    settled_below: int = 1  # no lower item will ever be in a later batch
    is_last: bool = False
    was_released: bool = False  # its output has been delivered before, and is gone
