"""The calls that workflow tools make, with each reply read the way that tool reads it."""

import json
import re
from datetime import datetime

from xce.commands.conf_files import conf_files

MB = 2**20


def script(*directives, first="#!/bin/bash\n", prefix="#BSUB "):
    return first + "".join(f"{prefix}{directive}\n" for directive in directives) + "work\n"


def first_number(text):
    return re.search(r"\d+", text)[0]


def test_nextflow(sh):
    conf = conf_files(sh.cluster.controller.config, "/conf")["lsf.conf"]
    assert {"LSB_JOB_MEMLIMIT=Y", "LSF_UNIT_FOR_LIMITS=MB"} <= set(conf.splitlines())
    assert sh("bjobs -w").code == 0
    task = script(
        *("-o /w/.command.log", "-q normal", "-n 2", '-R "span[hosts=1]"', "-W 48:00", "-M 512MB", "-G g"),
        *('-R "select[mem>=2048MB] rusage[mem=2048MB]"', "-J nf-proc_(tag)"),
    )
    for expected, text in (("1", task), ("2", script("-o /dev/null", '-J "name[1-5]"', "-n 8"))):
        reply = sh("bsub", stdin=text)
        assert re.search(r"Job <(\d+)> is submitted", reply.out + reply.err)[1] == expected
    assert (sh.spec(1).name, sh.spec(1).request.run_limit) == ("nf-proc_(tag)", 48 * 3600)
    sh.cluster.session()
    header, *rows = sh("bjobs -w -q normal").rows
    assert {row[header.index("JOBID")]: row[header.index("STAT")] for row in rows} == {"1": "RUN", "2": "PEND"}
    assert sh("bkill -d 1 2").code == 0
    sh.cluster.advance(60)
    assert set(sh.state("1 2").split()) == {"DONE"}


def test_ert(sh):
    sh.save("/run/job.sh", "#!/bin/sh\nwork\n")
    requirement = "select[cs && hname!='h2'] rusage[mem=1]"
    for _ in range(3):
        words = [
            "-o",
            "o",
            "-e",
            "e",
            "-n",
            "2",
            "-W",
            "9",
            "-R",
            requirement,
            "-J",
            "my real 0",
            "/run/job.sh",
            "/run",
        ]
        assert re.search("Job <([0-9]+)> is submitted to .*queue", sh(["bsub", *words]).out)
    sh.cluster.session()
    sh.finish(1, 42)
    poll = sh(["bjobs", "-noheader", "-o", "jobid stat exec_host delimiter='^'", "1", "2", "3"])
    assert poll.out == "1^EXIT^2*h1\n2^RUN^2*h1\n3^PEND^-\n"
    assert int(sh(["bjobs", "-o exit_code", "-noheader", "1"]).out) == 42
    story = sh("bhist -l -n2 1").out
    assert re.search(r"Exited with exit code (\d+)", story)[1] == "42"
    assert "2 Processors Requested" in story
    assert "rusage[mem=1]" in story
    assert re.search(r"RUNLIMIT\s+9.0 min", story)
    sh.cluster.advance(7)
    words = next(row for row in sh("bhist 2").rows if row[0].isdigit())
    assert len(words) > 10
    assert (words[-7], words[-5]) == ("0", "7")
    killing = sh("bkill -s SIGTERM 1 2")
    for line in (killing.out + killing.err).splitlines():
        assert re.search("is being terminated|is being signaled|Job has already finished", line)
    assert sh("bjobs 99") == ("", "Job <99> is not found\n", 0)
    assert sh("bjobs 1 99")[1:] == ("Job <99> is not found\n", 255)
    sh.submit("-W 0 work")
    assert re.search(r"RUNLIMIT\s+0.0 min", sh("bhist -l 4").out)


