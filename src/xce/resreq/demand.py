"""Derives a requirement's branches, task counts, reservations over time and ignored settings."""

from collections.abc import Iterable
from itertools import chain, pairwise
from math import ceil

from msgspec.structs import replace

from xce.resreq.errors import ResreqError
from xce.resreq.tree import Alternative, Branch, Compound, Primary, Requirement, Span

_WHY_IGNORED = {
    "mps": "XCE starts no MPS server, and gives each GPU to one job",
    "mig": "XCE hands out whole GPUs and does not partition them",
    "gvendor": "GPUs are told apart by gmodel, not by vendor",
    "duration": "GPUs are held until the job ends",
    **dict.fromkeys(("glink", "nvlink"), "GPUs are chosen without regard to the links between them"),
    **dict.fromkeys(("aff", "gtile"), "GPUs are chosen without regard to sockets"),
    "gpack": "each GPU goes to one job, so there is nothing to pack",
    "block": "all of a job's tasks on a host see all of its GPUs there",
}


def branches(requirement: Requirement) -> tuple[Branch, ...]:
    return requirement.branches if isinstance(requirement, Alternative) else (Branch(requirement),)


def primaries(requirement: Requirement) -> list[Primary]:
    if isinstance(requirement, Alternative):
        return [primary for branch in requirement.branches for primary in primaries(branch.requirement)]
    return [term.primary for term in requirement.terms] if isinstance(requirement, Compound) else [requirement]


def terms(
    requirement: Primary | Compound, tasks_range: tuple[int, int] | None, hosts: int | None = None
) -> list[tuple[Primary, int, int]]:
    """Return each simple requirement with its minimum and maximum tasks, given -n and -nnodes."""
    if isinstance(requirement, Primary):
        if hosts:
            span = requirement.span
            tile = span.size if span and span.kind == "ptile" else None
            tasks_range = tasks_range or (hosts * (tile or 1),) * 2
            requirement = requirement if tile else replace(requirement, span=Span("hosts", hosts))
        return [_in_blocks(requirement, *(tasks_range or (1, 1)))]
    counted = [_in_blocks(term.primary, term.count, term.count) for term in requirement.terms if term.count]
    total = sum(least for _, least, _ in counted)
    last = requirement.terms[-1]
    if last.count is not None:
        if tasks_range and not tasks_range[0] <= total <= tasks_range[1]:
            raise _mismatch(f"The terms add up to {total} tasks, but -n asks for {_range_text(*tasks_range)}.")
        return counted
    if tasks_range is None:
        raise _mismatch("The last term has no count, so -n must give the number of tasks.")
    if tasks_range[1] <= total:
        raise _mismatch(
            f"The counted terms take {total} tasks, so -n {_range_text(*tasks_range)} leaves none for the last."
        )
    return [*counted, _in_blocks(last.primary, max(1, tasks_range[0] - total), tasks_range[1] - total)]


def _in_blocks(primary: Primary, least: int, most: int) -> tuple[Primary, int, int]:
    block = primary.span.size if primary.span and primary.span.kind == "block" else None
    if block is None:
        return primary, least, most
    if most - most % block < least:
        tasks = _range_text(least, most)
        raise ResreqError(f"Error in span section. Blocks of {block} tasks cannot make up a task count of {tasks}.")
    return primary, least + -least % block, most - most % block


def _mismatch(message: str) -> ResreqError:
    return ResreqError(f"Bad resource requirement. {message}")


def _range_text(least: int, most: int) -> str:
    return str(least) if least == most else f"{least},{most}"


def amount_at(phases: Iterable[tuple[int, int | None, bool]], elapsed: float) -> int:
    """Return the amount reserved `elapsed` seconds into a run, given each phase's amount, duration and decay."""
    elapsed = max(elapsed, 0)
    for (amount, duration, decay), (following, _, _) in pairwise(chain(phases, [(0, None, False)])):
        if duration is None:
            return amount
        if elapsed < duration:
            return following + ceil((amount - following) * (1 - elapsed / duration)) if decay else amount
        elapsed -= duration
    return 0


def unhonoured(requirement: Requirement) -> list[str]:
    """A sentence for each setting that was read but has no effect."""
    settings = dict.fromkeys(text for primary in primaries(requirement) for _, text in primary.unhonoured)
    return [f"{text} has no effect: {_WHY_IGNORED[text.partition('=')[0]]}." for text in settings]
