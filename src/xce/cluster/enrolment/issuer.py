"""The leader's part of enrolment: it makes and checks tokens, and signs the keys of the hosts that hold one.

The signing key is made when a leader first needs it, and exists only in that process. The servers trust its
certificate for clients alone, and only while a host that it signed for is a member.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

from msgspec.structs import replace

from xce.cluster.admin import certificates, plan
from xce.cluster.admin.plan import Plan
from xce.cluster.enrolment.records import Enrolment, Records, Signer, Token, digest_of
from xce.cluster.enrolment.token import SECRET_BYTES, JoinToken, fingerprint, local_time
from xce.cluster.leader.membership import Members
from xce.cluster.node import Node, Role
from xce.config.hosts import check_name_pattern
from xce.config.values import Invalid
from xce.model.audit import JOIN_TOKEN
from xce.model.errors import XceError
from xce.util.text import suggestion

MAX_LIFETIME = 366 * 86400
MAX_PATTERNS = 10_000
_ASK_AGAIN = "Ask an administrator for a new line from 'xce cluster token'"


class Cluster(Protocol):
    """What an `Issuer` needs of the leader."""

    def audit(self, by: str, kind: str, name: str, action: str, detail: str = "") -> None: ...

    def require_upgraded(self, roles: Sequence[Role], to: str) -> None: ...

    def add_member(self, by: str, token: str, name: str, roles: Sequence[Role], how: str = "") -> None: ...

    def add_elastic_member(self, token_id: str, token: str, name: str, how: str) -> None:
        """Add a host that has the join token of a request for elastic hosts."""


class Issuer:
    """Issues join tokens and host certificates. Commit its changes before passing on anything that it returns."""

    def __init__(self, node: Node, members: Members, cluster: Cluster, clock: Callable[[], float] = time.time) -> None:
        self._node, self._members = node, members
        self._cluster, self._clock = cluster, clock

    @property
    def _records(self) -> Records:
        return self._members.enrolment

    def create_token(
        self, by: str, names: Sequence[str], lifetime: float, roles: Sequence[Role] = ("host",)
    ) -> tuple[str, JoinToken]:
        """Make a token for hosts with these names, ranges or patterns, and return its id with it."""
        layout, now = Plan.read(self._node.folder), self._clock()
        if layout.site_servers:
            raise XceError(
                "This cluster uses the site's NATS servers, to which XCE cannot add users, so hosts cannot join by "
                "token. Make bundles with 'xce cluster add-host'"
            )
        if not 1 <= lifetime <= MAX_LIFETIME:
            raise XceError(f"A token lasts from one second to {MAX_LIFETIME // 86400} days")
        _check_patterns(names)
        self._cluster.require_upgraded(["server"], "admit hosts that join by token")
        secret, key = secrets.token_bytes(SECRET_BYTES), self._records.free_key(now)
        token = Token(key, digest_of(secret), tuple(names), tuple(roles), by, round(now + lifetime))
        self._records.put(token)
        self._cluster.audit(
            by, JOIN_TOKEN, token.id, "created", f"for {_brief(names)}, until {local_time(token.expires)}"
        )
        authority = fingerprint(self._node.ca.read_text())
        return token.id, JoinToken(authority, secret, token.expires, tuple(layout.servers.values()))

    def revoke_token(self, by: str, id: str) -> None:
        """Let no more hosts join with a token. Those that have joined stay."""
        tokens = self._records.recent_tokens(self._clock())
        if not (found := [token for token in tokens if token.id == id]):
            raise XceError(f"The cluster has no token {id[:20]!a}{suggestion(id, [token.id for token in tokens])}")
        for token in found:
            if not token.revoked:
                self._records.put(replace(token, revoked=True))
                self._cluster.audit(by, JOIN_TOKEN, id, "revoked")

    def list_tokens(self) -> list[dict[str, object]]:
        now = self._clock()
        return [
            {
                "id": token.id,
                "status": "revoked" if token.revoked else "valid" if now < token.expires else "expired",
                **{key: getattr(token, key) for key in ("names", "roles", "creator", "expires", "joined")},
            }
            for token in sorted(self._records.recent_tokens(now), key=lambda token: token.expires)
        ]

    def for_servers(self) -> dict[str, object]:
        """What the servers need: the signers to trust, and whether to listen for hosts that want to join."""
        now = self._clock()
        return {
            "signers": self._records.signers_of(member.token for member in self._members.by_name.values()),
            "enrolling": any(now < token.expires for token in self._records.tokens.values()),
        }

    def enrol(self, secret: bytes, name: str, public_key: str, present: str, source: str) -> dict[str, object]:
        """Add a host and sign its key. Asking again with the same key is a retry, even of an earlier leader's work.

        `present` is the member that the machine already is, if any. While that is a member, it gets no certificate.
        """
        token, key = self._valid_token(secret), certificates.read_public_key(public_key)
        if not token.admits(plan.host_name(name)):
            raise XceError(
                f"The token admits only hosts named {_brief(token.names)}, and this one is {name}. Give another --name"
            )
        key_digest, lowered = digest_of(public_key.encode()), name.lower()
        holder = next((each for each in self._members.by_name.values() if each.name.lower() == lowered), None)
        earlier = self._records.enrolments.get(holder.token) if holder else None
        if holder is None:
            member, how = plan.Member.new(name, token.roles), f"with token {token.id}, from {source}"
            if token.creator:
                self._cluster.add_member("", member.token, name, member.roles, how)
            else:
                self._cluster.add_elastic_member(token.id, member.token, name, how)
            self._records.put(replace(token, joined=token.joined + 1))
        else:
            member = plan.Member(holder.token, holder.name, holder.roles)
            if holder.token == present:
                return {"member": member, "certificate": ""}
            if earlier is None or earlier.public_key != key_digest:
                raise XceError(
                    f"The cluster has a host {holder.name} already. Give another --name, or have an administrator run "
                    f"'xce cluster revoke {holder.name}' if this machine replaces it"
                )
        signer = Signer(f"{self._signer.certificate.serial_number:x}", self._signer.public_pem.decode())
        if signer.key not in self._records.signers:
            self._records.put(signer)
        signers = {signer.key, *(earlier.signers if earlier else ())}
        self._records.put(
            Enrolment(member.token, key_digest, tuple(sorted(signers)), earlier.time if earlier else self._clock())
        )
        return {"member": member, "certificate": certificates.for_node_key(self._signer, member.token, key).decode()}

    @cached_property
    def _signer(self) -> certificates.Credential:
        return certificates.new_authority(f"XCE hosts {secrets.token_hex(4)}")

    def _valid_token(self, secret: bytes) -> Token:
        digest = digest_of(secret)
        token = next((each for each in self._records.tokens.values() if each.digest == digest), None)
        if token is None:
            raise XceError(f"The cluster has no token {digest[:8]}: it is wrong, or expired long ago. {_ASK_AGAIN}")
        if token.revoked:
            raise XceError(f"The token {token.id} has been revoked. {_ASK_AGAIN}")
        if self._clock() >= token.expires:
            raise XceError(f"The token {token.id} expired at {local_time(token.expires)}. {_ASK_AGAIN}")
        return token


def _check_patterns(names: Sequence[str]) -> None:
    if not 0 < len(names) <= MAX_PATTERNS:
        raise XceError(f"Name the hosts that may join, with 1 to {MAX_PATTERNS:,} patterns such as 'n[01-20]' or 'n*'")
    for pattern in names:
        try:
            plan.host_name(check_name_pattern(pattern))
        except (Invalid, XceError) as error:
            raise XceError(f"{pattern[:80]!a} is not a pattern of host names: {error}") from None


def _brief(names: Sequence[str]) -> str:
    return " ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
