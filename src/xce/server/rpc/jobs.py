"""Handlers of the requests that read jobs: `job`, `job_memory`, `jobs` and `wait`."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from xce.model.errors import NoSuchJob, XceError
from xce.model.job import FINISHED, Job, State, Term, Usage
from xce.model.selection import JobRef, Search, job_name
from xce.protocol import requests, views
from xce.server.engine import Engine
from xce.server.pacing import LONGEST_POLL, TimeSlice, batches
from xce.server.rpc.context import Context
from xce.worker.spool import job_path, working_directory

SEARCH_TIME = 0.2  # seconds, after which a search returns a partial page

Key = tuple[int, int]

_MAX_KEY = (2**62, 0)
_EXITS_READ = 500  # records of a finished array, to see whether one cause ended them all
_MAX_TEXT = 4096  # characters of a command
_ARRAY_STATE_PRECEDENCE = (State.RUN, State.PEND, State.SSUSP, State.USUSP, State.PSUSP, State.EXIT, State.DONE)


class JobViewer:
    """Converts jobs to what one caller may see. Only a job's owner and the administrators see its command and paths."""

    def __init__(self, context: Context) -> None:
        self._user, self._now = context.user, time.time()
        self._controller = context.service.engine.controller
        self._is_admin = context.user in self._controller.config.admins

    def may_see(self, job: Job) -> bool:
        return self._is_admin or job.spec.request.user == self._user

    def name(self, job: Job) -> str:
        """The job's name. Without `-J` that is its command, which the caller may not be allowed to see."""
        return job_name(job) if job.spec.name or self.may_see(job) else ""

    def listed_name(self, job: Job) -> str:
        """The name that searches match: as `name`, but for an unnamed array it is the command too."""
        return self.name(job) or (_text(job.spec.program.command) if self.may_see(job) else "")

    def view(self, job: Job) -> views.Job:
        run, outcome, usage, program = job.run, job.outcome, job.usage, job.spec.program
        return views.Job(
            **self._common(job),
            label=job.label,
            state=job.state.value,
            elements={job.state.value: job.count} if job.indices else {},
            items=_items(job),
            started=run.started if run else None,
            ended=outcome.ended if outcome else None,
            exit_code=outcome.exit_code if outcome else None,
            term=outcome.term if outcome else None,
            hosts=run.allocation.tasks_by_host() if run else {},
            run_time=job.run_time(self._now),
            cpu_time=usage.cpu_time if usage else 0.0,
            peak_mem=usage.peak_mem if usage else 0,
            starts=job.attempt,
            host_unavailable=self._controller.is_unreachable(job),
            stdout_file=self._file(job, program.stdout),
            stderr_file=self._file(job, program.stderr),
        )

    def _file(self, job: Job, name: bytes | None) -> str | None:
        if name is None or job.count > 1 or not self.may_see(job):
            return None
        return _text(job_path(job, name)[:_MAX_TEXT])

    def summary(self, ref: JobRef, sample: Job, counts: Mapping[State, int], term: Term | None = None) -> views.Job:
        """One row for several elements of an array, from a sample element and the counts by state."""
        state = next(state for state in _ARRAY_STATE_PRECEDENCE if counts.get(state))
        elements = {each.value: counts[each] for each in State if counts.get(each)}
        unplaced = replace(
            sample, run=None, indices=sample.spec.array
        )  # one element's tasks and %I are not the array's
        return views.Job(**self._common(unplaced), label=str(ref), state=state.value, elements=elements, term=term)

    def _common(self, job: Job) -> dict[str, Any]:
        request, is_visible = job.spec.request, self.may_see(job)
        return {
            "id": job.id,
            "name": self.name(job)[:_MAX_TEXT],
            "user": request.user,
            "queue": request.queue,
            "project": request.project,
            "tasks": job.run.allocation.tasks if job.run else request.tasks[0] if request.tasks else 1,
            "submitted": job.submitted,
            "requirement": " ".join(request.requirements)[:_MAX_TEXT],
            "command": _text(job.spec.program.command[:_MAX_TEXT]) if is_visible else None,
            "cwd": _text(os.path.normpath(working_directory(job))) if is_visible else None,
        }


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _items(job: Job) -> dict[str, int]:
    if not (job.spec.sweep and job.progress):
        return {}
    return {"total": job.spec.sweep.count, "done": job.progress.done, "failed": job.progress.failed}


def _describe(viewer: JobViewer, engine: Engine, ref: JobRef) -> views.Job:
    """The view of a job, or the summary of an array or a range of its elements."""
    controller = engine.controller
    if ref.indices is None and (live := controller.unfinished(ref)):
        return viewer.summary(ref, live[0], controller.counts(ref.id)) if live[0].indices else viewer.view(live[0])
    # A finished array is counted by a journal query, unless some of its elements are not committed yet.
    stored = None if ref.indices else next(engine.journal.records(ref.id), None)
    if (
        stored
        and stored.spec.array
        and sum((counts := engine.journal.counts(ref.id)).values()) == len(stored.spec.array)
    ):
        return viewer.summary(ref, stored, counts, _stored_term(engine, ref.id, counts[State.EXIT]))
    records = controller.find(ref)
    if not records:
        raise NoSuchJob(f"Job <{ref}> is not found")
    if len(records) == 1 and (ref.indices or not records[0].indices):
        return viewer.view(records[0])
    counts = Counter()
    for record in records:
        counts[record.state] += record.count
    exited = [record for record in records if record.state is State.EXIT]
    return viewer.summary(ref, records[0], counts, _common_term(exited) if counts.keys() <= FINISHED else None)


