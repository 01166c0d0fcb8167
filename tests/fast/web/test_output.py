"""Finding a job's own part of an output file, among the reports that the worker writes."""

import time

import pytest

from xce.model.job import Allocation, Bucket, Job, Outcome, Run, Usage
from xce.model.spec import JobSpec, Program, Request
from xce.protocol import views
from xce.web.output import own_part
from xce.worker.job_setup.report import RunDetails, job_report

START = 1_700_000_000


def report(job_id, started, ended, *, exit_code=0, stderr=None, zone=0):
    """`zone` is how many seconds the execution host's local time is ahead."""
    run = Run(START + started + zone, Allocation((Bucket("host1", 1, 1),)))
    job = Job(job_id, JobSpec(Request("user1", "normal", "default"), Program(b"work", b"/", b"")), START, run=run)
    outcome = Outcome(START + ended + zone, exit_code)
    text = job_report(job, outcome, RunDetails(b"work", None, "lab", b"/", b"/", stderr, Usage(), 1, 1, 1))
    before, label, rest = text.partition(b"Results reported at ")
    return before + label + time.ctime(outcome.ended).encode() + rest[24:]


def view(started, state="EXIT"):
    common = {"name": "", "user": "user1", "queue": "normal", "project": "default", "tasks": 1, "submitted": START}
    return views.Job(id=2, label="2", state=state, started=START + started, stdout_file="/out", **common)


@pytest.mark.parametrize("zone", [0, 19800])
def test_jobs_before_and_after_it_are_left_out(zone):
    own = report(2, 10, 20, exit_code=7, zone=zone)
    data = b"1\n" + report(1, 0, 5, stderr=b"/err", zone=zone) + b"2\n" + own + b"3\n" + report(3, 30, 40, zone=zone)
    found = own_part(view(10.5), data, is_cut=True)
    assert (found.text, found.report, found.is_mixed, found.is_cut) == (b"2\n", own.strip(), False, False)


def test_it_says_when_another_job_ran_meanwhile():
    ends_first = own_part(view(10), b"2\n1\n" + report(1, 0, 15) + b"2\n" + report(2, 10, 20), is_cut=False)
    assert (ends_first.text, ends_first.is_mixed) == (b"2\n1\n2\n", True)
    assert own_part(view(10), b"2\n1\n" + report(2, 10, 20) + report(1, 0, 25), is_cut=False).is_mixed


@pytest.mark.parametrize("state", ["RUN", "EXIT"])
def test_an_earlier_run_does_not_pass_for_the_latest(state):
    found = own_part(view(30, state), b"old\n" + report(2, 10, 20) + b"new\n", is_cut=False)
    assert (found.text, found.report) == (b"new\n", b"")


def test_the_end_of_another_jobs_report_is_not_output():
    data = report(1, 0, 5)[200:] + b"2\n"
    assert b"Successfully completed" in data
    assert own_part(view(10, "RUN"), data, is_cut=True).text == b"2\n"
