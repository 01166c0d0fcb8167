"""The cluster's certificate authority: the administrator's folder with the keys that sign every certificate."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from xce.cluster.admin import certificates, plan
from xce.cluster.admin.bundle import GROWS
from xce.cluster.admin.certificates import Credential
from xce.cluster.admin.nats import config
from xce.cluster.admin.plan import Member, Plan
from xce.cluster.node import Node, Settings
from xce.model.errors import XceError
from xce.util.system import write_atomic

DEFAULT_FOLDER = Path("/etc/xce/authority")
_SITE_CA = "site-ca.pem"


class Authority:
    """Issues certificates and node files from the keys and the plan in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.plan = Plan.read(folder)
        except FileNotFoundError:
            raise XceError(
                f"{folder} holds no cluster's keys. Run this where 'xce cluster init' ran, or give --authority"
            ) from None
        except PermissionError:
            raise XceError(f"Only the owner of the keys in {folder} may do that. Run it as root") from None
        self._ca = Credential.load(folder / "ca.pem", folder / "ca.key")

    @classmethod
    def create(cls, folder: Path, cluster: Plan, site_ca: bytes | None) -> Authority:
        """Create the keys in `folder`. `site_ca` is the CA certificate of the site's own NATS servers, if any."""
        contents = certificates.new_authority(f"XCE {cluster.cluster}").files("ca")
        if site_ca:
            contents[_SITE_CA] = site_ca
        for name, content in {**contents, plan.FILE_NAME: cluster.encode()}.items():
            write_atomic(folder / name, content)
        authority = cls(folder)
        if len(cluster.servers) > 1:
            authority.create_route_authority()
        authority.write_site_account(cluster.founders)
        return authority

    def create_route_authority(self) -> None:
        """Create the key that signs the certificates of routes between servers, unless it exists."""
        if not (self.folder / "route-ca.key").exists():
            for name, content in (
                certificates.new_authority(f"XCE {self.plan.cluster} routes").files("route-ca").items()
            ):
                write_atomic(self.folder / name, content)

    def follow(self, latest: Plan) -> None:
        """Take over a plan of this cluster, if it is newer."""
        if latest.is_newer_than(self.plan):
            self.plan = latest
            write_atomic(self.folder / plan.FILE_NAME, latest.encode())

    def operator(self, folder: Path, servers: Plan) -> Node:
        """Write to `folder` a credential that may remove servers from NATS, and return it as a node."""
        for name, content in certificates.for_node(self._ca, config.OPERATOR).files("node").items():
            write_atomic(folder / name, content)
        write_atomic(folder / "ca.pem", self._ca.public_pem)
        return Node(folder, Settings(servers.cluster, "operator", config.OPERATOR, (), servers.urls))

    def write_site_account(self, members: Iterable[Member]) -> Path | None:
        """Write the account file for a site's own NATS servers. XCE's servers maintain theirs themselves."""
        if not self.plan.site_servers:
            return None
        path = self.folder / config.ACCOUNT_FILE
        write_atomic(path, config.account(self.plan.cluster, members).encode(), 0o644)
        return path

    def issue(self, member: Member) -> dict[str, bytes]:
        """Create a node's files, with new keys."""
        # The bundle of a standalone server is what makes it join the others, once there are two of them.
        grows = self.plan.is_standalone(member.name) and len(self.plan.servers) == 3
        contents = {
            **({GROWS: b""} if grows else {}),
            **(self.plan.grown() if grows else self.plan).files_of(member),
            "ca.pem": (self.folder / _SITE_CA).read_bytes() if self.plan.site_servers else self._ca.public_pem,
            **certificates.for_node(self._ca, member.token).files("node"),
        }
        if address := self.plan.servers.get(member.name):
            contents |= certificates.for_server(self._ca, address.host).files("server")
            if len(self.plan.servers) > 1:
                routes = Credential.load(self.folder / "route-ca.pem", self.folder / "route-ca.key")
                contents["route-ca.pem"] = routes.public_pem
                contents |= certificates.for_route(routes, address.host).files("route")
        return contents
