"""Changes part of a requirement and keeps the rest."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from xce.resreq.bare_sizes import with_size_unit
from xce.resreq.errors import ResreqError
from xce.resreq.merging import effective
from xce.resreq.printing import canonical
from xce.resreq.tree import Alternative, Compound, Phase, Primary, Requirement, Usage


def map_primaries(requirement: Requirement, change: Callable[[Primary], Primary]) -> Requirement:
    """Apply `change` to each simple requirement in it."""
    if isinstance(requirement, Alternative):
        branches = [replace(each, requirement=map_primaries(each.requirement, change)) for each in requirement.branches]
        return Alternative(tuple(branches))
    if isinstance(requirement, Compound):
        return replace(requirement, terms=tuple(replace(t, primary=change(t.primary)) for t in requirement.terms))
    return change(requirement)


def with_memory(texts: Sequence[str], amount: int) -> tuple[str, ...]:
    """A job's -R options, merged, with `amount` bytes of memory reserved in every branch, term and option.

    It replaces an earlier amount and its duration, but keeps its scope, such as /task. Invalid options are returned
    unchanged, for admission to reject.
    """

    def reserve(option: tuple[Usage, ...]) -> tuple[Usage, ...]:
        scope = next((usage.scope for usage in option if usage.resource == "mem"), None)
        return (Usage("mem", (Phase(amount),), scope), *(usage for usage in option if usage.resource != "mem"))

    def change(primary: Primary) -> Primary:
        return replace(primary, rusage=tuple(dict.fromkeys(map(reserve, primary.rusage or [()]))))

    try:
        return (with_size_unit(canonical(map_primaries(effective(texts), change)), "MB"),)
    except ResreqError:
        return tuple(texts)
