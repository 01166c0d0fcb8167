"""A cluster's NATS subjects and streams, and each role's permissions on them.

A NATS message carries no sender, so a node is identified by the token in the one subject that it may publish to.
"""

from collections.abc import Collection
from typing import NamedTuple

TOKEN = r"[A-Za-z0-9_-]{1,100}"  # no dot, wildcard or space, which would change a subject's meaning


class Stream(NamedTuple):
    """A JetStream stream's name and subject prefix."""

    name: str
    subject: str


class Permissions(NamedTuple):
    """The subjects that a NATS user may publish and subscribe to."""

    publish: list[str]
    subscribe: list[str]


class Subjects:
    """Builds the subjects and stream names of one cluster."""

    def __init__(self, cluster: str) -> None:
        self._root = root = f"xce.{cluster}"
        self.everyone = f"{root}.all"
        self.journal = Stream(f"XCE_{cluster}_JOURNAL", f"{root}.journal")
        self.snapshots = Stream(f"XCE_{cluster}_SNAPSHOTS", f"{root}.snapshot")
        self.lease = Stream(f"XCE_{cluster}_LEASE", f"{root}.lease")
        self.streams = (self.journal, self.snapshots, self.lease)

    def up(self, token: str) -> str:
        """The subject from a node to the leader."""
        return f"{self._root}.up.{token}"

    def down(self, token: str) -> str:
        """The subject from the leader to a node."""
        return f"{self._root}.down.{token}"

    def inbox(self, token: str) -> str:
        """The prefix under which JetStream answers a controller."""
        return f"{self._root}.inbox.{token}"

    def permissions(self, token: str, roles: Collection[str]) -> Permissions:
        """The least permissions that a node needs. Only a controller can reach JetStream."""
        publish, subscribe = [self.up(token)], [self.down(token), self.everyone]
        if "controller" in roles:
            publish += [self.down("*"), self.everyone]
            subscribe += [self.up("*"), f"{self.inbox(token)}.>"]
            for name, subject in self.streams:
                verbs = ("CREATE", "DELETE", "INFO", "PURGE", "MSG.GET")
                publish += [f"{subject}.*", *(f"$JS.API.STREAM.{verb}.{name}" for verb in verbs)]
        return Permissions(publish, subscribe)
