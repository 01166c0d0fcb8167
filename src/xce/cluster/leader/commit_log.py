"""The engine's commit log in a shared cluster."""

import asyncio
from collections.abc import Mapping

from xce.cluster.replication.chain import Record
from xce.cluster.replication.replica import Replica
from xce.model.changes import Changes


class ReplicatedLog:
    """A `CommitLog` whose commit is one record in the replicated stream.

    After a failed append it is unknown whether the stream has the record. So the engine stops and the leader steps
    down, and the next leader continues from whatever the stream holds.
    """

    can_roll_back = False

    def __init__(self, replica: Replica) -> None:
        self.journal = replica.journal
        self._replica = replica

    def append(self, changes: Changes, facts: Mapping[str, bytes | None]) -> asyncio.Future[None]:
        self._replica.stage(Record(changes, dict(facts)))
        return asyncio.create_task(self._replica.commit())
