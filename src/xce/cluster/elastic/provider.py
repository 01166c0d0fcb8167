"""The interface of a provider of elastic hosts.

Each new leader builds its providers afresh, so one may rely only on its arguments and on what the other side says.
It runs on the leader's event loop, as the leader's user, and only one call to it is under way at a time. A call is
cancelled after `call_timeout`. It reports a failure by raising XceError, whose text is a lower-case phrase.

A machine becomes a host by joining the cluster with a token. It is matched to its request by the name that `status`
reports for it, so a provider that chooses the names should report them before the machines start.
"""

from collections.abc import Collection, Sequence
from typing import Protocol

from xce.protocol.elastic import HostRequest, Machine, RequestReport


class HostProvider(Protocol):
    """Starts and returns machines. Its constructor takes its `[providers]` table and the leader's `Node`."""

    async def request(self, request: HostRequest, join_token: str) -> str:
        """Ask for `request.count` machines of `request.template`, and return an id for `request.provider_id`.

        `xce join TOKEN` works with `join_token` until the template's `boot_timeout`. This is called at most once for a
        request. If it fails, or the leader dies, `find` follows.
        """

    async def find(self, request: HostRequest) -> str | None:
        """Return the id of what `request` started, if anything, by `request.key`. Raise if that cannot be told yet."""

    async def status(self, requests: Sequence[HostRequest]) -> dict[str, RequestReport]:
        """Report on accepted requests and their `held` machines, by the requests' keys.

        A machine that still waits in another scheduler's queue should be reported, or it could not be released.
        """

    async def release(self, request: HostRequest, machines: Sequence[Machine]) -> Collection[str]:
        """End machines, started or not, and return the ids of those that are known to have ended.

        It is repeated for the others at each `interval`. Their hosts have already left the cluster.
        """
