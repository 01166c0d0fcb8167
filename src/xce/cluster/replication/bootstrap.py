"""Creates a cluster's streams from a seed, and backs up its journal.

A seed is a folder with a first journal, configuration and member list. New, moved and restored clusters all start from
one. Streams are never created just because they are missing, or a fault would look like an empty cluster.
"""

import asyncio
import logging
import os
import shutil
import time
from contextlib import closing, suppress
from math import inf
from pathlib import Path

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from xce.cluster.admin.plan import FILE_NAME as PLAN_FILE
from xce.cluster.admin.plan import Plan
from xce.cluster.elastic.stored import stored_state
from xce.cluster.leader.membership import Member, Members
from xce.cluster.node import Node
from xce.cluster.replication.chain import Position
from xce.cluster.replication.replica import POSITION, Replica, position_of
from xce.cluster.replication.snapshots import Snapshots
from xce.cluster.replication.streams import FencedLog, NoStream
from xce.cluster.transport.bus import Bus, Unreachable
from xce.config.differences import checksums, describe_differences
from xce.journal import Journal, copy_journal, set_aside
from xce.model.audit import CONFIGURATION, JOURNAL, AuditEvent
from xce.model.changes import Changes
from xce.model.errors import XceError
from xce.util.system import user_name

log = logging.getLogger("xce")

MOVED = "moved"  # a file in a seed that has all of the stream that it replaces
_BACKUP_TIMEOUT = 15


def check_seed_journal(path: Path) -> None:
    """Reject a private cluster's journal that has running jobs, since no host of the new cluster would monitor them."""
    with closing(Journal(path)) as journal:
        if position_of(journal) is None and (started := sum(1 for job in journal.snapshot().jobs if job.run)):
            raise XceError(
                f"{started} of the journal's jobs are running. Let them finish, or bkill them, before 'xce down'"
            )


