"""The plan of a cluster: its name, its NATS servers and its first nodes."""

from __future__ import annotations

import ipaddress
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import tomli_w
from msgspec import Struct
from msgspec.structs import replace

from xce.cluster import node
from xce.cluster.node import Role
from xce.model.errors import XceError

FILE_NAME = "plan.json"
DEFAULT_PORT = 4222
ROUTE_OFFSET = 2000  # from the client port to the route port, as between NATS's defaults of 4222 and 6222
ENROLMENT_OFFSET = 1000  # to the port at which hosts join by token

_CLUSTER = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,39}")
_LABEL = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
_HOST = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_MAX_HOST = 240  # leaves room for the bundle's suffix in a file name
_ADDRESS = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<host>[^:\[\]]+))(?::(?P<port>[0-9]{1,5}))?")


class Member(Struct, frozen=True):
    """A member of the cluster, with the fields that certificates and NATS need."""

    token: str
    name: str
    roles: tuple[Role, ...]
    revoked: bool = False

    @classmethod
    def new(cls, name: str, roles: Sequence[Role]) -> Member:
        """Create a member with a random token, so that reusing a name does not revive a revoked certificate."""
        return cls(f"{host_name(name).replace('.', '-')[:48]}-{secrets.token_hex(4)}", name, tuple(sorted(roles)))


