"""bsub -f and -is with real jobs."""

import os
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, bsub, field, finish, gated, run, started
from tests.waiting import until

pytestmark = pytest.mark.usefixtures("xce_cluster")


def test_each_operator_copies_at_its_time():
    Path("work").mkdir()
    Path("tool").write_text("#!/bin/sh\necho new > result; echo second > log; echo more >> state; echo said\n")
    Path("tool").chmod(0o755)
    for name, text in {"result": "an old, long one\n", "log": "first\n", "state": "some\n"}.items():
        Path(name).write_text(text)
    copies = ["tool > run", "result <", "log <<", "state ><", "report.%J < out"]
    job = bsub("-K", "-cwd", "work", "-o", "out", *(word for copy in copies for word in ("-f", copy)), "./run")
    texts = [Path(name).read_text() for name in ("result", "log", "state")]
    assert texts == ["new\n", "first\nsecond\n", "some\nmore\n"]
    report = Path(f"report.{job}").read_text()
    assert report.startswith("said\n") and "Successfully completed" in report


def test_a_shared_file_is_left_alone_and_results_go_to_the_output_directory():
    Path("data").write_text("kept\n")
    bsub("-K", "-f", "data <>", "-f", "data <<", "true")
    assert Path("data").read_text() == "kept\n"
    bsub("-K", "-outdir", "results", "-f", "data <>", "true")
    assert Path("results/data").read_text() == "kept\n"


@pytest.mark.parametrize(("copy", "runs"), [("missing > in", False), ("/no/such/folder/out < ran", True)])
def test_a_failed_copy_fails_the_job(copy, runs):
    result = attempt("bsub", "-K", "-f", copy, "touch", "ran")
    assert (result.returncode, Path("ran").exists()) == (1, runs)
    assert "Cannot copy" in result.stderr and "reachable from the execution host" in result.stderr
    assert field("stat") == ["EXIT"]


def test_a_killed_job_gets_its_files_back():
    job = bsub("-f", "saved < partial", f"echo half > partial; {gated('gate')}")
    started("gate")
    run("bkill", job)
    finish(job)
    assert Path("saved").read_text() == "half\n"


def test_a_copy_that_blocks_can_be_killed():
    os.mkfifo("pipe")
    job = bsub("-f", "first < made", "-f", "second < pipe", "touch", "made")
    until(Path("first").exists)
    run("bkill", job)
    finish(job)
    assert field("stat", job) == ["EXIT"]


def test_is_gives_every_element_the_file_as_it_was_submitted():
    Path("input").write_bytes(b"then \xff\n")
    job = bsub("-H", "-J", "a[1-2]", "-is", "input", "cat > out.$LSB_JOBINDEX")
    Path("input").unlink()
    run("bresume", job)
    finish(job)
    assert Path("out.1").read_bytes() == Path("out.2").read_bytes() == b"then \xff\n"
