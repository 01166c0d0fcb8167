"""A join token as its holders see it: the text after `xce join`."""

from __future__ import annotations

import base64
import hashlib
import shlex
import ssl
import struct
import time
import zlib
from dataclasses import dataclass, field

from xce.cluster.admin.plan import Address
from xce.model.errors import XceError

PREFIX = "xce1."
SECRET_BYTES = 16
_PIN_BYTES = 20
_BODY = struct.Struct(f">{_PIN_BYTES}s{SECRET_BYTES}sQ")
_CHECK_BYTES = 4


def fingerprint(certificate: str) -> bytes:
    """The digest by which a token pins the cluster's authority. Raises ValueError unless it is in PEM form."""
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).digest()[:_PIN_BYTES]


def local_time(moment: float) -> str:
    return time.strftime("%b %d %H:%M:%S %Y %Z", time.localtime(moment))


@dataclass(frozen=True)
class JoinToken:
    """Where the cluster is, how to recognise it, and the secret that it asks for."""

    authority: bytes  # its fingerprint
    secret: bytes = field(repr=False)
    expires: int  # only for messages: the leader decides
    servers: tuple[Address, ...]

    @property
    def text(self) -> str:
        body = _BODY.pack(self.authority, self.secret, self.expires)
        encoded = base64.urlsafe_b64encode(body + zlib.crc32(body).to_bytes(_CHECK_BYTES)).decode()
        return f"{PREFIX}{encoded}@{','.join(map(str, self.servers))}"

    @property
    def command(self) -> str:
        """The line that a machine runs to join. It may add `--name NAME` and `--dir FOLDER`."""
        return f"xce join {shlex.quote(self.text)}"

    @classmethod
    def parse(cls, text: str) -> JoinToken:
        encoded, _, servers = text.removeprefix(PREFIX).partition("@")
        try:
            decoded = base64.urlsafe_b64decode(encoded)
            body, check = decoded[:-_CHECK_BYTES], decoded[-_CHECK_BYTES:]
            if zlib.crc32(body) == int.from_bytes(check):
                authority, secret, expires = _BODY.unpack(body)
                return cls(authority, secret, expires, tuple(map(Address.parse, servers.split(","))))
        except (ValueError, struct.error, XceError):
            pass
        raise XceError("The token is incomplete or mistyped. Copy the whole line that 'xce cluster token' printed")
