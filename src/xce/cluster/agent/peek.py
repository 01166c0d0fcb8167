"""The host's side of bpeek: it reads a job's output in a process that runs as the job's owner."""

import asyncio
import socket
import sys
from contextlib import closing, suppress

from xce.cluster.node import Node
from xce.cluster.transport.multiplexer import join
from xce.server.clients.connection import Connection

SERVICE = "peek"


async def serve(node: Node, leader: Connection) -> None:
    """Start `xce.cluster.peek_reader`, and connect it to the leader."""
    ours, theirs = socket.socketpair()
    with closing(theirs):
        arguments = (sys.executable, "-P", "-m", "xce.cluster.peek_reader", node.folder)
        process = await asyncio.create_subprocess_exec(*arguments, stdin=theirs.fileno(), cwd="/")
    try:
        _, reader = await asyncio.get_running_loop().create_unix_connection(
            lambda: Connection(lambda _: None), sock=ours
        )
        await join(leader, reader)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
