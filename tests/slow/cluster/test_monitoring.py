"""The controllers' metrics on a real cluster, and the example alert rules, as Prometheus's own promtool sees them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.slow.cluster.harness import Cluster, run
from tests.waiting import until
from xce.util.version import __version__

CHECKOUT = Path(__file__).parents[3]
RULES = CHECKOUT / "examples/prometheus/alerts.yml"
HEALTHY = {
    'xce_controller_up{instance="c1"}': 1,
    'xce_controller_up{instance="c2"}': 1,
    'xce_controller_leader{instance="c1"}': 1,
    'xce_controller_leader{instance="c2"}': 0,
    'xce_controller_standby{instance="c2"}': 1,
    'xce_replication_lag_messages{instance="c2"}': 2,
    "xce_journal_quorum": 1,
    "xce_journal_replicas": 3,
    "xce_journal_current_replicas": 3,
    'xce_hosts{state="unavailable"}': 0,
    'xce_nodes{version="0.2.0"}': 20,
}
FAULTS = [
    ({}, []),
    ({'xce_controller_leader{instance="c1"}': 0}, ["XceNoLeader"]),
    ({"xce_journal_quorum": 0}, ["XceNoQuorum"]),
    ({'xce_controller_up{instance="c2"}': 0}, ["XceControllerDown"]),
    ({f'xce_controller_up{{instance="c{n}"}}': "_" for n in (1, 2)}, ["XceNoControllerReports"]),
    ({'xce_controller_standby{instance="c2"}': 0}, ["XceNoStandby"]),
    ({'xce_replication_lag_messages{instance="c2"}': 5000}, ["XceStandbyBehind"]),
    ({"xce_journal_current_replicas": 2}, ["XceJournalCopyBehind"]),
    ({'xce_hosts{state="unavailable"}': 1}, ["XceHostsUnavailable"]),
    ({'xce_nodes{version="0.1.0"}': 1}, ["XceMixedVersions"]),
]


@pytest.fixture
def promtool():
    return shutil.which("promtool") or pytest.skip("promtool is not installed. On Debian, `make promtool` fetches it")


def rules():
    return yaml.safe_load(RULES.read_text())["groups"][0]["rules"]


def test_each_fault_fires_its_own_alert_and_no_other(promtool, tmp_path):
    assert {name for _, names in FAULTS for name in names} == {rule["alert"] for rule in rules()}
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        {
            "interval": "4m",
            "input_series": [{"series": name, "values": f"{value}x400"} for name, value in (HEALTHY | fault).items()],
            "promql_expr_test": [
                {
                    "expr": firing,
                    "eval_time": "25h" if names == ["XceMixedVersions"] else "20m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in names],
                }
            ],
        }
        for fault, names in FAULTS
    ]
    cases = {"rule_files": [str(RULES)], "evaluation_interval": "4m", "tests": tests}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    run(promtool, "check", "rules", RULES)
    run(promtool, "test", "rules", tmp_path / "cases.yml")


def metrics(host):
    return {
        each["name"].removeprefix("xce_"): each["value"] for each in json.loads(host.run("xce", "metrics", "--json"))
    }


def shows(host, **wanted):
    until(lambda: wanted.items() <= metrics(host).items())


def test_a_standby_reports_on_itself_and_the_quorum_with_or_without_a_leader(promtool, tmp_path):
    with Cluster(tmp_path) as cluster:
        head = cluster.first.start("server", "controller", "agent")
        cluster.await_hosts()
        standby = cluster.add("standby", "--controller", "--no-jobs").start("controller", "agent")
        shows(head, up=1, controller_leader=1, controller_standby=0, journal_quorum=1, journal_current_replicas=1)
        shows(standby, up=1, controller_leader=0, controller_standby=1, replication_lag_messages=0)
        text = standby.run("xce", "metrics")
        run(promtool, "check", "metrics", input=text)
        assert f'xce_nodes{{version="{__version__}"}} 2' in text
        assert all(f"\n{name.partition('{')[0]}" in text for name in HEALTHY)
        manual = (CHECKOUT / "docs/admin/monitoring.md").read_text()
        assert {name.removesuffix("_total") for name in re.findall(r"`(xce_\w+)", manual)} == {
            family.name for family in text_string_to_metric_families(text)
        }

        head.stop("server")
        shows(standby, up=0, controller_up=1, controller_standby=0, journal_quorum=0)
        standby.stop("controller")
        shows(standby, controller_up=0)
