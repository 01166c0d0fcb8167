"""Queries the NATS servers for their versions, their settings and the state of the journal's stream."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from nats.aio.client import Client
from nats.errors import Error as NatsError

from xce.cluster.admin.nats.config import survey_subject
from xce.cluster.node import Node
from xce.cluster.transport import bus
from xce.model.errors import XceError

_TIMEOUT = 2
_ELECTION_TIMEOUT = 30
_NO_SUCH_STREAM = 10059


@dataclass(frozen=True)
class ServerSettings:
    """What one of XCE's own NATS servers reports about itself."""

    syncs_always: bool
    clock_offset: float  # seconds ahead of this machine
    peers: int  # the other servers to which it has a route


@dataclass
class Survey:
    """The answers of all the cluster's NATS servers."""

    versions: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by URL
    failures: dict[str, str] = field(default_factory=dict)
    # Only a controller may learn the rest.
    settings: dict[str, ServerSettings] = field(default_factory=dict)  # by the server's name
    has_journal: bool | None = None  # None if JetStream gives no answer
    lagging: list[str] = field(default_factory=list)  # servers whose copy of the journal is out of date


def survey(node: Node, *, settings: bool) -> Survey:
    """Query every server. With `settings`, also ask for those, which only XCE's own servers report."""
    return asyncio.run(_survey(node, settings))


def has_journal(node: Node) -> bool:
    deadline = time.monotonic() + _ELECTION_TIMEOUT
    while (found := survey(node, settings=False)).has_journal is None:
        if time.monotonic() > deadline:
            cause = next(iter(found.failures.values()), "JetStream does not answer")
            raise XceError(f"{cause}. Start the NATS servers first; 'xce doctor' checks them")
        time.sleep(0.2)
    return found.has_journal


async def _survey(node: Node, settings: bool) -> Survey:
    found, clients = Survey(), []

    async def reach(url: str) -> None:
        try:
            clients.append(client := await bus.connect(node, url))
        except bus.Unreachable as error:
            found.failures[url] = str(error)
        else:
            found.versions[url] = client.server_version

    await asyncio.gather(*map(reach, node.settings.servers))
    if clients and "controller" in node.roles:
        if settings:
            with suppress(NatsError, TimeoutError):
                await _ask_settings(node, clients[0], found)
        with suppress(NatsError, TimeoutError):
            await _ask_journal(node, clients[0], found)
    for client in clients:
        with suppress(NatsError, OSError, TimeoutError):
            await asyncio.wait_for(client.close(), _TIMEOUT)
    return found


async def _ask_settings(node: Node, client: Client, found: Survey) -> None:
    replies = await client.subscribe(inbox := client.new_inbox())
    await client.publish(survey_subject(node.settings.cluster), reply=inbox)
    while len(found.settings) < len(found.versions) and (reply := (await replies.next_msg(_TIMEOUT)).data):
        server = json.loads(reply)["data"]
        if store := server.get("jetstream", {}).get("config"):  # a server that met a full disk has turned it off
            offset = datetime.fromisoformat(server["now"]).timestamp() - time.time()
            syncs_always = bool(store.get("sync_always"))
            found.settings[server["server_name"]] = ServerSettings(syncs_always, offset, server["remotes"])


async def _ask_journal(node: Node, client: Client, found: Survey) -> None:
    reply = await client.request(f"$JS.API.STREAM.INFO.{node.subjects.journal.name}", timeout=_TIMEOUT)
    stream = json.loads(reply.data)
    if "error" not in stream:
        found.has_journal = True
        replicas = stream.get("cluster", {}).get("replicas", [])
        found.lagging = sorted(replica["name"] for replica in replicas if not replica["current"])
    elif stream["error"].get("err_code") == _NO_SUCH_STREAM:
        found.has_journal = False
