"""The configuration's file. The journal has the text that counts, and each controller a copy that may be edited."""

import asyncio
import logging
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from xce.client import wire
from xce.cluster.node import Node
from xce.config.source import MAX_BYTES
from xce.model.errors import ConfigError, XceError
from xce.server.clients.connection import Connection, ConnectionClosed
from xce.util.system import write_atomic

if TYPE_CHECKING:
    from xce.cluster.leader.service import Leader

log = logging.getLogger("xce")

SERVICE = "config"
_TIMEOUT = 10


class Edit(NamedTuple):
    text: bytes
    source: str


def _in_step(node: Node) -> Path:
    """The text that the file had when XCE last wrote it, by which an edit is told from a copy that lags."""
    return node.config_file.with_name(".xce.toml.in-force")


def follow_config(node: Node, text: bytes) -> None:
    """Bring the file up to date, unless that would undo an edit."""
    try:
        if _edited(node) in (None, text):
            write_atomic(node.config_file, text)
            write_atomic(_in_step(node), text)
    except (OSError, ConfigError) as error:
        log.warning("Cannot update %s: %s", node.config_file, error)


def _edited(node: Node) -> bytes | None:
    path = node.config_file
    if not path.exists():
        return None
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is not a regular file of at most {MAX_BYTES // 2**20} MiB")
    text = path.read_bytes()
    return None if _in_step(node).exists() and _in_step(node).read_bytes() == text else text


async def serve(node: Node, leader: Connection) -> None:
    """On a controller: hand over the file, if it has been edited."""
    text = _edited(node)
    leader.post(wire.RELEASE if text is None else wire.ANSWER, text or b"")


async def edited_config(leader: "Leader") -> Edit | None:
    """The one edit on any controller in touch."""
    names = [name for name, member in leader.roster.by_name.items() if "controller" in member.roles]
    texts = await asyncio.gather(*(_fetch(leader, name) for name in names))
    edits = {text: name for name, text in zip(names, texts, strict=True) if text not in (None, leader.roster.text)}
    if len(edits) > 1:
        raise ConfigError(f"xce.toml has been edited differently on {' and '.join(edits.values())}. Make them the same")
    return next((Edit(text, f"{name}:xce.toml") for text, name in edits.items() if text is not None), None)


async def _fetch(leader: "Leader", name: str) -> bytes | None:
    try:
        if name == leader.node.name:
            return _edited(leader.node)
        try:
            connection = leader.call(name, SERVICE)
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
