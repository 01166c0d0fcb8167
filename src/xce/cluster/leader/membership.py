"""The cluster's members and the text of its configuration. Both are stored in the journal, so standbys have them."""

import re
from collections.abc import Collection, Iterable

from msgspec import Struct, msgpack
from msgspec.structs import replace

from xce.cluster.enrolment.records import Records
from xce.cluster.node import Role
from xce.cluster.transport.subjects import TOKEN
from xce.config.membership import HostTables, Membership
from xce.config.schema import Config, Host
from xce.journal import Journal
from xce.model.errors import XceError

CONFIG = "config"
_PLAN = "plan"
_MEMBER = "member:"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}")


class Member(Struct, frozen=True, omit_defaults=True):
    """A node that was added with `xce cluster add-host`. Its token is the NATS user of its certificate."""

    token: str
    name: str
    roles: tuple[Role, ...]
    revoked: bool = False
    machine: Host | None = None  # as it was last probed
    lineage: str | None = None  # of the launcher that holds its jobs
    returned: bool = False  # an elastic host that is revoked, is listed no more and will be deleted

    @property
    def runs_jobs(self) -> bool:
        return "host" in self.roles and not self.revoked


def config_text(journal: Journal) -> bytes | None:
    """Return the text of xce.toml that is in force."""
    return journal.fact(CONFIG)


class Members:
    """All members and the configuration's text, with the changes that await a commit."""

    def __init__(self, journal: Journal, cluster: str) -> None:
        self._cluster = cluster
        stored = (msgpack.decode(fact, type=Member) for fact in journal.facts(_MEMBER).values())
        self.by_token = {member.token: member for member in stored}
        self.by_name = {member.name: member for member in self.by_token.values() if not member.revoked}
        self.text = config_text(journal) or b""
        self.plan = journal.fact(_PLAN) or b""  # plan.json, once the servers have changed
        self.enrolment = Records(journal)
        self.revision = 0  # rises whenever a member is added, revoked, returned or deleted
        self._changed: dict[str, bytes | None] = {}
        self._host_names = {member.name for member in self.by_token.values() if "host" in member.roles}
        self._host_tables: HostTables | None = None
        self._changed_hosts: set[str] | None = set()  # None: more has changed than single hosts

    def drain(self) -> dict[str, bytes | None]:
        """Return and forget the changes since the last call, as facts for the journal."""
        changed, self._changed = self._changed, {}
        return changed | self.enrolment.drain()

    def add(self, token: str, name: str, roles: Iterable[Role]) -> None:
        """Add a member. Adding the same one again changes nothing, so that the request can be retried."""
        member = Member(token, name, tuple(sorted(set(roles))))
        if not re.fullmatch(TOKEN, token):
            raise XceError(f"{token[:100]!a} is not a valid token: it may have only letters, digits, - and _")
        if not _NAME.fullmatch(name) or name == "localhost":
            raise XceError(f"{name[:100]!a} is not a valid host name")
        if token in self.by_token:
            if replace(self.by_token[token], machine=None, lineage=None) != member:
                raise XceError(f"The token {token} has been used before")
            return
        if name in self.by_name:
            raise XceError(f"The cluster has a host {name} already. Revoke it first to replace it")
        self.update(member)

    def update(self, member: Member) -> None:
        if member != (before := self.by_token.get(member.token)):
            self._note_change(before, member)
            self.revision += before is None or replace(before, machine=member.machine, lineage=member.lineage) != member
            self.by_token[member.token] = member
            self._changed[_MEMBER + member.token] = msgpack.encode(member)
            if not member.revoked:
                self.by_name[member.name] = member
            elif member.name in self.by_name and self.by_name[member.name].token == member.token:
                del self.by_name[member.name]

    def set_returned(self, member: Member) -> None:
        self.update(replace(member, revoked=True, returned=True, machine=None))

    def delete(self, returned: Collection[Member]) -> None:
        """Delete returned hosts. Their certificates stay useless, since NATS and the leader admit only members."""
        for member in returned:
            del self.by_token[member.token]
            self.revision += 1
            self._changed[_MEMBER + member.token] = None
        self.enrolment.delete_enrolments(member.token for member in returned)
        self._host_names = {member.name for member in self.by_token.values() if "host" in member.roles}

    def set_plan(self, plan: bytes) -> None:
        if plan != self.plan:
            self.plan = self._changed[_PLAN] = plan

    def _note_change(self, before: Member | None, member: Member) -> None:
        is_host = "host" in member.roles
        if before is None or (before.revoked, before.roles) != (member.revoked, member.roles):
            roles = (*member.roles, *(before.roles if before else ()))
            if "controller" in roles or (not is_host and member.name in self._host_names):
                self._changed_hosts = None
        elif before.machine == member.machine:
            return
        if is_host:
            self._host_names.add(member.name)
            if self._changed_hosts is not None:
                self._changed_hosts.add(member.name)

    def take_changed_hosts(self) -> set[str] | None:
        """Return and forget the hosts that were added, revoked or probed anew. None: build the whole `config` again."""
        changed, self._changed_hosts = self._changed_hosts, set()
        return changed

    def host_tables(self, config: Config) -> HostTables:
        """Return the tables of the text in force, from which `config` was built."""
        self._host_tables = self._host_tables or HostTables(self.text, config, self._host_names)
        return self._host_tables

    def config_with(self, config: Config, name: str) -> Config:
        """Bring one of the changed hosts up to date in `config`. Raises Invalid if its table does not fit it."""
        if member := self.by_name.get(name):
            return self.host_tables(config).with_member(config, member.machine or Host(name, slots=0, mem=0))
        return config.without_host(name) if name in config.hosts else config

    def set_text(self, text: bytes) -> None:
        if text != self.text:
            self._host_tables = None
            self.text = self._changed[CONFIG] = text

    def config(self, admin: str, text: bytes | None = None, source: str = "xce.toml") -> Config:
        """Build the configuration for these members, from `text` or else from the text in force."""
        return self.membership(admin).read_config(self.text if text is None else text, source)

    def membership(self, admin: str) -> Membership:
        hosts = {
            member.name: member.machine or Host(member.name, slots=0, mem=0)
            for member in sorted(self.by_token.values(), key=lambda member: (member.name, not member.revoked))
            if "host" in member.roles
        }
        controllers = tuple(sorted(name for name, member in self.by_name.items() if "controller" in member.roles))
        return Membership(self._cluster, hosts, frozenset(hosts.keys() - self.by_name.keys()), admin, controllers)
