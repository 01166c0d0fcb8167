"""What people ask about sweeps, apart from submitting one: owners' word, hosts' programs, and stored items."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

from xce.core.hosts.owner_policy import OwnerPolicies
from xce.core.scheduler.scheduler import Scheduler
from xce.core.timers import Timers
from xce.model.changes import Changes, ClusterState
from xce.model.errors import NotPermitted, XceError
from xce.model.sweep import Offer
from xce.resreq import ResreqError, parse

if TYPE_CHECKING:
    from xce.core.jobs.lifecycle import Lifecycle

MAX_OFFERS = 256  # on one host
MAX_OFFER_BYTES = 4096
_NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,63}")


class SweepRequests:
    def __init__(
        self,
        scheduler: Scheduler,
        timers: Timers,
        standing: ClusterState,
        lifecycle: Lifecycle,
        changes: Callable[[], Changes],
    ) -> None:
        self._scheduler, self._standing, self._lifecycle, self._changes = scheduler, standing, lifecycle, changes
        self.owners = OwnerPolicies(scheduler, timers, standing, lifecycle, self._hosts_changed)

    def _hosts_changed(self) -> None:
        self._changes().standing = self._standing
        self._lifecycle.sweeps.hosts_changed()

    def _hosts(self, names: Iterable[str]) -> list[str]:
        return sorted(self._scheduler.config.known_hosts(tuple(names)))

    def claim(self, by: str, names: Iterable[str], seconds: float) -> None:
        """Make hosts busy for this long. With 0, their policies alone decide again."""
        config, hosts = self._scheduler.config, self._hosts(names)
        for host in hosts if by not in config.admins else ():
            policy = config.hosts[host].owner
            if not policy or by not in policy.users:
                raise NotPermitted(
                    f"Only an administrator, or one of the users under [hosts.{host}.owner], may do that"
                )
        for host in hosts:
            self.owners.tell(host, seconds)
        self._lifecycle.settle()

    def advertise(self, by: str, names: Iterable[str], program: str, offer: Offer | None) -> None:
        """Add, update or with None withdraw. Other users' sweeps will run these words, so only administrators may."""
        config, hosts, programs = self._scheduler.config, self._hosts(names), self._standing.programs
        if by not in config.admins:
            raise NotPermitted("Only an administrator may change the programs that a host advertises")
        if offer:
            self._check(program, offer, hosts)
        elif not any(program in programs.get(host, {}) for host in hosts):
            raise XceError(f"{program[:64]} is not advertised there. 'xce program' lists what is")
        for host in hosts:
            others = {name: each for name, each in programs.pop(host, {}).items() if name != program}
            if offer or others:
                programs[host] = {**others, program: offer} if offer else others
        self._hosts_changed()
        self._lifecycle.settle()

    def _check(self, program: str, offer: Offer, hosts: list[str]) -> None:
        if not _NAME.fullmatch(program):
            raise XceError(f"A program's name has letters, digits, dots, dashes and underscores: {program[:64]!a}")
        text = b"".join(offer.words)
        if not offer.words or not offer.words[0] or b"\0" in text or len(text) + len(offer.needs) > MAX_OFFER_BYTES:
            raise XceError(f"A program needs a command, which with its needs may have {MAX_OFFER_BYTES:,} bytes")
        if any(len({*self._standing.programs.get(host, {}), program}) > MAX_OFFERS for host in hosts):
            raise XceError(f"A host may advertise {MAX_OFFERS} programs")
        try:
            parse(offer.needs, self._scheduler.config.known_resources())
        except ResreqError as error:
            raise XceError(str(error)) from None

    def store(self, contents: Mapping[bytes, bytes]) -> None:
        self._changes().contents.update(contents)

    def forget(self, keys: Iterable[bytes]) -> None:
        self._changes().forgotten.extend(keys)
