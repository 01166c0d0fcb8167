"""The engine's two ports: where it commits changes, and how it reaches the hosts.

| Port          | Private cluster (`xce.standalone.ports`) | Shared cluster (`xce.cluster.leader`) |
| CommitLog     | JournalLog: SQLite, synchronous          | ReplicatedLog: a NATS stream          |
| HostTransport | LocalTransport: calls the host agent     | HostManager: messages over NATS       |
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Generic, Protocol, TypeVar

from xce.config.schema import Config
from xce.core import Controller
from xce.journal import Journal
from xce.model.changes import Changes
from xce.model.orders import Launch, Order
from xce.protocol.launcher import Environment, Script
from xce.worker.host_agent import HostMessage

T = TypeVar("T")


class CommitLog(Protocol):
    """Makes the controller's changes durable."""

    journal: Journal  # for reads, which see everything that was appended
    can_roll_back: bool
    """Whether the journal holds only durable changes after a failure. If so the engine reloads it; if not, it stops."""

    def append(self, changes: Changes, facts: Mapping[str, bytes | None]) -> asyncio.Future[None] | None:
        """Commit both together. Return None if they are durable already, else a future that is done when they are."""


class HostTransport(Protocol):
    """Carries orders to the host agents, and their reports back. The methods are listed in the order of a turn."""

    @property
    def can_launch(self) -> bool:
        """Whether a scheduling session may run."""

    @property
    def needs_turn(self) -> bool:
        """Whether `apply_reports` has work waiting."""

    def apply_reports(self, controller: Controller, *, is_degraded: bool) -> None:
        """Give the controller what the hosts reported, and reconcile new launchers.

        `is_degraded` means that a commit has failed, and that the next one is likely to.
        """

    def take_facts(self) -> Mapping[str, bytes | None]:
        """Return the transport's own state that must be committed with this turn's changes."""

    def on_commit_failed(self, orders: list[Order]) -> None:
        """Send those of a failed commit's orders that are safe without it."""

    def route(self, controller: Controller, orders: list[Order]) -> Callable[[], None]:
        """Queue orders and acknowledgements for their hosts. Return the function that sends them after the commit."""

    def reconfigure(self, before: Config, config: Config) -> None:
        """Pass a new configuration on to the hosts."""


class Outbox(Generic[T]):
    """Messages for one host agent that wait for a commit. Each is encoded when it is put in."""

    def __init__(self, encode: Callable[[HostMessage], T]) -> None:
        self._encode = encode
        self._messages: list[T] = []
        self._environment: bytes | None = None  # the digests of what the agent was last sent
        self._script: bytes | None = None

    def put(self, message: HostMessage) -> None:
        self._messages.append(self._encode(message))

    def put_launch(self, order: Launch, content: Callable[[bytes], bytes]) -> None:
        """Queue a launch, after its environment and script unless the previous launch had the same ones."""
        program = order.job.spec.program
        if program.environment != self._environment:
            self.put(Environment(content(program.environment) if program.environment else b""))
            self._environment = program.environment
        if program.script != self._script:
            self.put(Script(content(program.script) if program.script else None))
            self._script = program.script
        self.put(order)

    def take(self) -> list[T]:
        """Remove and return all messages. The caller must deliver them, in order."""
        messages, self._messages = self._messages, []
        return messages
