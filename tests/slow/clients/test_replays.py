"""The calls of tools that are not installed here, with real jobs behind them.

tests/fast/commands/test_client_replays.py has their other calls, on a simulated cluster.
"""

import os
import re
from pathlib import Path

import pytest

from tests.waiting import until

pytestmark = pytest.mark.xce_cluster(
    config="""
[resources]
cs = { type = "boolean" }

[hosts.h1]
slots = 4
mem = "16G"
resources = { cs = true }
"""
)

# As in Nextflow's and cylc's wrappers, a trap records the outcome.
# The shell is waiting by the time that `ready` exists, so the outcome is that of the signal.
TRAPPING = "trap 'echo $? > outcome; exit 143' TERM INT USR2 XCPU; sh -c ': > ready; exec sleep 600'; exit 1\n"


@pytest.fixture
def out(xce_cluster):
    return lambda *words, **options: xce_cluster.run(*words, **options).stdout


def script(*directives, body, first="#!/bin/bash\n", prefix="#BSUB "):
    return first + "".join(f"{prefix}{directive}\n" for directive in directives) + body


def test_ert(out, tmp_path):
    def submit(body, *options):
        path = tmp_path / f"run{len(os.listdir())}.sh"
        path.write_text(f"#!/usr/bin/env bash\n{body}")
        path.chmod(0o755)
        reply = out("bsub", "-o", "o.%J", "-e", "e.%J", *options, "-J", "my real 0", path, tmp_path)
        return re.search("Job <([0-9]+)> is submitted to .*queue", reply)[1]

    def state(job):
        _, stat, _ = out("bjobs", "-noheader", "-o", "jobid stat exec_host delimiter='^'", job).split("^")
        return stat

    def exit_code(job):
        until(lambda: state(job) == "EXIT")
        return int(out("bjobs", "-o exit_code", "-noheader", job))

    job = submit("echo $LSB_MAX_NUM_PROCESSORS $1; echo oops >&2", "-n", "2", "-R", "select[cs] rusage[mem=1]")
    until(lambda: state(job) == "DONE")
    report = Path(f"o.{job}").read_text()
    assert report.startswith(f"2 {tmp_path}\n")
    assert "\nSender: " in report
    assert Path(f"e.{job}").read_text() == "oops\n"
    assert re.search(r"2 Processors Requested.*rusage\[mem=1\]", out("bhist", "-l", job), re.S)

    assert exit_code(submit("exit 42")) == 42

    job = submit("sleep 600", "-W", "0")
    until(lambda: state(job) == "EXIT")
    assert re.search(r"RUNLIMIT\s+0.0 min", out("bhist", "-l", job))

    job = submit(TRAPPING)
    until(Path("ready").exists)
    assert out("bkill", "-s", "SIGTERM", job) == f"Job <{job}> is being signaled\n"
    assert exit_code(job) == 143
    assert Path("outcome").exists()


def test_nextflow(out):
    def states():
        header, *rows = (line.split() for line in out("bjobs", "-w").splitlines() or [""])
        return {row[header.index("JOBID")]: row[header.index("STAT")] for row in rows}

    needs = ("-n 2", '-R "span[hosts=1]"', "-M 512MB", '-R "select[mem>=512MB] rusage[mem=512MB]"', "-W 48:00")
    out("bsub", input=script("-o /dev/null", '-J "nf-many[1-3]"', *needs, body="touch task.$LSB_JOBINDEX\n"))
    until(lambda: not states())
    assert sorted(os.listdir()) == ["task.1", "task.2", "task.3"]

    out("bsub", input=script("-o .command.log", "-J nf-one_(tag)", *needs, body=TRAPPING))
    until(Path("ready").exists)
    assert states() == {"2": "RUN"}
    out("bkill", "-d", "2")
    until(lambda: not states())
    assert Path("outcome").exists()
    assert out("bjobs", "-noheader", "-o", "stat", "2") == "DONE\n"


def test_cylc_hears_of_the_run_limit(out):
    reply = out("bsub", input=script("-J task.1.flow", "-o job.out", "-e job.err", "-W 30", body=TRAPPING))
    job = re.match(r"Job <(\d+)>", reply)[1]
    until(Path("ready").exists)
    assert out("bjobs", job).splitlines()[1].split()[0] == job
    out("bmod", "-W", "0", job)
    out("bwait", "-w", f"ended({job})")
    assert Path("outcome").read_text() == "140\n"


def test_the_check_alive_command_that_is_documented_for_cromwell(xce_cluster, out):
    def is_alive(job):
        command = f"bjobs -noheader -o stat {job} | grep -qvE 'DONE|EXIT'"
        return xce_cluster.run("sh", "-c", command, check=False).returncode == 0

    out("bsub", "-H", "sleep", "600")
    assert is_alive(1)
    out("bresume", "1")
    out("bwait", "-w", "started(1)")
    assert is_alive(1)
    out("bkill", "1")
    out("bwait", "-w", "ended(1)")
    assert not is_alive(1)
    assert not is_alive(2)


def test_aiida(xce_cluster, out):
    directives = ("-H", "-rn", '-J "aiida-7"', "-o _scheduler-stdout.txt", "-e _scheduler-stderr.txt", "-nnodes 1")
    reply = xce_cluster.run("bsub", input=script(*directives, "-W 01:40", body='echo "[$LSB_OUTDIR]" > seen\n'))
    assert (reply.stdout.split("Job <")[1].split(">")[0], reply.stderr) == ("1", "")
    fields = (
        "id stat exit_reason exec_host user slots max_req_proc exec_host queue finish_time start_time %complete "
        'submit_time name delimiter="|"'
    )

    def polled():
        return out("bjobs", "-noheader", "-o", fields, "1").strip().split("|")

    assert (len(polled()), polled()[1]) == (14, "PSUSP")
    out("bresume", "1")
    until(lambda: polled()[1] == "DONE")
    assert (Path("seen").read_text(), Path("_scheduler-stderr.txt").read_text()) == ("[]\n", "")
    assert xce_cluster.run("bkill", "1", check=False).returncode == 255


def test_batchtools(xce_cluster, out):
    def listed(flag):
        consistent = {**os.environ, "LSB_BJOBS_CONSISTENT_EXIT_CODE": "Y"}
        reply = xce_cluster.run("bjobs", "-w", flag, env=consistent, check=False)
        assert reply.returncode == (0 if reply.stdout else 255)
        return [found[0] for line in reply.stdout.splitlines()[1:] if (found := re.search(r"\d+", line))]

    job = script("-J j # name", "-o log # the log", "-n 4 # cores", "-W 9.5 # minutes", body="sleep 600\n", first="")
    assert [re.search(r"\d+", out("bsub", input=job))[0] for _ in range(2)] == ["1", "2"]
    assert (listed("-r"), listed("-p")) == (["1"], ["2"])
    out("bkill", "2", "1")
    until(lambda: listed("-r") == listed("-p") == [])


def test_clustermq(out, jobs):
    directives = ("-J cmq7[1-6]", "-n 1", "-o log.%I", "-M 4096", "-R rusage[mem=4096]", "-R span[ptile=1]")
    out("bsub", input=script(*directives, body="touch worker.$LSB_JOBINDEX; sleep 600\n", first="", prefix="#BSUB"))
    until(lambda: len(list(Path().glob("worker.*"))) == 4)
    out("bkill", "-J", "cmq7")
    until(lambda: jobs("stat") == [("EXIT",)] * 6)
    assert sorted(path.name for path in Path().glob("log.*")) == ["log.1", "log.2", "log.3", "log.4"]
