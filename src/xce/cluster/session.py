"""The leader's side of its session with one node."""

from collections.abc import Callable
from functools import partial

from xce.cluster.link import ReliableChannel
from xce.cluster.messages import Connect, NodeState, OpenTunnel, Packet, SessionId, decode_up
from xce.cluster.tunnels import Multiplexer
from xce.daemon.connection import Connection
from xce.model.orders import AttemptId, Launch
from xce.worker.wire import Environment, Script, frame


class NodeChannel:
    def __init__(
        self,
        name: str,
        session: SessionId,
        knock: Connect,
        transmit: Callable[[Packet], None],
        on_open: Callable[["NodeChannel", OpenTunnel, Connection], None],
    ) -> None:
        self.name = name
        self.knock = knock
        self.link = ReliableChannel(session, transmit, decode_up)
        self.tunnels = Multiplexer(self.link, partial(on_open, self), is_leader=True)
        self.arrival: NodeState | None = None
        self.is_adopted = False  # its jobs have been squared with the journal, so it may be given orders
        self.is_leaving = False
        self.misfit = ""  # why the configuration cannot be applied to what the host has
        self.known: set[AttemptId] = set()
        """What it held on arrival and has yet to report on. After adoption: only what should not be running."""
        self.held = bytearray()  # messages that may leave only when all that came before them is durable
        self._contents: tuple[bytes | None, bytes | None] = (None, None)

    def hold(self, message: object) -> None:
        self.held += frame(message)

    def hold_launch(self, order: Launch, content: Callable[[bytes], bytes]) -> None:
        """An array's script and environment are sent once."""
        program = order.job.spec.program
        context: list[object] = []
        if program.environment != self._contents[0]:
            context.append(Environment(content(program.environment) if program.environment else b""))
        if program.script != self._contents[1]:
            context.append(Script(content(program.script) if program.script else None))
        self._contents = (program.environment, program.script)
        for message in (*context, order):
            self.hold(message)

    def close(self) -> None:
        self.link.close()
        self.tunnels.close()
