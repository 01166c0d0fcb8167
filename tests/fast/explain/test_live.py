"""The commands against a real daemon."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from xce.client.requests import request


@pytest.mark.xce_cluster(config='[cluster]\npicker = "fairshare"\n', hosts=1, slots=4)
def test_ask_paste_and_read_the_receipt_after_a_restart(xce_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        return xce_cluster.run(*shlex.split(line)).stdout

    assert run("xce trace on 3 --lines 50") == "Tracing is on for job 3, in full, up to 50 lines each.\n"
    run("bsub -K true")
    run("bsub -n 3 -W 60 sleep 600")
    run("bwait -w started(2)")
    run("bsub -n 2 'exit 3'")
    run("bsub -w 'done(1) && ended(2)' true")
    daemon = psutil.Process(request("status")["pid"])
    children = daemon.children()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda job: json.loads(request("why", job=job, json=True)), "3434343434"))
    assert all(answer["start_estimate"] and not answer["never"] for answer in answers)
    assert daemon.children() == children
    assert run("xce why 3 --hosts").startswith("Job 3 is pending: it needs 2 tasks")
    assert json.loads(run("xce shares --json"))["tree"][0]["running"] == 3

    (advice,) = answers[0]["advice"]
    run(advice["command"])
    run("bwait -w ended(3)")
    outcomes = [record["outcome"] for record in json.loads(run("xce trace --json"))["records"]]
    assert (outcomes[0], outcomes[-1]) == ("pend", "dispatch")

    before = run("xce why 3 --json")
    run("xce down")
    run("xce up")
    assert run("xce why 3 --json") == before
    assert "it exited with code 3" in before and json.loads(before)["waits"][0]["cause"] == "slots"
    missing = xce_cluster.run("xce", "why", "99", check=False)
    assert (missing.returncode, missing.stderr) == (1, "xce: Job <99> is not found\n")
