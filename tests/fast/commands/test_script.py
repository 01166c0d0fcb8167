import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xce.commands.submit.script import MAX_DIRECTIVES, check_script, read_script
from xce.model.errors import XceError
from xce.model.spec import MAX_SCRIPT_BYTES

CLEAN = """#!/bin/bash
#BSUB -J "align[1-9:2]%3"   # it's a note
#BSUB -n 4 -W 1:30
#BSUB -R "select[hname!='h1'] rusage[mem=2G]"
#BSUB -o 'my logs/%J.out'
./align "$LSB_JOBINDEX"
"""


def spec_of(*lines):
    return check_script("\n".join([*lines, "true\n"]).encode()).spec


def test_directives_become_the_spec():
    checked = check_script(CLEAN.encode())
    spec = checked.spec
    assert (spec.name, list(spec.array), spec.array_limit) == ("align", [1, 3, 5, 7, 9], 3)
    assert (spec.request.tasks, spec.request.run_limit) == ((4, 4), 5400)
    assert spec.request.requirements == ("select[hname!='h1'] rusage[mem=2G]",)
    assert (spec.program.stdout, spec.program.command) == (b"my logs/%J.out", b'./align "$LSB_JOBINDEX"')
    assert [(d.line, d.option) for d in checked.directives] == [(2, "-J"), (3, "-n"), (3, "-W"), (4, "-R"), (5, "-o")]
    assert checked.notes == []


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n", 3).encode(),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["crlf", "cr", "mixed", "bom", "utf-16"],
)
def test_a_script_saved_on_windows_runs_as_the_clean_one(saved):
    assert read_script(saved).content == CLEAN.encode()
    assert check_script(saved).spec == check_script(CLEAN.encode()).spec
    assert check_script(saved).notes


def test_a_carriage_return_in_a_unix_script_stays():
    data = b"#!/bin/sh\ncat <<EOF\nHELO\r\nEOF\n"
    assert read_script(data).content == data


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_typographic_quotes_dashes_and_spaces_work_as_meant(encoding):
    pasted = "#BSUB \u2013J \u201cmy job[1\u20133]\u201d\n"
    pasted += "#BSUB\xa0\u2014R\xa0\u201cselect[hname!=\u2018h1\u2019]\u201d\ntrue\n"
    assert check_script(pasted.encode(encoding)).spec.request.requirements == ("select[hname!='h1']",)
    spec = check_script(pasted.encode(encoding)).spec
    assert (spec.name, list(spec.array)) == ("my job", [1, 2, 3])


@pytest.mark.parametrize(
    ("line", "requirement"),
    [
        ('#BSUB -R"span[ptile=16]"', "span[ptile=16]"),
        ("#BSUB-R span[ptile='!']", "span[ptile='!']"),
        ("\t# BSUB -R bigmem ## note: -n 9", "bigmem"),
        ("#BSUB -R select[mem > 5] rusage[mem=5] -x", "select[mem > 5] rusage[mem=5]"),
        ('#BSUB -R "select[a] \\\n#BSUB order[b]"', "select[a]   order[b]"),
        ('#BSUB -R "type==\\"X\\""#note', 'type=="X"'),
    ],
)
def test_ways_to_write_a_value(line, requirement):
    assert spec_of(line).request.requirements == (requirement,)


def test_a_unit_after_a_space_is_not_lost():
    assert spec_of("#BSUB -M 4 GB").request.mem_limit == 4 * 2**30


def test_a_hash_inside_a_word_is_kept():
    assert spec_of("#BSUB -oo out#%J.txt # note").program.stdout == b"out#%J.txt"


def test_directives_after_commands_count_but_comments_do_not():
    assert spec_of("date", "#BSUB -n 2", "##BSUB -n 3", "# #BSUB -n 4", "# BSUB options follow").request.tasks == (2, 2)


@pytest.mark.parametrize(
    ("lines", "note"),
    [
        (['#BSUB -J "a[1-9]" ARRAYJOB'], "Line 1: 'ARRAYJOB' is ignored"),
        (["#bsub -n 2"], "Line 1: #bsub is a comment"),
        (["#BSUB -q a", "#BSUB -q b"], "Line 1: -q a is overridden by line 2"),
        (["bsub <<'END'", "#BSUB -n 2", "END"], "Line 2: #BSUB in a here-document"),
        (["#BSUB -wa URG"], "Line 1: -wa URG needs both -wa and -wt"),
    ],
)
def test_nothing_is_dropped_silently(lines, note):
    checked = check_script("\n".join([*lines, "true"]).encode())
    assert [text[: len(note)] for text in checked.notes] == [note]
    assert checked.spec.request.tasks is None


def test_ignored_options_are_kept_and_listed():
    checked = check_script(b'#BSUB -alloc_flags "smt4 nvme" -n 2\ntrue\n')
    assert [(d.option, d.honoured) for d in checked.directives] == [("-alloc_flags", False), ("-n", True)]
    assert checked.spec.ignored == ("-alloc_flags smt4 nvme",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("#BSUB -nodes 2", "-nodes: Illegal option; did you mean -nnodes?"),
        ("#BSUB --mem=4G", "--mem=4G: Illegal option; did you mean -M?"),
        ('#BSUB -R "rusage[mem=1]', 'The quote in "rusage[mem=1] is never closed'),
        ("#BSUB -P", "-P needs a value"),
        ("#BSUB -J -n 4", "-J needs a value"),
        ("#BSUB -W 1:00:00", "-W 1:00:00: Expected [hours:]minutes"),
        ("#BSUB -W 2 hours", "-W 2 hours: Expected [hours:]minutes"),
        ("#BSUB -n $CORES", "-n $CORES: Expected a whole number"),
    ],
)
def test_a_fault_is_named_by_line(line, message):
    with pytest.raises(XceError) as refusal:
        spec_of("#!/bin/sh", "", line, "#BSUB -q normal")
    assert str(refusal.value).startswith(f"Line 3: {message}")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b"#" * (MAX_SCRIPT_BYTES + 1), "16 MB"),
        (lambda: b"#BSUB -x\n" * (MAX_DIRECTIVES + 1), "10,000"),
        (lambda: b"#BSUB -R " + b"a" * 200_000, "131,072"),
        (lambda: b"\x7fELF\x02\x01\x01\0\0", "not text"),
    ],
)
def test_limits_are_stated(data, message):
    with pytest.raises(XceError, match=message):
        check_script(data())


@given(
    st.lists(
        st.sampled_from([*"\"'#\\ \n\r-[]%,:=1\0\u201c\u2013", "#BSUB ", "-J", "-R", "-M", "-b", "-env", "<<a", "a"])
    )
)
def test_any_text_is_read_or_refused_by_line(pieces):
    try:
        check_script(("#" * 128 + "\n#BSUB " + "".join(pieces)).encode())
    except XceError as error:
        assert str(error).startswith("Line ")


def test_every_real_directive_is_read(shared_data):
    for line in (shared_data / "bsub-lines.txt").read_bytes().splitlines():
        checked = check_script(line + b"\ntrue\n")
        assert checked.directives[0].option.encode() in line
        assert all("-wa and -wt" in note for note in checked.notes), line
