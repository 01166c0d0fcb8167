"""Listens on the daemon's socket, and routes each connection by its first frame."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from xce.client import wire
from xce.model.errors import XceError
from xce.server.clients.acceptor import Acceptor
from xce.server.clients.command_runner import CommandRunner
from xce.server.clients.connection import Caller, Connection, ConnectionClosed, RetryLater
from xce.server.clients.keep_alive import KeepAlive
from xce.server.licences.poller import poll_licence_servers
from xce.server.rpc.context import Context, Handlers
from xce.server.rpc.dispatch import HANDLERS, answer, read_envelope
from xce.server.service import Service

log = logging.getLogger("xce")


@asynccontextmanager
async def serve(service: Service) -> AsyncIterator[None]:
    """Listen on a private cluster's socket, for its owner only."""
    tasks = {asyncio.create_task(service.unix_groups.run())}
    tasks.add(asyncio.create_task(poll_licence_servers(service.engine, service.home.path)))
    tasks.add(asyncio.create_task(service.interactive_relay.run()))
    owner = Caller(service.user, service.machine.name, str(service.home.conf_dir), is_daemon=True)
    keep_alive = KeepAlive(service.stopping)

    def on_open(connection: Connection) -> None:
        if connection.uid != os.geteuid():
            connection.post(wire.ERROR, f"This is the private cluster of {service.user}".encode())
            connection.close()
            return
        task = asyncio.create_task(serve_connection(service, connection, owner, keep_alive=keep_alive))
        tasks.add(task)
        task.add_done_callback(tasks.discard)

    server = Acceptor(service.home.path, service.home.socket, on_open)
    try:
        yield
    finally:
        if service.stopping.is_set():  # a crash leaves the file, so a client that is cut off can tell the two apart
            service.home.socket.unlink(missing_ok=True)
        server.close()
        await service.engine.committed()  # commands whose changes are durable get their answer
        await service.engine.committed()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def serve_connection(
    service: Service,
    connection: Connection,
    caller: Caller,
    handlers: Handlers = HANDLERS,
    keep_alive: KeepAlive | None = None,
) -> None:
    """Serve one connection to its end. An error is sent to the client."""
    try:
        await _dispatch(service, connection, caller, handlers, keep_alive)
    except (ConnectionClosed, TimeoutError):
        pass
    except RetryLater as why:
        connection.post(wire.RETRY, str(why).encode(errors="backslashreplace"))
    except XceError as error:
        connection.post(wire.ERROR, str(error).encode(errors="backslashreplace"))
    except asyncio.CancelledError:
        if service.stopping.is_set():  # a waiting command would otherwise start the daemon again
            connection.post(wire.ERROR, wire.SHUT_DOWN.encode())
        raise
    except Exception as error:
        log.exception("A request failed")
        connection.post(wire.ERROR, f"Internal error ({error!a}). See the daemon's log".encode())
    finally:
        connection.close()


async def _dispatch(
    service: Service, connection: Connection, caller: Caller, handlers: Handlers, keep_alive: KeepAlive | None
) -> None:
    kind, payload = await connection.receive_first(wire.FIRST_FRAMES + wire.LOW_ON_FDS)
    if kind == wire.LOW_ON_FDS:
        connection.is_crowded = True
        kind, payload = await connection.receive_first(wire.FIRST_FRAMES)
    if kind == wire.CALL:
        await service.unix_groups.wait_for_user(caller.user)
        await CommandRunner(service, connection, caller, payload).run()
    elif kind == wire.REQUEST:
        await _serve_requests(Context(service, caller, connection), connection, payload, handlers, keep_alive)
    elif kind == wire.TASK:
        await service.task_relay.serve_client(connection, caller, payload)
    elif kind == wire.SHEPHERD:
        await service.task_relay.serve_shepherd(connection, caller, payload)
    else:
        await service.interactive_relay.serve_job(connection, caller, payload)


async def _serve_requests(
    context: Context, connection: Connection, payload: bytes | None, handlers: Handlers, keep_alive: KeepAlive | None
) -> None:
    """Answer a request, and any more for which the connection is kept."""
    while payload is not None:
        await context.service.unix_groups.wait_for_user(context.user)
        envelope = read_envelope(payload)
        reply = await answer(context, envelope, handlers, may_wait=not connection.is_crowded)
        if keep_alive is None or not envelope.keep or connection.is_crowded:
            connection.post(wire.REPLY, reply)
            return
        await connection.send(wire.KEPT_REPLY, reply)
        del payload, envelope, reply  # they may be large
        payload = await keep_alive.next_request(connection)
