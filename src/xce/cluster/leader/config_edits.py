"""Finds the edited xce.toml among the controllers' copies, for `xce config reload` and `badmin reconfig`."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from xce.client import wire
from xce.cluster.agent.config_file import SERVICE, edited_text
from xce.cluster.leader.membership import Members
from xce.cluster.node import Node
from xce.model.errors import ConfigError, XceError
from xce.server.clients.connection import Connection, ConnectionClosed

_TIMEOUT = 10

Call = Callable[[str, str], Connection]  # opens a connection to a service, given the node's name and the service's


class Edit(NamedTuple):
    """An edited configuration, and its name for error messages."""

    text: bytes
    source: str


async def find_edit(node: Node, members: Members, call: Call) -> Edit | None:
    """Return the edit on the reachable controllers, if any. Two different edits are a ConfigError."""
    names = [name for name, member in members.by_name.items() if "controller" in member.roles]
    texts = await asyncio.gather(*(_fetch(node, call, name) for name in names))
    edits = {text: name for name, text in zip(names, texts, strict=True) if text not in (None, members.text)}
    if len(edits) > 1:
        raise ConfigError(f"xce.toml has been edited differently on {' and '.join(edits.values())}. Make them the same")
    return next((Edit(text, f"{name}:xce.toml") for text, name in edits.items() if text is not None), None)


async def _fetch(node: Node, call: Call, name: str) -> bytes | None:
    try:
        if name == node.name:
            return edited_text(node)
        try:
            connection = call(name, SERVICE)
        except XceError:
            return None
        with closing(connection):
            async with asyncio.timeout(_TIMEOUT):
                kind, payload = await connection.receive(wire.ANSWER + wire.RELEASE + wire.ERROR)
    except (ConnectionClosed, OSError) as error:
        raise ConfigError(f"Cannot read xce.toml on {name}: {str(error) or 'it does not answer'}") from None
    if kind == wire.ERROR:
        raise ConfigError(f"Cannot read xce.toml on {name}: {payload.decode(errors='replace')}")
    return payload if kind == wire.ANSWER else None
