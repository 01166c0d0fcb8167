"""Sends a JSON request to the daemon, and returns its result."""

import json
from contextlib import closing
from typing import Any

from xce.client import connect, wire
from xce.client.wire import Channel

# The requests that concern only jobs that exist, and so create no private cluster.
ABOUT_JOBS = frozenset(
    {"act", "job", "jobs", "modify", "rerun", "sweep_follow", "sweep_kill", "sweep_release", "wait", "why"}
)


def request(name: str, channel: Channel | None = None, /, **arguments: object) -> Any:
    """Send one of `xce.protocol.requests.REQUESTS` and close the channel. An error reply raises ClientError."""
    with closing(channel or connect(create=name not in ABOUT_JOBS)) as channel:
        channel.send(wire.REQUEST, json.dumps({"name": name, "arguments": arguments}).encode())
        return json.loads(channel.receive()[1])
