"""Handlers of the requests that only a shared cluster's leader answers, or that it answers differently."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from xce.cluster.admin.plan import Plan
from xce.cluster.enrolment.issuer import Issuer
from xce.cluster.leader.heartbeats import HeartbeatTracker
from xce.cluster.leader.hosts import FULL, HostManager
from xce.cluster.leader.membership import Member, Members
from xce.cluster.node import Node, Role
from xce.model.audit import HOST
from xce.model.errors import NotPermitted, XceError
from xce.protocol import requests
from xce.server.engine import Engine
from xce.server.rpc.context import Context
from xce.util.text import suggestion

log = logging.getLogger("xce")

_NOT_PRIVATE = "This is a cluster of many machines. 'xce cluster start' and 'xce cluster stop' act on this one"


@dataclass
class LeaderRequests:
    """The leader's own request handlers, with the parts of the leader that they use."""

    node: Node
    members: Members
    heartbeats: HeartbeatTracker
    host_manager: HostManager
    engine: Engine

    def __post_init__(self) -> None:
        self.issuer = Issuer(self.node, self.members, self)

    async def list_nodes(self, context: Context, request: requests.ListNodes) -> object:
        revision = f"{self.heartbeats.epoch}.{self.members.revision}"
        reply = {"leader": self.node.name, "revision": revision, **self.issuer.for_servers()}
        if request.unless_revision != revision:
            # A server remembers every revoked member that it is told of, and refuses those that are not listed.
            listed = (member for member in self.members.by_token.values() if not member.returned)
            reply["members"] = [self._describe(context, member) for member in listed]
        await context.commit()
        return {**reply, "now": time.time()}

    async def add_node(self, context: Context, request: requests.AddNode) -> None:
        self._refuse_token_hosts(context)
        self.add_member(context.user, request.token, request.host, request.roles)
        await context.commit()

    def audit(self, by: str, kind: str, name: str, action: str, detail: str = "") -> None:
        self.engine.current().audit(by, kind, name, action, detail=detail)

    def require_upgraded(self, roles: Sequence[Role], to: str) -> None:
        """Refuse something while a connected node with one of these roles is of the first release."""
        for member in self.members.by_name.values():
            if any(role in member.roles for role in roles):
                channel = self.heartbeats.of(member).channel
                if channel and not channel.level:
                    raise XceError(f"{member.name} runs an XCE that is too old to {to}. Upgrade it first")

    def add_member(self, by: str, token: str, name: str, roles: Sequence[Role], how: str = "") -> None:
        if name in self.engine.controller.config.host_groups:
            raise XceError(f"{name} is the name of a host group")
        if name not in self.members.by_name and self.host_manager.jobs_of(name):
            raise XceError(f"The revoked host {name} may still be running jobs. Add it when its lease has run out")
        is_repeat = token in self.members.by_token
        self.members.add(token, name, roles)
        if not is_repeat:
            self.audit(by, HOST, name, "added", f"roles: {', '.join(sorted(roles)) or 'none'}{how and '; '}{how}")
        self.host_manager.note_members_changed()

    def add_elastic_member(self, token_id: str, token: str, name: str, how: str) -> None:
        policy = self.engine.current().elastic
        if (request := policy.request_with_token(token_id)) is None:
            raise XceError(f"The token {token_id} was made for a request for elastic hosts that has ended")
        self.add_member("", token, name, ["host"], how)
        policy.joined(request, name)

    async def revoke_node(self, context: Context, request: requests.RevokeNode) -> None:
        self._refuse_token_hosts(context)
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

    async def set_servers(self, context: Context, request: requests.SetServers) -> None:
        self._refuse_token_hosts(context)
        if not context.caller.is_daemon:
            raise NotPermitted("User permission denied: only the user who runs the node may change the servers")
        plan = Plan.decode(request.plan.encode())
        current = Plan.decode(self.members.plan) if self.members.plan else Plan.read(self.node.folder)
        if plan != current:
            if not plan.is_newer_than(current) or plan.generation != current.generation + 1:
                raise XceError("The cluster's servers have changed meanwhile. Run this again")
            self.require_upgraded(["server", "controller"], "follow a change of servers")
            for new in plan.later_servers:
                self.add_member(context.user, new.token, new.name, new.roles)
            self.members.set_plan(plan.encode())
            self.host_manager.send_plan()
        await context.commit()  # before a removed server is revoked, so that it hears of it
        for member in list(self.members.by_name.values()):
            if "server" in member.roles and member.name not in plan.servers:
                await self.revoke_node(context, requests.RevokeNode(member.name))

    async def create_token(self, context: Context, request: requests.CreateToken) -> object:
        self._refuse_token_hosts(context)
        roles: list[Role] = ["host"] if request.runs_jobs else []
        id, token = self.issuer.create_token(context.user, request.names, request.seconds, roles)
        await context.commit()
        return {"id": id, "token": token.text, "command": token.command, "expires": token.expires}

    async def list_tokens(self, context: Context, request: requests.ListTokens) -> object:
        tokens = self.issuer.list_tokens()
        await context.commit()
        return tokens

    async def revoke_token(self, context: Context, request: requests.RevokeToken) -> None:
        self._refuse_token_hosts(context)
        self.issuer.revoke_token(context.user, request.id)
        await context.commit()

    async def enrol(self, context: Context, request: requests.Enrol) -> object:
        """A refusal is a result, so that the server can tell it from a failure to reach the leader."""
        asker = self.members.by_name.get(context.caller.host)
        if not (context.caller.is_daemon and asker and "server" in asker.roles):
            raise NotPermitted("User permission denied: only the cluster's servers may do that")
        try:
            result = self.issuer.enrol(
                request.secret, request.name, request.public_key, request.present, request.source
            )
        except XceError as error:
            log.warning("%a at %s may not join: %s", request.name[:80], request.source, error)
            result = {"refusal": str(error)}
        await context.commit()
        return result

    async def down(self, context: Context, request: requests.Down) -> None:
        raise XceError(_NOT_PRIVATE)

    async def options(self, context: Context, request: requests.StartOptions) -> None:
        raise XceError(_NOT_PRIVATE)

    def _refuse_token_hosts(self, context: Context) -> None:
        """A node vouches for its own users, so a token's holder could otherwise outlast the token and its patterns."""
        host = context.caller.host
        member = self.members.by_name.get(host)
        if member is None or member.token in self.members.enrolment.enrolments:
            raise NotPermitted(
                f"User permission denied: {host} {'joined with a token' if member else 'has been revoked'}, so it may "
                "not change the cluster's hosts, tokens or servers. Run this on a node that joined with a bundle, "
                f"such as {self.node.name}"
            )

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
