"""`python -m xce.standalone.no_cluster`: answers one command, on standard input, for a user who has no cluster.

It uses an empty cluster in a temporary folder, with no launcher, so the answer is the one that a new cluster gives.
"""

import asyncio
import os
import socket
import tempfile
from pathlib import Path

from xce.server.clients.connection import Caller, Connection
from xce.server.clients.listener import serve_connection
from xce.server.process.home import Home, Options
from xce.standalone.service import PrivateService


async def _answer(home: Home) -> None:
    service = PrivateService(home, Options())
    loop = asyncio.get_running_loop()
    _, client = await loop.connect_accepted_socket(lambda: Connection(lambda _: None), socket.socket(fileno=0))
    try:
        await serve_connection(
            service, client, Caller(service.user, service.machine.name, str(home.conf_dir), is_daemon=True)
        )
    finally:
        await client.closed()


if __name__ == "__main__":
    if os.fork():  # the command need not reap it
        os._exit(0)
    with tempfile.TemporaryDirectory(prefix="xce-") as folder:
        asyncio.run(_answer(Home(Path(folder))))
    os._exit(0)
