"""The leader's side of bpeek: it relays a job's output from the job's host to the client."""

import asyncio
import os

from msgspec import msgpack

from xce.client import wire
from xce.cluster.leader.hosts import first_host
from xce.commands.effects import Peek
from xce.server.clients.connection import Connection, ConnectionClosed
from xce.server.clients.waiting import wait_until_finished
from xce.server.engine import Engine


async def relay(engine: Engine, effect: Peek, reader: Connection, client: Connection) -> str | None:
    """Copy the output from `reader` to `client`. Return why it cannot be shown, if it cannot."""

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
