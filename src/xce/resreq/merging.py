"""Merges a job's -R options, its -gpu string, and its profile's and queue's requirements into one."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from msgspec.structs import replace

from xce.resreq.errors import ResreqError
from xce.resreq.names import GPUS, Known
from xce.resreq.parsing.expressions import conjunction
from xce.resreq.parsing.grammar import MAX_LENGTH
from xce.resreq.parsing.parser import parse, parse_gpu
from xce.resreq.parsing.rusage import MAX_OPTIONS
from xce.resreq.tree import Alternative, Compound, OrderKey, Primary, Requirement, Usage

MAX_STRINGS = 4096

_SINGLE_SECTIONS = ("span", "cu", "affinity")


def effective(
    job: Sequence[str], gpu: str | None = None, queue: str = "", known: Known | None = None, application: str = ""
) -> Requirement:
    """Return the job's effective requirement. -R takes precedence over -gpu, then the profile, then the queue."""
    return merged(job, gpu, queue, partial(parse, known=known), application)


def merged(
    job: Sequence[str], gpu: str | None, queue: str, read: Callable[[str], Requirement], application: str = ""
) -> Requirement:
    """As `effective`, with the caller's parser."""
    texts = [text for text in job if text.strip()]
    requirement, is_given = _job_requirement(texts, read), bool(texts)
    defaults = [] if gpu is None else [parse_gpu(gpu)]
    for text in filter(str.strip, (application, queue)):
        if isinstance(level := read(text), Primary):
            defaults.append(level)
        elif not is_given:  # a compound or an alternative cannot be merged, so any requirement above it replaces it
            requirement = level
        is_given = True
    return reduce(_with_defaults, defaults, requirement)


def _job_requirement(texts: list[str], read: Callable[[str], Requirement]) -> Requirement:
    if len(texts) == 1:
        return read(texts[0])
    if len(texts) > MAX_STRINGS or sum(map(len, texts)) > MAX_LENGTH:
        raise ResreqError(
            f"Bad resource requirement. A job may have {MAX_STRINGS:,} -R options of {MAX_LENGTH:,} characters in all."
        )
    primaries: list[Primary] = []
    single: dict[str, object] = {}
    for text in texts:
        primary = read(text)
        if not isinstance(primary, Primary):
            raise ResreqError("Bad resource requirement. A compound or an alternative must be the only -R.", text, 0)
        for name in _SINGLE_SECTIONS:
            if (section := getattr(primary, name)) and single.setdefault(name, section) != section:
                message = f'Error near "{name}" : duplicate section. An earlier -R has a different one.'
                raise ResreqError(message, text, text.lower().rfind(name))
        primaries.append(primary)
    together = reduce(_merge_job_strings, (replace(primary, select=None) for primary in primaries), Primary())
    return replace(together, select=conjunction(primary.select for primary in primaries))


def _with_defaults(requirement: Requirement, defaults: Primary) -> Requirement:
    if defaults == Primary():
        return requirement
    if isinstance(requirement, Alternative):
        return Alternative(
            tuple(replace(b, requirement=_with_defaults(b.requirement, defaults)) for b in requirement.branches)
        )
    if isinstance(requirement, Compound):
        # Terms usually run on different kinds of host, so the queue's `same[]` does not apply.
        defaults = replace(defaults, same=())
        terms = tuple(replace(term, primary=_with_defaults(term.primary, defaults)) for term in requirement.terms)
        return replace(requirement, terms=terms)
    return _merge(requirement, defaults, requirement.order or defaults.order, _inherit)


def _merge_job_strings(first: Primary, second: Primary) -> Primary:
    named = {key.name for key in first.order}
    return _merge(first, second, first.order + tuple(k for k in second.order if k.name not in named), _larger)


def _merge(
    first: Primary, second: Primary, order: tuple[OrderKey, ...], combine: Callable[[Usage, Usage], Usage]
) -> Primary:
    notes = {(section, text.partition("=")[0]): text for section, text in second.unhonoured + first.unhonoured}
    return Primary(
        select=conjunction((first.select, second.select)),
        order=order,
        rusage=_merge_options(first, second, combine),
        span=first.span or second.span,
        same=tuple(dict.fromkeys(first.same + second.same)),
        cu=first.cu or second.cu,
        affinity=first.affinity or second.affinity,
        unhonoured=tuple((section, text) for (section, _), text in sorted(notes.items())),
    )


def _merge_options(
    first: Primary, second: Primary, combine: Callable[[Usage, Usage], Usage]
) -> tuple[tuple[Usage, ...], ...]:
    """Combine each `||` option of one rusage with each of the other, in the first's order of preference."""
    if not (first.rusage and second.rusage):
        return first.rusage or second.rusage
    if len(first.rusage) * len(second.rusage) > MAX_OPTIONS:
        raise ResreqError(f'Error in rusage section. Merged, there would be more than {MAX_OPTIONS} "||" options.')
    options = []
    for ours in first.rusage:
        for theirs in second.rusage:
            usages = {usage.resource: usage for usage in ours}
            for usage in theirs:
                usages[usage.resource] = combine(usages[usage.resource], usage) if usage.resource in usages else usage
            options.append(tuple(usages.values()))
    return tuple(dict.fromkeys(options))


def _larger(first: Usage, second: Usage) -> Usage:
    return _with_gpu_kind(first, second) if first.amount > second.amount else _with_gpu_kind(second, first)


def _inherit(own: Usage, default: Usage) -> Usage:
    if own.phases[0].duration is None and len(default.phases) == 1:
        own = replace(own, phases=(replace(default.phases[0], amount=own.amount),))
    return _with_gpu_kind(own, default)


def _with_gpu_kind(usage: Usage, other: Usage) -> Usage:
    if usage.resource != GPUS:
        return usage
    return replace(usage, gpu_model=usage.gpu_model or other.gpu_model, gpu_memory=usage.gpu_memory or other.gpu_memory)
