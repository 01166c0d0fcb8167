import json
import re

import pytest

from xce.commands.conf_files import conf_files


@pytest.fixture
def cleaned(sh):
    """Job 1 ended 61 seconds ago, and job 2 a second ago."""
    sh.set(clean_period=60)
    sh.start("-J old work", "-J new work")
    sh.finish(1, 3)
    sh.cluster.advance(60)
    sh.finish(2, 3)
    assert sh.state(1) == "EXIT"
    sh.cluster.advance(1)
    return sh


@pytest.mark.parametrize("form", ["", "-a", "-d", "-w", "-W", "-l", "-UF", "-A", "-o stat"])
def test_bjobs_forgets_a_job_after_the_clean_period(cleaned, form):
    assert cleaned(f"bjobs {form} 1")[:2] == ("", "Job <1> is not found\n")


def test_listings_leave_out_a_cleaned_job(cleaned):
    records = json.loads(cleaned("bjobs -json -o jobid 1 2").out)["RECORDS"]
    assert records == [{"JOBID": "2"}, {"JOBID": "1", "ERROR": "Job <1> is not found"}]
    assert cleaned("bjobs -a -noheader -o name").out == cleaned("bjobs -d -noheader -o name").out == "new\n"


@pytest.mark.parametrize(
    "command", ["bkill", "bstop", "bresume", "btop", "bmod -W 5", "bswitch short", "brequeue -e", "bread"]
)
def test_job_control_forgets_it_too(cleaned, command):
    reply = cleaned(f"{command} 1")
    assert (reply.code, reply.err.startswith("Job <1>: No matching job found")) == (255, True)
    assert "No matching" not in cleaned(f"{command} 2").err


def test_filters_do_not_requeue_a_cleaned_job(cleaned):
    assert cleaned("brequeue -e 0").out == "Job <2> is being requeued\n"
    assert cleaned("brequeue -e -J old").code == cleaned("brequeue -e -q normal 1").code == 255


def test_history_and_the_api_still_know_it(cleaned):
    assert "exit code 3" in cleaned("bhist -l 1").out
    assert "Completed <exit>" in cleaned("bacct -l 1").out
    assert cleaned("brequeue -e 1", from_api=True).code == 0
    assert cleaned.state(1) == "PEND"


def test_an_array_is_kept_whole_until_its_last_element_is_old(sh):
    sh.set(clean_period=60)
    sh.start("-J 'a[1-2]' work")
    sh.finish("1[1]")
    sh.cluster.advance(100)
    assert (sh.state("1[1]"), sh.state(1).split()) == ("DONE", ["DONE", "RUN"])
    sh.finish("1[2]")
    sh.cluster.advance(59)
    assert (sh.state("1[1]"), sh.state(1).split()) == ("DONE", ["DONE", "DONE"])
    sh.cluster.advance(2)
    assert sh.state("1[1]") == sh.state("1[2]") == sh.state(1) == ""


def test_naming_many_elements_reads_their_array_once(sh, monkeypatch):
    sh.set(clean_period=60)
    sh.start("-J 'a[1-8]' sleep 1")
    sh.cluster.advance(100)
    read, find = [], sh.cluster.controller.find
    monkeypatch.setattr(sh.cluster.controller, "find", lambda ref: read.append(str(ref)) or find(ref))
    assert sh("bkill 1[1] 1[2] 1[3]").err.count("No matching job found") == 3
    assert read.count("1") == 1


def test_a_long_clean_period_lengthens_the_listings(sh):
    sh.set(clean_period=86400)
    sh.start("sleep 5")
    sh.cluster.advance(80000)
    assert sh("bjobs -a -noheader -o jobid").out == "1\n"


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, "2147483647"),
        ({"clean_period": 90.0}, "90"),
        ({"keep_history": 30 * 86400.0}, "2592000"),
        ({"clean_period": 7200.0, "keep_history": 600.0}, "600"),
    ],
)
def test_bparams_says_how_long_bjobs_knows_a_job(sh, settings, seconds):
    sh.set(**settings)
    file = conf_files(sh.cluster.controller.config, "/conf")["lsbatch/demo/configdir/lsb.params"]
    assert re.findall(r"CLEAN_PERIOD = (.*)", sh("bparams -a").out + file) == [seconds, seconds]
