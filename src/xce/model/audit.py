"""The audit log's records, which `badmin hist` lists."""

from msgspec import Struct

# The kinds of thing that change. They are stored as text, so that a release can read kinds that it does not know.
HOST, QUEUE, RESERVATION, JOB_GROUP, CONFIGURATION = "host", "queue", "reservation", "job group", "configuration"
DAEMON, JOURNAL, JOIN_TOKEN = "daemon", "journal", "join token"

KEPT_EVENTS = 100_000  # of each kind, so that frequent changes to one kind never push out those to another


class AuditEvent(Struct, frozen=True, omit_defaults=True):
    """A change to the cluster. It reads as `Host <n1> closed by administrator <ann> (DETAIL) COMMENT`."""

    time: float
    user: str  # empty if XCE made the change
    kind: str
    name: str
    action: str  # a past participle
    comment: str = ""  # the user's own words
    detail: str = ""
    by_admin: bool = False
