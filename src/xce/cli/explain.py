"""`xce why`, `xce trace` and `xce shares`. The daemon formats the answers, so these commands start quickly."""

from typing import Literal

from xce.client.requests import request


def why(job: str, /, *, hosts: bool = False, json: bool = False) -> None:
    """Say why a job waits, what would start it now and when it will start; or how it ended, and what would help.

    Parameters
    ----------
    job
        A job's id or name, or an array's element such as '7[3]'.
    hosts
        Also list every host: the eligible ones with their scores, best first, and why the others are rejected.
    json
        Print one JSON object.
    """
    print(request("why", job=job, hosts=hosts, json=json), end="")


def trace(
    *words: str, level: Literal["summary", "full"] | None = None, lines: int | None = None, json: bool = False
) -> None:
    """Record the scheduler's decisions, and show them step by step.

    Parameters
    ----------
    words
        'on [JOB...]' records the decisions on these jobs, or on all; 'off' stops. '[JOB...]' shows the records. A job
        that has none is decided on a copy of the cluster.
    level
        With 'summary', only the selection, the limits and the outcome. Default: full.
    lines
        The most lines in one record; the rest are counted. Default: 200.
    json
        Print one JSON object.
    """
    print(request("trace", words=words, level=level, lines=lines, json=json), end="")


def shares(*, json: bool = False) -> None:
    """Show who is ahead under fair share, and why.

    Parameters
    ----------
    json
        Print one JSON object.
    """
    print(request("shares", json=json), end="")
