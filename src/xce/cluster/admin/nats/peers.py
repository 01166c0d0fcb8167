"""Removes a server from JetStream's Raft groups, and only while that leaves every stream on the others."""

import asyncio
import json
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from nats.aio.client import Client
from nats.errors import Error as NatsError

from xce.cluster.admin.nats.config import JSZ, REMOVE_SERVER
from xce.cluster.node import Node
from xce.cluster.transport import bus
from xce.model.errors import XceError
from xce.util.text import listed

_ANSWER_TIMEOUT = 1
_READY_TIMEOUT = 20
_COPY_TIMEOUT = 600
_META = "the group of all servers"


class Group(NamedTuple):
    """A Raft group, as its leader sees it."""

    peers: frozenset[str]
    current: frozenset[str]  # those that are up, and have all of its messages


Groups = dict[str, Group]


def remove_server(operator: Node, name: str, others: Collection[str]) -> None:
    """Remove a server, and wait until the others have a copy of each stream. It is safe to interrupt and repeat."""
    asyncio.run(_remove(operator, name, frozenset(others)))


async def _remove(operator: Node, name: str, others: frozenset[str]) -> None:
    def is_removed(groups: Groups) -> bool:
        """True at once for a server that never joined, which can be withdrawn even while another is down."""
        return all(each.peers == others for each in groups.values())

    def unready(groups: Groups) -> Iterable[str]:
        if is_removed(groups):
            return ()
        return (others - groups[_META].current).union(*(each.peers - each.current - {name} for each in groups.values()))

    def uncopied(groups: Groups) -> Iterable[str]:
        return frozenset[str]().union(*(others - each.current for each in groups.values()))

    groups, problem = await _await_groups(operator, unready, _READY_TIMEOUT)
    if problem:
        raise XceError(f"{name} was not removed, because {problem}. The other servers must all be up: see 'xce doctor'")
    if is_removed(groups):
        return
    if name in groups[_META].peers:
        answers = await _ask(operator, REMOVE_SERVER, {"peer": name})
        if error := next((answer["error"] for answer in answers if "error" in answer), None):
            raise XceError(f"NATS did not remove {name}: {error.get('description')}. Run this again")
    _, problem = await _await_groups(operator, uncopied, _COPY_TIMEOUT, without=name)
    if problem:
        raise XceError(f"{name} is being removed, but {problem}. Run this again")


async def _await_groups(
    operator: Node, behind: Callable[[Groups], Iterable[str]], timeout: float, without: str = ""
) -> tuple[Groups, str]:
    """Poll until every group has a leader and no server is `behind`. Returns the groups, and any problem."""
    deadline = time.monotonic() + timeout
    while True:
        groups = _groups(await _ask(operator, JSZ, {"accounts": True, "streams": True}))
        if leaderless := sorted({_META, *(stream.name for stream in operator.subjects.streams)} - groups.keys()):
            problem = f"NATS reports no leader for {leaderless[0]}"
        elif late := sorted(behind(groups)):
            problem = f"{listed(late)} {'is' if len(late) == 1 else 'are'} down or behind"
        else:
            problem = "NATS still lists it" if without in groups[_META].peers else ""
        if not problem or time.monotonic() > deadline:
            return groups, problem
        await asyncio.sleep(0.2)


def _groups(answers: list[dict[str, Any]]) -> Groups:
    groups = {}
    for answer in answers:
        server, report = answer["server"]["name"], answer.get("data", {})
        streams = (each for account in report.get("account_details", []) for each in account.get("stream_detail", []))
        seen = {_META: report.get("meta_cluster", {}), **{each["name"]: each.get("cluster", {}) for each in streams}}
        for name, group in seen.items():
            if group.get("leader") == server:
                replicas = group.get("replicas", [])
                current = (each["name"] for each in replicas if each.get("current") and not each.get("offline"))
                groups[name] = Group(
                    frozenset([server, *(each["name"] for each in replicas)]), frozenset([server, *current])
                )
    return groups


async def _ask(operator: Node, subject: str, request: object) -> list[dict[str, Any]]:
    """Send one request, and collect the answers of all servers."""
    client, answers = await _connect(operator), []
    try:
        with suppress(NatsError, TimeoutError):
            replies = await client.subscribe(inbox := client.new_inbox())
            await client.publish(subject, json.dumps(request).encode(), reply=inbox)
            while reply := (await replies.next_msg(_ANSWER_TIMEOUT)).data:
                answers.append(json.loads(reply))
    finally:
        with suppress(NatsError, OSError, TimeoutError):
            await asyncio.wait_for(client.close(), _ANSWER_TIMEOUT)
    return answers


async def _connect(operator: Node) -> Client:
    for url in operator.settings.servers[:-1]:
        with suppress(bus.Unreachable):
            return await bus.connect(operator, url)
    return await bus.connect(operator, operator.settings.servers[-1])
