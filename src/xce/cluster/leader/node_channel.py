"""The leader's end of its channel to one node."""

from collections.abc import Callable
from functools import partial

from xce.cluster.transport.channel import ReliableChannel
from xce.cluster.transport.messages import (
    Connect,
    NodeState,
    OpenTunnel,
    Packet,
    SessionId,
    decode_up,
)
from xce.cluster.transport.multiplexer import Multiplexer
from xce.model.orders import AttemptId
from xce.protocol.elims import ElimSettings
from xce.protocol.launcher import frame
from xce.server.clients.connection import Connection
from xce.server.ports import Outbox


class NodeChannel:
    """One node's connection to this leader, from its `Connect` until either side gives it up."""

    def __init__(
        self,
        name: str,
        identity: SessionId,
        request: Connect,
        transmit: Callable[[Packet], None],
        on_open: Callable[["NodeChannel", OpenTunnel, Connection], None],
    ) -> None:
        self.name = name
        self.request = request
        self.level = request.level  # what the node can decode: see `messages.LEVEL`
        self.link = ReliableChannel(identity, transmit, decode_up)
        self.tunnels = Multiplexer(self.link, partial(on_open, self), is_leader=True)
        self.outbox = Outbox(frame)
        self.state: NodeState | None = None  # its first message
        self.elim_settings = ElimSettings()  # as they were last sent
        self.is_reconciled = False  # only then may it be sent orders
        self.is_stopping = False
        self.config_error = ""  # why the configuration does not fit the host's hardware
        self.known: set[AttemptId] = set()
        """The attempts that it held when it connected. After reconciling: only those that it must still end."""

    def close(self) -> None:
        self.link.close()
        self.tunnels.close()
