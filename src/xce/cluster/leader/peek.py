"""The leader's side of bpeek: it relays a job's output from the job's host to the client."""

import asyncio
import os

from msgspec import msgpack

from xce.client import wire
from xce.cluster.leader.hosts import first_host
from xce.commands.effects import Peek
from xce.server.clients.connection import Connection, ConnectionClosed, RetryLater
from xce.server.clients.waiting import wait_until_finished
from xce.server.engine import Engine


async def relay(engine: Engine, effect: Peek, reader: Connection, client: Connection) -> str | None:
    """Copy the output from `reader` to `client`. Return why it cannot be shown, if it cannot."""

    async def release() -> None:
        if effect.follow:
            await wait_until_finished(engine, effect.job)
        reader.post(wire.RELEASE)

    # An older reader ignores the frame's kind and answers with OUT, so it is never asked for an offset.
    offset = () if effect.resume_offset is None else (effect.resume_offset,)
    wanted = msgpack.encode((effect.job, effect.stream, effect.last, *offset))
    reader.post(wire.OUTPUT_AT if effect.is_resumable else wire.PEEK, wanted)
    is_resumable = effect.is_resumable
    releasing = asyncio.create_task(release())
    try:
        while True:
            kind, payload = await reader.receive(wire.OUT + wire.OUTPUT_AT + wire.ANSWER + wire.ERROR)
            if kind in (wire.ANSWER, wire.ERROR):
                return os.fsdecode(payload) if kind == wire.ERROR else None
            if kind == wire.OUT and is_resumable:
                is_resumable = False
                client.post(wire.RESUME_POINT)
            if effect.last >= 0:  # or else no output is wanted, which a reader of 0.1.0 does not know
                await client.send(kind, payload)
    except ConnectionClosed:
        why = f"Host {first_host(effect.job)} does not answer"
        if is_resumable and reader.is_cut_off:
            raise RetryLater(why) from None
        return why
    finally:
        releasing.cancel()
        reader.close()
