"""Releases the leader lease when this node's controller has died, so that a standby need not wait for it to expire."""

import asyncio
import logging
from contextlib import suppress

from xce.client.stop import is_running
from xce.cluster.admin.local_node import lock_holder
from xce.cluster.node import Node
from xce.cluster.replication.hedged_log import ServerConnections
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.streams import Fenced
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Unreachable
from xce.model.errors import XceError

log = logging.getLogger("xce")

_POLL_INTERVAL = 0.1


async def run(node: Node) -> None:
    """Watch the controller's process until cancelled."""
    handled = None
    while True:
        if (pid := _dead_controller(node)) not in (None, handled):
            servers, handled = ServerConnections(node), pid
            await first_of(servers.run(), _release(node, LeaderLease(servers)))
        await asyncio.sleep(_POLL_INTERVAL)


async def _release(node: Node, lease: LeaderLease) -> None:
    while _dead_controller(node):
        try:
            if await lease.release_if(lambda: _is_unlocked(node)):
                log.warning("The controller has died, so its leader lease was released")
        except (Unreachable, Fenced):  # the controller's last renewal may have been on its way
            await asyncio.sleep(_POLL_INTERVAL)
            continue
        except (XceError, OSError) as error:
            log.info("The leader lease was not released: %s", error)
        return


def _dead_controller(node: Node) -> int | None:
    """Return the last controller's process id if it has ended. Polling its lock could make a new one fail to start."""
    with suppress(OSError, ValueError):
        if not is_running(pid := int(node.controller_lock.read_bytes())):
            return pid
    return None


def _is_unlocked(node: Node) -> bool:
    """Whether the kernel has freed the controller's lock, which proves its end. A deleted file proves nothing."""
    return lock_holder(node.controller_lock) is None and node.controller_lock.exists()
