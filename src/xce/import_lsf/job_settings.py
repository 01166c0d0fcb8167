"""Imports the keys that lsb.queues and lsb.applications share: requirement, limits, commands and requeue codes."""

import re
from collections.abc import Callable

from xce.config import values as v
from xce.config.times import HOUR
from xce.config.values import Table
from xce.import_lsf.containers import read_container
from xce.import_lsf.settings import Record, Setting
from xce.import_lsf.site import Site
from xce.import_lsf.values import duration_text, is_yes, size, whole
from xce.model.errors import XceError
from xce.model.requeue import parse_requeue_codes
from xce.resreq import parse, unhonoured, with_size_unit
from xce.resreq.errors import quote

_TIME = re.compile(r"(?:([0-9]{1,9}):)?([0-9]{1,9})(/\S+)?")


def read_job_settings(site: Site, record: Record, table: Table, *, lone_limit: str) -> None:
    """`lone_limit` is what a limit with one value sets: "max" in a queue, and "default" in a profile."""
    if setting := record.take("RES_REQ"):
        with setting.reading() as text:
            text = with_units(text, site.unit)
            for sentence in unhonoured(parse(text, site.known_resources())):
                setting.note_difference(sentence.rstrip("."))
            table["requirement"] = v.text(text)
    _read_limits(site, record, table, lone_limit)
    read_container(record, table)
    copy(record.take("DESCRIPTION"), table, "description", lambda text: v.text(" ".join(text.split())))
    for key in ("job_starter", "pre_exec", "post_exec"):
        copy(record.take(key.upper()), table, key, v.command)
    copy(record.take("RERUNNABLE"), table, "rerunnable", is_yes)
    if codes := record.take("REQUEUE_EXIT_VALUES"):
        with codes.reading():
            table |= _requeue_codes(codes)


def copy(setting: Setting | None, table: Table, key: str, read: Callable[[str], object]) -> None:
    if setting:
        with setting.reading() as text:
            table[key] = read(text)


def with_units(text: str, unit: str) -> str:
    return text if unit == "M" else with_size_unit(text, unit)


def run_time(setting: Setting, word: str) -> str:
    match = _TIME.fullmatch(word)
    if not match:
        raise ValueError(f"expected [hours:]minutes, not {quote(word)}")
    if match[3]:
        setting.note_difference("XCE does not scale limits by a host's speed")
    return duration_text(int(match[1] or 0) * HOUR + int(match[2]) * 60)


def job_control(text: str) -> str:
    if text.strip() == "CHKPNT":
        raise ValueError("XCE has no checkpoints")
    return v.signal_or_command(text)


def _read_limits(site: Site, record: Record, table: Table, lone: str) -> None:
    for name in ("run", "cpu"):
        if setting := record.take(f"{name.upper()}LIMIT"):
            with setting.reading() as text:
                written = [run_time(setting, word) for word in text.split()]
                table |= _default_and_maximum(f"{name}_limit", written, v.positive(v.duration), lone)
    for name, unit in (("mem", "M"), ("stack", "K"), ("core", "K")):
        if setting := record.take(f"{name.upper()}LIMIT"):
            with setting.reading() as text:
                words = re.sub(r"\s+(?=[A-Za-z])", "", text.replace("!", "")).split()
                written = [size(word, site.limit_unit or unit) for word in words]
                measure = v.size if name == "core" else v.positive(v.size)
                table |= _default_and_maximum(f"{name}_limit", written, measure, lone)
                if site.limit_unit is None and any(word[-1].isdigit() and word != "0" for word in words):
                    setting.note_difference(f"it is read as {unit}B: there is no lsf.conf to give LSF_UNIT_FOR_LIMITS")
    if setting := record.take("TASKLIMIT", "PROCLIMIT"):
        with setting.reading() as text:
            counts = [whole(word, 1) for word in text.split()]
            if not 1 <= len(counts) <= 3 or counts != sorted(counts):
                raise ValueError("expected [minimum [default]] maximum, in rising order")
            *smaller, table["max_tasks"] = counts
            table |= {key: n for key, n in zip(("min_tasks", "default_tasks"), smaller, strict=False) if n > 1}


def _default_and_maximum(limit: str, written: list[str], measure: Callable[[object], float], lone: str) -> Table:
    if len(written) not in (1, 2) or measure(written[0]) > measure(written[-1]):
        raise ValueError("expected one limit, or a default and then a maximum")
    kinds = ("default", "max") if len(written) == 2 else (lone,)
    return {f"{kind}_{limit}": value for kind, value in zip(kinds, written, strict=True)}


def _requeue_codes(setting: Setting) -> Table:
    try:
        codes, excluding = parse_requeue_codes(setting.text.replace(",", " "))
    except XceError as error:
        raise ValueError(str(error)) from None
    if 0 in codes:
        setting.note_difference("a job that exits with 0 is never requeued")
    lists = {"requeue_exit_codes": codes - excluding - {0}, "exclusive_requeue_codes": excluding - {0}}
    return {key: sorted(listed) for key, listed in lists.items() if listed}
