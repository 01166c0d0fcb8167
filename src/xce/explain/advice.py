"""Finds the smallest changes that start a job now. Each is verified on a copy, by its own command and a session."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from xce.commands import registry
from xce.commands.effects import Call
from xce.config.resolver import JobPolicy
from xce.core import Controller
from xce.explain import job_groups
from xce.explain.context import ExplainContext
from xce.explain.estimates import has_started, report_end
from xce.explain.explanation import Advice
from xce.explain.relaxations import Relaxation, bmod_options, on_or_off, reserved_memory
from xce.model.job import State
from xce.model.reasons import Code, Reason
from xce.model.spec import Request
from xce.resreq import format_amount
from xce.util.text import capitalised, counted, duration, listed

InCopy = Callable[[Callable[[], str]], str]
Setting = Mapping[Relaxation, int]  # the chosen value of each relaxation that is applied

_QUEUES_ADVISED = 2
_NOT_STARTED = ""  # what a trial returns for a job that does not start; else the number of jobs that it preempts
_DROPPABLE = {
    Code.BEGIN_TIME: ("drop its begin time", "-bn"),
    Code.DEPENDENCY_NEVER: ("drop its dependency", "-wn"),
}
_NO_ADVICE = frozenset({Code.DEPENDENCY, Code.PREEMPTING})  # running before its input is ready would do harm


class OutOfTime(Exception):
    """The search for advice has used up its time."""


class Advisor:
    """Searches for `bmod`, `bresume` and `btop` commands that would start one pending job."""

    def __init__(
        self,
        controller: Controller,
        context: ExplainContext,
        reasons: list[Reason],
        in_copy: InCopy,
        is_late: Callable[[], bool],
    ) -> None:
        self._controller, self._context, self._in_copy, self._is_late = controller, context, in_copy, is_late
        self._inspector, self._request = controller.inspector, context.job.spec.request
        self._codes = {reason.code for reason in reasons}
        self._full_groups = job_groups.full_groups(controller, reasons)
        self._dropped = [dropped for code, dropped in _DROPPABLE.items() if code in self._codes]
        self._trials: dict[tuple[str, ...], str] = {}
        self.was_cut_short = False

    def advise(self, relaxations: list[Relaxation]) -> list[Advice]:
        found: list[Advice] = []
        try:
            found.extend(self._advice(relaxations))  # what was verified in time is kept
        except OutOfTime:
            self.was_cut_short = True
        return found

    def to_fit_at_all(self, relaxations: list[Relaxation]) -> Advice | None:
        """A change with which the idle cluster could run the job, though it may have to wait."""

        def could_run(setting: Setting) -> bool:
            request = self._relaxed(setting)
            return self._is_safe(request) and self._inspector.fits_idle(request)

        with suppress(OutOfTime):
            singles = (self._smallest(could_run, could_run, {}, relaxation) for relaxation in relaxations)
            if setting := next(filter(None, singles), None) or self._combined(could_run, could_run, {}, relaxations):
                options = bmod_options(self._request, self._relaxed(setting))
                text = listed([relaxation.describe(value) for relaxation, value in setting.items()])
                return Advice(text, shlex.join(["bmod", *options, self._context.job.label]))
        return None

    def _advice(self, relaxations: list[Relaxation]) -> Iterator[Advice]:
        job, label = self._context.job, self._context.job.label
        if self._codes & _NO_ADVICE:
            return
        if job.state is State.PSUSP:
            yield from self._verified("release it", ["bresume", label])
            return
        if Code.ARRAY_LIMIT in self._codes:
            more = sum(self._context.elements.get(state, 0) for state in (State.RUN, State.USUSP, State.SSUSP)) + 1
            yield from self._verified(f"let its array run {more:,} at once", ["bmod", "-J", f"%{more}", str(job.id)])
            return
        if self._full_groups:
            yield from self._raise_group_limit()
            return
        if self._fits({}) and self._starts({}):
            yield from self._advice_for({}) if self._dropped else ()
            return
        queues = [on_or_off(f"move it to queue {name}", partial(_in_queue, name)) for name in self._other_queues()]
        settings: list[Setting] = []
        for relaxation in [*reversed(relaxations), *queues]:
            if sum(not setting.keys().isdisjoint(queues) for setting in settings) == _QUEUES_ADVISED:
                break
            if setting := self._smallest(self._fits, self._starts, {}, relaxation):
                settings.append(setting)
                yield from self._advice_for(setting)
        if self._codes & {Code.ORDER, Code.RESERVED} and self._inspector.has_other_requests(self._request):
            yield from self._verified("put it before your other jobs", ["btop", str(self._context.first)])
        for base in [] if settings else [{}, *({queue: 1} for queue in queues)]:
            if setting := self._combined(self._fits, self._starts, base, relaxations):
                yield from self._advice_for(setting)
                break

    def _raise_group_limit(self) -> Iterator[Advice]:
        group = self._full_groups[0]
        trials = (
            self._verified(f"let job group {group.path} run {limit:,} at once", ["bgmod", "-L", str(limit), group.path])
            for limit in job_groups.limits_to_try(self._controller, self._context.job, group)
        )
        return islice(chain.from_iterable(trials), 1)

    def _other_queues(self) -> list[str]:
        """The other queues, nearest in priority first: a queue that ranks far higher is seldom meant for this job."""
        queues, own = self._controller.config.queues, self._request.queue
        priority = queues[own].priority if own in queues else 0
        return sorted(queues.keys() - {own}, key=lambda name: (abs(queues[name].priority - priority), name))

    # Searching. Every setting that passes `full_test` also passes the cheaper `quick_test`.

    def _smallest(
        self,
        quick_test: Callable[[Setting], bool],
        full_test: Callable[[Setting], bool],
        base: Setting,
        relaxation: Relaxation,
    ) -> Setting | None:
        """The smallest step of one relaxation that passes `full_test`, by binary search."""
        values = relaxation.values

        def passes(test: Callable[[Setting], bool], value: int) -> bool:
            return test({**base, relaxation: value})

        first = bisect_left(values, True, key=partial(passes, quick_test))
        if first < len(values) and not passes(full_test, values[first]):
            if not passes(full_test, values[-1]):
                return None
            first = bisect_left(values, True, first + 1, key=partial(passes, full_test))
        return {**base, relaxation: values[first]} if first < len(values) else None

    def _combined(
        self,
        quick_test: Callable[[Setting], bool],
        full_test: Callable[[Setting], bool],
        base: Setting,
        relaxations: list[Relaxation],
    ) -> Setting | None:
        """Apply every relaxation in full, then take each back as far as the others allow."""
        setting: Setting = {**base, **{relaxation: relaxation.values[-1] for relaxation in relaxations}}
        if len(setting) < 2 or not (quick_test(setting) and full_test(setting)):
            return None
        for relaxation in relaxations:
            others = {other: value for other, value in setting.items() if other is not relaxation}
            setting = (
                others
                if quick_test(others) and full_test(others)
                else self._smallest(quick_test, full_test, others, relaxation) or setting
            )
        return setting

    def _relaxed(self, setting: Setting) -> Request:
        if self._is_late():
            raise OutOfTime
        request = self._as_typed(setting)
        return replace(request, **self._queue_limits(request))

    def _as_typed(self, setting: Setting) -> Request:
        request = self._request
        for relaxation, value in setting.items():
            request = relaxation.apply(request, value)
        return request

    def _queue_limits(self, request: Request) -> dict[str, Any]:
        """The limits that another queue fills in, where the job's owner has given none."""
        if request.queue == self._request.queue:
            return {}
        submitted = self._context.job.spec.as_submitted().request
        filled, _ = self._policy(request).filled_in(submitted)
        queue_limits = {"run_limit": filled.run_limit, "mem_limit": filled.mem_limit}
        return {
            name: limit
            for name, limit in queue_limits.items()
            if getattr(submitted, name) is None and getattr(request, name) == getattr(self._request, name)
        }

    def _policy(self, request: Request) -> JobPolicy:
        config = self._controller.config
        return JobPolicy(config.queues[request.queue], config.applications.get(request.application))

    def _tightened(self, setting: Setting) -> dict[str, Any]:
        limits = self._queue_limits(self._as_typed(setting)).items()
        return {name: limit for name, limit in limits if limit and limit < (getattr(self._request, name) or math.inf)}

    def _is_safe(self, request: Request) -> bool:
        """Whether it is valid, and keeps the memory that earlier runs have needed."""
        if not (terms := self._inspector.terms(request)):
            return False
        memory = reserved_memory(terms)
        return memory >= min(self._context.earlier.peak_mem, reserved_memory(self._inspector.terms(self._request)))

    def _fits(self, setting: Setting) -> bool:
        request = self._relaxed(setting)
        if not self._is_safe(request):
            return False
        tightened, earlier = self._tightened(setting), self._context.earlier
        if (
            tightened.get("run_limit", math.inf) < earlier.longest
            or tightened.get("mem_limit", math.inf) < earlier.peak_mem
        ):
            return False
        longest = self._policy(request).maxima.get("run_limit")
        return not (longest and (request.run_limit or 0) > longest.value) and self._inspector.fits_now(request)

    # Verifying

    def _bmod(self, setting: Setting) -> list[str]:
        options = [*(option for _, option in self._dropped), *bmod_options(self._request, self._as_typed(setting))]
        return ["bmod", *options, self._context.job.label] if options else []

    def _starts(self, setting: Setting) -> bool:
        return self._trial(self._bmod(setting)) != _NOT_STARTED

    def _trial(self, argv: list[str]) -> str:
        if tuple(argv) not in self._trials:
            if self._is_late():
                raise OutOfTime
            self._trials[tuple(argv)] = self._in_copy(partial(_run_trial, self._controller, self._context, argv))
        return self._trials[tuple(argv)]

    def _text(self, setting: Setting) -> str:
        text = listed(
            [
                *(text for text, _ in self._dropped),
                *(relaxation.describe(value) for relaxation, value in setting.items()),
            ]
        )
        limits = [
            duration(limit) if name == "run_limit" else f"{format_amount('mem', limit)} of memory"
            for name, limit in self._tightened(setting).items()
        ]
        return f"{text} (that queue limits it to {listed(limits)})" if limits else text

    def _advice_for(self, setting: Setting) -> Iterator[Advice]:
        return self._verified(self._text(setting), self._bmod(setting))

    def _verified(self, text: str, argv: list[str]) -> Iterator[Advice]:
        if (displaced := self._trial(argv)) != _NOT_STARTED:
            cost = f", which preempts {counted(int(displaced), 'job')}" if int(displaced) else ""
            yield Advice(capitalised(text) + cost, shlex.join(argv))


def _in_queue(name: str, request: Request) -> Request:
    return replace(request, queue=name)


def _run_trial(controller: Controller, context: ExplainContext, argv: list[str]) -> str:
    element = context.first
    if argv and not _run_command(controller, context.job.spec.request.user, argv):
        return _NOT_STARTED
    controller.drain()
    controller.schedule(lambda: has_started(controller, element))
    label = str(element)
    victims = [job for job in controller.drain()[0].jobs if job.run and job.events and job.events[-1].by == label]
    if leaving := [job for job in victims if job.ending]:
        for job in leaving:
            report_end(controller, job)
        controller.schedule(lambda: has_started(controller, element))
    return str(len(victims)) if has_started(controller, element) else _NOT_STARTED


def _run_command(controller: Controller, user: str, argv: list[str]) -> bool:
    steps = registry.run(Call(argv[0], argv[1:], user, ""), controller)
    try:
        while True:
            next(steps)
    except StopIteration as ended:
        return bool(ended.value == 0)
