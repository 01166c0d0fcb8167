"""The leader's members, as the policy for elastic hosts sees and changes them."""

import logging

from xce.cluster.leader.heartbeats import HeartbeatTracker
from xce.cluster.leader.hosts import HostManager
from xce.cluster.leader.membership import Members
from xce.config.schema import Host
from xce.core import ClusterMember
from xce.model.audit import HOST
from xce.server.engine import Engine

log = logging.getLogger("xce")


class LeaderMembers:
    """Implements the policy's `ClusterMembers`. Only a host that joined by token can be an elastic one."""

    def __init__(self, engine: Engine, members: Members, heartbeats: HeartbeatTracker, hosts: HostManager) -> None:
        self._engine, self._members, self._heartbeats, self._hosts = engine, members, heartbeats, hosts

    def find(self, name: str) -> ClusterMember | None:
        """A provider may give a name with its domain, which `xce join` leaves out."""
        by_name, short = self._members.by_name, name.partition(".")[0]
        member = by_name.get(name) or by_name.get(short) or by_name.get(short.lower())
        if member is None:
            return None
        enrolment = self._members.enrolment.enrolments.get(member.token)
        added = enrolment.time if enrolment and member.roles == ("host",) else 0
        return ClusterMember(member.name, added, member.machine, self._heartbeats.of(member).is_reachable)

    def set_machine(self, host: Host) -> None:
        self._hosts.set_machine(self._members.by_name[host.name], host)
        self._hosts.note_change(host.name)

    def update_availability(self, name: str) -> None:
        self._hosts.update_availability([name])

    def remove(self, name: str, why: str) -> None:
        log.info("Returning host %s: %s", name, why)
        if member := self._members.by_name.get(name):
            self._members.set_returned(member)
            self._engine.controller.audit("", HOST, name, "returned", detail=why)
            self._hosts.update_availability([name])
            self._hosts.note_members_changed()
            self._hosts.note_change(name)
            self._engine.committed().add_done_callback(lambda _: self._heartbeats.disconnect(member))

    def delete_returned(self) -> None:
        """Delete the returned hosts whose lease is over. Of a name that the configuration needs, one record stays."""
        members = self._members
        due = [each for each in members.by_token.values() if each.returned and self._heartbeats.of(each).lease_is_over]
        if not due:
            return
        mentioned = members.host_tables(self._engine.controller.config).mentioned
        kept = {member.name: member for member in due if member.name in mentioned}
        if deleted := [member for member in due if kept.get(member.name) is not member]:
            members.delete(deleted)
            for member in deleted:
                self._heartbeats.forget(member)

    def warn(self, text: str) -> None:
        log.warning("%s", text)
