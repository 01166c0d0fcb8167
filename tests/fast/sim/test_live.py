import csv
import json
from pathlib import Path

import pytest

from xce.model.job import Job, Outcome
from xce.model.spec import JobSpec, Program, Request
from xce.server.rpc.exports import redacted

QUEUES = '[queues.normal]\ndefault = true\ndefault_run_limit = "1h"\n[queues.long]\n'


@pytest.mark.xce_cluster(slots=2, config=QUEUES)
def test_a_live_cluster_is_replayed_previewed_and_forked_without_being_touched(xce_cluster, xce):
    run = xce_cluster.run
    run("bsub", "-J", "part[1-3]%1", "true")
    run("bsub", "-K", "-w", "done(part)", "exit 3", check=False)
    run("bsub", "-q", "long", "-n", "2", "sleep 300")
    run("bwait", "-w", "started(3)")
    run("bsub", "-We", "5", "-W", "60", "next")  # its own limit, though the queue's default is the same
    listing = ("bjobs", "-a", "-noheader", "-o", "jobid stat")
    before = run(*listing).stdout

    xce("sim", "run", "--live", "--csv", "jobs.csv")
    rows = {row["id"]: row for row in csv.DictReader(Path("jobs.csv").read_text().splitlines())}
    assert list(rows) == ["1[1]", "1[2]", "1[3]", "2", "3", "4"]
    assert (rows["2"]["outcome"], rows["3"]["run"], rows["4"]["run"], rows["4"]["cause"]) == (
        "EXIT",
        "300",
        "300",
        "slots",
    )

    Path("new.toml").write_text('[hosts.localhost]\n[queues.normal]\nmax_run_limit = "10m"')
    facts = json.loads(run("xce", "config", "preview", "new.toml", "--json", check=False).stdout)
    assert [entry["examples"] for entry in facts["broken"]] == [["3"], ["4"]]
    assert facts["broken"][0]["reason"] == "refused: long: No such queue"
    assert (facts["after"]["procs"], facts["ok"]) == (2, False)

    script = "advance 5m\nbsub -w 'exit(2)' sleep 1\nadvance 1s\nbjobs -noheader -o stat 3 4 5"
    assert run("xce", "sim", "shell", "--live", input=script).stdout.splitlines()[1:] == ["DONE", "RUN", "DONE"]
    assert run(*listing).stdout == before


def test_an_unused_cluster_passes_a_preview_and_a_waiting_sweep_counts_in_full(xce_cluster, xce):
    Path("new.toml").write_text(QUEUES)
    assert "no recent or waiting job" in xce("config", "preview", "new.toml")
    assert xce("config", "preview", "new.toml", "--json")["ok"]
    assert "no recent or waiting job" in xce("sim", "run", "--live", code=1)
    xce_cluster.run("badmin", "qinact", "normal")
    xce_cluster.run("xce", "map", "--detach", "--items", "1-100", "--", "sleep", "3")
    assert xce("sim", "run", "--live", "--json")["makespan"] == 300


def test_without_a_daemon_none_is_started(xce, monkeypatch, tmp_path):
    monkeypatch.setenv("XCE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XCE_SERVER", raising=False)
    assert "not running" in xce("sim", "run", "--live", code=1)


def test_another_user_s_job_is_exported_without_its_command_and_paths():
    job = Job(1, JobSpec(Request("ann"), Program(b"secret", b"/secret")), 0, outcome=Outcome(1, detail="/secret"))
    assert "secret" not in repr(redacted(job))


def test_the_simulator_starts_from_a_live_clusters_predictions(xce_cluster):
    run = xce_cluster.run
    run("bsub", "-J", "align[1-5]", "true")
    run("bwait", "-w", "done(1)")
    script = "bsub -H -J align_7 true\nbjobs -l 2"
    assert "from your last 5 `align` jobs" in run("xce", "sim", "shell", "--live", input=script).stdout
