"""The settings and options of the execution host, from the configuration file and a real bsub."""

import os
import subprocess
import tempfile

import pytest


@pytest.mark.xce_cluster(config='[cluster]\nstrict_lsf = true\njob_shell = "/bin/bash"\n')
def test_job_shell_and_strict_lsf_reach_the_host(xce_cluster):
    done = xce_cluster.run("bsub", "-I", "-cwd", "gone", "shopt -qo posix || pwd")
    assert done.stdout.endswith("\n/tmp\n")


def test_ul_passes_on_the_submitting_shells_limits(xce_cluster):
    script = "ulimit -Sn 123; bsub -I -ul 'ulimit -n'; bsub -I 'ulimit -n'"
    xce_cluster.run("bparams")
    lines = subprocess.check_output(["sh", "-c", script], text=True, stdin=subprocess.DEVNULL).splitlines()
    assert lines[1] == "123" != lines[3]


@pytest.mark.xce_cluster(config="[cluster]\nstrict_lsf = true\n")
def test_bpeek_finds_the_output_of_a_job_that_ran_in_tmp(xce_cluster):
    with tempfile.NamedTemporaryFile(dir="/tmp") as file:
        xce_cluster.run("bsub", "-K", "-cwd", "gone", "-o", os.path.basename(file.name), "echo mine")
        assert "\nmine\n" in xce_cluster.run("bpeek", "1").stdout
        os.utime(file.name, (0, 0))  # now it is some older job's file
        assert "No such file" in subprocess.run(["bpeek", "1"], capture_output=True, text=True, check=False).stderr


@pytest.mark.parametrize("text", ["source setup.sh", "true && . 'setup.sh'"])
def test_source_finds_a_file_of_the_jobs_directory(xce_cluster, tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "setup.sh").write_text("TOOL=ready\n")
    (tmp_path / "job.sh").write_text(f"#BSUB -J a\n{text}\necho $TOOL >> result\n")
    xce_cluster.run("bsub", "-K", "job.sh")
    xce_cluster.run("bsub", "-K", f"{text}; echo $TOOL >> result")
    xce_cluster.run("bsub", "-K", "-E", f"{text}; echo $TOOL >> result", "true")
    assert (tmp_path / "result").read_text() == "ready\n" * 3


def test_a_file_that_a_new_script_sources_sees_the_scripts_path(xce_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "common.sh").write_text("echo $0 > result\n")
    (tmp_path / "run.sh").write_text("#!/bin/sh\n#BSUB -J a\n. ./common.sh\n")
    (tmp_path / "run.sh").chmod(0o755)
    xce_cluster.run("bsub", "-K", "./run.sh")
    assert (tmp_path / "result").read_text() == "./run.sh\n"


def test_bpeek_prints_each_stream_once_when_o_and_e_have_the_same_name(xce_cluster):
    os.mkdir("logs")
    for name in ("logs", "new/", "both.txt"):
        xce_cluster.run("bsub", "-K", "-N", "-o", name, "-e", name, "echo out; echo err >&2")
    apart = "<< output from stdout >>\nout\n\n<< output from stderr >>\nerr\n"
    together = "<< output from stdout >>\nout\nerr\n"
    assert [xce_cluster.run("bpeek", job).stdout for job in "123"] == [apart, apart, together]