async def create_streams(bus: Bus, replica: Replica | None = None) -> None:
    """Create the streams from the node's seed, and remove the seed. It is safe to interrupt and repeat.

    `replica` is the node's own copy. When streams are replaced, it tells which job ids must not be reused.
    """
    node = bus.node
    journal, lease, snapshots = (
        FencedLog(bus, node.subjects.journal),
        FencedLog(bus, node.subjects.lease),
        Snapshots(bus),
    )
    overwrite = node.seed / "replace"
    if overwrite.exists() or not await _exists(journal):
        draft = node.seed / "snapshot.db"
        # Sequence numbers start at the current time, so that they never repeat those of earlier streams.
        position = await asyncio.to_thread(_prepare, node, draft, time.time_ns() // 1000)
        if replica and overwrite.exists():
            await _keep_latest_ids(replica, draft)
        for stream in (journal, lease, snapshots.log):
            with suppress(NoStream):
                await stream.delete()
        overwrite.unlink(missing_ok=True)
        await snapshots.log.create(position.sequence)
        await snapshots.upload(draft, position)
        await lease.create(position.sequence, keep=1)
        await journal.create(position.sequence + 1)  # last: with it, the cluster exists
        log.info("Created the cluster's streams")
        shutil.rmtree(node.seed)
    else:
        unused = node.seed.rename(node.seed.with_name(f"seed.unused.{int(time.time())}"))
        log.warning("The cluster's streams exist, so the seed was moved to %s", unused)


async def _keep_latest_ids(replica: Replica, draft: Path) -> None:
    """Skip the ids of jobs that another controller accepted after `xce restore` stopped this one."""
    with closing(Journal(draft)) as journal, suppress(XceError):  # the stream may be the very thing that is damaged
        state = journal.snapshot().cluster_state
        await replica.catch_up()
        if (next_id := replica.journal.snapshot().cluster_state.next_id) > state.next_id:
            log.warning("Jobs %d to %d were submitted during the restore, and are lost", state.next_id, next_id - 1)
            journal.commit(Changes(cluster_state=replace(state, next_id=next_id)))


async def _exists(stream: FencedLog) -> bool:
    try:
        await stream.extent()
    except NoStream:
        return False
    return True


def _prepare(node: Node, draft: Path, sequence: int) -> Position:
    source, config, members = (node.seed / name for name in ("journal.db", "xce.toml", "roster.json"))
    is_whole = (node.seed / MOVED).exists()
    set_aside(draft, None)
    if source.exists():
        copy_journal(source, draft)
        check_seed_journal(draft)
    with closing(Journal(draft)) as journal:
        membership = Members(journal, node.settings.cluster)
        if members.exists():  # of a new authority, under which no earlier member has a certificate
            for member in list(membership.by_name.values()):
                membership.update(replace(member, revoked=True))
            for member in msgspec.json.decode(members.read_bytes(), type=list[Member]):
                membership.add(member.token, member.name, member.roles)
        else:
            with closing(Journal(node.journal)) as own:  # hosts that were added or revoked since a backup stay so
                known = Members(own, node.settings.cluster)
                for member in _possibly_elastic(membership, journal):
                    if member.token not in known.by_token:  # it may have been returned, and then deleted
                        membership.set_returned(member)
                for member in sorted(known.by_token.values(), key=lambda member: not member.revoked):
                    membership.update(member)
                membership.enrolment.keep_enrolments_of(known.enrolment)
        if node.token not in membership.by_token:
            membership.add(node.token, node.name, node.roles)
        if not is_whole:
            membership.enrolment.revoke_all_tokens()
            for member in list(membership.by_token.values()):
                # A job that its host does not know of may have run since this journal's time: do not send it again.
                membership.update(replace(member, lineage=None))
        plan = Plan.read(node.folder) if (node.folder / PLAN_FILE).exists() else None
        membership.set_plan(plan.encode() if plan and plan.generation else b"")
        for server in plan.later_servers if plan else ():
            if server.token not in membership.by_token and server.name not in membership.by_name:
                membership.add(server.token, server.name, server.roles)
        earlier_text = membership.text
        if config.exists():
            membership.set_text(config.read_bytes())
        membership.config("", source=str(config))
        earlier = position_of(journal)
        position = Position(max(sequence, earlier.sequence + 1 if earlier else 0), 0, b"")
        differences = describe_differences(checksums(earlier_text), checksums(membership.text))
        action = "moved to three servers" if is_whole else "restored"
        change = (JOURNAL, "journal.db", action) if earlier else (CONFIGURATION, "xce.toml", "created")
        event = AuditEvent(time.time(), user_name(os.geteuid()), *change, detail=differences, by_admin=True)
        journal.stage(Changes(audit=[event]), {**membership.drain(), POSITION: msgpack.encode(position)})
        journal.commit_staged()
    return position


def _possibly_elastic(members: Members, journal: Journal) -> list[Member]:
    """The elastic hosts, and the hosts that joined by token while a request had machines to be matched."""
    requests = stored_state(journal).requests.values()
    matched = {machine.host for request in requests for machine in request.held}
    since = min(
        (request.time for request in requests if request.unnamed or request.expected or request.returning), default=inf
    )
    enrolments = members.enrolment.enrolments
    return [
        member
        for member in members.by_name.values()
        if member.token in enrolments and (member.name in matched or enrolments[member.token].time >= since)
    ]


async def backup(node: Node, target: Path) -> bool:
    """Copy a controller's journal, and return whether the copy could catch up with the stream."""
    await asyncio.to_thread(copy_journal, node.journal, target)
    bus = Bus(node)
    connection = asyncio.create_task(bus.run())
    deadline = time.monotonic() + _BACKUP_TIMEOUT
    try:
        with closing(Replica(bus, target)) as replica:
            while time.monotonic() < deadline:
                try:
                    await replica.catch_up()
                except Unreachable:
                    await asyncio.sleep(0.2)
                except XceError:
                    break
                else:
                    return True
        return False
    finally:
        connection.cancel()
