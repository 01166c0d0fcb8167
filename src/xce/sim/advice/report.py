"""Puts the advice into words and tables, which the terminal and the page both show."""

from collections.abc import Callable, Iterator, Sequence
from shutil import get_terminal_size
from textwrap import wrap
from typing import NamedTuple

from xce.sim.advice import rule
from xce.sim.advice.rule import Figures
from xce.sim.results import summary
from xce.util.text import columns, counted, duration, listed, one_line

_WAITS = {
    "mean_wait": "Mean wait",
    "p50_wait": "Median wait",
    "p95_wait": "95% start within",
    "max_wait": "Longest wait",
}
_TITLES = {"by_user": "User", "by_queue": "Queue", "by_size": "Tasks"}
_VERDICTS = {"better": "Passes", "noise": "Within noise", "worse": "Worse", "starves": "Starves"}
_TERMINAL_ROWS = 5
_NAME_WIDTH = 64


class Table(NamedTuple):
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    is_list: bool = False  # of any length, so only its first rows are shown at once
    ends_in_text: bool = False


class Code(NamedTuple):
    text: str


class Caution(NamedTuple):
    text: str


class Items(NamedTuple):
    lines: Sequence[str]


class PeriodChart(NamedTuple):
    """Mean waits in each period of the log, by series. Only the page draws it."""

    starts: Sequence[str]
    series: dict[str, Sequence[float]]


Block = str | Table | Code | Caution | Items | PeriodChart


def title(facts: Figures) -> str:
    tried = len(facts["policies"]) + 1
    return f"{counted(facts['jobs'], 'job')} on {counted(facts['procs'], 'slot')}, replayed under {tried} policies"


def sections(facts: Figures) -> dict[str, list[Block]]:
    """The blocks under each heading, in reading order."""
    assumptions = [*facts["assumed"], *summary.left_out(facts), *summary.by_reason("Never ran", facts["never_ran"])]
    if facts["assumed"]:
        assumptions.append(
            "To replay on your real cluster, give --config; 'xce import-lsf' writes one from LSF's files"
        )
    assumptions.append("A replay does not model dependencies, host speeds or how users react")
    found: dict[str, list[Block]] = {
        "Recommendation": list(_recommendation(facts)),
        "Who would lose": list(_losers(facts["best"])) if facts["best"] else [],
        "The replay beside the log": list(_model(facts)),
        "All policies": [_policies(facts)],
        "Assumptions": [Items([f"{line}." for line in assumptions])],
        "The rule": [Items(facts["rule"])],
    }
    return {heading: blocks for heading, blocks in found.items() if blocks}


def describe(facts: Figures) -> str:
    """The advice as text for a terminal."""
    parts = [one_line(f"{facts['trace']}: {title(facts)}")]
    for heading, blocks in sections(facts).items():
        texts = ("\n".join(map(one_line, _lines(block))) for block in blocks)
        parts.append(f"{heading.upper()}\n" + "\n\n".join(filter(None, texts)))
    return "\n\n".join(parts)


def _lines(block: Block) -> Iterator[str]:
    match block:
        case str():
            yield from _wrapped(block)
        case Caution(text):
            yield from _wrapped(f"Warning: {text}")
        case Code(text):
            yield from (f"    {line}" for line in text.splitlines())
        case Items(lines):
            for line in lines:
                yield from _wrapped(line, "- ")
        case Table(head, rows, is_list, ends_in_text):
            shown = [
                [one_line(first)[:_NAME_WIDTH], *rest] for first, *rest in rows[: _TERMINAL_ROWS if is_list else None]
            ]
            yield from columns([head, *shown], range(1, len(head) - ends_in_text))
            if len(rows) > len(shown):
                yield f"  and {len(rows) - len(shown):,} more, which --html and --json list"


def _wrapped(text: str, bullet: str = "") -> list[str]:
    width = max(40, min(120, get_terminal_size((120, 0)).columns))
    return wrap(
        one_line(text), width, initial_indent=bullet, subsequent_indent=" " * len(bullet), break_on_hyphens=False
    )


def _recommendation(facts: Figures) -> Iterator[Block]:
    best, current, model = facts["best"], facts["current"], facts["model"]
    if model and not model["agrees"]:
        yield Caution(
            f"The replay disagrees with the log: {model['disagreements'][0]}. The figures below describe the "
            "model, and may not hold for your site."
        )
    if not best:
        yield f"Keep the current policy ({_name(current)}). {_why_keep(facts)}"
        return
    gains = []
    if rule.shortens_waits(current, best):
        waits = f"from {duration(current['mean_wait'])} to {duration(best['mean_wait'])}"
        gains.append(f"the mean wait by {best['wait_gain']:.0%}, {waits}")
    if rule.frees_memory(current, best):
        gains.append(f"reserved but unused memory by {best['memory_gain']:.0%}")
    yield f"Setting these keys in xce.toml would cut {', and '.join(gains)}:"
    yield Code(best["toml"])
    if current["settings"]["picker"] == "fairshare" and "picker" in best["changes"]:
        yield Caution("This gives up fair share, so shares would no longer decide who goes first.")
    rows = [_change(label, current[key], best[key], duration) for key, label in _WAITS.items()]
    rows.append(_change("Mean slowdown", current["mean_bsld"], best["mean_bsld"], "{:,.1f}".format))
    if current["memory"]["used"] and current["memory"]["asked"]:
        unused = (rule.unused_memory(each) / summary.GB_HOUR for each in (current, best))
        rows.append(_change("Unused GB-hours", next(unused), next(unused), "{:,.0f}".format))
        rows.append(("Undersized jobs", *(f"{each['memory']['undersized']:,}" for each in (current, best)), ""))
    yield Table(("", "current", "advised", "change"), rows)


