"""Writes the advice as one self-contained HTML page, without scripts."""

from collections.abc import Sequence
from html import escape

from xce.sim.advice import report
from xce.sim.advice.rule import Figures
from xce.sim.results.report import page_head
from xce.util.text import duration, one_line

_ROWS = 10


def page(facts: Figures) -> str:
    body = "".join(
        f"<h2>{heading}</h2>\n{''.join(map(_html, blocks))}" for heading, blocks in report.sections(facts).items()
    )
    return (
        f"{page_head(facts['trace'] + ': XCE advice')}<body class=advice>\n"
        f"<h1>{_text(facts['trace'])}</h1><p class=lead>{report.title(facts)} by XCE</p>\n{body}</body></html>\n"
    )


def _html(block: report.Block) -> str:
    match block:
        case str():
            return f"<p>{_text(block)}</p>\n"
        case report.Caution(text):
            return f"<p class=caution>{_text(text)}</p>\n"
        case report.Code(text):
            return f"<pre>{escape(text)}</pre>\n"
        case report.Items(lines):
            return f"<ul>{''.join(f'<li>{_text(line)}</li>' for line in lines)}</ul>\n"
        case report.PeriodChart():
            return _chart(block)
        case report.Table(rows=rows, is_list=True) if len(rows) > _ROWS:
            rest = f"<summary>{len(rows) - _ROWS:,} more</summary>{_table(block, rows[_ROWS:])}"
            return f"{_table(block, rows[:_ROWS])}<details>{rest}</details>\n"
    return _table(block, block.rows)


def _table(table: report.Table, rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th scope=col>{name}</th>" if name else "<td></td>" for name in table.head)
    body = "".join(
        f"<tr><th scope=row>{_text(first)}</th>{''.join(f'<td>{_text(cell)}</td>' for cell in rest)}</tr>\n"
        for first, *rest in rows
    )
    kind = " class=verdicts" * table.ends_in_text
    return f"<table{kind}><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>\n"


def _chart(chart: report.PeriodChart) -> str:
    """Draw a column for each series in each period. They are boxes, so that the chart fits any width."""
    top = max(max(values) for values in chart.series.values())
    if not top:
        return ""
    periods = ""
    for start, *values in zip(chart.starts, *chart.series.values(), strict=True):
        waits = ", ".join(f"{name.lower()} {duration(value)}" for name, value in zip(chart.series, values, strict=True))
        bars = "".join(f'<i style="height:{value / top:.1%}"></i>' for value in values)
        periods += f'<div title="From {escape(start)}: {waits}">{bars}</div>'
    legend = "".join(f"<span><i></i>{name}</span>" for name in chart.series)
    return (
        f"<figure><figcaption>Mean wait in {len(chart.starts)} periods with as many jobs each</figcaption>"
        f"<div class=legend>{legend}</div><div class=axis>{duration(top)}</div>"
        f'<div class=periods role=img aria-label="Mean wait by period">{periods}</div>'
        f"<div class=axis><span>{escape(chart.starts[0])}</span><span>{escape(chart.starts[-1])}</span></div>"
        "</figure>\n"
    )


def _text(text: str) -> str:
    return escape(one_line(text))
