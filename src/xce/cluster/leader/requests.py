"""The requests that only a cluster of many machines answers, or answers in its own way."""

import time
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from xce.cluster.leader.hosts import FULL
from xce.cluster.leader.membership import Member
from xce.cluster.node import Role
from xce.model.errors import XceError
from xce.server.rpc.requests import Handler, Request
from xce.util.text import suggestion

if TYPE_CHECKING:
    from xce.cluster.leader.service import Leader


def _leader(request: Request) -> "Leader":
    return cast("Leader", request.service)


async def roster(request: Request) -> object:
    leader = _leader(request)
    members = [_describe(leader, member) for member in leader.roster.members.values()]
    await request.settle()
    return {"leader": leader.node.name, "now": time.time(), "members": members}


def _describe(leader: "Leader", member: Member) -> dict[str, object]:
    contact = leader.contacts.of(member)
    problem = leader.host_manager.trouble(member.name) if member.runs_jobs else None
    if member.revoked:
        status = "revoked"
    elif contact.is_in_touch and not problem:
        status = "ok"
    elif contact.refusal:
        status = "refused"
    else:
        status = "unavail" if member.machine or contact.last_seen or not member.runs_jobs else "never_joined"
    return {
        "token": member.token,
        "name": member.name,
        "roles": member.roles,
        "revoked": member.revoked,
        "status": status,
        "problem": problem or contact.refusal or _ailment(leader, member),
        "last_seen": contact.last_seen,
        "version": contact.version,
        "clock_offset": contact.clock_offset,
    }


def _ailment(leader: "Leader", member: Member) -> str | None:
    """Of a node that is heard from."""
    contact = leader.contacts.of(member)
    if not contact.is_in_touch:
        return None
    if why := leader.engine.controller.standing.quarantined_hosts.get(member.name):
        return f"It is quarantined: {why}"
    if contact.is_full:
        return FULL
    return f"It could not take over: {contact.standby_problem}" if contact.standby_problem else None


async def add_host(request: Request) -> None:
    leader, name = _leader(request), request.argument("host", str)
    if name in leader.engine.controller.config.host_groups:
        raise XceError(f"{name} is the name of a host group")
    if name not in leader.roster.by_name and name in leader.host_manager.jobs_by_host():
        raise XceError(f"The revoked host {name} may still be running jobs. Add it when its lease has run out")
    leader.roster.add(request.argument("token", str), name, request.argument("roles", tuple[Role, ...]))
    leader.host_manager.note_roster()
    await request.settle()


async def revoke_host(request: Request) -> None:
    leader, name = _leader(request), request.argument("host", str)
    member = leader.roster.by_name.get(name)
    if member is None:
        raise XceError(f"The cluster has no host {name[:100]!a}{suggestion(name, leader.roster.by_name)}")
    if name in (leader.node.name, request.caller.host):
        role = "leads the cluster. Stop it first" if name == leader.node.name else "is this host. Ask from another"
        raise XceError(f"{name} {role}")
    leader.roster.update(member := replace(member, revoked=True))
    leader.host_manager.note_roster()
    leader.host_manager.note_change(name)
    await request.settle()
    leader.contacts.dismiss(member)


async def _not_here(request: Request) -> None:
    raise XceError("This is a cluster of many machines. 'xce cluster start' and 'xce cluster stop' act on this one")


HANDLERS: dict[str, Handler] = {
    "add_host": add_host,
    "down": _not_here,
    "options": _not_here,
    "revoke_host": revoke_host,
    "roster": roster,
}
