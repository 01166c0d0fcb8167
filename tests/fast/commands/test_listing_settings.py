"""How LSF's variables, strict_lsf and unit_for_limits change the listings."""

import json
import time

import pytest

from xce.commands.lsf.output import text


def test_the_year(sh):
    sh.start("-J " + "n" * 99 + " work")
    now, year = time.localtime(sh.cluster.now), {"LSB_DISPLAY_YEAR": "Y"}
    submitted = sh("bjobs -noheader -o submit_time", environment=year).out.strip()
    assert time.strptime(submitted, "%b %d %H:%M:%S %Y")[:6] == now[:6]
    for command in ("bjobs -l", "bhist -l"):
        out = sh(command, environment=year).out
        assert f" {now.tm_year}: Submitted from host" in out
        assert f"\n{' ' * 26}n" in out


@pytest.mark.parametrize(
    ("variable", "value", "line", "expected"),
    [
        ("LSB_HMS_TIME_FORMAT", "y", "bjobs -noheader -o run_time", "01:01:01\n"),
        ("LSB_HMS_TIME_FORMAT", "N", "bjobs -noheader -o run_time", "3661 second(s)\n"),
        ("LSB_SHORT_HOSTLIST", "0", "bjobs -noheader -o 'exec_host nexec_host'", "h1:h1 1\n"),
        ("LSB_SHORT_HOSTLIST", "1", "bjobs -noheader -o exec_host", "2*h1\n"),
        ("LSB_JOBID_DISP_LENGTH", "10", "bjobs", "JOBID      USER "),
        ("LSB_JOBID_DISP_LENGTH", "10", "bjobs -noheader", "1          ann "),
        ("LSB_JOBID_DISP_LENGTH", "99", "bjobs -noheader", "1       ann "),
    ],
)
def test_display_variables(sh, variable, value, line, expected):
    sh.start("-n 2 work")
    sh.cluster.advance(3661)
    assert sh(line, environment={variable: value}).out.startswith(expected)


def test_how_far_bhist_looks_back(sh):
    sh.start("sleep 1")
    sh.cluster.advance(2.5 * 3600)
    replies = [sh("bhist -a", environment={"LSB_BHIST_HOURS": hours}) for hours in ("3", "2", "soon")]
    assert [reply.err for reply in replies] == [
        "",
        "No matching job found\n",
        "LSB_BHIST_HOURS must be a whole number of hours\n",
    ]


def test_strict_lsf_lists_jobs_in_lsfs_order(sh):
    sh.start("-J late work", "-J early work")
    sh.finish(2)
    sh.cluster.advance(1)
    sh.finish(1)
    sh.submit("-H -J held work")
    sh.start("-n 8 -J running work")
    sh.submit("-J plain work", "-J top work", "-sp 90 -J urgent work", "-q short -J short work")
    sh("btop 6")
    by_id = "held running plain top urgent short late early"
    assert sh("bjobs -a -noheader -o name").out.split() == by_id.split()
    sh.set(strict_lsf=True)
    as_lsf = "running short urgent held top plain early late"
    assert sh("bjobs -a -noheader -o name").out.split() == as_lsf.split()


def test_a_sorted_listing_lets_others_be_served_while_it_is_read(sh, monkeypatch):
    monkeypatch.setattr("xce.commands.command.RECORDS_IN_STEP", 2)
    sh.set(strict_lsf=True)
    sh.submit(*["work"] * 5)
    assert json.loads(sh("bjobs -json -o jobid").out)["JOBS"] == 5
    assert [effect.text for effect in sh.effects[:2]] == ["", ""]


def test_strict_lsf_adds_nothing_to_lsfs_reasons(sh):
    sh.set(strict_lsf=True)
    sh.start("-n 8 work", "work", "-R 'select[ncpus>99]' work")
    assert sh("bjobs -p -w 2").out.splitlines()[2:] == [" Job slot limit reached: 2 hosts;"]
    assert " PENDING REASONS:\n Job slot limit reached: 2 hosts;\n\n" in sh("bjobs -l 2").out
    assert "idle cluster" not in sh("bjobs -p 3").out + sh("bjobs -l 3").out


def test_strict_lsf_cuts_lines_in_mid_word(sh):
    sh.set(strict_lsf=True)
    sh.submit("-J a_name_of_some_length -P a_project work with " + "words " * 20)
    lines, whole = sh("bjobs -l").out.splitlines()[1:5], sh("bjobs -UF").out.splitlines()[1]
    assert lines[:3] == [whole[:79], text.INDENT + whole[79:137], text.INDENT + whole[137:195]]


def test_strict_lsf_has_lsfs_default_clean_period(sh):
    sh.set(strict_lsf=True)
    sh.start("sleep 1")
    sh.cluster.advance(3602)
    assert sh("bjobs 1").err == "Job <1> is not found\n"
    assert "CLEAN_PERIOD = 3600\n" in sh("bparams -a").out


@pytest.mark.parametrize(
    ("unit", "limits", "memory"),
    [
        ("MB", ["10 M", "512 M", "8 G"], "16384M"),
        ("GB", ["0.0098 G", "0.5 G", "8 G"], "16G"),
        ("KB", ["10 M", "512 M", "8 G"], "16777216K"),
    ],
)
def test_sizes_follow_the_sites_unit(sh, unit, limits, memory):
    sh.set(unit_for_limits=unit)
    sh.submit("-M 10MB work", "-M 512MB work", "-M 8GB work")
    assert sh("bjobs -noheader -o memlimit").out.splitlines() == limits
    assert f" MEMLIMIT\n {limits[1]}\n" in sh("bjobs -l 2").out
    assert sh("bjobs -noheader -o memlimit::M 2").out == "512 M\n"
    assert sh("bhosts -noheader -o total_mem h1").out == f"{memory}\n"
    assert f"LSF_UNIT_FOR_LIMITS = {unit}\n" in sh("badmin showconf mbd").out
