"""Describes what stands in a pending job's way: running jobs, the jobs ahead of it, and reservations."""

from collections.abc import Iterator

from xce.core import Queries
from xce.core.scheduler.inspect import Blocker, QueuePosition, Reserved, quantity
from xce.explain.explanation import Holder, Place
from xce.model.job import Job
from xce.model.reasons import Code, Reason
from xce.model.selection import JobRef
from xce.util.text import counted, listed


def holders(blockers: Iterator[Blocker]) -> Iterator[Holder]:
    for blocker in blockers:
        job, holds = blocker.job, _describe_amounts(blocker)
        holds = f"a sweep's chunks, such as {holds}" if job.chunk else holds
        yield Holder(job.label, job.spec.request.user, holds, blocker.end)


def _describe_amounts(blocker: Blocker) -> str:
    hosts = blocker.hosts
    where = ", ".join(hosts) if len(hosts) <= 3 else counted(len(hosts), "host")
    texts: dict[bool, list[str]] = {False: [], True: []}  # by whether it is cluster-wide
    for held in blocker.amounts:
        under = f" under limit {held.limit}" if held.limit else ""
        texts[held.is_cluster_wide].append(quantity(held.resource, held.amount) + under)
    return ", ".join([f"{listed(texts[False])} on {where}"] * bool(hosts) + texts[True])


def place(queue: str, position: QueuePosition, reserved: Reserved | None) -> Place:
    ahead, higher = position.ahead, position.in_higher_queues
    text = (
        f"{'' if position.is_exact else 'at least '}{counted(ahead, 'job')} ahead of it" if ahead else "first in line"
    )
    if higher:
        text += f", {'all' if higher == ahead else f'{higher:,}'} in queues that go first"
    if reserved and reserved.has_hosts:
        text += "; it has a reservation, which no later job may delay"
    elif reserved:
        text += f"; it has {reserved.resources} reserved, but no host"
    rule = f"queue {queue} (priority {position.priority}) picks by {position.picker}"
    return Place(ahead, text, f"{rule}: {position.picker_note}")


def reserving_job(queries: Queries, reasons: list[Reason]) -> Job | None:
    """The pending job whose reservation these reasons name."""
    label = next((reason.subject for reason in reasons if reason.code is Code.RESERVED), None)
    return next((job for job in queries.unfinished(JobRef.parse(label)) if not job.run), None) if label else None
