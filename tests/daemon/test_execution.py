"""The settings and options of the execution host, from the configuration file and a real bsub."""

import subprocess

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
