"""Templates for requests that differ only in their amount of memory.

Sessions skip most classes of a long queue by their bounds alone. A template gives those bounds, so a class is compiled
only when a session tries it or a user asks about it.
"""

import math
import re
from collections import Counter
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from xce.core.scheduler.placement.allocators import Parallel, Serial
from xce.core.scheduler.queue.bounds import Needs, Profile, Profiles, longest_run
from xce.core.scheduler.request.compiled import CompiledRequest
from xce.core.scheduler.state import SchedulerState
from xce.model.errors import XceError
from xce.model.spec import COMPILED_FIELDS, Request

MIN_VARIANTS = 8  # a template is made at so many requests, since it costs three compilations
_MAX_TEMPLATES = 16_384
_MAX_TEXT = 1000  # characters
_MAX_MEGABYTES = 2**30

# The amount in `rusage[mem=4G]` or `select[mem>4G]`.
_AMOUNT = re.compile(r"(\bmem(?:=|>=?))([1-9][0-9]{0,8}(?:[MG]B?)?)(?=[\],:]|/(?:task|host|job)| *&&)")
_UNSUITABLE = re.compile(r"""\bmem\b|['"]""", re.IGNORECASE)  # in the rest of the text
_other_fields = attrgetter(*(name for name in COMPILED_FIELDS if name != "requirements"))


class Template(NamedTuple):
    """What requests that differ only in their amount of memory have in common."""

    compiled: CompiledRequest  # for 1 MB
    profile: Profile
    needs: list[tuple[float, float]]  # after the run time, each as a fixed part and a part for each MB

    def bounds(self, request: Request, megabytes: int) -> tuple[Profile, Needs]:
        return self.profile, (longest_run(request), *[fixed + rate * megabytes for fixed, rate in self.needs])


class Templates:
    """The templates of one version of the configuration."""

    def __init__(self, state: SchedulerState, profiles: Profiles) -> None:
        self._state, self._profiles = state, profiles
        self._has_plugin = any(type(each) not in (Serial, Parallel) for each in state.plugins.allocators)
        self._templates: dict[tuple[object, ...], Template | None] = {}
        self._seen: Counter[tuple[object, ...]] = Counter()

    def find(self, request: Request) -> tuple[Template, int] | None:
        """A request's template and its MB of memory, if it has one. Such a request is sure to compile."""
        text = "\0".join(request.requirements)
        if self._has_plugin or len(text) > _MAX_TEXT:
            return None
        parts = _AMOUNT.split(text)  # other text, an operator with its name, an amount, and so on
        if len(set(parts[2::3])) != 1:
            return None
        megabytes = int(parts[2].rstrip("MGB")) * (1024 if "G" in parts[2] else 1)
        del parts[2::3]
        key = (_other_fields(request), self._state.limits.quotas(request), longest_run(request) == math.inf, *parts)
        if key not in self._templates:
            if len(self._seen) >= _MAX_TEMPLATES:
                self._templates, self._seen = {}, Counter()
            self._seen[key] += 1
            if self._seen[key] < MIN_VARIANTS:
                return None
            self._templates[key] = None if _UNSUITABLE.search(" ".join(parts[::2])) else self._make(request)
        template = self._templates[key]
        return (template, megabytes) if template and megabytes <= _MAX_MEGABYTES else None

    def _make(self, request: Request) -> Template | None:
        """Compile the request for three amounts. None unless its needs are linear in the amount.

        With one alternative, each need is the largest of some linear functions, so three points on a line prove that.
        """
        if self._state.compiler.derives_tasks(request):  # bqueues would compile every such request at once
            return None
        try:
            each = [self._state.compiler.compile(_with_memory(request, amount)) for amount in (1, 2, _MAX_MEGABYTES)]
        except XceError:
            return None
        (profile, one), (_, two), largest = (self._profiles.of(request, compiled) for compiled in each)
        if profile is None or profile.volatile or len(each[0].terms) > 1:
            return None
        needs = [(2 * first - second, second - first) for first, second in zip(one[1:], two[1:], strict=False)]
        template = Template(each[0], profile, needs)
        return template if template.bounds(request, _MAX_MEGABYTES) == largest else None


def _with_memory(request: Request, megabytes: int) -> Request:
    texts = tuple(_AMOUNT.sub(rf"\g<1>{megabytes}", text) for text in request.requirements)
    return replace(request, requirements=texts)
