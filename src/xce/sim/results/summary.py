"""Formats a replay's or a comparison's results as text for a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from xce.model.reasons import Code
from xce.util.text import columns, counted, duration, one_line

Summary = Mapping[str, Any]

COLUMNS = ("jobs", "mean wait", "median", "95%", "longest", "slowdown", "utilisation")
GB_HOUR = 2**30 * 3600

_ROWS = 8
_CAUSES: dict[str, str] = {
    Code.SLOTS: "too few free slots",
    Code.ORDER: "an earlier job went first",
    Code.RESERVED: "reserved for an earlier job",
    Code.ADVANCE_RESERVATION: "it would overlap an advance reservation",
    Code.HOST_ENDS: "the free hosts would end first",
    Code.ADVANCE_RESERVATION_INACTIVE: "its advance reservation was not active",
    Code.ADVANCE_RESERVATION_FULL: "its advance reservation was full",
    Code.RESOURCE: "too little free {}",
    Code.SHARED: "too little free {}",
    Code.GPU: "too few free GPUs",
    Code.LIMIT: "the limit {}",
    Code.HOST_LIMIT: "the limit {} on hosts",
    Code.RUN_WINDOW: "outside the run window",
    Code.DISPATCH_WINDOW: "outside the queue's dispatch window",
    Code.HOST_DISPATCH_WINDOW: "outside the hosts' dispatch windows",
    Code.SPAN: "no hosts that satisfy span[]",
    Code.DEPENDENCY: "a dependency",
}


def cause_shares(facts: Summary) -> dict[str, float]:
    """The causes of waiting in words, each with its share of the time. Those too small to show are left out."""
    total, shares = sum(facts["wait_causes"].values()), {}
    for cause, seconds in facts["wait_causes"].items():
        code, _, subject = cause.partition(":")
        if seconds > total / 200:
            shares[_CAUSES.get(code, code.replace("_", " ") + " {}").format(subject).strip()] = seconds / total
    return shares


def cells(facts: Summary) -> list[str]:
    """One group's figures, under `COLUMNS`."""
    waits = [duration(facts[key]) for key in ("mean_wait", "p50_wait", "p95_wait", "max_wait")]
    return [f"{facts['jobs']:,}", *waits, f"{facts['mean_bsld']:,.1f}", f"{facts['utilisation']:.1%}"]


def headline(facts: Summary) -> dict[str, str]:
    return {
        "Mean wait": duration(facts["mean_wait"]),
        "Median wait": duration(facts["p50_wait"]),
        "95% start within": duration(facts["p95_wait"]),
        "Longest wait": duration(facts["max_wait"]),
        "Mean slowdown": f"{facts['mean_bsld']:,.1f}",
        "Utilisation": f"{facts['utilisation']:.1%}",
        "Makespan": duration(facts["makespan"]),
    }


def title(facts: Summary) -> str:
    return f"{counted(facts['jobs'], 'job')} on {counted(facts['procs'], 'slot')}, policy {facts['policy']}"


def remarks(facts: Summary) -> list[str]:
    lines = left_out(facts) + by_reason("Never ran", facts["never_ran"])
    if (memory := facts["memory"])["used"] and memory["asked"]:
        asked, reserved, used = (f"{memory[key] / GB_HOUR:,.1f}" for key in ("asked", "reserved", "used"))
        undersized = counted(memory["undersized"], "job")
        lines.append(f"Memory: {asked} GB-hours asked for, {reserved} reserved, {used} used; {undersized} undersized")
    for name, use in facts.get("elastic", {}).items():
        lines.append(f"Template {name}: {counted(use['hosts'], 'host')}, {use['host_hours']:,.1f} host-hours")
    return lines + [f"Ended at a limit: {counted(facts['killed_at_limit'], 'job')}"] * bool(facts["killed_at_limit"])


def describe_run(facts: Summary) -> str:
    parts = [[f"{facts['trace']}: {title(facts)}", *remarks(facts)], _table(list(headline(facts).items()))]
    if shares := [(cause, f"{share:.0%}") for cause, share in cause_shares(facts).items()]:
        parts.append(_table([("Cause of waiting", "share"), *shares[:_ROWS]]))
    for name, key in (("Tasks", "by_size"), ("Queue", "by_queue"), ("User", "by_user")):
        if len(facts[key]) > 1:
            shown = list(facts[key].items())[: None if key == "by_size" else _ROWS]
            rows = _table([(name, *COLUMNS), *((group, *cells(figures)) for group, figures in shown)])
            parts.append(rows + _more(len(facts[key]) - len(shown)))
    return _paragraphs(parts)


