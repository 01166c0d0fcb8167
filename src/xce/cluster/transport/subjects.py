"""Every name that a cluster has in NATS, and what each role may do with them.

A message carries no sender, so a node's identity is the token in the one subject that it may publish to.
"""

from collections.abc import Collection
from typing import NamedTuple

TOKEN = r"[A-Za-z0-9_-]{1,100}"  # no dot, wildcard or space, which would change a subject's meaning


class Stream(NamedTuple):
    name: str
    subject: str


class Permissions(NamedTuple):
    publish: list[str]
    subscribe: list[str]


class Subjects:
    def __init__(self, cluster: str) -> None:
        self._root = root = f"xce.{cluster}"
        self.everyone = f"{root}.all"
        self.journal = Stream(f"XCE_{cluster}_JOURNAL", f"{root}.journal")
        self.snapshots = Stream(f"XCE_{cluster}_SNAPSHOTS", f"{root}.snapshot")
        self.lease = Stream(f"XCE_{cluster}_LEASE", f"{root}.lease")
        self.streams = (self.journal, self.snapshots, self.lease)

    def up(self, token: str) -> str:
        """From a node to the leader."""
        return f"{self._root}.up.{token}"

    def down(self, token: str) -> str:
        """From the leader to a node."""
        return f"{self._root}.down.{token}"

    def inbox(self, token: str) -> str:
        """The prefix under which JetStream answers a controller."""
        return f"{self._root}.inbox.{token}"

    def permissions(self, token: str, roles: Collection[str]) -> Permissions:
        """All that a node needs. Only a controller can reach JetStream."""
        publish, subscribe = [self.up(token)], [self.down(token), self.everyone]
        if "controller" in roles:
            publish += [self.down("*"), self.everyone]
            subscribe += [self.up("*"), f"{self.inbox(token)}.>"]
            for name, subject in self.streams:
                verbs = ("CREATE", "DELETE", "INFO", "PURGE", "MSG.GET")
                publish += [f"{subject}.*", *(f"$JS.API.STREAM.{verb}.{name}" for verb in verbs)]
        return Permissions(publish, subscribe)
