import json
import re
import sys
from datetime import datetime
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.fast.server.helpers import attempt, gated, run, started
from xce.server.process import logs

CONFIG = "[resources]\nsolver = { shared = 1 }\n"


@pytest.mark.xce_cluster(slots=4, config=CONFIG)
def test_metrics(client):
    client.wait(client.submit("false"))
    client.submit(gated("work"), tasks=2, requirement="rusage[solver=1]")
    client.submit("true", array=5, requirement="rusage[solver=1]")
    client.submit("true", hold=True)
    started("work")
    families = list(text_string_to_metric_families(run("xce", "metrics")))
    found = {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}
    expected = {
        ("xce_up",): 1,
        ("xce_jobs", "PEND", "normal"): 5,
        ("xce_jobs", "RUN", "normal"): 1,
        ("xce_waiting_jobs", "shared", "solver"): 5,
        ("xce_waiting_jobs", "", "held"): 1,
        ("xce_held_slots",): 2,
        ("xce_held_shared", "solver"): 1,
        ("xce_finished_jobs_total", "EXIT"): 1,
        ("xce_dispatch_latency_seconds_count",): 2,
        ("xce_job_wait_seconds_bucket", "+Inf"): 2,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["xce_session_seconds_sum",] > 0 and found["xce_journal_lag_seconds_sum",] > 0
    manual = (Path(__file__).parents[3] / "docs/admin/monitoring.md").read_text().partition("| `xce_nodes`")[0]
    assert {name.removesuffix("_total") for name in re.findall(r"`(xce_\w+)", manual)} == {f.name for f in families}

    run("xce", "down")
    assert json.loads(run("xce", "metrics", "--json")) == [{"name": "xce_up", "labels": {}, "value": 0}]


def test_the_log_is_json_lines(xce_cluster):
    lines = [json.loads(line) for line in (xce_cluster.home / "daemon.log").read_text().splitlines()]
    (serving,) = (line for line in lines if line["message"].startswith("Serving"))
    assert serving["level"] == "info" and datetime.fromisoformat(serving["time"]).tzinfo


def test_logs_are_rotated(tmp_path, monkeypatch):
    program = (
        "import logging, pathlib; from xce.server.process import logs; logs.FILE_BYTES = 1000\n"
        "logs.log_to(pathlib.Path('log'))\n"
        "for n in range(100): logging.warning('two\\nlines \\udcff', extra={'job': n})"
    )
    run(sys.executable, "-c", program, cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1", "log.2"]
    assert json.loads((tmp_path / "log").read_text().splitlines()[-1])["job"] == 99

    monkeypatch.setattr(logs, "FILE_BYTES", 2)
    with open(tmp_path / "shared", "ab", buffering=0) as shared:
        for text in (b"aa", b"bb", b"cc", b"d"):
            shared.write(text)
            logs.rotate(tmp_path / "shared")
    assert [path.read_text() for path in sorted(tmp_path.glob("shared*"))] == ["d", "cc", "bb"]


def without(library):
    return sys.executable, "-c", f"import sys; sys.modules[{library!r}] = None; from xce.cli import main; main()"


def test_completion_needs_no_extra(tmp_path):
    (tmp_path / "script").write_text(run(*without("nats"), "completion", "bash"))

    def offered(*words):
        program = 'source ./script; COMP_WORDS=(xce "$@"); COMP_CWORD=$#; _xce; echo "${COMPREPLY[@]}"'
        return set(run("bash", "-c", program, "-", *words, cwd=tmp_path).split())

    assert offered("w") == {"web", "why"}
    assert offered("clu") == {"cluster"}
    assert offered("sim", "sh") == {"shell"}
    assert offered("report", "--b") == {"--by"}
    assert offered("report", "--by", "") == {"user", "project", "queue"}


@pytest.mark.parametrize(("command", "library"), [("web", "uvicorn"), ("metrics", "prometheus_client")])
def test_without_the_extra(command, library):
    result = attempt(*without(library), command)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "xce[web]" in result.stderr
