"""The smallest changes that start a job now. Each is proved by running its very command, then a session, on a copy."""

import math
import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from xce.commands import registry
from xce.commands.effects import Call
from xce.core import Controller
from xce.explain.context import ExplainContext
from xce.explain.estimates import end, has_started
from xce.explain.explanation import Advice
from xce.explain.relaxations import Relaxation, bmod_options, reserved_memory, switch
from xce.model.job import State
from xce.model.reasons import Code, Reason
from xce.model.spec import Request
from xce.resreq import format_amount
from xce.util.text import capitalised, counted, duration, listed

InCopy = Callable[[Callable[[], str]], str]
Setting = Mapping[Relaxation, int]  # the value of each knob that is turned

_QUEUES_ADVISED = 2
_STAYS = ""  # what a trial returns for a job that does not start; else the number of jobs that it displaces
_LIFTED = {
    Code.BEGIN_TIME: ("drop its begin time", "-bn"),
    Code.DEPENDENCY_NEVER: ("drop its dependency", "-wn"),
}
_UNMOVABLE = frozenset({Code.DEPENDENCY, Code.PREEMPTING})  # running before its input is ready would do harm


class OutOfTime(Exception):
    pass


class Advisor:
    def __init__(
        self,
        controller: Controller,
        case: ExplainContext,
        reasons: list[Reason],
        in_copy: InCopy,
        is_late: Callable[[], bool],
    ) -> None:
        self._controller, self._case, self._in_copy, self._is_late = controller, case, in_copy, is_late
        self._inspector, self._request = controller.inspector, case.job.spec.request
        self._codes = {reason.code for reason in reasons}
        self._lifted = [lifted for code, lifted in _LIFTED.items() if code in self._codes]
        self._trials: dict[tuple[str, ...], str] = {}
        self.was_cut_short = False

    def advise(self, knobs: list[Relaxation]) -> list[Advice]:
        found: list[Advice] = []
        try:
            found.extend(self._advice(knobs))  # what was proved in time stays
        except OutOfTime:
            self.was_cut_short = True
        return found

    def to_fit_at_all(self, knobs: list[Relaxation]) -> Advice | None:
        """A change with which the idle cluster could run the job, though it may have to wait."""

        def could_run(setting: Setting) -> bool:
            request = self._turned(setting)
            return self._is_safe(request) and self._inspector.fits_idle(request)

        with suppress(OutOfTime):
            singles = (self._least(could_run, could_run, {}, knob) for knob in knobs)
            if setting := next(filter(None, singles), None) or self._together(could_run, could_run, {}, knobs):
                options = bmod_options(self._request, self._turned(setting))
                text = listed([knob.describe(value) for knob, value in setting.items()])
                return Advice(text, shlex.join(["bmod", *options, self._case.job.label]))
        return None

    def _advice(self, knobs: list[Relaxation]) -> Iterator[Advice]:
        job, label = self._case.job, self._case.job.label
        if self._codes & _UNMOVABLE:
            return
        if job.state is State.PSUSP:
            yield from self._proved("release it", ["bresume", label])
            return
        if Code.ARRAY_LIMIT in self._codes:
            more = sum(self._case.elements.get(state, 0) for state in (State.RUN, State.USUSP, State.SSUSP)) + 1
            yield from self._proved(f"let its array run {more:,} at once", ["bmod", "-J", f"%{more}", str(job.id)])
            return
        if self._fits({}) and self._starts({}):
            yield from self._advice_for({}) if self._lifted else ()
            return
        queues = [switch(f"move it to queue {name}", partial(_in_queue, name)) for name in self._other_queues()]
        settings: list[Setting] = []
        for knob in [*reversed(knobs), *queues]:
            if sum(not setting.keys().isdisjoint(queues) for setting in settings) == _QUEUES_ADVISED:
                break
            if setting := self._least(self._fits, self._starts, {}, knob):
                settings.append(setting)
                yield from self._advice_for(setting)
        if self._codes & {Code.ORDER, Code.RESERVED} and self._inspector.has_other_requests(self._request):
            yield from self._proved("put it before your other jobs", ["btop", str(self._case.first)])
        for base in [] if settings else [{}, *({queue: 1} for queue in queues)]:
            if setting := self._together(self._fits, self._starts, base, knobs):
                yield from self._advice_for(setting)
                break

    def _other_queues(self) -> list[str]:
        """The nearest in priority first: a queue that ranks far higher is seldom meant for this job."""
        queues, own = self._controller.config.queues, self._request.queue
        priority = queues[own].priority if own in queues else 0
        return sorted(queues.keys() - {own}, key=lambda name: (abs(queues[name].priority - priority), name))

    # Searching. `may` is a quick test that every answer passes; `does` is the proof.

    def _least(
        self, may: Callable[[Setting], bool], does: Callable[[Setting], bool], base: Setting, knob: Relaxation
    ) -> Setting | None:
        """Turn one knob no further than it takes. Whatever is returned has passed `does`."""
        values = knob.values

        def passes(test: Callable[[Setting], bool], value: int) -> bool:
            return test({**base, knob: value})

        first = bisect_left(values, True, key=partial(passes, may))
        if first < len(values) and not passes(does, values[first]):
            if not passes(does, values[-1]):
                return None
            first = bisect_left(values, True, first + 1, key=partial(passes, does))
        return {**base, knob: values[first]} if first < len(values) else None

    def _together(
        self, may: Callable[[Setting], bool], does: Callable[[Setting], bool], base: Setting, knobs: list[Relaxation]
    ) -> Setting | None:
        """Turn every knob all the way, then each back as far as the others allow."""
        setting: Setting = {**base, **{knob: knob.values[-1] for knob in knobs}}
        if len(setting) < 2 or not (may(setting) and does(setting)):
            return None
        for knob in knobs:
            others = {other: value for other, value in setting.items() if other is not knob}
            setting = others if may(others) and does(others) else self._least(may, does, others, knob) or setting
        return setting

    def _turned(self, setting: Setting) -> Request:
        if self._is_late():
            raise OutOfTime
        request = self._as_typed(setting)
        return replace(request, **self._imposed(request))

    def _as_typed(self, setting: Setting) -> Request:
        request = self._request
        for knob, value in setting.items():
            request = knob.turn(request, value)
        return request

    def _imposed(self, request: Request) -> dict[str, Any]:
        """The limits that another queue fills in, where the job's owner has given none."""
        if request.queue == self._request.queue:
            return {}
        queue, asked = self._controller.config.queues[request.queue], self._case.job.spec.as_submitted().request
        its_own = {
            "run_limit": queue.default_run_limit or queue.max_run_limit,
            "mem_limit": queue.default_mem_limit or queue.max_mem_limit,
        }
        return {
            name: limit
            for name, limit in its_own.items()
            if getattr(asked, name) is None and getattr(request, name) == getattr(self._request, name)
        }

    def _tightened(self, setting: Setting) -> dict[str, Any]:
        imposed = self._imposed(self._as_typed(setting)).items()
        return {name: limit for name, limit in imposed if limit and limit < (getattr(self._request, name) or math.inf)}

    def _is_safe(self, request: Request) -> bool:
        """Whether it is valid, and keeps the memory that earlier runs have needed."""
        if not (terms := self._inspector.terms(request)):
            return False
        memory = reserved_memory(terms)
        return memory >= min(self._case.earlier.peak_mem, reserved_memory(self._inspector.terms(self._request)))

    def _fits(self, setting: Setting) -> bool:
        request = self._turned(setting)
        if not self._is_safe(request):
            return False
        tightened, earlier = self._tightened(setting), self._case.earlier
        if (
            tightened.get("run_limit", math.inf) < earlier.longest
            or tightened.get("mem_limit", math.inf) < earlier.peak_mem
        ):
            return False
        longest = self._controller.config.queues[request.queue].max_run_limit
        return not (longest and (request.run_limit or 0) > longest) and self._inspector.fits_now(request)

    # Proving

    def _bmod(self, setting: Setting) -> list[str]:
        options = [*(option for _, option in self._lifted), *bmod_options(self._request, self._as_typed(setting))]
        return ["bmod", *options, self._case.job.label] if options else []

    def _starts(self, setting: Setting) -> bool:
        return self._trial(self._bmod(setting)) != _STAYS

    def _trial(self, words: list[str]) -> str:
        if tuple(words) not in self._trials:
            if self._is_late():
                raise OutOfTime
            self._trials[tuple(words)] = self._in_copy(partial(_try, self._controller, self._case, words))
        return self._trials[tuple(words)]

    def _text(self, setting: Setting) -> str:
        text = listed([*(text for text, _ in self._lifted), *(knob.describe(value) for knob, value in setting.items())])
        limits = [
            duration(limit) if name == "run_limit" else f"{format_amount('mem', limit)} of memory"
            for name, limit in self._tightened(setting).items()
        ]
        return f"{text} (that queue limits it to {listed(limits)})" if limits else text

    def _advice_for(self, setting: Setting) -> Iterator[Advice]:
        return self._proved(self._text(setting), self._bmod(setting))

    def _proved(self, text: str, words: list[str]) -> Iterator[Advice]:
        if (displaced := self._trial(words)) != _STAYS:
            cost = f", which preempts {counted(int(displaced), 'job')}" if int(displaced) else ""
            yield Advice(capitalised(text) + cost, shlex.join(words))


def _in_queue(name: str, request: Request) -> Request:
    return replace(request, queue=name)


def _try(controller: Controller, case: ExplainContext, words: list[str]) -> str:
    element = case.first
    if words and not _obey(controller, case.job.spec.request.user, words):
        return _STAYS
    controller.drain()
    controller.schedule(lambda: has_started(controller, element))
    label = str(element)
    victims = [job for job in controller.drain()[0].jobs if job.run and job.events and job.events[-1].by == label]
    if leaving := [job for job in victims if job.ending]:
        for job in leaving:
            end(controller, job)
        controller.schedule(lambda: has_started(controller, element))
    return str(len(victims)) if has_started(controller, element) else _STAYS


def _obey(controller: Controller, user: str, words: list[str]) -> bool:
    steps = registry.run(Call(words[0], words[1:], user, ""), controller)
    try:
        while True:
            next(steps)
    except StopIteration as ended:
        return bool(ended.value == 0)
