import os
import pty
import random
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from xce.cli import progress
from xce.sim.advice import rule
from xce.sim.advice.inference import infer_cluster
from xce.sim.configs import load_config
from xce.sim.readers import read_workload

LOGS = Path(__file__).parent / "logs"
GB = 2**30
HOSTILE = "<script>alert(1)</script>\x1b[2J"
ONE_SLOT = '[hosts.n1]\nslots = 1\nmem = "8G"\n'


def write_bursts(extra_wait=0):
    """Twenty bursts on one slot, served in order. In each, two long jobs arrive just before four short ones."""
    rows = ["id,user,submit,start,run,limit"]
    for burst in range(20):
        start = burst * 10_000 + extra_wait
        for place, (user, run) in enumerate([(HOSTILE, 900)] * 2 + [("ann", 60)] * 4):
            rows.append(f"{len(rows)},{user},{burst * 10_000 + place},{start},{run},{run}")
            start += run
    Path("log.csv").write_text("\n".join(rows))


def test_the_advised_lines_give_the_promised_gain_and_the_losers_are_named(xce):
    write_bursts()
    facts = xce("sim", "advise", "log.csv", "--json")
    best = facts["best"]
    assert (facts["current"]["mean_wait"], best["mean_wait"], best["wait_gain"]) == (1407.5, 847.5, 0.3979)
    assert best["changes"].keys() == {"picker"}
    assert (best["sooner"], best["later"]) == (80, 20)
    assert best["losers"]["by_user"] == {HOSTILE: {"jobs": 40, "mean_wait_before": 449.5, "mean_wait_after": 569.5}}
    assert facts["model"]["agrees"]
    assert facts["model"]["logged"] == facts["model"]["simulated"]

    Path("xce.toml").write_text(best["toml"] + ONE_SLOT)
    assert xce("sim", "run", "log.csv", "--config", "xce.toml", "--json")["mean_wait"] == best["mean_wait"]
    again = xce("sim", "advise", "log.csv", "--config", "xce.toml", "--json")
    assert (again["best"], again["assumed"], again["current"]["settings"]) == (None, [], best["settings"])


def test_a_policy_that_would_starve_a_job_is_advised_with_a_shorter_starvation_age(xce):
    write_bursts()
    rows = Path("log.csv").read_text().splitlines()
    # A long job, and then five hours in which a short one always waits.
    jobs = [(0, 300), (1, 1000), *((2 + 300 * place, 300) for place in range(60))]
    rows += [f"x{at},ann,{300_000 + at},,{run},{run}" for at, run in jobs]
    Path("log.csv").write_text("\n".join(rows).replace(HOSTILE, "ann"))  # fair share cannot help one user
    facts = xce("sim", "advise", "log.csv", "--json")
    (smallest,) = (policy for policy in facts["policies"] if policy["changes"] == {"picker": "smallest"})
    assert (smallest["verdict"], smallest["max_wait"]) == ("starves", 18299)
    assert facts["best"]["changes"]["starvation_age"] == "15m"
    Path("xce.toml").write_text(facts["best"]["toml"] + ONE_SLOT)
    assert (
        xce("sim", "run", "log.csv", "--config", "xce.toml", "--json")["max_wait"] == facts["best"]["max_wait"] < 3600
    )


def test_a_queue_with_shares_keeps_fair_share_and_is_offered_the_predicted_order(xce):
    write_bursts()
    Path("log.csv").write_text(Path("log.csv").read_text().replace(HOSTILE, "ann"))
    Path("xce.toml").write_text(ONE_SLOT + "[queues.normal]\nshares = { ann = 1 }\n")
    facts = xce("sim", "advise", "log.csv", "--config", "xce.toml", "--json")
    assert facts["best"]["changes"] == {"fairshare_order": "predicted"}
    assert not any("picker" in policy["changes"] for policy in facts["policies"])


def test_right_sizing_is_advised_where_memory_holds_jobs_back(xce):
    rows = [f"align_{job},ann,{job // 8 * 1000},100,16G,1G" for job in range(104)]
    Path("log.csv").write_text("\n".join(["name,user,submit,run,mem,peak_mem", *rows]))
    Path("xce.toml").write_text('[hosts.n1]\nslots = 8\nmem = "32G"\n')
    best = xce("sim", "advise", "log.csv", "--config", "xce.toml", "--json")["best"]
    assert best["toml"] == '[cluster]\nright_size = "apply"\n'
    assert min(best["wait_gain"], best["memory_gain"]) > 0.7


def test_a_replay_that_disagrees_with_the_log_says_so_first_and_names_stay_text(xce):
    write_bursts(extra_wait=5000)
    said = " ".join(xce("sim", "advise", "log.csv", "--html", "advice.html").split())
    page = Path("advice.html").read_text()
    for text in (said, page):
        warning = "The replay disagrees with the log: the mean wait is 1 h 46 min in the log and 23 min 28 s"
        assert text.index(warning) < text.index("[cluster]")
        assert "\x1b" not in text
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search("<script|src=|href=|url\\(", page)


@pytest.mark.parametrize("name", ["lsb.acct", "sacct.txt", "jobs.swf"])
def test_a_short_log_of_any_format_gets_no_recommendation(xce, name):
    said = " ".join(xce("sim", "advise", LOGS / name, "--html", "advice.html").split())
    assert "Keep the current policy (fcfs, easy). The log is too short" in said
    assert ("no start times" in said) == (name == "jobs.swf")


