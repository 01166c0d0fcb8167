"""Creates and loads X.509 certificate authorities and certificates."""

from __future__ import annotations

import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from xce.model.errors import XceError

AUTHORITY_LIFE = timedelta(days=30 * 365)
CERTIFICATE_LIFE = timedelta(days=5 * 365)
_BACKDATING = timedelta(days=1)  # a machine whose clock is behind can still join, and be told so

_CLIENT, _SERVER = ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH


@dataclass(frozen=True)
class Credential:
    """A certificate with its private key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, certificate: Path, key: Path) -> Credential:
        public, private = read_certificate(certificate), _read_private_key(key)
        if not isinstance(private, ec.EllipticCurvePrivateKey) or private.public_key() != public.public_key():
            raise XceError(f"{key} is not the key of {certificate}")
        return cls(public, private)

    @property
    def public_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    def files(self, stem: str) -> dict[str, bytes]:
        return {f"{stem}.pem": self.public_pem, f"{stem}.key": private_pem(self.key)}


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def public_key_of(path: Path) -> str:
    """The public half of the private key in a file, in PEM form."""
    key = _read_private_key(path).public_key()
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def read_public_key(text: str) -> ec.EllipticCurvePublicKey:
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(text.encode())
        if isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1):
            return key
    raise XceError("A host's key must be a P-256 key in PEM form")


def _read_private_key(path: Path) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        raise XceError(f"{path} is not a private key") from None


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        raise XceError(f"{path} is not a certificate in PEM form") from None


def nats_user(token: str) -> str:
    """The user to which NATS maps a node's certificate. It cannot be mistaken for one of a site's own."""
    return f"{token}@xce.invalid"


def new_authority(title: str) -> Credential:
    key = new_key()
    draft = (
        _builder(title, key.public_key(), AUTHORITY_LIFE, signs_certificates=True)
        .issuer_name(_name(title))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    )
    return Credential(draft.sign(key, hashes.SHA256()), key)


def for_node(authority: Credential, token: str) -> Credential:
    """Issue a node's certificate. It is for client authentication only, so no host can pose as a server."""
    return _issue(authority, token, x509.RFC822Name(nats_user(token)), [_CLIENT])


def for_node_key(authority: Credential, token: str, key: ec.EllipticCurvePublicKey) -> bytes:
    """As `for_node`, for a key that the node has made. Returns the certificate in PEM form."""
    certificate = _sign(authority, token, key, x509.RFC822Name(nats_user(token)), [_CLIENT])
    return certificate.public_bytes(serialization.Encoding.PEM)


def for_server(authority: Credential, address: str) -> Credential:
    return _issue(authority, "NATS server", _machine(address), [_SERVER])


def for_route(authority: Credential, address: str) -> Credential:
    """Issue a certificate for routes, on which a NATS server is both client and server."""
    return _issue(authority, "NATS route", _machine(address), [_CLIENT, _SERVER])


def _machine(address: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(address))
    except ValueError:
        return x509.DNSName(address)


def _issue(authority: Credential, title: str, name: x509.GeneralName, uses: list[x509.ObjectIdentifier]) -> Credential:
    key = new_key()
    return Credential(_sign(authority, title, key.public_key(), name, uses), key)


def _sign(
    authority: Credential,
    title: str,
    key: ec.EllipticCurvePublicKey,
    name: x509.GeneralName,
    uses: list[x509.ObjectIdentifier],
) -> x509.Certificate:
    draft = (
        _builder(title, key, CERTIFICATE_LIFE, signs_certificates=False)
        .issuer_name(authority.certificate.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key()), critical=False)
        .add_extension(x509.SubjectAlternativeName([name]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
    )
    return draft.sign(authority.key, hashes.SHA256())


def _builder(
    title: str, key: ec.EllipticCurvePublicKey, life: timedelta, *, signs_certificates: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_name(title))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _BACKDATING)
        .not_valid_after(now + life)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _name(title: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title[:64])])
