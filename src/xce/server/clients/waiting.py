"""Waits for a job to finish."""

from xce.model.job import FINISHED, Job
from xce.model.selection import JobRef
from xce.server.engine import Engine


async def wait_until_finished(engine: Engine, job: Job) -> None:
    """Return once it is durable that the record's elements have finished."""
    ref = JobRef(job.id, job.indices)
    with engine.watching([job.id]) as changed:
        while True:
            changed.clear()
            over = all(record.state in FINISHED for record in engine.current().find(ref))
            if not over:
                await changed.wait()
            elif await engine.committed() is None:
                return