def test_bad_input_is_named(xce):
    Path("log").write_text("submit,run\n0,5\n")
    assert "give --procs or --config" in xce("sim", "advise", "log", code=1)
    assert "overwritten" in xce("sim", "advise", "log", "--html", "log", code=1)
    Path("xce.toml").write_text('[cluster]\npicker = "nobody"\n')
    for words in (["advise", "log", "--config", "xce.toml"], ["compare", "log", "xce.toml", "xce.toml"]):
        assert "no picker named 'nobody'" in xce("sim", *words, "--procs", 1, code=1)


def test_hosts_are_as_large_as_the_most_that_they_held(tmp_path):
    (tmp_path / "log").write_text(
        "JobID|Submit|Start|End|NCPUS|NNodes|ReqMem|NodeList|AllocTRES\n"
        "1|0|0|100|8|2|16G|n[1-2]|\n"
        "2|0|50|150|2|1|1G|n1|gres/gpu=1\n"
        "3|0|100|200|3|1|30G|n2|\n"
    )
    workload, setup, assumed = infer_cluster(read_workload(tmp_path / "log"), load_config(None), None)
    assert {name: (host.slots, host.mem) for name, host in setup.config.hosts.items()} == {
        "n1": (6, 9 * GB),
        "n2": (4, 30 * GB),
    }
    assert not any("gpu" in job.requirement for job in workload.arrivals)
    assert "2 hosts" in assumed[0]
    assert "1 job for GPUs" in assumed[-1]


def figures(mean=1000, periods=None, longest=20_000, loser=None, reserved=100, undersized=0, changes="picker", **rest):
    return {
        "jobs": 1000,
        "mean_wait": mean,
        "max_wait": longest,
        "periods": periods or [mean] * 20,
        "broken": 0,
        "memory": {"reserved": reserved, "used": 50, "undersized": undersized},
        "changes": dict.fromkeys(changes.split()),
        "losers": {"by_user": {}, "by_size": {}, "by_queue": {"long": loser} if loser else {}},
    } | rest


def loser(jobs, before, after):
    return {"jobs": jobs, "mean_wait_before": before, "mean_wait_after": after}


@pytest.mark.parametrize(
    ("policy", "verdict"),
    [
        (figures(500), "better"),
        (figures(960), "noise"),
        (figures(1100), "worse"),
        (figures(730, [400] * 10 + [1060] * 10), "better"),
        (figures(880, [400] * 12 + [1600] * 8), "noise"),
        (figures(900, [0] * 2 + [1000] * 18), "noise"),
        (figures(500, longest=25_000), "better"),
        (figures(500, longest=25_001), "starves"),
        (figures(500, broken=1), "starves"),
        (figures(500, loser=loser(20, 4000, 8001)), "starves"),
        (figures(500, loser=loser(19, 4000, 8001)), "better"),
        (figures(500, loser=loser(20, 10, 3000)), "better"),
        (figures(reserved=90, changes="right_size"), "better"),
        (figures(reserved=96, changes="right_size"), "noise"),
        (figures(reserved=90, changes="right_size picker"), "noise"),
        (figures(reserved=90, undersized=21, changes="right_size"), "worse"),
    ],
)
def test_the_rule(policy, verdict):
    assert rule.judge(figures(), policy)[0] == verdict


def test_pure_noise_seldom_passes():
    chance = random.Random(1)
    noisy = ([chance.gauss(1000, 500) for _ in range(20)] for _ in range(200))
    assert sum(rule.judge(figures(), figures(sum(waits) / 20, waits))[0] == "better" for waits in noisy) <= 10


def test_among_equal_policies_memory_and_then_fewer_changes_win():
    fastest, simple = figures(500, changes="picker backfill", verdict="better"), figures(520, verdict="better")
    lean = figures(521, reserved=60, changes="picker right_size", verdict="better")
    others = [figures(100, verdict="starves"), figures(600, reserved=60, verdict="better")]
    assert rule.choose(figures(), [fastest, simple, *others]) is simple
    assert rule.choose(figures(), [fastest, simple, lean]) is lean


def test_progress_is_sparse_without_a_terminal(capsys, monkeypatch):
    clock = iter(range(101))
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.progress("Replaying") as show:
        for percent in range(1, 71):
            show(percent / 100)
    assert capsys.readouterr().err == "Replaying: 30%, about 1 min 10 s left\nReplaying: 60%, about 40 s left\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_terminal_shows_progress_and_an_interrupt_leaves_no_process(tmp_path, number):
    (tmp_path / "log").write_text("submit,run\n" + "0,5\n" * 10_000)
    terminal, stderr = pty.openpty()
    command = [sys.executable, "-m", "xce.cli", "sim", "advise", tmp_path / "log", "--procs", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, process_group=0) as advise:
        os.close(stderr)
        shown, children = b"", []
        while not (children and re.search(rb"policies \[[# ]+\] +[1-9][0-9]?%", shown)):
            shown += os.read(terminal, 4096)
            children = Path(f"/proc/{advise.pid}/task/{advise.pid}/children").read_text().split()
        for child in children:  # so that none can end by finishing
            with suppress(ProcessLookupError):
                os.kill(int(child), signal.SIGSTOP)
        (os.killpg if number == signal.SIGINT else os.kill)(advise.pid, number)
        assert advise.communicate(timeout=60)[0] == b""  # its children hold the pipe too
    with suppress(OSError):
        while rest := os.read(terminal, 4096):
            shown += rest
    os.close(terminal)
    assert advise.returncode == (130 if number == signal.SIGINT else -number)
    assert b"Traceback" not in shown
