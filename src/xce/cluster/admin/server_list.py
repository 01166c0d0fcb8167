"""Keeps a node's files in step with the cluster's servers."""

import asyncio
import logging
import tomllib
from contextlib import suppress

import tomli_w

from xce.cluster import node as nodes
from xce.cluster.admin.plan import FILE_NAME, Plan
from xce.cluster.node import Node
from xce.model.errors import XceError
from xce.util.system import write_atomic

log = logging.getLogger("xce")

_POLL_INTERVAL = 2


def store(node: Node, plan: Plan) -> None:
    """Write the plan's servers to node.toml and plan.json."""
    path = node.folder / nodes.FILE_NAME
    table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    write_atomic(path, tomli_w.dumps(table | plan.server_settings).encode(), 0o644)
    write_atomic(node.folder / FILE_NAME, plan.encode(), 0o644)


def follow(node: Node, encoded: bytes) -> None:
    """Take over the leader's plan if it is newer. The caller's connections use its servers from their next attempt."""
    try:
        own, plan = Plan.read(node.folder), Plan.decode(encoded)
        if plan.is_newer_than(own) and not plan.joins_others(own, node.name):
            store(node, plan)
            node.settings = Node.read(node.folder).settings
            log.info("The servers are now %s", ", ".join(plan.servers))
    except (XceError, OSError, ValueError) as error:
        log.error("Cannot store the cluster's new list of servers: %s", error)


async def until_changed(node: Node) -> None:
    """Return when node.toml has other servers than those that this process started with."""
    while True:
        await asyncio.sleep(_POLL_INTERVAL)
        with suppress(XceError):
            if Node.read(node.folder).settings.servers != node.settings.servers:
                log.info("Restarting, because the cluster's servers have changed")
                return
