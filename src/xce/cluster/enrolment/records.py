"""What the journal stores of enrolment. None of it is secret."""

import hashlib
from collections.abc import Iterable
from itertools import count

from msgspec import Struct, msgpack
from msgspec.structs import replace

from xce.cluster.node import Role
from xce.config.hosts import matches_any
from xce.journal import Journal

KEPT_AFTER_EXPIRY = 86400  # seconds for which an expired token is still listed

_PREFIX = "enrolment:"


def digest_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


class Token(Struct, frozen=True, tag="token"):
    """A join token, without its secret."""

    key: str  # a small number, which a later token reuses, so that old tokens do not pile up
    digest: str
    names: tuple[str, ...]  # host names, ranges, or patterns with *
    roles: tuple[Role, ...]
    creator: str  # empty if XCE made it
    expires: int
    revoked: bool = False
    joined: int = 0

    @property
    def id(self) -> str:
        return self.digest[:8]

    def admits(self, name: str) -> bool:
        return matches_any(name, self.names)


class Signer(Struct, frozen=True, tag="signer"):
    """The certificate of a key with which one leader signed hosts' keys."""

    key: str
    certificate: str


class Enrolment(Struct, frozen=True, tag="member"):
    """How a member got its certificate. It is not part of `Member`, whose unknown fields an older leader drops."""

    key: str  # the member's token
    public_key: str  # a digest
    signers: tuple[str, ...]  # more than one if it asked again after a change of leader
    time: float = 0  # when it first asked


def _fact_name(record: Token | Signer | Enrolment) -> str:
    return f"{_PREFIX}{record.__struct_config__.tag}:{record.key}"


class Records:
    """The tokens, signers and enrolments, with the changes that await a commit."""

    def __init__(self, journal: Journal) -> None:
        self.tokens: dict[str, Token] = {}  # each by its key
        self.signers: dict[str, Signer] = {}
        self.enrolments: dict[str, Enrolment] = {}
        self._changed: dict[str, bytes | None] = {}
        for fact in journal.facts(_PREFIX).values():
            self._index(msgpack.decode(fact, type=Token | Signer | Enrolment))

    def put(self, record: Token | Signer | Enrolment) -> None:
        self._index(record)
        self._changed[_fact_name(record)] = msgpack.encode(record)

    def delete_enrolments(self, members: Iterable[str]) -> None:
        """Delete these members' enrolments, and the signers that have signed for no other member."""
        for member in self.enrolments.keys() & members:
            self._changed[_fact_name(self.enrolments.pop(member))] = None
        for key in self.signers.keys() - {key for each in self.enrolments.values() for key in each.signers}:
            self._changed[_fact_name(self.signers.pop(key))] = None

    def _index(self, record: Token | Signer | Enrolment) -> None:
        match record:
            case Token():
                self.tokens[record.key] = record
            case Signer():
                self.signers[record.key] = record
            case Enrolment():
                self.enrolments[record.key] = record

    def drain(self) -> dict[str, bytes | None]:
        changed, self._changed = self._changed, {}
        return changed

    def recent_tokens(self, now: float) -> list[Token]:
        return [token for token in self.tokens.values() if now < token.expires + KEPT_AFTER_EXPIRY]

    def free_key(self, now: float) -> str:
        taken = {token.key for token in self.recent_tokens(now)}
        return next(key for key in map(str, count()) if key not in taken)

    def signers_of(self, members: Iterable[str]) -> list[str]:
        """The certificates that the servers must trust to admit these members."""
        keys = {key for member in members if member in self.enrolments for key in self.enrolments[member].signers}
        return [self.signers[key].certificate for key in sorted(keys)]

    def keep_enrolments_of(self, later: "Records") -> None:
        """In a restored journal: keep admitting the hosts that joined since the backup."""
        for signer in later.signers.values():
            self.put(signer)
        for enrolment in later.enrolments.values():
            self.put(enrolment)

    def revoke_all_tokens(self) -> None:
        """In a restored journal, which cannot tell which were revoked since the backup."""
        for token in list(self.tokens.values()):
            self.put(replace(token, revoked=True))