class Address(Struct, frozen=True):
    """A NATS server's host and port."""

    host: str
    port: int = DEFAULT_PORT

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _ADDRESS.fullmatch(re.sub(r"^(tls|nats)://", "", text))
        host = match and (match["v6"] or match["host"])
        if not match or not host or not (_is_ip(host) or (_HOST.fullmatch(host) and len(host) <= _MAX_HOST)):
            raise XceError(f"{text!a} is not an address. Write it as head1, 192.0.2.1:4222 or [2001:db8::1]:4222")
        port = int(match["port"] or DEFAULT_PORT)
        if not 0 < port < 2**16 - ROUTE_OFFSET:
            raise XceError(f"The port in {text!a} must be from 1 to {2**16 - ROUTE_OFFSET - 1}")
        return cls(host, port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def route(self) -> Address:
        return Address(self.host, self.port + ROUTE_OFFSET)

    @property
    def enrolment(self) -> Address:
        return Address(self.host, self.port + ENROLMENT_OFFSET)

    @property
    def listener(self) -> Address:
        """The address to bind: loopback as it is, or else every interface, since the address may be behind NAT."""
        if self.host == "localhost" or (_is_ip(self.host) and ipaddress.ip_address(self.host).is_loopback):
            return self
        return Address("::" if ":" in self.host else "0.0.0.0", self.port)

    @property
    def from_within(self) -> Address:
        """The address at which the server's own machine reaches it."""
        host = self.listener.host
        return Address({"::": "::1", "0.0.0.0": "127.0.0.1"}.get(host, host), self.port)


class Plan(Struct, frozen=True):
    """The cluster's servers, and its first nodes. `founders` never change, and so identify the cluster."""

    cluster: str
    servers: dict[str, Address]  # those that XCE runs, by node
    site_servers: tuple[Address, ...]  # or those that the site runs
    founders: tuple[Member, ...]
    later_servers: tuple[Member, ...] = ()
    generation: int = 0  # rises with each change of the servers
    is_growing: bool = False  # the first server still runs alone, and nodes use no other

    @classmethod
    def make(
        cls, cluster: str, servers: Sequence[str], site_servers: Sequence[str], controllers: Sequence[str], jobs: bool
    ) -> Plan:
        """Build a plan from the arguments of `xce cluster init`. A server is NAME or NAME=ADDRESS."""
        if not _CLUSTER.fullmatch(cluster):
            raise XceError(
                f"{cluster!a} is not a valid cluster name. Use up to 40 letters, digits, dashes and underscores"
            )
        own = dict(map(_server, servers))
        site = tuple(map(Address.parse, site_servers))
        if own and site:
            raise XceError("Give --server for NATS servers that XCE runs, or --nats for the site's own, but not both")
        _require_distinct([_server(text) for text in servers], site)
        if not site and len(own) not in (1, 3):
            raise XceError(f"A cluster has one server, or three to survive the loss of one. You named {len(own)}")
        leading = controllers or list(own)
        founders = []
        for name in dict.fromkeys([*leading, *own]):
            held: dict[Role, bool] = {"server": name in own, "controller": name in leading, "host": jobs}
            founders.append(Member.new(name, [role for role in held if held[role]]))
        return cls(cluster, own, site, tuple(founders))

    @classmethod
    def read(cls, folder: Path) -> Plan:
        try:
            return msgspec.json.decode((folder / FILE_NAME).read_bytes(), type=cls)
        except msgspec.DecodeError as error:
            raise XceError(f"{folder / FILE_NAME} is damaged: {error}") from None

    @classmethod
    def decode(cls, encoded: bytes) -> Plan:
        try:
            return msgspec.json.decode(encoded, type=cls)
        except msgspec.DecodeError as error:
            raise XceError(f"That is not a cluster's plan: {error}") from None

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

    def files_of(self, member: Member) -> dict[str, bytes]:
        """A member's files, other than its keys and certificates."""
        table = {"cluster": self.cluster, "name": member.name, "token": member.token, "roles": member.roles}
        return {node.FILE_NAME: tomli_w.dumps({**table, **self.server_settings}).encode(), FILE_NAME: self.encode()}

    @property
    def urls(self) -> tuple[str, ...]:
        urls = tuple(f"tls://{address}" for address in self.site_servers or self.servers.values())
        return urls[:1] if self.is_growing else urls

    @property
    def server_settings(self) -> dict[str, object]:
        """The keys of node.toml that follow from the servers."""
        return {"servers": self.urls, "replicas": 3 if len(self.urls) >= 3 else 1}

    @property
    def first_server(self) -> str:
        return next(iter(self.servers))

    @property
    def server_members(self) -> dict[str, Member]:
        return {each.name: each for each in (*self.founders, *self.later_servers) if each.name in self.servers}

    def is_standalone(self, name: str) -> bool:
        """Whether this node is a server that has no routes to others."""
        return name in self.servers and name == self.first_server and (self.is_growing or len(self.servers) == 1)

    def joins_others(self, earlier: Plan, name: str) -> bool:
        """Whether this plan gives routes to a standalone server, whose streams NATS would then delete."""
        return earlier.is_standalone(name) and not self.is_standalone(name)

    def is_newer_than(self, other: Plan) -> bool:
        return self.founders == other.founders and self.generation > other.generation

    def with_server(self, text: str, roles: Sequence[Role]) -> Plan:
        """Add a server: one of the two that a single one lacks, or a spare that takes over from one of three."""
        if self.site_servers:
            raise XceError("This cluster uses the site's NATS servers, which XCE does not manage")
        is_growing = self.is_standalone(first := self.first_server)
        if is_growing and "controller" not in self.server_members[first].roles:
            raise XceError(
                f"{first} is no controller, so it cannot move the journal to three servers. "
                "Make a new cluster from a backup, with 'xce cluster init --from'"
            )
        if is_growing and len(self.servers) == 3:
            raise XceError(f"A cluster grows from one server to three. It has {', '.join(self.servers)} for that")
        if len(self.servers) > 3:
            raise XceError(f"Servers change one at a time. First revoke one of {', '.join(self.servers)}")
        name, address = _server(text)
        _require_distinct([*self.servers.items(), (name, address)], ())
        return replace(
            self,
            servers={**self.servers, name: address},
            later_servers=(*self.later_servers, Member.new(name, ["server", *roles])),
            generation=self.generation + 1,
            is_growing=is_growing,
        )

    def without_server(self, name: str) -> Plan:
        if self.is_standalone(name) or (len(self.servers) == 3 and not self.is_growing):
            raise XceError(
                f"{name} runs a NATS server that the cluster needs. Add its replacement first, with 'xce cluster "
                "add-server'. If its keys were stolen, make a new cluster from a backup with 'xce cluster init --from'"
            )
        return replace(
            self,
            servers={other: address for other, address in self.servers.items() if other != name},
            later_servers=tuple(member for member in self.later_servers if member.name != name),
            generation=self.generation + 1,
            is_growing=self.is_growing and len(self.servers) > 2,
        )

    def grown(self) -> Plan:
        return replace(self, generation=self.generation + 1, is_growing=False)

    @property
    def first_controller(self) -> Member:
        """The node whose bundle has the seed, and which therefore creates the streams."""
        return self.founders[0]


def host_name(text: str) -> str:
    if not _HOST.fullmatch(text) or len(text) > _MAX_HOST:
        raise XceError(f"{text[:80]!a} is not a valid host name. Use letters, digits, dots, dashes and underscores")
    if text == "localhost":
        raise XceError("A host cannot be named localhost. Give it a name of its own; for a server, NAME=localhost")
    return text


def _server(text: str) -> tuple[str, Address]:
    name, named, address = text.partition("=")
    parsed = Address.parse(address if named else name)
    if not named and _is_ip(parsed.host):
        raise XceError(f"Give the server at {text} a name, as in --server head={text}")
    return host_name(name if named else parsed.host), parsed


def _require_distinct(own: Sequence[tuple[str, Address]], site: Sequence[Address]) -> None:
    taken = [*site, *(each for _, address in own for each in (address, address.enrolment, address.route))]
    for what, values in (("name", [name for name, _ in own]), ("address", list(map(str, taken)))):
        if repeated := [value for value, count in Counter(values).items() if count > 1]:
            raise XceError(f"Each server needs a unique name and a unique address: the {what} {repeated[0]} is taken")


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return "%" not in host
