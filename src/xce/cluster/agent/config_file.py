"""A controller's copy of xce.toml, which administrators edit. The text in force is the one in the journal."""

import logging
from pathlib import Path

from xce.client import wire
from xce.cluster.node import Node
from xce.config.source import MAX_BYTES
from xce.model.errors import ConfigError
from xce.server.clients.connection import Connection
from xce.util.system import write_atomic

log = logging.getLogger("xce")

SERVICE = "config"


def _applied_copy(node: Node) -> Path:
    """Return the file that holds what XCE last wrote to xce.toml, which tells an edit from an outdated copy."""
    return node.config_file.with_name(".xce.toml.in-force")


def update_config_file(node: Node, text: bytes) -> None:
    """Write the text in force to xce.toml, unless that would overwrite an edit."""
    try:
        if edited_text(node) in (None, text):
            write_atomic(node.config_file, text)
            write_atomic(_applied_copy(node), text)
    except (OSError, ConfigError) as error:
        log.warning("Cannot update %s: %s", node.config_file, error)


def edited_text(node: Node) -> bytes | None:
    """Return the text of xce.toml if it has been edited since XCE wrote it."""
    path = node.config_file
    if not path.exists():
        return None
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is not a regular file of at most {MAX_BYTES // 2**20} MiB")
    text = path.read_bytes()
    return None if _applied_copy(node).exists() and _applied_copy(node).read_bytes() == text else text


async def serve(node: Node, leader: Connection) -> None:
    """Send the leader this controller's xce.toml, if it has been edited."""
    text = edited_text(node)
    leader.post(wire.RELEASE if text is None else wire.ANSWER, text or b"")