def _stored_term(engine: Engine, job_id: int, exits: int) -> Term | None:
    """Why XCE ended a finished array's failed elements, if it ended them all for one reason, as bkill does."""
    wanted = Search(id=job_id, states=frozenset({State.EXIT}))
    if not exits or not _common_term(engine.journal.search(wanted, _MAX_KEY, 1)[0]):
        return None
    exited = engine.journal.search(wanted, _MAX_KEY, _EXITS_READ)[0]
    return _common_term(exited) if sum(record.count for record in exited) == exits else None


def _common_term(records: list[Job]) -> Term | None:
    terms = {record.outcome.term if record.outcome else None for record in records}
    return terms.pop() if len(terms) == 1 else None


async def job(context: Context, request: requests.GetJob) -> views.Job:
    ref = JobRef.parse(request.job)
    found = _describe(JobViewer(context), context.service.engine, ref)
    await context.commit()
    return found


async def job_memory(context: Context, request: requests.GetJobMemory) -> object:
    ref, engine = JobRef.parse(request.job), context.service.engine
    await context.commit()
    # Checked first, so that a whole array is never read.
    sample = ref.indices is None and next(engine.journal.records(ref.id), None)
    if (sample and sample.indices) or (ref.indices and len(ref.indices) > 1):
        raise XceError(f"Job <{ref}> is an array. Name one of its elements")
    found = next(iter(engine.controller.find(ref)), None)
    if found is None:
        raise NoSuchJob(f"Job <{ref}> is not found")
    usage, run = found.usage or Usage(), found.run
    return {
        "samples": usage.mem_series.samples() if usage.mem_series else [],
        "peak": usage.peak_mem,
        "reserved": run.allocation.memory if run else 0,
        "asked": run.asked_mem if run else 0,  # this and the next are 0 unless right-sizing lowered the reservation
        "reserved_at_start": run.predicted_mem if run else 0,
        "limit": found.spec.request.mem_limit,
    }


async def wait(context: Context, request: requests.WaitForJobs) -> list[views.Job]:
    engine, viewer, time_slice = context.service.engine, JobViewer(context), TimeSlice()
    refs = [JobRef.parse(text) for text in request.jobs]
    for ref in refs:
        if ref.id >= engine.controller.cluster_state.next_id:  # now, rather than after those before it
            raise NoSuchJob(f"Job <{ref}> is not found")
    found: list[views.Job] = []
    deadline = asyncio.get_running_loop().time() + min(request.seconds, LONGEST_POLL)
    with suppress(TimeoutError):
        for ref in refs:
            with engine.watching([ref.id]) as changed:
                while engine.controller.unfinished(ref):
                    async with asyncio.timeout_at(deadline):
                        await changed.wait()
                    changed.clear()
            found.append(_describe(viewer, engine, ref))
            await time_slice.yield_if_due()
    await context.commit()
    return found


async def jobs(context: Context, request: requests.ListJobs) -> object:
    wanted, limit = request.search, request.limit
    before: Key = request.before or _MAX_KEY
    engine, whole_arrays = context.service.engine, request.whole_arrays
    viewer, time_slice, deadline = JobViewer(context), TimeSlice(), time.monotonic() + SEARCH_TIME
    text, (array_name, indices) = wanted.text.lower(), wanted.elements()
    whole_arrays, array_name = whole_arrays and not indices, array_name.lower()

    def named(record: Job) -> Job | None:
        """The record, or the elements of it that the text names."""
        if not text or text in (name := viewer.listed_name(record).lower()):
            return record
        if indices and record.indices and array_name in name and (chosen := record.indices.split(indices)[0]):
            return replace(record, indices=chosen)
        return None

    def matching(records: list[Job]) -> dict[Key, Job]:
        return {
            (record.id, 0) if whole_arrays else record.key: shown
            for record in records
            if wanted.matches(record) and record.key < before and (shown := named(record))
        }

    # The history is read last, so that a job that finishes meanwhile is found twice rather than missed.
    found: dict[Key, Job] = {}
    reached: Key | None = None  # the key at which the search stopped early
    if wanted.states - FINISHED:
        controller = engine.controller
        records = controller.newest(before) if wanted.id is None else controller.unfinished(JobRef(wanted.id))[::-1]
        for batch in batches(records, 1000):
            found |= matching(batch)
            if (len(found) > limit or time.monotonic() > deadline) and batch[-1].key < before:
                reached = batch[-1].key
                break
            await time_slice.yield_if_due()
    await engine.committed()
    position, finished = before if wanted.states & FINISHED else None, 0
    while position and (reached is None or position > reached):
        candidates, position = engine.journal.search(wanted, position, limit + 1)
        ended = matching(candidates)
        found, finished, position = found | ended, finished + len(ended), position and min([position, *ended])
        if position and (finished > limit or time.monotonic() > deadline):
            reached = max(position, reached or position)
        await time_slice.yield_if_due()
    if reached and (reached[0], 0) in found:  # the rest of that array is in its row
        reached = (reached[0], 0)
    keys = sorted((key for key in found if reached is None or key >= reached), reverse=True)
    page = []
    for key in keys[:limit]:
        is_summary = whole_arrays and found[key].indices
        page.append(_describe(viewer, engine, JobRef(key[0])) if is_summary else viewer.view(found[key]))
        await time_slice.yield_if_due()
    return {"jobs": page, "before": keys[limit - 1] if len(keys) > limit else reached}
