"""`xce export`: the cluster's history in other programs' formats."""

import base64
import pwd
import sys
import time
from functools import cache

from cyclopts import App
from msgspec import msgpack

from xce.api.connection import Connection
from xce.cli.report import parse_moment
from xce.model.errors import XceError
from xce.model.job import Job
from xce.model.lsb_acct import finish_records

_FAILOVER_TIMEOUT = 60

export = App(name="export", help="Print the history of jobs for other programs.")


@export.command
def acct(*, since: str | None = None, until: str | None = None) -> None:
    """Print all users' finished jobs as LSF's lsb.acct, in the order in which they ended, for XDMoD or xce sim run.

    Parameters
    ----------
    since
        Only jobs that ended then or later: a local date or time (2026-03-01, 2026-03-01T08:00), or a time ago (30d).
    until
        Only jobs that ended before then; a date means its first moment. Default: now.
    """
    now = time.time()
    start = parse_moment("--since", since, now) if since is not None else 0
    end = parse_moment("--until", until, now) if until is not None else now
    if start >= end:
        raise XceError("--since must be before --until, and in the past")
    connection, decode = Connection(_FAILOVER_TIMEOUT), msgpack.Decoder(list[Job]).decode
    after, is_waiting = [max(0, start), 0, 0], False
    while after:
        page = connection.ask("ended", is_waiting=is_waiting, after=after, until=min(end, now))
        for job in decode(base64.b64decode(page["jobs"])):
            for line in finish_records(job, _uid(job.spec.request.user)):
                sys.stdout.buffer.write(line.encode(errors="backslashreplace"))
        after, is_waiting = page["after"], True


@cache
def _uid(user: str) -> int:
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        return -1
