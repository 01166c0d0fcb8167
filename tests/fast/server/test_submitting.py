"""What bsub decides at submission, with real jobs."""

import os
import re
import sys

import pytest

from tests.waiting import until

STRICT_IN_GB = '[cluster]\nstrict_lsf = true\nunit_for_limits = "GB"\n'


@pytest.fixture
def run(xce_cluster, client):
    return xce_cluster.run


def test_text_that_ends_in_an_ampersand_waits_for_its_commands(run, tmp_path):
    run("bsub", "-K", "(sleep 0.3; touch a) & (sleep 0.3; touch b) &")
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b"}


def test_a_script_runs_in_place_with_arguments_that_the_shell_reads(run, tmp_path):
    (tmp_path / "neighbour.py").write_text("NAME = 'neighbour'\n")
    script = tmp_path / "run.py"
    script.write_text(f"#!{sys.executable}\n#BSUB -J a[2]\nimport sys, neighbour\nprint(neighbour.NAME, sys.argv)\n")
    script.chmod(0o755)
    run("bsub", "-K", "./run.py", "in.$LSB_JOBINDEX", "a b", ">", "out")
    assert (tmp_path / "out").read_text() == "neighbour ['./run.py', 'in.2', 'a b']\n"


@pytest.mark.parametrize("case", ["unchanged", "elsewhere", "edited", "removed", "fifo", "-Zs", "crlf"])
def test_the_copy_runs_unless_the_file_is_unchanged(run, client, tmp_path, case):
    script, result = tmp_path / "job.sh", tmp_path / "result"
    text = f"#BSUB -H\necho old $0 > {result}\n"
    script.write_text(text, newline="\r\n" if case == "crlf" else "\n")
    run("bsub", *{"-Zs": ["-Zs"], "elsewhere": ["-cwd", "/"]}.get(case, []), "job.sh")
    if case == "edited":
        script.write_text(text.replace("old", "new"))
    elif case in ("removed", "fifo"):
        script.unlink()
        if case == "fifo":
            os.mkfifo(script)
    run("bresume", "1")
    until(lambda: "DONE" in run("bjobs", "1").stdout)
    version, path = result.read_text().split()
    assert version == "old"
    in_place = {"unchanged": "./job.sh", "elsewhere": str(script)}
    assert path == in_place[case] if case in in_place else not path.endswith("job.sh")


@pytest.mark.xce_cluster(slots=2, config=STRICT_IN_GB)
def test_the_python_api_is_the_same_on_every_cluster(run, client, tmp_path, monkeypatch):
    for name in ("BSUB_QUIET", "BSUB_CHK_RESREQ", "LSB_DEFAULTQUEUE", "LSB_JOB_CWD"):
        monkeypatch.setenv(name, "nosuch")
    words = ["printf", "%s,", "|", "$LSB_JOBID", ">x", "*", "&"]
    job = client.submit(words, stdout="out", mem_limit="500", requirement="rusage[mem=500]")
    run("bwait", "-w", f"ended({job})")
    assert "|,$LSB_JOBID,>x,*,&," in (tmp_path / "out").read_text()
    assert run("bjobs", "-noheader", "-o", "memlimit::M", str(job)).stdout.split()[0] == "500"
    (tmp_path / "job.sh").write_text("#BSUB -M 2\n#BSUB -M 3\ntrue\n")
    job = client.submit(script="job.sh", hold=True)
    assert run("bjobs", "-noheader", "-o", "memlimit::M", str(job)).stdout.split()[0] == "2048"


def test_a_pack_runs(run, tmp_path):
    (tmp_path / "pack").write_text("-J first echo $LSB_JOBNAME > a\n-w first -J second cp a b\n")
    assert run("bsub", "-pack", "pack").stdout.endswith("2 lines parsed, 2 jobs submitted, 0 errors found.\n")
    run("bwait", "-w", "ended(second)")
    assert (tmp_path / "b").read_text() == "first\n"


def test_a_pack_reads_many_large_scripts(run, tmp_path):
    for number in range(30):
        (tmp_path / f"s{number}").write_text(f"#BSUB -H -J s{number}\ntrue\n" + "# padding\n" * 7000)
    (tmp_path / "pack").write_text("".join(f"./s{number}\n" for number in range(30)))
    jobs = re.findall(r"Job <(\d+)>", run("bsub", "-pack", "pack").stdout)
    assert run("bjobs", "-noheader", "-o", "name", *jobs).stdout.split() == [f"s{number}" for number in range(30)]
    run("bkill", *jobs)


@pytest.mark.parametrize("change", ["rm job.sh", "echo echo next > job.sh"])
def test_a_generated_script_may_be_removed_or_rewritten_as_its_job_starts(run, tmp_path, change):
    """dask removes its file just after bsub. -E does so between the check of the file and its run."""
    (tmp_path / "job.sh").write_text("#!/usr/bin/env bash\n#BSUB -J a\necho first > result\n")
    run("bsub", "-K", "-E", f"cd {tmp_path}; {change}", "job.sh")
    assert (tmp_path / "result").read_text() == "first\n"
