"""Writes a replay's results as one self-contained HTML page, without scripts."""

from bisect import bisect_right
from collections.abc import Iterable
from html import escape
from importlib.resources import files
from itertools import accumulate
from typing import TextIO

from xce.sim.results import summary
from xce.sim.results.files import local_time
from xce.sim.results.summary import Summary
from xce.sim.study import ReplayResults
from xce.util import charts
from xce.util.charts import DAY, Formatter, Sample
from xce.util.text import duration

_STEPS = 300
_ROWS = 15
_WAIT_CLASSES = {
    "none": 0.005,
    "< 1m": 60,
    "1-10m": 600,
    "10-60m": 3600,
    "1-6h": 21600,
    "6-24h": DAY,
    "1-3d": 3 * DAY,
}


class _Timeline:
    """Sums weighted time intervals into their mean in each of `_STEPS` equal periods."""

    def __init__(self, begin: float, span: float) -> None:
        self._begin, self._step = begin, span / _STEPS
        self._rises = [0.0] * (_STEPS + 2)

    def add(self, start: float, end: float, height: float) -> None:
        for moment, rise in ((start, height), (end, -height)):
            place, part = divmod((moment - self._begin) / self._step, 1)
            self._rises[int(place)] += rise * (1 - part)
            self._rises[int(place) + 1] += rise * part

    def samples(self) -> list[Sample]:
        return [
            Sample(self._begin + index * self._step, self._begin + (index + 1) * self._step, max(0.0, height))
            for index, height in enumerate(accumulate(self._rises[:_STEPS]))
        ]


def page_head(title: str) -> str:
    """A page up to its body, with the style sheet."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title>\n"
        f"<style>\n{files('xce.sim.results').joinpath('report.css').read_text()}</style></head>\n"
    )


def write_report(study: ReplayResults, file: TextIO) -> None:
    facts = study.facts()
    tiles = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in summary.headline(facts).items())
    remarks = "".join(f"<li>{escape(line)}</li>" for line in summary.remarks(facts))
    file.write(
        f"{page_head(facts['trace'] + ': XCE replay')}<body>\n"
        f"<h1>{escape(facts['trace'])}</h1><p>An XCE replay of {escape(summary.title(facts))}</p>\n"
        f"<dl>{tiles}</dl>{remarks and f'<ul>{remarks}</ul>'}\n"
    )
    if study.metrics.makespan:
        file.write(_charts(study, facts))
        for name, key in (("size", "by_size"), ("queue", "by_queue"), ("user", "by_user")):
            file.write(f"<h2>By {name}</h2>{_table('tasks' if key == 'by_size' else name, facts[key])}\n")
    file.write("</body></html>\n")


def _charts(study: ReplayResults, facts: Summary) -> str:
    begin, span, slots = study.metrics.first_submit, study.metrics.makespan, study.slots
    used, waiting = _Timeline(begin, span), _Timeline(begin, span)
    bounds, counts = list(_WAIT_CLASSES.values()), [0.0] * (len(_WAIT_CLASSES) + 1)
    for job in study.results:
        if job.ending:
            counts[bisect_right(bounds, job.wait)] += 1
            waiting.add(job.submit, job.start, 1)
            if job.end > job.start:
                used.add(job.start, job.end, job.tasks / slots * job.run / (job.end - job.start))
    causes, lengths = summary.cause_shares(facts), waiting.samples()
    use = _time_series(study, "Utilisation", used.samples(), 1, "{:.0%}".format)
    queue = _time_series(study, "Queue length", lengths, charts.axis_top(max(s.value for s in lengths)), _amount)
    waits = charts.histogram("Waits", dict(zip([*_WAIT_CLASSES, "longer"], counts, strict=True)), _amount)
    why = charts.share_bars("Causes of waiting", causes) if causes else "<p>No job waited.</p>"
    step = duration(span / _STEPS)
    return (
        f"<h2>Utilisation</h2><p>Slots in use, as a mean over each {step}</p>{use}\n"
        f"<h2>Queue length</h2><p>Jobs waiting, as a mean over each {step}</p>{queue}\n"
        f'<div class="pair"><section><h2>Waits</h2><p>Jobs by how long they waited</p>{waits}</section>\n'
        f"<section><h2>Causes of waiting</h2><p>The share of all the time spent waiting</p>{why}</section></div>\n"
    )


def _time_series(study: ReplayResults, name: str, samples: list[Sample], top: float, format_value: Formatter) -> str:
    begin, workload = study.metrics.first_submit, study.workload
    offset = workload.utc_offset if workload.dated else -begin
    step, times = charts.time_ticks(begin, study.metrics.makespan, offset, max_ticks=8)
    layout = "%H:%M:%S" if step < 60 else "%a %H:%M" if step < DAY else "%d %b" if step < 30 * DAY else "%d %b %Y"
    ticks = [(moment, _moment(study, moment, layout)) for moment in times]
    html = charts.time_series(samples, top, ticks, format_value, lambda at: _moment(study, at, "%a %d %b %Y %H:%M"))
    return f'<div class="wide"><div class="chart" role="img" aria-label="{name}">{html}</div></div>'


def _amount(value: float) -> str:
    return f"{value:,.1f}".removesuffix(".0")


def _moment(study: ReplayResults, seconds: float, layout: str) -> str:
    if study.workload.dated:
        return local_time(study.workload, seconds).strftime(layout)
    return duration(seconds - study.metrics.first_submit)


def _table(name: str, groups: dict[str, Summary]) -> str:
    head = "".join(f'<th scope="col">{column}</th>' for column in (name, *summary.COLUMNS))

    def table_of(some: Iterable[tuple[str, Summary]]) -> str:
        rows = "".join(
            f'<tr><th scope="row">{escape(group)}</th><td>{"</td><td>".join(summary.cells(figures))}</td></tr>\n'
            for group, figures in some
        )
        return f'<div class="sheet"><table><thead><tr>{head}</tr></thead><tbody>\n{rows}</tbody></table></div>'

    first, rest = list(groups.items())[:_ROWS], list(groups.items())[_ROWS:]
    return table_of(first) + (
        f"<details><summary>{len(rest):,} more</summary>{table_of(rest)}</details>" if rest else ""
    )
