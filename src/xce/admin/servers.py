"""Adds and removes a shared cluster's NATS servers, one at a time."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from xce.admin.create_cluster import bundle_path, present_members, require_free, require_same_cluster
from xce.cluster.admin import bundle, files
from xce.cluster.admin.authority import Authority
from xce.cluster.admin.local_node import ask
from xce.cluster.admin.nats import peers
from xce.cluster.admin.plan import Plan
from xce.cluster.node import Node, Role
from xce.model.errors import XceError


def add(node: Node, authority: Authority, servers: Sequence[str], roles: Sequence[Role], out: Path) -> list[Path]:
    """Add servers, each NAME or NAME=ADDRESS. Returns the bundles, in the order in which they must be joined."""
    plan = before = _current_plan(node, authority)
    present = present_members(node)
    for server in servers:
        plan = plan.with_server(server, roles)
    members = [plan.server_members[name] for name in plan.servers if name not in before.servers]
    if taken := [member.name for member in members if member.name in present]:
        raise XceError(f"{taken[0]} is already in the cluster. To give it another role, revoke it first")
    if plan.is_growing and len(plan.servers) == 3:
        members.append(plan.server_members[plan.first_server])
    require_free(out, (member.name for member in members))
    if len(before.servers) == 1:
        authority.create_route_authority()
    elif not (authority.folder / "route-ca.key").exists():
        raise XceError(f"{authority.folder} has no route-ca.key. Use the copy of the keys that added the other servers")
    _publish(node, authority, replace(plan, generation=before.generation + 1))
    for member in members:
        bundle.write(bundle_path(out, member.name), authority.issue(member))
    return [bundle_path(out, member.name) for member in members]


def remove(node: Node, authority: Authority, name: str) -> None:
    """Move a server's copies of the streams to the spare one, and then revoke it."""
    before = _current_plan(node, authority)
    plan = before.without_server(name)
    if name == node.name:
        raise XceError(f"This machine is {name}. Revoke it from another")
    if name == ask(node, "roster")["leader"]:
        raise XceError(f"{name} leads the cluster. Run 'xce cluster stop' there first")
    if not before.is_growing:
        with files.scratch(authority.folder) as folder:
            peers.remove_server(authority.operator(folder, plan), name, plan.servers)
    _publish(node, authority, plan)


def _current_plan(node: Node, authority: Authority) -> Plan:
    require_same_cluster(node, authority)
    return authority.plan


def _publish(node: Node, authority: Authority, plan: Plan) -> None:
    ask(node, "set_servers", plan=plan.encode().decode())
    authority.follow(plan)
