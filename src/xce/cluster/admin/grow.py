"""Moves the journal's stream from a cluster's only server to three.

NATS deletes a standalone server's streams when that server joins others. So the stream is read to its end while
nobody can write to it, and the controller then creates new streams from that copy, as it does after a restore.
"""

import asyncio
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xce.cluster.admin import files
from xce.cluster.admin.nats import binary, config
from xce.cluster.admin.nats.server import die_with_parent
from xce.cluster.admin.plan import Member, Plan
from xce.cluster.node import Node
from xce.cluster.replication import bootstrap
from xce.model.errors import XceError
from xce.util.system import sync, write_atomic


def seed_from_stream(node: Node) -> None:
    """Leave a seed with all of the stream, and move the store of NATS aside. The node must be stopped."""
    if (node.seed / bootstrap.MOVED).exists():  # from an attempt that was interrupted
        return
    with files.scratch(node.folder) as scratch:
        (seed := scratch / "seed").mkdir(0o700)
        with _private_server(node, scratch):
            is_whole = asyncio.run(bootstrap.backup(node, seed / "journal.db"))
        if not is_whole:
            raise XceError(
                "The journal's stream could not be read to its end, so the cluster still has one server. "
                "Run 'xce cluster start' and 'xce doctor'"
            )
        sync(seed / "journal.db")
        write_atomic(seed / bootstrap.MOVED, b"")
        # In this order, so that a seed in place is never older than a stream.
        (node.folder / "jetstream").rename(node.folder / f"jetstream.unused.{int(time.time())}")
        seed.rename(node.seed)
    sync(node.folder)


@contextmanager
def _private_server(node: Node, scratch: Path) -> Iterator[None]:
    """Run the node's NATS server for the node alone, so that no other controller can append."""
    plan, path = Plan.read(node.folder), scratch / "nats.conf"
    account = config.account(plan.cluster, [Member(node.token, node.name, node.roles)])
    write_atomic(scratch / config.ACCOUNT_FILE, account.encode())
    write_atomic(path, os.fsencode(config.server(plan, node.name, node.folder)))
    command = [binary.find()[0], "--config", str(path)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=die_with_parent) as server:
        try:
            yield
        finally:
            server.terminate()