def _why_keep(facts: Figures) -> str:
    if facts["jobs"] < rule.LEAST_JOBS:
        return f"The log is too short to tell a gain from noise: that takes {rule.LEAST_JOBS} jobs."
    if facts["current"]["mean_wait"] < rule.LEAST_SECONDS:
        return "Jobs hardly wait under it."
    return "No other gains more than noise without starving someone."


def _change(label: str, before: float, after: float, show: Callable[[float], str]) -> tuple[str, ...]:
    return label, show(before), show(after), _percent(before, after)


def _percent(before: float, after: float) -> str:
    return f"{after / before - 1:+,.0%}" if before and abs(after / before - 1) >= 0.005 else ""


def _losers(best: Figures) -> Iterator[Block]:
    spared = [name for key, name in zip(_TITLES, ("user", "queue", "job size"), strict=True) if not best["losers"][key]]
    nobody = f" No {listed(spared).replace(' and ', ' or ')} waits longer on average." if spared else ""
    moved = f"{best['sooner']:,} would start sooner and {best['later']:,} later"
    yield f"Of {counted(best['jobs'], 'job')}, {moved}.{nobody}"
    for key, name in _TITLES.items():
        rows = [
            (group, f"{loss['jobs']:,}", duration(loss["mean_wait_before"]), duration(loss["mean_wait_after"]))
            for group, loss in best["losers"][key].items()
        ]
        if rows:
            yield Table((name, "jobs", "current mean wait", "advised"), rows, is_list=True)


def _model(facts: Figures) -> Iterator[Block]:
    model = facts["model"]
    if not model:
        yield Caution("The log has no start times, so the replay cannot be checked against it.")
        return
    logged, simulated = model["logged"], model["simulated"]
    if model["agrees"]:
        yield "The replay of the current policy agrees with the log: its waits are within a factor of two, or a minute."
    else:
        yield Caution(f"The replay of the current policy disagrees with the log: {'; '.join(model['disagreements'])}.")
        if logged["mean_wait"] > simulated["mean_wait"]:
            yield "Logged waits also include holds, dependencies, downtime, and limits that the model lacks."
        else:
            yield "The site may have more hosts than the model, or a better policy than the one taken as current."
    head = ("", "logged", "simulated")
    yield Table(head, [(label, duration(logged[key]), duration(simulated[key])) for key, label in _WAITS.items()])
    yield PeriodChart(facts["period_starts"], {"Logged": logged["periods"], "Simulated": simulated["periods"]})
    for key in ("by_queue", "by_size"):
        rows = [
            (group, f"{own['jobs']:,}", duration(own["mean_wait_logged"]), duration(own["mean_wait_simulated"]))
            for group, own in model[key].items()
        ]
        if len(rows) > 1:
            yield Table((_TITLES[key], "jobs", "logged mean wait", "simulated"), rows, is_list=True)


def _policies(facts: Figures) -> Table:
    current, best = facts["current"], facts["best"]

    def row(policy: Figures) -> tuple[str, ...]:
        if policy is current:
            verdict = "Current"
        else:
            is_best = best and best["changes"] == policy["changes"]
            verdict = f"{'Advised' if is_best else _VERDICTS[policy['verdict']]}: {policy['reason']}"
        return _name(policy), duration(policy["mean_wait"]), duration(policy["max_wait"]), verdict

    by_verdict = sorted(facts["policies"], key=lambda policy: list(_VERDICTS).index(policy["verdict"]))
    rows = list(map(row, [current, *by_verdict]))
    return Table(("Policy", "mean wait", "longest", "verdict"), rows, ends_in_text=True)


def _name(policy: Figures) -> str:
    settings = policy["settings"]
    parts = [settings["picker"], "no backfill" if settings["backfill"] == "none" else settings["backfill"]]
    if settings["fairshare_order"] != "fcfs":
        parts[0] += f" (turns: {settings['fairshare_order']})"
    parts += ["right-sized"] * (settings["right_size"] == "apply")
    if "starvation_age" in settings:
        parts.append(f"age {settings['starvation_age']}")
    return ", ".join(parts)
