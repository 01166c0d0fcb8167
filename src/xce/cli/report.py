"""`xce report`: accounting of resource usage and unused reservations."""

import csv as csv_format
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from json import dumps
from typing import Any, Literal

from xce.api.connection import Connection
from xce.commands.parsing import clip
from xce.config import parse_duration
from xce.explain.text import page
from xce.model.errors import XceError
from xce.util.text import as_cell, columns, duration

_HOURS = {"slot_hours": "SLOT-H", "cpu_hours": "CPU-H", "gpu_hours": "GPU-H", "mem_gb_hours": "MEM-GB-H"}
_WASTE = {"cpu": ("cores", "CORE-H"), "mem": ("memory", "GB-H")}
_WASTE_COLUMNS = ("resource", "job", "user", "name", "asked", "used", "unused_hours")
_BRIEF = 5  # of the jobs that waste most, under the table of use
_LEAST_WASTE = 0.01  # hours: the table's last digit


def report(
    *,
    by: Literal["user", "project", "queue"] = "user",
    since: str = "7d",
    until: str | None = None,
    user: str | None = None,
    project: str | None = None,
    queue: str | None = None,
    waste: int | None = None,
    csv: bool = False,
    json: bool = False,
) -> None:
    """Summarise a period's slot, CPU, GPU and memory hours and waits, and list the jobs that wasted most.

    Parameters
    ----------
    by
        How to group the rows.
    since
        The period's start: a local date or time (2026-03-01, 2026-03-01T08:00), or a time ago (12h, 30d).
    until
        Its end, likewise; a date means its first moment. Default: now.
    user
        Only this user's jobs.
    project
        Only this project's jobs.
    queue
        Only this queue's jobs.
    waste
        List only waste: this many jobs for cores, and as many for memory and for each licence.
    csv
        Print CSV: the table of use or, with --waste, that of waste.
    json
        Print one JSON object, with both.
    """
    if csv and json:
        raise XceError("Give --csv or --json, not both")
    if waste is not None and not 1 <= waste <= 1000:
        raise XceError("--waste takes a number of jobs from 1 to 1,000")
    now = time.time()
    start, end = parse_moment("--since", since, now), parse_moment("--until", until, now) if until else now
    if start >= end:
        raise XceError("--since must be before --until, and in the past")
    search = {"user": user, "project": project, "queue": queue}
    facts = Connection().ask("usage", by=by, since=start, until=end, search=search, top=waste or _BRIEF)
    if json:
        print(dumps(facts))
    elif csv and waste:
        _write_csv(_WASTE_COLUMNS, facts["waste"])
    elif csv:
        _write_csv((by, *facts["total"]), facts["rows"])
    else:
        print(page(_lines(facts, with_use=not waste)), end="")


def parse_moment(flag: str, text: str, now: float) -> float:
    if not text.strip().isdigit():  # 30 might mean days or seconds, and 20260301 is a date
        with suppress(ValueError):
            return now - parse_duration(text)
    try:
        return datetime.fromisoformat(text.strip().replace("/", "-")).timestamp()
    except (ValueError, OverflowError):
        raise XceError(f"{flag}: {clip(text)!r} is neither a date such as 2026-03-01 nor a time such as 30d") from None


def _write_csv(header: tuple[str, ...], rows: list[dict[str, Any]]) -> None:
    writer = csv_format.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([as_cell(row[key]) if isinstance(row[key], str) else row[key] for key in header] for row in rows)


def _lines(facts: dict[str, Any], *, with_use: bool) -> Iterator[str]:
    by = facts["by"]
    period = " to ".join(time.strftime("%Y-%m-%d %H:%M", time.localtime(facts[end])) for end in ("since", "until"))
    yield f"From {period}" if facts["rows"] else f"No job ran from {period}."
    if with_use and facts["rows"]:
        rows = [*facts["rows"], *([{by: "total", **facts["total"]}] if len(facts["rows"]) > 1 else [])]
        header = (by.upper(), "JOBS", "FAILED", *_HOURS.values(), "MEAN WAIT", "MAX WAIT")
        yield ""
        yield from columns([header, *(_use_row(row[by], row) for row in rows)], range(1, len(header)), "")
    licences = facts.get("licences", ())  # an older daemon gives none
    if with_use and licences:
        header = ("LICENCE", by.upper(), "JOBS", "NEVER CHECKED OUT", "RESERVED TOKEN-H", "UNUSED TOKEN-H")
        yield from ("", "Licences reserved, and never checked out")
        yield from columns([header, *(_licence_row(row[by], row) for row in licences)], range(2, len(header)), "")
    wasteful = [job for job in facts["waste"] if job["unused_hours"] >= _LEAST_WASTE or job["resource"] not in _WASTE]
    for resource, (label, unit) in (
        _WASTE | {row["resource"]: (row["resource"], "TOKEN-H") for row in licences}
    ).items():
        if jobs := [_waste_row(job) for job in wasteful if job["resource"] == resource]:
            yield from ("", f"Most {label} asked for and not used")
            header = ("JOB", "USER", "NAME", "ASKED", "USED", f"UNUSED {unit}", "BETTER REQUEST")
            width = None if any(row[-1] != "-" for row in jobs) else -1
            yield from columns([row[:width] for row in (header, *jobs)], (3, 4, 5), "")
    if not with_use and facts["rows"] and not wasteful:
        yield f"No finished job left as much as {_LEAST_WASTE} core-hours or GB-hours unused."


def _use_row(name: str, row: dict[str, Any]) -> tuple[str, ...]:
    waits = ("-" if row[key] is None else duration(row[key]) for key in ("mean_wait", "max_wait"))
    return name, f"{row['jobs']:,}", f"{row['failed']:,}", *(f"{row[key]:,.2f}" for key in _HOURS), *waits


def _licence_row(name: str, row: dict[str, Any]) -> tuple[str, ...]:
    counts = (f"{row[key]:,}" for key in ("jobs", "never_checked_out"))
    return row["resource"], name, *counts, f"{row['reserved_hours']:,.2f}", f"{row['unused_hours']:,.2f}"


def _waste_row(job: dict[str, Any]) -> tuple[str, ...]:
    amounts = (f"{job[key]:,.2f}" + " GB" * (job["resource"] == "mem") for key in ("asked", "used"))
    better = job.get("better") or "-"  # an older daemon gives none
    return job["job"], job["user"], clip(job["name"], 30) or "-", *amounts, f"{job['unused_hours']:,.2f}", better
