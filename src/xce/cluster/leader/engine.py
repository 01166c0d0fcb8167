"""The leader's engine: one record at a time goes to the replicated journal, and the next gathers meanwhile.

Nothing leaves, neither a reply nor an order nor an acknowledgement, before its cause is in the stream. Any failure ends
the engine, and with it all that it had not committed.
"""

import asyncio
import time

from xce.cluster.leader.hosts import HostManager
from xce.cluster.leader.membership import Members
from xce.cluster.replication.chain import Record
from xce.cluster.replication.replica import Replica
from xce.core import Controller
from xce.server.engine import Engine
from xce.server.notify import Notifier


class LeaderEngine(Engine):
    def __init__(
        self, replica: Replica, controller: Controller, roster: Members, host_manager: HostManager, notifier: Notifier
    ) -> None:
        super().__init__(replica.journal, controller)
        self.facts: dict[str, bytes] = {}  # for the next record
        self._replica, self._roster, self._host_manager, self._notifier = replica, roster, host_manager, notifier
        self._is_due = asyncio.Event()

    def wake(self) -> None:
        self._is_due.set()

    async def run(self) -> None:
        while True:
            await self._is_due.wait()
            self._is_due.clear()
            settling, self._settling = self._settling, []
            await self._step()
            for future in settling:
                if not future.done():
                    future.set_result(None)
            if self._can_schedule() or self._host_manager.needs_review:
                self.wake()
            self._set_timer(self.controller.next_timer)
            await asyncio.sleep(0)

    async def _step(self) -> None:
        controller, host_manager = self.controller, self._host_manager
        controller.advance(time.time())
        host_manager.review()
        self._schedule()
        changes, orders = self._drain()
        facts, self.facts = self.facts | self._roster.drain(), {}
        if changes or facts:
            self._replica.stage(Record(changes, facts))
        # Records change while the commit is under way, so all that will be sent is put into words before it.
        notices = self._notifier.notices(changes, orders)
        host_manager.route(orders)
        parcels = host_manager.take_held()
        if changes or facts:
            await self._replica.commit()
            self._note_durable(changes, orders)
        for session, parcel in parcels:
            session.link.write(parcel)
        self._announce(job.id for job in changes.jobs)
        self._notifier.post(notices)
