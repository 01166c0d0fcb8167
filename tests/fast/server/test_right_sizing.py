"""Right-sizing on a real daemon, with jobs that really use memory."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.fast.server.helpers import bsub, crash, described, field, finish, gated, release, run, started
from tests.waiting import until

CONFIG = """
[cluster]
right_size = "apply"
[queues.normal]
[queues.advised]
right_size = "advise"
[hosts.host1]
slots = 8
mem = "1200M"
"""
ASK = ("-R", "rusage[mem=600]", "-M", "600")
# Every job lasts long enough to be sampled. With a file N.grow, element N takes 480 MB when it is released.
WORK = f"""{gated("$LSB_JOBINDEX", "sleep 0.2")}
if [ -e $LSB_JOBINDEX.grow ]; then
    {sys.executable} -c 'import os, time
held = b"x" * 480 * 2**20
while not os.path.exists("end"): time.sleep(0.02)'
fi"""

pytestmark = pytest.mark.xce_cluster(config=CONFIG)


def states(job):
    return Counter(field("stat", job))


def why(job):
    return " ".join(run("xce", "why", job).split())


def test_an_array_runs_more_elements_at_once_and_one_that_grows_harms_no_other(xce_cluster):
    array = bsub("-J", "align[1-7]", *ASK, "-o", "out.%I", WORK)
    started("1"), started("2")
    assert states(array) == {"RUN": 2, "PEND": 5}
    run("badmin", "qinact", "normal")  # or the third would start when only one has finished
    release("1"), release("2")
    finish(f"{array}[1]", f"{array}[2]")
    run("badmin", "qact", "normal")
    started("5")
    assert states(array) == {"DONE": 2, "RUN": 3, "PEND": 2}
    assert "lowered its reservation from 600 MB to 320 MB" in why(f"{array}[5]")
    run("bkill", f"{array}[6-7]")

    neighbour = bsub("-R", "rusage[mem=200]", gated("neighbour"))
    started("neighbour")
    Path("3.grow").touch()
    release("3")
    until(lambda: field("stat", f"{array}[3]") == ["SSUSP"])
    scores = [Path(f"/proc/{started(name)}/oom_score_adj").read_text() for name in ("3", "4")]
    assert scores == ["1000\n", Path("/proc/self/oom_score_adj").read_text()]

    crash()
    run("xce", "up")
    late = bsub("true")
    assert "closed_Busy" in run("bhosts", "-w")
    assert "short of memory, because jobs outgrew their predicted memory" in why(late)
    assert "it outgrew its predicted memory" in why(f"{array}[3]")

    for name in ("4", "5", "neighbour", "end"):
        release(name)
    finish(array, neighbour, late)
    assert field("stat", f"{array}[1-5]", neighbour, late) == ["DONE"] * 7
    assert "600.00 MB" in Path("out.3").read_text()


def test_advice_shows_a_better_request_that_works(xce_cluster):
    def submit(*words):
        return bsub("-q", "advised", "-J", "align", *ASK, *words, "sleep 0.3")

    finish(submit(), submit())
    job = submit("-H")
    better = json.loads(run("xce", "why", job, "--json"))["better_memory"]
    assert (better["asked"], better["requirement"], better["applied"]) == (600 * 2**20, "rusage[mem=320MB]", False)
    assert better["command"] in why(job)
    run("sh", "-c", better["command"])
    assert "rusage[mem=320MB]" in described(job)
    waste = json.loads(run("xce", "report", "--json"))["waste"]
    assert [row["better"] for row in waste if row["resource"] == "mem"] == ["rusage[mem=320MB]"] * 2
