"""The controller's role: follow the journal, lead when nobody does, and follow again when deposed."""

import asyncio
import gc
import logging
import os
from contextlib import closing, suppress

from msgspec import msgpack

from xce.cluster.agent.config_file import update_config_file
from xce.cluster.leader.membership import Members, config_text
from xce.cluster.leader.service import HOST_LEASE, Leader, longest_host_lease
from xce.cluster.node import Node
from xce.cluster.replication.bootstrap import create_streams
from xce.cluster.replication.chain import Record
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.replica import Replica
from xce.cluster.replication.streams import Fenced, NoStream
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Bus, Unreachable
from xce.journal import JournalError
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.server.engine import load_controller
from xce.server.failures import FailureTracker
from xce.util.system import user_name, write_atomic

log = logging.getLogger("xce")

_POLL_INTERVAL = 0.2
_PAUSE_AFTER_FAILURE = 3.0  # seconds in which another controller can take the lease


async def run(node: Node) -> None:
    bus = Bus(node)
    connection = asyncio.create_task(bus.run())
    try:
        await first_of(asyncio.shield(connection), _take_turns(bus))
    finally:
        connection.cancel()


async def _take_turns(bus: Bus) -> None:
    failures = FailureTracker()
    while True:
        lease, pause = LeaderLease(bus), _PAUSE_AFTER_FAILURE
        try:
            replica = Replica(bus, bus.node.journal)
        except JournalError as error:
            _publish_problem(bus.node, error)
            raise
        with closing(replica):
            await _follow(bus, replica, lease)
            try:
                await first_of(lease.renew_forever(), _lead(bus, replica, lease))
            except Fenced as error:
                log.warning("Deposed: %s", error)
            except (XceError, OSError) as error:
                log.error("Stepping down: %s", error)
            except Exception as error:
                log.error("Stepping down after an internal error")
                failures.log(error)
                pause = max(pause, failures.next_delay())
            finally:
                await lease.release()
        gc.unfreeze()  # the term's jobs were kept from the collector
        await asyncio.sleep(pause)


async def _follow(bus: Bus, replica: Replica, lease: LeaderLease) -> None:
    """Returns with the lease. A controller that cannot follow the journal to its end never asks for it."""
    node = bus.node
    problem: str | None = ""
    text = None
    while True:
        try:
            if node.seed.exists():
                await create_streams(bus, replica)
            await replica.catch_up()
            if (latest := config_text(replica.journal) or b"") != text:
                update_config_file(node, text := latest)
            if problem is not None:
                _publish_problem(node, None)
            if await lease.try_acquire():
                return
            if problem is not None:
                log.info("Standing by at message %d", replica.position.sequence)
            problem = None
        except (XceError, OSError) as error:
            if str(error) != problem:
                problem = str(error)
                _log_problem(node, error)
            if not isinstance(error, (Unreachable, NoStream)):
                _publish_problem(node, error)
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        await asyncio.sleep(_POLL_INTERVAL)


def _publish_problem(node: Node, error: Exception | None) -> None:
    """The agent passes it on with its heartbeats. Otherwise nobody would learn of it before the leader failed."""
    with suppress(OSError):
        if error:
            write_atomic(node.standby_problem, str(error).encode(errors="backslashreplace"))
        else:
            node.standby_problem.unlink(missing_ok=True)


def _log_problem(node: Node, error: Exception) -> None:
    if not isinstance(error, NoStream):
        log.log(logging.INFO if isinstance(error, Unreachable) else logging.ERROR, "%s", error)
    elif node.has_met_leader:
        log.error("%s. If it was lost, rebuild it with 'xce restore'", error)
    else:
        log.info("%s yet. The first controller makes it once all servers have joined", error)


async def _lead(bus: Bus, replica: Replica, lease: LeaderLease) -> None:
    await replica.catch_up()
    longest = max(longest_host_lease(replica.journal), bus.node.timing.host_lease)
    replica.stage(Record(Changes(), {HOST_LEASE: msgpack.encode(longest)}), taking_over=True)
    await replica.commit()
    members = Members(replica.journal, bus.node.settings.cluster)
    update_config_file(bus.node, members.text)
    config = members.config(user_name(os.geteuid()))
    loading = asyncio.ensure_future(asyncio.to_thread(load_controller, replica.journal, config))
    try:
        controller = await asyncio.shield(loading)  # in a thread, so that a long queue costs no renewal of the lease
    finally:
        await asyncio.wait([loading])  # the journal must not be closed under it
    log.info("Leading from message %d", replica.position.epoch)
    await Leader(bus, lease, replica, members, controller).run()
