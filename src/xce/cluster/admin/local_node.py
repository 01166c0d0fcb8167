"""Finds this machine's node, checks whether it runs, and sends requests through it."""

import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from xce.client import wire
from xce.client.requests import request
from xce.cluster.node import DEFAULT_FOLDER, FILE_NAME, Node
from xce.model.errors import XceError

TIMEOUT = 60  # outlasts a failover


def find_node(folder: Path | None) -> Node | None:
    """The node in `folder`, or else the one that this user's commands go to. None means a private cluster."""
    if folder:
        return Node.read(folder.expanduser())
    socket = wire.site_socket()
    if socket is None:
        folder = Path(wire.private_home()) if os.environ.get("XCE_HOME") else DEFAULT_FOLDER
        return Node.read(folder) if os.path.exists(folder / FILE_NAME) else None
    for candidate in (Path(socket).parent, DEFAULT_FOLDER):
        if os.path.exists(candidate / FILE_NAME) and (node := Node.read(candidate)).socket == Path(socket).absolute():
            return node
    raise XceError(f"Your commands go to {socket}, which is not in a node's folder. Name the folder with --dir")


def machine_node(folder: Path | None) -> Node | None:
    """As `find_node`, for commands that only a shared cluster has: XCE_HOME does not hide the machine's node."""
    node = find_node(folder)
    if node is None and os.path.exists(DEFAULT_FOLDER / FILE_NAME):
        node = Node.read(DEFAULT_FOLDER)
        print(
            f"xce: This acts on the shared cluster {node.settings.cluster}. "
            "XCE_HOME is set, so bsub and your other commands go to a private one",
            file=sys.stderr,
        )
    return node


def require_node(folder: Path | None) -> Node:
    node = machine_node(folder)
    if node is None:
        raise XceError("This machine has joined no cluster. Run 'xce join BUNDLE', or name a node's folder with --dir")
    return node


def is_owner(node: Node) -> bool:
    return os.geteuid() in (0, node.folder.stat().st_uid)


def require_owner(node: Node) -> None:
    if not is_owner(node):
        raise XceError(f"Only the owner of {node.folder} may do that. Run it as root")


def command_for(node: Node, words: str) -> str:
    """An `xce` command line that acts on this node, with --dir if the user's commands go elsewhere."""
    return f"xce {words}" if wire.site_socket() == str(node.socket) else f"xce {words} --dir {node.folder}"


def lock_holder(lock: Path) -> int | None:
    """The pid that holds a lock file, 0 if it has not been written yet, or None if the lock is free."""
    with suppress(FileNotFoundError), lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read().strip() or 0)
    return None


def ask(node: Node, name: str, timeout: float = TIMEOUT, /, **arguments: object) -> Any:
    """Send a request to the leader, through the node's socket. Every failure raises XceError."""
    try:
        channel = wire.Channel(str(node.socket))
    except OSError as error:
        start = command_for(node, "cluster start")
        raise XceError(f"Cannot reach {node.socket}: {error.strerror}. Start the node with '{start}'") from None
    channel.socket.settimeout(timeout)
    try:
        return request(name, channel, **arguments)
    except TimeoutError:
        raise XceError(f"No controller has answered in {timeout:g} s") from None
    except wire.ClientError as error:
        raise XceError(str(error)) from None
