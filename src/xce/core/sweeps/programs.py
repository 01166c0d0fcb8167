"""The programs that hosts advertise to sweeps (`xce program`)."""

import re
from collections.abc import Iterable

from xce.config.schema import Config
from xce.model.changes import ClusterState
from xce.model.errors import NotPermitted, XceError
from xce.model.sweep import Offer
from xce.resreq import ResreqError, parse

MAX_OFFERS = 256  # on one host
MAX_OFFER_BYTES = 4096
_NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,63}")


def advertise_program(
    config: Config, cluster_state: ClusterState, by: str, names: Iterable[str], program: str, offer: Offer | None
) -> None:
    """Add, update or, with None, withdraw a program. Only administrators may, since other users' sweeps will run it."""
    hosts, programs = sorted(config.known_hosts(tuple(names))), cluster_state.programs
    if by not in config.admins:
        raise NotPermitted("Only an administrator may change the programs that a host advertises")
    if offer:
        _check(config, program, offer, [programs.get(host, {}) for host in hosts])
    elif not any(program in programs.get(host, {}) for host in hosts):
        raise XceError(f"{program[:64]} is not advertised there. 'xce program' lists what is")
    for host in hosts:
        others = {name: each for name, each in programs.pop(host, {}).items() if name != program}
        if offer or others:
            programs[host] = {**others, program: offer} if offer else others


def _check(config: Config, program: str, offer: Offer, advertised: list[dict[str, Offer]]) -> None:
    if not _NAME.fullmatch(program):
        raise XceError(f"A program's name has letters, digits, dots, dashes and underscores: {program[:64]!a}")
    text = b"".join(offer.words)
    if not offer.words or not offer.words[0] or b"\0" in text or len(text) + len(offer.needs) > MAX_OFFER_BYTES:
        raise XceError(f"A program needs a command, which with its needs may have {MAX_OFFER_BYTES:,} bytes")
    if any(len({*offers, program}) > MAX_OFFERS for offers in advertised):
        raise XceError(f"A host may advertise {MAX_OFFERS} programs")
    try:
        parse(offer.needs, config.known_resources())
    except ResreqError as error:
        raise XceError(str(error)) from None
