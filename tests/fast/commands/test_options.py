import re
from datetime import datetime
from pathlib import Path

import pytest

from xce.commands import values
from xce.commands.lsf.output import reasons, text
from xce.commands.lsf.output.job_fields import JOB_FIELDS
from xce.commands.parsing import parse_argv
from xce.commands.registry import COMMANDS
from xce.model.errors import XceError
from xce.model.job import Term
from xce.model.reasons import Code

ROOT = Path(__file__).parents[3]
DOCS = (ROOT / "docs/user/lsf.md").read_text() + (ROOT / "docs/reference/listings.md").read_text()


def read(command, *words):
    given, operands = parse_argv(list(words), COMMANDS[command].table, mixed=COMMANDS[command].mixed)
    return [(option.name, option.value) for option in given], operands


def test_fused_forms():
    assert read("bsub", "-n16", "-We5", "-qshort", "-BN", "ls", "-l") == (
        [("-n", "16"), ("-We", "5"), ("-q", "short"), ("-B", ""), ("-N", "")],
        ["ls", "-l"],
    )
    assert read("bjobs", "-aJ", "*x*", "7", "-o exit_code", "-uann") == (
        [("-a", ""), ("-J", "*x*"), ("-o", "exit_code"), ("-u", "ann")],
        ["7"],
    )


@pytest.mark.parametrize("word", ["-mem", "-output", "-queue", "-bogus", "-foo", "-help", "-xyz", "--nodes=2"])
def test_a_slip_is_not_taken_for_a_fused_value(word):
    with pytest.raises(XceError, match=f"^{word}: Illegal option"):
        read("bsub", word, "4", "true")


@pytest.mark.parametrize(
    ("written", "seconds"), [("90", 5400), ("1:30", 5400), ("0:90", 5400), ("0.5", 30), ("0", 0), ("10/host1", 600)]
)
def test_durations(written, seconds):
    assert values.duration(written) == seconds


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("12:00", (2026, 12, 25, 12, 0)),
        ("11:59", (2026, 12, 26, 11, 59)),
        ("3:8:00", (2027, 1, 3, 8, 0)),
        ("2:29:8:00", (2028, 2, 29, 8, 0)),
        ("2021:01:26:10:00", (2021, 1, 26, 10, 0)),
    ],
)
def test_a_past_time_rolls_forward_unless_its_year_is_given(written, expected):
    now = datetime(2026, 12, 25, 12, 0, 30).timestamp()
    assert values.next_time(written, now) == datetime(*expected).timestamp()


@pytest.mark.parametrize("written", ["25:00", "2:30:8:00", "noon", "21:1:1:1:1", "9999:13:1:1:1"])
def test_impossible_times(written):
    with pytest.raises(XceError, match="Expected"):
        values.next_time(written, 1.7e9)


@pytest.mark.parametrize(
    ("written", "passed"),
    [
        ("all", b"A=1\0B=\xff"),
        ("none", b""),
        ("all, ~B, C='x, y'", b"A=1\0C=x, y"),
        ("A, P=$A:${A}:$Z", b"A=1\0P=1:1:$Z"),
        ("GPUS=0,1,A", b"A=1\0GPUS=0,1"),
    ],
)
def test_environments(written, passed):
    assert values.environment(values.environment_items(written), {"B": "\udcff", "A": "1"}) == passed


def test_long_lines_keep_short_clauses_whole_and_join_up_again():
    clauses = ["x" * 70, "Project <default>", "Command <" + "y" * 200 + ">"]
    cut = text.wrapped(clauses, ";")
    assert max(map(len, cut.splitlines())) == 79
    assert "Project <default>" in cut
    assert cut.replace("\n" + " " * 21, "") == text.wrapped(clauses, ";", cut=False)


def test_every_cause_has_words():
    assert set(reasons.PENDING) == set(Code)
    assert len({term.meaning for term in Term}) == len(Term)


def documented(heading, pattern):
    section = DOCS.split(f"# {heading}\n")[1].split("\n#")[0]
    return set(re.findall(pattern, section))


def test_the_manual_lists_each_field_and_command():
    assert documented("Fields of jobs", r"`([%\w]+)`") == set(JOB_FIELDS.by_name)
    assert documented("Commands", r"`(\w+)`(?=, `| \|)") == {*COMMANDS, "battach", "blaunch"}
