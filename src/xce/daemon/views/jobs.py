"""Reading jobs: one, a page of them, or some once they have finished."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from xce.control import Controller
from xce.daemon.views.pacing import LONGEST_POLL, Pace, batches
from xce.model import views
from xce.model.errors import NoSuchJob
from xce.model.job import FINISHED, Job, State
from xce.model.selection import JobRef, Search, job_name
from xce.worker.spool import working_directory

if TYPE_CHECKING:
    from xce.daemon.requests import Request

MAX_PAGE = 1000
SEARCH_TIME = 0.2  # seconds, after which a page is given as far as it has got

Key = tuple[int, int]

_TOP = (2**62, 0)
_SHOWN = 4096  # characters of a command
_SPEAKS_FOR_ARRAY = (State.RUN, State.PEND, State.SSUSP, State.USUSP, State.PSUSP, State.EXIT, State.DONE)
_LIMIT: Any = Annotated[int, Meta(ge=1, le=MAX_PAGE)]
_KEY_PART = Annotated[int, Meta(ge=0, le=2**62)]
_KEY: Any = tuple[_KEY_PART, _KEY_PART]
_REFS: Any = Annotated[list[str], Meta(max_length=MAX_PAGE)]


class Viewer:
    """Only its owner and the administrators may read a job's command and paths."""

    def __init__(self, request: "Request") -> None:
        self._user, self._now = request.user, time.time()
        self._is_admin = request.user in request.service.engine.controller.config.admins

    def may_see(self, job: Job) -> bool:
        return self._is_admin or job.spec.request.user == self._user

    def name(self, job: Job) -> str:
        """A job that was given no name goes by its command."""
        return job_name(job) if job.spec.name or self.may_see(job) else ""

    def view(self, job: Job) -> views.Job:
        run, outcome, usage = job.run, job.outcome, job.usage
        return views.Job(
            **self._common(job),
            label=job.label,
            state=job.state.value,
            elements={job.state.value: job.count} if job.indices else {},
            started=run.started if run else None,
            ended=outcome.ended if outcome else None,
            exit_code=outcome.exit_code if outcome else None,
            term=outcome.term if outcome else None,
            hosts=run.allocation.tasks_by_host() if run else {},
            run_time=job.run_time(self._now),
            cpu_time=usage.cpu_time if usage else 0.0,
            peak_mem=usage.peak_mem if usage else 0,
        )

    def summary(self, ref: JobRef, sample: Job, counts: Mapping[State, int]) -> views.Job:
        state = next(state for state in _SPEAKS_FOR_ARRAY if counts.get(state))
        elements = {each.value: counts[each] for each in State if counts.get(each)}
        return views.Job(**self._common(sample), label=str(ref), state=state.value, elements=elements)

    def _common(self, job: Job) -> dict[str, Any]:
        request, is_open = job.spec.request, self.may_see(job)
        return {
            "id": job.id,
            "name": self.name(job)[:_SHOWN],
            "user": request.user,
            "queue": request.queue,
            "project": request.project,
            "tasks": job.run.allocation.tasks if job.run else request.tasks[0] if request.tasks else 1,
            "submitted": job.submitted,
            "requirement": " ".join(request.requirements)[:_SHOWN],
            "command": _text(job.spec.program.command[:_SHOWN]) if is_open else None,
            "cwd": _text(os.path.normpath(working_directory(job))) if is_open else None,
        }


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _describe(viewer: Viewer, controller: Controller, ref: JobRef) -> views.Job:
    if ref.indices is None:
        sample = next(iter(controller.unfinished(ref)), None) or next(controller.history.records(ref.id), None)
        if sample:
            return viewer.summary(ref, sample, controller.counts(ref.id)) if sample.indices else viewer.view(sample)
    records = controller.find(ref)
    if not records:
        raise NoSuchJob(f"Job <{ref}> is not found")
    if len(records) == 1:
        return viewer.view(records[0])
    counts: Counter[State] = Counter()
    for record in records:
        counts[record.state] += record.count
    return viewer.summary(ref, records[0], counts)


async def job(request: "Request") -> views.Job:
    ref = JobRef.parse(request.argument("job", str))
    found = _describe(Viewer(request), request.service.engine.current(), ref)
    await request.settle()
    return found


async def wait(request: "Request") -> list[views.Job]:
    """The jobs, in order, as far as they have finished within `seconds`."""
    engine, viewer, pace = request.service.engine, Viewer(request), Pace()
    refs = [JobRef.parse(text) for text in request.argument("jobs", _REFS)]
    for ref in refs:
        if not engine.controller.unfinished(ref) and not engine.controller.counts(ref.id):
            raise NoSuchJob(f"Job <{ref}> is not found")
    found: list[views.Job] = []
    deadline = asyncio.get_running_loop().time() + min(request.argument("seconds", float), LONGEST_POLL)
    with suppress(TimeoutError):
        for ref in refs:
            with engine.watching([ref.id]) as changed:
                while engine.controller.unfinished(ref):
                    async with asyncio.timeout_at(deadline):
                        await changed.wait()
                    changed.clear()
            found.append(_describe(viewer, engine.controller, ref))
            await pace.rest()
    await request.settle()
    return found


async def jobs(request: "Request") -> object:
    """A page of records, highest key first. `before` goes on behind it, and is None at the end."""
    wanted, limit = request.argument("search", Search), request.argument("limit", _LIMIT, MAX_PAGE)
    before: Key = request.argument("before", _KEY | None) or _TOP
    viewer, deadline = Viewer(request), time.monotonic() + SEARCH_TIME
    text = wanted.text.lower()

    def matches(record: Job) -> bool:
        return wanted.matches(record) and (not text or text in viewer.name(record).lower())

    # A job that finishes meanwhile is met twice rather than never, because the history is read last.
    pace, found = Pace(), dict[Key, Job]()
    reached: Key | None = None
    if wanted.states - FINISHED:
        controller = request.service.engine.controller
        records = controller.newest(before) if wanted.id is None else controller.unfinished(JobRef(wanted.id))[::-1]
        for batch in batches(records, 1000):
            found |= {each.key: each for each in batch if matches(each) and each.key < before}
            if len(found) > limit or time.monotonic() > deadline:
                reached = batch[-1].key
                break
            await pace.rest()
    await request.service.engine.settled()
    position, finished = before if wanted.states & FINISHED else None, 0
    while position and (reached is None or position > reached):
        candidates, position = request.service.engine.journal.search(wanted, position, limit + 1)
        ended = {each.key: each for each in candidates if matches(each)}
        found, finished = found | ended, finished + len(ended)
        if position and (finished > limit or time.monotonic() > deadline):
            reached = max(position, reached or position)
        await pace.rest()
    keys = sorted((key for key in found if reached is None or key >= reached), reverse=True)
    page = [viewer.view(found[key]) for key in keys[:limit]]
    return {"jobs": page, "before": keys[limit - 1] if len(keys) > limit else reached}
