"""Failover: a controller stands by, takes over when the leader lease is free, and stands by again after losing it.

The package's docstring describes a whole failover, step by step.
"""

import asyncio
import gc
import logging
import os
from contextlib import closing, suppress

from msgspec import msgpack

from xce.cluster.agent.config_file import update_config_file
from xce.cluster.leader.membership import Members, config_text
from xce.cluster.leader.service import HOST_LEASE, LEADER_LEVEL, Leader, longest_host_lease
from xce.cluster.leader.status import StatusServer
from xce.cluster.node import Node
from xce.cluster.replication.bootstrap import create_streams
from xce.cluster.replication.chain import Record
from xce.cluster.replication.hedged_log import HedgedLog, ServerConnections
from xce.cluster.replication.leader_lease import LeaderLease
from xce.cluster.replication.replica import Replica
from xce.cluster.replication.streams import TIMEOUT, Fenced, FencedLog, NoStream
from xce.cluster.tasks import first_of
from xce.cluster.transport.bus import Bus, Unreachable
from xce.cluster.transport.messages import LEVEL
from xce.config.old_hosts import OLD_RELEASE
from xce.journal import Journal, JournalError
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.server.engine import load_controller
from xce.server.failures import FailureTracker
from xce.util.system import user_name, write_atomic

log = logging.getLogger("xce")

_POLL_INTERVAL = 0.2
_PROBE_INTERVAL = 1.0
_DELAY_AFTER_FAILURE = 3.0  # seconds in which another controller can take the lease


async def run(node: Node) -> None:
    """Run the controller role of a node until it is cancelled."""
    bus = Bus(node)
    servers, status = ServerConnections(node), StatusServer(bus)
    connections = asyncio.create_task(first_of(bus.run(), servers.run(), _leave_isolated_servers(bus, servers)))
    try:
        await first_of(asyncio.shield(connections), _stand_by_and_lead(bus, servers, status), status.run())
    finally:
        connections.cancel()


async def _leave_isolated_servers(bus: Bus, servers: ServerConnections) -> None:
    """Keep asking JetStream through `bus`, which then leaves a server that has lost its peers but answers pings.

    An idle leader would otherwise keep its lease through the other servers, and hear from few hosts.
    """
    stream = bus.node.subjects.lease
    through_any, through_bus = HedgedLog(servers, stream), FencedLog(bus, stream)
    while True:
        await asyncio.sleep(_PROBE_INTERVAL)
        with suppress(XceError):
            await through_any.ask(FencedLog.latest)  # during an election no server is better than another
            await through_bus.latest()


async def _stand_by_and_lead(bus: Bus, servers: ServerConnections, status: StatusServer) -> None:
    """Alternate between standby and leader. Any error ends the term, so that another controller can try."""
    failures, lease, stream = FailureTracker(), LeaderLease(servers), HedgedLog(servers, bus.node.subjects.journal)
    while True:
        delay = _DELAY_AFTER_FAILURE
        try:
            replica = Replica(bus, bus.node.journal)
        except JournalError as error:
            _publish_problem(bus.node, error)
            raise
        status.follow(replica, lease)
        with closing(replica):
            await first_of(_stand_by(bus, stream, replica, lease), lease.watch())
            try:
                await first_of(lease.renew_forever(), _take_over(bus, replica, lease))
            except Fenced as error:
                log.warning("Lost the leadership: %s", error)
            except (XceError, OSError) as error:
                log.error("Stepping down: %s", error)
            except Exception as error:
                log.error("Stepping down after an internal error")
                failures.log(error)
                delay = max(delay, failures.next_delay())
            finally:
                await lease.release()
        gc.unfreeze()  # load_controller froze this term's jobs
        await asyncio.sleep(delay)


async def _stand_by(bus: Bus, stream: HedgedLog, replica: Replica, lease: LeaderLease) -> None:
    """Replay the stream into the local journal, and return on acquiring the leader lease.

    A controller that cannot replay the stream to its end never asks for the lease.
    """
    node = bus.node
    problem: str | None = ""
    text = offered_in = None
    while True:
        try:
            if node.seed.exists():
                await create_streams(bus, replica)
            # Asking every server shows at once when an election has ended.
            if (await stream.ask(FencedLog.extent, TIMEOUT)).last != replica.position.sequence:
                await replica.catch_up()
            if (latest := config_text(replica.journal) or b"") != text:
                update_config_file(node, text := latest)
            if problem is not None:
                _publish_problem(node, None)
            if await lease.try_acquire():
                if offered_in == replica.position.epoch or not _may_have_old_standby(node, replica.journal):
                    return
                log.info("Leaving the lease to any controller of %s, which could not follow this one", OLD_RELEASE)
                offered_in = replica.position.epoch
                await lease.release()
                await asyncio.sleep(node.timing.leader_lease)
            if problem is not None:
                log.info("Standing by at message %d", replica.position.sequence)
            problem = None
        except (XceError, OSError) as error:
            if str(error) != problem:
                problem = str(error)
                _log_problem(node, error)
            if not isinstance(error, (Unreachable, NoStream)):
                _publish_problem(node, error)
                await asyncio.sleep(_DELAY_AFTER_FAILURE)
        await asyncio.sleep(_POLL_INTERVAL)


def _may_have_old_standby(node: Node, journal: Journal) -> bool:
    """Whether the last leader ran the old release, and there are other controllers.

    Those of the old release go first, so that every controller stays a standby until the last of them is upgraded.
    """
    if not journal.fact(HOST_LEASE) or journal.fact(LEADER_LEVEL):
        return False
    members = Members(journal, node.settings.cluster).by_name.values()
    return any("controller" in member.roles and member.token != node.token for member in members)


def _publish_problem(node: Node, error: Exception | None) -> None:
    """Record why this standby could not take over. The agent reports it, so that it is known before a failover."""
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
        log.info("%s yet. The first controller creates it once all servers have joined", error)


async def _take_over(bus: Bus, replica: Replica, lease: LeaderLease) -> None:
    """Fence the previous leader, load the jobs, and lead until an error ends the term."""
    while True:
        with suppress(Unreachable):  # `bus` may not have left the old leader's server yet
            await replica.catch_up()
            break
        await asyncio.sleep(_POLL_INTERVAL)
    longest = max(longest_host_lease(replica.journal), bus.node.timing.host_lease)
    facts: dict[str, bytes | None] = {HOST_LEASE: msgpack.encode(longest), LEADER_LEVEL: msgpack.encode(LEVEL)}
    replica.stage(Record(Changes(), facts), taking_over=True)
    await replica.commit()
    members = Members(replica.journal, bus.node.settings.cluster)
    update_config_file(bus.node, members.text)
    config = members.config(user_name(os.geteuid()))
    loading = asyncio.ensure_future(asyncio.to_thread(load_controller, replica.journal, config))
    try:
        controller = await asyncio.shield(loading)  # in a thread, since it may take longer than a leader may block
    finally:
        await asyncio.wait([loading])  # the journal must stay open until the thread ends
    log.info("Leading from message %d", replica.position.epoch)
    await Leader(bus, lease, replica, members, controller).run()
