"""The joining machine's part of enrolment: it makes a key, and has the cluster that a token names sign it."""

import os
import random
import socket
import ssl
import sys
import time
from itertools import cycle
from pathlib import Path

import msgspec

from xce.cluster.admin.bundle import SUFFIX
from xce.cluster.admin.plan import Address
from xce.cluster.enrolment.listener import LEADER_TIMEOUT, MAX_LINE, Answer, JoinRequest
from xce.cluster.enrolment.token import PREFIX, JoinToken, fingerprint, local_time
from xce.model.errors import XceError
from xce.util.backoff import Backoff
from xce.util.encoding import decode

TIMEOUT = 90  # outlasts a failover
_CONNECT_TIMEOUT = 5
_QUIET_FOR = 10


class WrongAuthority(XceError):
    """A server is not of the cluster that made the token."""


def find_token(argument: Path) -> JoinToken | None:
    """The token that is the argument of `xce join`, or is in the file that it names. None for a bundle."""
    text = str(argument)
    if (text.startswith(PREFIX) or "@" in text) and not (text.endswith(SUFFIX) or os.path.exists(text)):
        return JoinToken.parse(text)
    try:
        with argument.open("rb") as file:
            start = file.read(MAX_LINE)
    except OSError:
        return None
    if start.startswith(b"PK"):
        return None
    words = (word.strip("'") for word in decode(start).split())
    return next((JoinToken.parse(word) for word in words if word.startswith(PREFIX)), None)


def apply(token: JoinToken, request: JoinRequest, timeout: float = TIMEOUT) -> tuple[Answer, str]:
    """Ask the token's servers in turn until the leader answers. Returns its answer and the authority's certificate."""
    started, backoff, has_spoken = time.monotonic(), Backoff(0.1, 2), False
    problems: dict[Address, Exception] = {}
    for server in cycle(random.sample(token.servers, len(token.servers))):
        try:
            authority = _fetch_authority(server.enrolment, token)
            answer = _send(server.enrolment, authority, request)
        except (OSError, ValueError, WrongAuthority) as error:
            problems[server] = error
        else:
            if answer.refusal:
                raise XceError(answer.refusal)
            if not answer.problem:
                return answer, authority
            problems[server] = XceError(answer.problem)
        if len(problems) < len(set(token.servers)):
            continue
        if all(isinstance(problem, WrongAuthority) for problem in problems.values()):
            raise problems[server]
        if time.time() >= token.expires:
            raise XceError(
                f"The token expired at {local_time(token.expires)}. "
                "Ask an administrator for a new line from 'xce cluster token'"
            )
        causes = "; ".join(
            f"{each.enrolment}: {getattr(why, 'strerror', None) or why}" for each, why in problems.items()
        )
        if (waited := time.monotonic() - started) > timeout:
            raise XceError(
                f"Cannot join ({causes}). Check that the cluster which made the token is up, "
                "and that no firewall blocks this port"
            )
        if waited > _QUIET_FOR and not has_spoken:
            has_spoken = True
            print(f"Waiting for the cluster ({causes})", file=sys.stderr)
        time.sleep(random.uniform(0.5, 1) * backoff.next_delay())
    raise AssertionError


def _fetch_authority(address: Address, token: JoinToken) -> str:
    """Get the authority's certificate from a server that is not yet trusted, and to which nothing is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with _connect(address, context) as connection, connection.makefile("rb") as lines:
        offered = msgspec.json.decode(lines.readline(MAX_LINE), type=str)
    if fingerprint(offered) != token.authority:
        raise WrongAuthority(
            f"The server at {address} belongs to another cluster than the token: its certificate authority differs. "
            "The token was not sent to it"
        )
    return ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(offered))  # only what the fingerprint covers


def _send(address: Address, authority: str, request: JoinRequest) -> Answer:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=ssl.PEM_cert_to_DER_cert(authority))
    try:
        connection = _connect(address, context)
    except ssl.SSLCertVerificationError as error:
        raise WrongAuthority(
            f"The server at {address} has no valid certificate from the token's authority ({error.verify_message}). "
            "The token was not sent to it. Check the address and this machine's clock"
        ) from None
    with connection, connection.makefile("rb") as lines:
        connection.settimeout(2 * LEADER_TIMEOUT)
        lines.readline(MAX_LINE)
        connection.sendall(msgspec.json.encode(request) + b"\n")
        if not (line := lines.readline(MAX_LINE)):
            raise ConnectionError("it closed the connection")
        return msgspec.json.decode(line, type=Answer)


def _connect(address: Address, context: ssl.SSLContext) -> ssl.SSLSocket:
    with socket.create_connection((address.host, address.port), _CONNECT_TIMEOUT) as plain:
        return context.wrap_socket(plain, server_hostname=address.host)