def test_aiida(sh):
    job = script(
        *("-rn", "-u a@example.org", "-B", "-N", '-J "aiida-7"', "-o out", "-e err", "-q normal", "-G g", "-sp 60"),
        *("-n 2", '-m "h1 h2"', "-W 01:40", "-M 4096"),
    )
    reply = sh("bsub", stdin=job)
    assert (reply.out.split("Job <")[1].split(">")[0], reply.err) == ("1", "")
    sh("bsub", stdin=script("-H", "-r", "-nnodes 1"))
    sh.cluster.session()
    sh.cluster.advance(900)
    fields = (
        "id stat exit_reason exec_host user slots max_req_proc exec_host queue finish_time start_time %complete "
        'submit_time name delimiter="|"'
    )
    for chosen in (["1", "2"], ["-uann"]):
        reply = sh(["bjobs", "-noheader", "-o", fields, *chosen])
        running, held = (line.split("|") for line in reply.out.splitlines())
        assert (reply.code, len(running), len(held), held[1]) == (0, 14, 14, "PSUSP")
        assert running[:9] == ["1", "RUN", "-", "2*h1", "ann", "2", "2", "2*h1", "normal"]
        finish = datetime.strptime(f"2000 {running[9]}", "%Y %b %d %H:%M L")
        assert (finish - datetime.strptime(f"2000 {running[10]}", "%Y %b %d %H:%M")).seconds == 6000
        assert (running[11], running[13]) == ("15.00% L", "aiida-7")
    sh.finish(1)
    assert (sh("bjobs -l 1").code, sh("bkill 1").code) == (0, 255)


def test_cylc_and_cromwell(sh):
    assert re.match(r"Job <(\d+)>", sh("bsub", stdin=script("-J t.1.w", "-o o", "-e e", "-W 3")).out)[1] == "1"
    assert re.match(r"Job <(\d+)>.*", sh("bsub -J n -cwd /d -o o -e e /usr/bin/env bash /d/script").out)[1] == "2"
    assert sh.spec(2).program.command == b"/usr/bin/env bash /d/script"
    assert [row[0] for row in sh("bjobs 1 2").rows[1:]] == ["1", "2"]
    assert sh("bkill 1").code == 0


def test_batchtools(sh):
    def listed(flag):
        reply = sh(f"bjobs -u ann -w {flag}", environment={"LSB_BJOBS_CONSISTENT_EXIT_CODE": "Y"})
        if reply.code:
            assert reply.code == 255
            assert re.search("No (unfinished|pending|running) job found", reply.err)
        return [first_number(line) for line in reply.out.splitlines()[1:] if re.search(r"\d", line)]

    assert listed("-p") == listed("-r") == []
    job = script("-J j  # name", "-o log # it's the log", "-q normal # queue", "-W 0.5 # min", "-M 1024 # MB", first="")
    sh.start("-n 8 work", "-n 8 work", user="bob")
    reply = sh("bsub", stdin=job)
    assert first_number(reply.err + reply.out) == "3"
    assert (sh.spec(3).request.run_limit, sh.spec(3).request.mem_limit) == (30, 1024 * MB)
    sh.cluster.session()
    assert (listed("-p"), listed("-r")) == (["3"], [])


def test_clustermq(sh):
    directives = ("-J cmq7[1-12]", "-n 1", "-o log.%I", "-M 4096", "-R rusage[mem=4096]", "-R span[ptile=1]")
    assert sh("bsub", stdin=script(*directives, first="", prefix="#BSUB")).code == 0
    sh.cluster.session()
    assert sh("bkill -J cmq7").code == 0
    sh.cluster.advance(60)
    assert sh.state(1).split() == ["EXIT"] * 12


