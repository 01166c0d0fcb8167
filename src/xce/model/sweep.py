"""A sweep: one job of many small items, which go to hosts in chunks. Items are numbered from 1.

These structures are stored by field name: add fields with defaults, and never change a stored name.
"""

from hashlib import blake2b

from msgspec import Struct, field

MAX_ITEMS = 2**40
MAX_PIECES = 4096
MAX_PROGRAMS = 16
MAX_RETRIES = 100
MAX_ITEM_OUTPUT = 8 * 2**20
MAX_KEPT_OUTPUT = 2 * 2**30  # of one sweep, compressed
STDERR_TAIL = 2048

NO_COMMAND = (
    "does not have the sweep's command"  # it does not name the command, because every user sees pending reasons
)


class _Stored(Struct, omit_defaults=True, frozen=True, gc=False):
    pass


class Piece(_Stored, frozen=True, array_like=True):
    """Consecutive items: those of a stored block, or else the numbers from `start` on."""

    count: int
    block: bytes | None = None  # its digest
    start: int = 0
    step: int = 1
    width: int = 0  # to which zeros pad the numbers


class Sweep(_Stored, frozen=True):
    """A sweep's items and options. Its command is the `arguments` of the job's `Program`."""

    pieces: tuple[Piece, ...] = ()
    programs: tuple[str, ...] = ()  # that hosts advertise, most wanted first; empty: the first word is a plain command
    retries: int = 0
    placeholder: bytes = b""  # as after -I: it stands for the item, which is then never added at the end
    halt_after: int = 0  # failed items; 0: never
    halts_now: bool = False  # and does not wait for the items that are running
    is_on_one_machine: bool = False  # so no other host will bring a command that is missing

    @property
    def count(self) -> int:
        return sum([piece.count for piece in self.pieces])


class Offer(_Stored, frozen=True):
    """A program as one host advertises it."""

    words: tuple[bytes, ...]
    needs: str = ""  # a requirement


class Span(_Stored, frozen=True, array_like=True):
    """Consecutive items with the same history of failures and losses."""

    first: int
    count: int
    failures: int = 0
    losses: int = 0  # times that they were in a chunk that was lost
    failed_on: str = ""

    @property
    def end(self) -> int:
        return self.first + self.count


class Halt(_Stored, frozen=True):
    """Why a sweep stops by itself before all items have run."""

    why: str
    exit_code: int = 1


class SweepProgress(_Stored, frozen=True):
    """A sweep's progress. Each item is in `waiting`, in one chunk, or counted in `done` or `failed`."""

    waiting: tuple[Span, ...] = ()  # ascending
    done: int = 0
    failed: int = 0
    chunks: int = field(default=0, name="leases")  # started so far
    batches: int = 0  # of results, stored so far
    output_size: int = 0
    began: float | None = None
    slot_seconds: float = 0  # that its ended chunks have held
    gpu_seconds: float = 0
    mem_seconds: float = 0  # times bytes
    halt: Halt | None = None


class Chunk(_Stored, frozen=True):
    """A batch of a sweep's items that runs on one host.

    With no items, it is a request for chunks if its record is pending, and a revoked chunk if it has started.
    """

    items: Span | None = None
    piece: Piece | None = None  # that holds them
    offset: int = 0  # of the first, in that piece
    program: str = ""
    seconds: float = 0  # after which the host starts no further item, and hands the rest back
    timeout: int | None = None  # for each item
    last_try: bool = True
    placeholder: bytes = b""
    ends_at_failure: bool = False  # which may halt the sweep


class Failure(_Stored, frozen=True):
    """An item that failed."""

    number: int
    item: bytes = b""
    exit_code: int | None = None
    detail: str = ""
    stderr: bytes = b""  # its tail
    host: str = ""
    tries: int = 1
    term: str = ""  # the limit that ended it, such as TERM_MEMLIMIT


class Results(_Stored, frozen=True):
    """A chunk's results: its first `ran` items ran to their end, and all but the failures succeeded."""

    ran: int = 0
    seconds: float = 0
    failures: tuple[Failure, ...] = ()
    output: bytes = b""  # as `xce.model.items.pack_output` makes it
    unfit: str = ""  # why the host cannot run the program


def block_key(user: str, block: bytes) -> bytes:
    """The storage key of a block of items. These keys are longer than digests, so no job can name another's."""
    return b"items " + blake2b(block + user.encode(), digest_size=20).digest()


def failures_key(job_id: int, batch: int) -> bytes:
    return b"failures %020d %d" % (job_id, batch)


def released_key(job_id: int) -> bytes:
    return b"released %020d" % job_id


def output_key(job_id: int, batch: int) -> bytes:
    return b"output %020d %d" % (job_id, batch)
