"""Explains a wait for a licence: who holds its tokens besides running jobs, and how current the numbers are."""

from collections.abc import Iterator

from xce.core import Queries
from xce.core.scheduler.inspect import quantity
from xce.explain.text import Clock
from xce.model.job import Job
from xce.model.licences import LicenceStatus, OtherHolder
from xce.model.reasons import Code, Reason
from xce.resreq import format_amount
from xce.util.text import counted

_HOLDERS_SHOWN = 10  # of each licence
_ABOUT_AMOUNTS = (Code.SHARED, Code.LICENCE_SERVER, Code.SELECT)


def lacking(queries: Queries, reasons: list[Reason]) -> list[LicenceStatus]:
    """The licences that these reasons are about."""
    names = {name for reason in reasons if reason.code in _ABOUT_AMOUNTS for name in reason.subject.split()}
    return [status for status in queries.licences() if status.resource in names]


def other_holders(queries: Queries, licences: list[LicenceStatus]) -> Iterator[OtherHolder]:
    for status in licences:
        holders = queries.other_licence_holders(status.resource)
        yield from holders[:_HOLDERS_SHOWN]
        if rest := holders[_HOLDERS_SHOWN:]:
            tokens = sum(holder.tokens for holder in rest)
            yield OtherHolder(status.resource, "", "", tokens, f"with {counted(len(rest), 'more holder')}")


def notes(licences: list[LicenceStatus], reasons: list[Reason], clock: Clock) -> Iterator[str]:
    for status in licences:
        name = status.resource
        if status.problem and not any(status.problem in reason.text for reason in reasons):
            yield f"No {name} counts as free, because {status.problem}."
        if status.polled is not None and status.problem:
            yield f"The licence server of {name} last answered at {clock.at(status.polled)}."
        elif status.polled is not None:
            yield (
                f"Of {status.issued:,} {name} at {clock.at(status.polled)}, jobs have checked out {status.in_use:,g} "
                f"and reserved {status.reserved:,g} more, and others hold {status.others:,g}."
            )
            if status.warning:
                yield f"Some may be missing, because {status.warning}."


def unused(job: Job) -> Iterator[str]:
    """Notes on the tokens that a started job reserved, and that no poll found checked out."""
    for use in job.run.licences if job.run else ():
        assert job.run
        reserved = sum(hold.amount for hold in job.run.allocation.shared if hold.resource == use.resource)
        if use.most < reserved:
            found = f"at most {format_amount(use.resource, use.most)}" if use.most else "none"
            yield f"It reserved {quantity(use.resource, reserved)}, but the licence server showed {found} checked out."


def why_no_estimate(queries: Queries, reasons: list[Reason]) -> str | None:
    """The cause, if it is a licence that keeps a job pending after every job has ended."""
    for status in lacking(queries, reasons):
        if status.problem:
            return f"the licence server of {status.resource} must first answer"
        if queries.other_licence_holders(status.resource):
            return f"it depends on when others return their {status.resource}"
    return None