def test_snakemake(sh):
    lines = sh("badmin showconf mbd").out.splitlines()[1:]
    conf = {key.strip(): value.split()[0] for key, value in (line.split("=") for line in lines)}
    files = conf_files(sh.cluster.controller.config, conf["LSF_CONFDIR"])
    cluster = sh("lsclusters").rows[1][0]
    assert "\nDEFAULT_QUEUE = normal\n" in files[f"lsbatch/{cluster}/configdir/lsb.params"]
    assert f"{conf['LSB_SHAREDIR']}/{cluster}/logdir/lsb.events".removeprefix("/conf/") in files
    for length in range(40):
        sh.submit(
            f"-J 'Snakemake_rule_{'r' * length}:k=v,j=w___(0a-1b)' -o log -e log -env all -P default -q normal -n 1 "
            '-R rusage[mem=500.0] -R span[hosts=1] -cwd /d "cd /d && python -m snakemake"'
        )
    assert re.findall("Project <(.*?)>", sh("bhist -l -a").out) == ["default"] * 40
    assert sh("bjobs -noheader -o 'jobid stat' -aJ '*0a-1b*'").rows == [[str(n), "PEND"] for n in range(1, 41)]


def test_parsl_psij_and_dask(sh):
    sh.save("/r/parsl", script("-W 10", "-J p", "-o o", "-e e", "-nnodes 1", first="#!/bin/bash\n\n"), executable=False)
    assert sh("bsub /r/parsl").rows[-1][1].strip("<>") == "1"
    psij = ('-J "n"', '-cwd "/d"', "-env none", "-env A=1", "-env B=x y", "-nnodes 1", "-n 2", "-gpu num=1/task")
    sh.save("/r/psij", script(*psij, "-M 1024KB", "-W 0:10", "-U r", "-e /dev/null", "-o /dev/null"), executable=False)
    sh.start("/r/psij", environment={"C": "3"})
    assert sh.cluster.controller.content(sh.spec(2).program.environment) == b"A=1\0B=x y"
    dask = script("-J dask-worker", "-o d/w-%J.out", '-P "p"', "-n 2", '-R "span[hosts=1]"', "-M 2000", "-W 00:30")
    assert first_number(sh("bsub", stdin=dask).out) == "3"
    sh.finish(1, 1)
    reply = sh("bjobs -o 'JOBID STAT EXIT_REASON KILL_REASON SUSPEND_REASON' -json -a 1 2 9")
    reasons = {"EXIT_REASON": "", "KILL_REASON": "", "SUSPEND_REASON": ""}
    assert (reply.err, reply.code) == ("", 0)
    assert json.loads(reply.out)["RECORDS"] == [
        {"JOBID": "1", "STAT": "EXIT", **reasons},
        {"JOBID": "2", "STAT": "RUN", **reasons},
        {"JOBID": "9", "ERROR": "Job <9> is not found"},
    ]


def test_toil(sh):
    empty = sh("bjobs -json -o 'jobid stat start_time'")
    assert (json.loads(empty.out), empty.code) == ({"COMMAND": "bjobs", "JOBS": 0, "RECORDS": []}, 0)
    assert "RESOURCE_RESERVE_PER_TASK = N" in sh("bparams -a").out
    job = "-cwd . -J toil_job_1 -R 'select[mem>2147MB] rusage[mem=2147MB]' -M 2147MB -n 1 -W 1 -o o.%J 'worker a b'"
    sh.start(job, job)
    assert re.search(r"Status <RUN>.*Started 1 Task\(s\) on ", sh("bjobs -l 1").out, re.S)
    sh.finish(1)
    sh.cluster.advance(120)
    done, killed = json.loads(sh("bjobs -json -o 'jobid user exit_code stat exit_reason pend_reason' 1 2").out)[
        "RECORDS"
    ]
    assert (done["STAT"], done["EXIT_CODE"], killed["STAT"]) == ("DONE", "", "EXIT")
    assert killed["EXIT_REASON"] == "TERM_RUNLIMIT: job killed after reaching LSF run time limit"
    assert "Done successfully" in sh("bjobs -l 1").out
    assert "Completed <done>" in sh("bacct -l 1").out
    assert "Completed <exit>" in sh("bacct -l 2").out
