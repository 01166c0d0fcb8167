"""estimated_start_time of `bjobs -o`, and ESTIMATION of `bjobs -l`."""

import json
import time

import pytest

from xce.commands.effects import EstimateStarts

YEAR = {"LSB_DISPLAY_YEAR": "Y"}


def seconds(written):
    return time.mktime(time.strptime(written, "%b %d %H:%M:%S %Y"))


def minutes_to_start(sh, choice=""):
    records = json.loads(sh(f"bjobs -json -o 'name estart_time' {choice}", environment=YEAR).out)["RECORDS"]
    times = {record["JOB_NAME"]: record["ESTIMATED_START_TIME"] for record in records}
    return {name: (seconds(written) - sh.cluster.now) / 60 for name, written in times.items() if written}


def test_estimates_follow_run_limits_and_come_true(sh):
    sh.start("-n 8 -W 10 work", "-n 4 -W 20 -J 'a[1-3]' work", "-n 8 -W 5 -J wide work", "-H -J held work")
    expected = {"a[1]": 10, "a[2]": 10, "a[3]": 30, "wide": 50}
    assert minutes_to_start(sh) == expected
    assert minutes_to_start(sh, "2[3]") == {"a[3]": 30}
    assert sh.state("1 2 3").split() == ["RUN", *["PEND"] * 4]
    began = sh.cluster.now
    sh.cluster.advance(3600)
    started = seconds(sh("bjobs -noheader -o start_time 3", environment=YEAR).out.strip())
    assert (started - began) / 60 == pytest.approx(50, abs=1)


def test_no_estimate_behind_a_job_of_unknown_length(sh):
    sh.start("-n 8 work", "work", "-R 'select[ncpus>99]' work")
    assert minutes_to_start(sh) == {}
    assert "ESTIMATION" not in sh("bjobs -l 2").out


def test_a_dependency_on_finished_and_running_jobs(sh):
    sh.start("work", "-W 7 work")
    sh.finish(1)
    sh.start("-w 'done(1) && done(2)' -J after work")
    assert minutes_to_start(sh) == {"after": 7}


def test_the_long_form_of_a_named_job(sh):
    sh.start("-n 8 -W 10 work", "work")
    when = time.strftime("%a %b %e %H:%M:%S", time.localtime(sh.cluster.now + 600))
    assert f": Simulated job start time <{when}>;\n" in sh("bjobs -UF 2").out


@pytest.mark.parametrize("line", ["bjobs", "bjobs -p 2", "bjobs -o 'jobid stat' 2", "bjobs -UF", "bjobs -r -o all"])
def test_other_listings_simulate_nothing(sh, line):
    sh.start("-n 8 -W 10 work", "work")
    assert sh(line).out
    assert not any(isinstance(effect, EstimateStarts) for effect in sh.effects)


def test_through_the_daemon(xce_cluster):
    xce_cluster.run("bsub", "-b", "2099:01:01:00:00", "true")
    begin = time.strftime("%Y:%m:%d:%H:%M", later := time.localtime(time.time() + 7200))
    xce_cluster.run("bsub", "-b", begin, "true")
    out = xce_cluster.run("bjobs", "-noheader", "-o", "estart_time").stdout
    assert out.splitlines() == ["-", time.strftime("%b %e %H:%M", later)]
