"""Reads a job's failed elements or items in one pass, and groups them by cause."""

import re
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from xce.core import Queries
from xce.explain import finished
from xce.explain.explanation import FailureGroup
from xce.explain.failures.printing import abridged
from xce.model.indices import Indices
from xce.model.job import Job, Term
from xce.model.rerun import RAISED_AFTER, RerunClass
from xce.model.selection import JobRef
from xce.model.sweep import Failure, failures_key
from xce.util.text import one_line

T = TypeVar("T")
Steps = Generator[None, None, T]  # long work, which yields wherever the daemon may serve others

LINES_SHOWN = 10
_LINE_LENGTH = 300
_MESSAGES_COUNTED = 100  # for each ending; further ones count as "other"
_MESSAGES_SHOWN = 3
_RECORDS_IN_STEP = 200
_DIGITS = b"0123456789"  # messages that differ only in numbers are one cause
_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")


@dataclass
class _Group:
    example: str
    stderr: bytes
    numbers: list[range] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(map(len, self.numbers))


@dataclass
class ClassSample:
    """One failed record of a rerun class, with the size and the highest memory use of the class."""

    job: Job
    count: int = 0
    peak_mem: int = 0


class Failures:
    """The failed elements of a job, or the failed items of a sweep."""

    def __init__(self, ref: JobRef, *, with_stderr: bool) -> None:
        self.ref, self._with_stderr = ref, with_stderr
        self.classes: dict[RerunClass, ClassSample] = {}  # a sweep has one for each limit that killed an item
        self._groups: dict[str, dict[bytes | None, _Group]] = {}  # by ending, then by the last line of stderr

    def add_record(self, job: Job) -> None:
        if job.indices and self.ref.indices:
            job = replace(job, indices=job.indices.split(self.ref.indices)[0])
        assert job.outcome
        self._add_to_class(RerunClass.of(job), job, job.count, job.usage.peak_mem if job.usage else 0)
        group = self._group(finished.ending(job), job.outcome.stderr, job.id, job.index)
        group.numbers += job.indices.ranges() if job.indices else [range(1)]

    def add_item(self, sweep: Job, failure: Failure) -> None:
        limit = next((term for term in RAISED_AFTER if term == failure.term), None)
        self._add_to_class(RerunClass(sweep.spec, limit), sweep, 1, 0)
        group = self._group(_item_ending(failure, limit, self._with_stderr), failure.stderr, None, failure.number)
        group.numbers.append(range(failure.number, failure.number + 1))

    def add_unstarted_items(self, sweep: Job, count: int) -> None:
        self._add_to_class(RerunClass(sweep.spec, None), sweep, count, 0)

    def _add_to_class(self, rerun_class: RerunClass, job: Job, count: int, peak_mem: int) -> None:
        sample = self.classes.get(rerun_class) or self.classes.setdefault(rerun_class, ClassSample(job))
        sample.count, sample.peak_mem = sample.count + count, max(sample.peak_mem, peak_mem)

    def _group(self, ending: str, stderr: bytes, job_id: int | None, number: int) -> _Group:
        stderr = stderr if self._with_stderr else b""
        groups = self._groups.setdefault(ending, {})
        # What a job printed last says nothing about why XCE ended it.
        message = (
            stderr.rstrip().rpartition(b"\n")[2].translate(None, _DIGITS) if ending.startswith("it exited") else None
        )
        if message not in groups and len(groups) >= _MESSAGES_COUNTED:
            message = None
        if message not in groups:
            example = f"item {number}" if job_id is None else f"{job_id}[{number}]" if number else str(job_id)
            groups[message] = _Group(example, stderr)
        return groups[message]

    def groups(self) -> list[FailureGroup]:
        """The causes, most common first."""
        found = []
        for ending, by_message in self._groups.items():
            groups = sorted(by_message.items(), key=lambda item: (item[0] is None, -item[1].count))
            shown, rest = groups[:_MESSAGES_SHOWN], [group for _, group in groups[_MESSAGES_SHOWN:]]
            found += [self._described(ending, group) for _, group in shown]
            if rest:
                merged = _Group(rest[0].example, rest[0].stderr, [*chain.from_iterable(g.numbers for g in rest)])
                found.append(self._described(ending + ", with other messages" * (len(groups) > len(shown) + 1), merged))
        return sorted(found, key=lambda group: -group.count)

    def _described(self, ending: str, group: _Group) -> FailureGroup:
        is_numbered = group.numbers != [range(1)]
        numbers = abridged(Indices.of(sorted(chain.from_iterable(group.numbers)))) if is_numbered else ""
        return FailureGroup(ending, group.count, numbers, group.example, _last_lines(group.stderr))


def read_failures(queries: Queries, job: Job, ref: JobRef, *, with_stderr: bool = False) -> Steps[Failures]:
    """Read what has failed of `ref`. `job` is any record of it."""
    failures = Failures(ref, with_stderr=with_stderr)
    if job.progress is None:
        for count, record in enumerate(queries.failed(ref), 1):
            failures.add_record(record)
            if count % _RECORDS_IN_STEP == 0:
                yield
        return failures
    for batch in range(job.progress.batches if job.progress.failed else 0):
        items = msgpack.decode(queries.content(failures_key(job.id, batch)), type=list[Failure])
        for count, failure in enumerate(items):
            failures.add_item(job, failure)
            if count % _RECORDS_IN_STEP == 0:
                yield
    if job.outcome and job.progress.waiting:
        failures.add_unstarted_items(job, sum(span.count for span in job.progress.waiting))
    return failures


def run_to_end(steps: Steps[T]) -> T:
    """Run steps to their end, without a pause."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result


def _item_ending(failure: Failure, limit: Term | None, may_see_detail: bool) -> str:
    if limit:
        return finished.why_ended(limit, "")
    if failure.detail and may_see_detail:
        return one_line(failure.detail[0].lower() + failure.detail[1:].rstrip("."))
    return "it was lost" if failure.exit_code is None else f"it exited with code {failure.exit_code}"


def _last_lines(stderr: bytes) -> list[str]:
    """The last lines as a terminal would leave them, without colours, and with other control characters escaped."""
    text = _COLOURS.sub("", stderr.decode(errors="backslashreplace"))
    lines = [line.rstrip().rpartition("\r")[2] for line in text.split("\n")]
    shown = [one_line(line.expandtabs()) for line in lines if line][-LINES_SHOWN:]
    return [line if len(line) <= _LINE_LENGTH else f"...{line[-_LINE_LENGTH:]}" for line in shown]
