"""bpeek in a cluster. The output is read where the job runs, by a process that has become the job's owner."""

import asyncio
import os
import socket
import sys
from contextlib import closing, suppress

from msgspec import msgpack

from xce.client import wire
from xce.cluster.leader.hosts import first_host
from xce.cluster.node import Node
from xce.cluster.transport.multiplexer import join
from xce.commands.effects import Peek
from xce.server.clients.connection import Connection, ConnectionClosed
from xce.server.clients.waiting import wait_until_finished
from xce.server.engine import Engine

SERVICE = "peek"


async def relay(engine: Engine, effect: Peek, reader: Connection, client: Connection) -> str | None:
    """On the leader. Returns why the output cannot be shown."""

    async def release() -> None:
        if effect.follow:
            await wait_until_finished(engine, effect.job)
        reader.post(wire.RELEASE)

    reader.post(wire.PEEK, msgpack.encode((effect.job, effect.stream, effect.last)))
    releasing = asyncio.create_task(release())
    try:
        while True:
            kind, payload = await reader.receive(wire.OUT + wire.ANSWER + wire.ERROR)
            if kind != wire.OUT:
                return os.fsdecode(payload) if kind == wire.ERROR else None
            await client.send(kind, payload)
    except ConnectionClosed:
        return f"Host {first_host(effect.job)} does not answer"
    finally:
        releasing.cancel()
        reader.close()


async def serve(node: Node, leader: Connection) -> None:
    """On the job's host."""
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
