"""Decides which pending jobs are packed: those of a long queue that nothing has used lately. No decision changes."""

import sys
from collections.abc import Iterable
from typing import Any

from msgspec import Raw, ValidationError, defstruct, msgpack
from msgspec.structs import fields

from xce.core.jobs.store import JobStore
from xce.core.scheduler.queue.request_classes import PackedJob, WaitClock
from xce.core.scheduler.scheduler import Scheduler
from xce.model.blocks import JOBS_IN_BLOCK, BlockWriter, decode_job, records_in
from xce.model.job import Job, State
from xce.model.reasons import Code
from xce.model.spec import JobSpec, Request, SpecInterner

KEPT_UNPACKED = 1000  # the jobs that were last submitted or used
_BLOCKS_AT_ONCE = 32  # in about 10 ms

# A job whose spec has only these fields is restored by putting it in its request class.
_PLAIN_FIELDS = """
    program name from_host inherited rerunnable requeue_exit_values description notify notify_address ignored
    window_signal pending_limit eligible_pending_limit esubs keep_mem
"""
# MessagePack's header of a map with only the three required fields: nothing has happened to the job yet.
_NEW_RECORD = b"\xde\x00\x03"
_NO_CLOCK = WaitClock(Code.NEW, 0.0, {})

_encode = msgpack.Encoder().encode


def _plain_record_decoder() -> msgpack.Decoder[Any]:
    """A decoder that accepts only plain jobs, and leaves their requests encoded."""
    own = [each for each in fields(JobSpec) if each.name in _PLAIN_FIELDS.split()]
    declared = [(each.name, each.type) if each.required else (each.name, each.type, each.default) for each in own]
    spec = defstruct("PlainSpec", [("request", Raw), *declared], forbid_unknown_fields=True, gc=False)
    return msgpack.Decoder(defstruct("PlainJob", [("id", int), ("spec", spec), ("submitted", float)], gc=False))


class Packer:
    """Packs jobs as the queue grows, and as a restart loads them."""

    def __init__(self, store: JobStore, scheduler: Scheduler) -> None:
        self._store, self._scheduler = store, scheduler
        self._writer = BlockWriter()
        self._earlier_candidates = 0
        self._loaded: list[tuple[Request, list[PackedJob]]] = []  # the jobs after the first of each request

    def submitted(self, job: Job) -> None:
        """Make a new job a candidate for `pack`, if it has joined the end of a request class behind other jobs."""
        if self._store.pending > KEPT_UNPACKED and _can_pack(job):
            request_class = self._scheduler.pending.classes.get(job.spec.request)
            if request_class and (packed := request_class.make_last_packable(job)):
                self._store.unpacked_lately.append(packed)

    def pack(self) -> bool:
        """Pack some of the candidates that have gone unused for longest. Returns whether more are due.

        Those that were added since the last call are left, because they may still await their commit.
        """
        candidates, due = self._store.unpacked_lately, (self._earlier_candidates - KEPT_UNPACKED) // JOBS_IN_BLOCK
        for _ in range(min(due, _BLOCKS_AT_ONCE)):
            oldest = [candidates.popleft() for _ in range(JOBS_IN_BLOCK)]
            idle = [packed for packed in oldest if self._is_idle(packed)]
            blocks = self._writer.blocks_of([_encode(packed.job) for packed in idle])
            places = ((block, place) for block, count in blocks for place in range(count))
            for packed, (block, place) in zip(idle, places, strict=True):
                packed.request, packed.content, packed.place = packed.job.spec.request, block, place
                self._store.replace_with_packed(packed)
        self._earlier_candidates = len(candidates)
        return due > _BLOCKS_AT_ONCE

    def _is_idle(self, packed: PackedJob) -> bool:
        """Whether the job is pending, and only `packed` and the store refer to it.

        Whoever else holds the record, such as a dependency or a command under way, must see its later changes.
        """
        if not (self._store.has(packed.job) and _can_pack(packed.job)):
            return False
        return sys.getrefcount(packed.content) == 3  # with the call's argument

    def load(self, blocks: Iterable[bytes], now: float) -> list[Job]:
        """Put a journal's plain jobs in the store, packed. Return the others, and the first job of each request.

        Call `enqueue_loaded` once those have been admitted.
        """
        decode_plain, share, in_store = _plain_record_decoder().decode, SpecInterner().share, self._store.packed
        jobs: list[Job] = []
        known: dict[tuple[bytes, tuple[str, ...]], tuple[Request, list[PackedJob]] | None] = {}
        for block in blocks:
            for place, record in enumerate(records_in(block)):
                try:
                    plain = decode_plain(record) if record[:3] == _NEW_RECORD else None
                except ValidationError:
                    plain = None
                key = None
                if plain and not (spec := plain.spec).program.interactive:
                    key = (bytes(spec.request), spec.inherited)
                    if found := known.get(key):
                        request, followers = found
                        since = plain.submitted if plain.submitted < now else now
                        packed = in_store[plain.id] = PackedJob(plain.id, request, block, place, since, _NO_CLOCK)
                        followers.append(packed)
                        continue
                jobs.append(job := decode_job(record))
                share(job.spec)
                if key and key not in known:
                    known[key] = (job.spec.request, []) if self._joins_class_unchanged(job.spec) else None
        self._loaded = [found for found in known.values() if found and found[1]]
        for request, followers in self._loaded:
            self._store.count_loaded(request, len(followers))
        return jobs

    def _joins_class_unchanged(self, spec: JobSpec) -> bool:
        """Whether this configuration puts a plain job straight in the class of its stored request."""
        scheduler, request = self._scheduler, spec.request
        queue = scheduler.config.queues.get(request.queue)
        return not (
            (queue and queue.scheduling_delay)
            or request.mem_reservation
            or scheduler.config.lowers_reservations
            or request.queue in scheduler.scheduler_state.predicted_queues
            or scheduler.resolver.waiting(spec) is not spec
        )

    def enqueue_loaded(self) -> None:
        for request, followers in self._loaded:
            self._scheduler.pending.classes[request].add_packed(followers)
        self._loaded = []


def _can_pack(job: Job) -> bool:
    spec = job.spec
    return job.state is State.PEND and not (job.indices or spec.sweep or spec.job_group or spec.program.interactive)