def describe_comparison(facts: Summary, old: str, new: str) -> str:
    before, after = facts["before"], facts["after"]
    figures = [(name, was, headline(after)[name]) for name, was in headline(before).items()]
    sizes = [(name, f"{before[key]:,}", f"{after[key]:,}") for name, key in (("Slots", "procs"), ("Jobs run", "jobs"))]
    if "elastic" in before or "elastic" in after:
        was, now = (sum(use["host_hours"] for use in each.get("elastic", {}).values()) for each in (before, after))
        sizes.append(("Elastic host-hours", f"{was:,.1f}", f"{now:,.1f}"))
    notes = dict.fromkeys(left_out(before) + left_out(after) + by_reason("Did not run before", before["never_ran"]))
    heading = [f"{before['trace']}: before is {old}, after is {new}", *notes]
    if not before["jobs"] and not after["jobs"]:
        return _paragraphs([heading, ["OK: no job completed before, so none is affected"]])
    parts = [
        heading,
        _table([("", "before", "after"), ("Policy", before["policy"], after["policy"]), *sizes, *figures]),
        [
            f"Of {counted(facts['jobs'], 'job')} that ran both times, "
            f"{facts['sooner']:,} start sooner and {facts['later']:,} later"
        ],
    ]
    if facts["sooner"] or facts["later"]:
        users = [item for item in facts["by_user"].items() if item[1]["sooner"] or item[1]["later"]]
        gains = [item for item in users if item[1]["mean_wait_after"] < item[1]["mean_wait_before"]]
        losses = [item for item in reversed(users) if item[1]["mean_wait_after"] > item[1]["mean_wait_before"]]
        parts += [
            _wait_changes(name, list(facts[key].items()))
            for name, key in (("Tasks", "by_size"), ("Queue", "by_queue"))
            if len(facts[key]) > 1
        ]
        parts += [_wait_changes("Who gains", gains), _wait_changes("Who loses", losses)]
    parts.append(by_reason("No longer complete", facts["broken"]))
    if facts["mended"]:
        parts.append([f"Now complete: {counted(facts['mended'], 'job')}"])
    parts.append(
        ["OK: every job that completed before still does" if facts["ok"] else f"Not OK: {'; '.join(facts['problems'])}"]
    )
    return _paragraphs(parts)


def _wait_changes(name: str, groups: Sequence[tuple[str, Summary]]) -> list[str]:
    rows = [
        (
            group,
            *(f"{change[key]:,}" for key in ("jobs", "sooner", "later")),
            *(duration(change[key]) for key in ("mean_wait_before", "mean_wait_after")),
        )
        for group, change in groups[:_ROWS]
    ]
    header = (name, "jobs", "sooner", "later", "mean wait before", "after")
    return _table([header, *rows]) + _more(len(groups) - len(rows)) if rows else []


def left_out(facts: Summary) -> list[str]:
    dropped = (f"Dropped: {counted(count, 'job')} that {why}" for why, count in facts["dropped"].items())
    return [*dropped, *facts["notes"]]


def by_reason(label: str, reasons: Sequence[Summary]) -> list[str]:
    def jobs(entry: Summary) -> str:
        return f"{counted(entry['jobs'], 'job')} ({', '.join(entry['examples'][:3])}{', ...' * (entry['jobs'] > 3)})"

    return [f"{label}: {jobs(entry)}: {entry['reason']}" for entry in reasons[:_ROWS]] + _more(len(reasons) - _ROWS)


def _more(count: int) -> list[str]:
    return [f"and {count:,} more, which --json lists"] if count > 0 else []


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    return list(columns([(one_line(first)[:40], *rest) for first, *rest in rows], range(1, len(rows[0])), ""))


def _paragraphs(parts: Iterable[Iterable[str]]) -> str:
    blocks: Iterator[str] = ("\n".join(map(one_line, lines)) for lines in parts)
    return "\n\n".join(filter(None, blocks))
