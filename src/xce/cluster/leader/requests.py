"""Handlers of the requests that only a shared cluster's leader answers, or that it answers differently."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from xce.cluster.leader.heartbeats import HeartbeatTracker
from xce.cluster.leader.hosts import FULL, HostManager
from xce.cluster.leader.membership import Member, Members
from xce.cluster.node import Node
from xce.model.audit import HOST
from xce.model.errors import XceError
from xce.protocol import requests
from xce.server.rpc.context import Context
from xce.util.text import suggestion

_NOT_PRIVATE = "This is a cluster of many machines. 'xce cluster start' and 'xce cluster stop' act on this one"


@dataclass
class LeaderRequests:
    """The leader's own request handlers, with the parts of the leader that they use."""

    node: Node
    members: Members
    heartbeats: HeartbeatTracker
    host_manager: HostManager

    async def list_nodes(self, context: Context, request: requests.ListNodes) -> object:
        members = [self._describe(context, member) for member in self.members.by_token.values()]
        await context.commit()
        return {"leader": self.node.name, "now": time.time(), "members": members}

    async def add_node(self, context: Context, request: requests.AddNode) -> None:
        name = request.host
        if name in context.service.engine.controller.config.host_groups:
            raise XceError(f"{name} is the name of a host group")
        if name not in self.members.by_name and name in self.host_manager.jobs_by_host():
            raise XceError(f"The revoked host {name} may still be running jobs. Add it when its lease has run out")
        is_repeat = request.token in self.members.by_token
        self.members.add(request.token, name, request.roles)
        if not is_repeat:
            roles = f"roles: {', '.join(sorted(request.roles)) or 'none'}"
            context.service.engine.current().audit(context.user, HOST, name, "added", detail=roles)
        self.host_manager.note_members_changed()
        await context.commit()

    async def revoke_node(self, context: Context, request: requests.RevokeNode) -> None:
        name = request.host
        member = self.members.by_name.get(name)
        if member is None:
            raise XceError(f"The cluster has no host {name[:100]!a}{suggestion(name, self.members.by_name)}")
        if name in (self.node.name, context.caller.host):
            role = "leads the cluster. Stop it first" if name == self.node.name else "is this host. Ask from another"
            raise XceError(f"{name} {role}")
        self.members.update(member := replace(member, revoked=True))
        context.service.engine.current().audit(context.user, HOST, name, "revoked")
        self.host_manager.note_members_changed()
        self.host_manager.note_change(name)
        await context.commit()
        self.heartbeats.disconnect(member)

    async def down(self, context: Context, request: requests.Down) -> None:
        raise XceError(_NOT_PRIVATE)

    async def options(self, context: Context, request: requests.StartOptions) -> None:
        raise XceError(_NOT_PRIVATE)

    def _describe(self, context: Context, member: Member) -> dict[str, object]:
        connection = self.heartbeats.of(member)
        problem = self.host_manager.unavailable_reason(member.name) if member.runs_jobs else None
        if member.revoked:
            status = "revoked"
        elif connection.is_reachable and not problem:
            status = "ok"
        elif connection.refusal:
            status = "refused"
        else:
            status = "unavail" if member.machine or connection.last_seen or not member.runs_jobs else "never_joined"
        return {
            "token": member.token,
            "name": member.name,
            "roles": member.roles,
            "revoked": member.revoked,
            "status": status,
            "problem": problem or connection.refusal or self._warning(context, member),
            "last_seen": connection.last_seen,
            "version": connection.version,
            "clock_offset": connection.clock_offset,
        }

    def _warning(self, context: Context, member: Member) -> str | None:
        """What is wrong with a node that is connected, if anything."""
        connection = self.heartbeats.of(member)
        if not connection.is_reachable:
            return None
        if why := context.service.engine.controller.cluster_state.quarantined_hosts.get(member.name):
            return f"It is quarantined: {why}"
        if connection.is_full:
            return FULL
        return f"It could not take over: {connection.standby_problem}" if connection.standby_problem else None
