"""`xce rerun`."""

import secrets

import msgspec

from xce.api.connection import Connection
from xce.api.sweeps import TIMEOUT
from xce.explain.failures.options import parse_mem, parse_time
from xce.explain.failures.printing import rerun_text
from xce.protocol.views import Rerun


def rerun(job: str, /, *more: str, mem: str | None = None, time: str | None = None, json: bool = False) -> None:
    """Run a failed job again, or the failed elements of an array or items of a sweep.

    Those that were killed at their memory or run limit get twice as much, as far as their queue and the hosts allow.

    Parameters
    ----------
    job
        A job's id or name, or elements such as '7[3-9]'.
    more
        Further jobs, which are rerun in this order. An error stops the rest.
    mem
        The new memory limit and reservation, such as 8G.
    time
        The new run limit, such as 90m, 2h or 1:30.
    json
        Print one JSON object for each job.
    """
    size, seconds, connection = parse_mem(mem), parse_time(time), Connection(TIMEOUT)
    for each in (job, *more):
        reply = connection.ask("rerun", job=each, key=secrets.token_hex(16), mem=size, time=seconds)
        result = msgspec.convert(reply, Rerun)
        print(msgspec.json.encode(result).decode() + "\n" if json else rerun_text(result), end="", flush=True)
