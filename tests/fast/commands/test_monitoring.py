"""The commands that monitoring tools poll."""

import json
import re

import pytest

from xce.commands.effects import Reconfigure
from xce.config import read_config
from xce.config.membership import Membership
from xce.config.schema import Host
from xce.server.metrics import PeriodCounter
from xce.sim.virtual import VirtualCluster


def test_lsid_is_xces_in_the_form_that_tools_read(sh):
    lines = sh("lsid").out.splitlines()
    assert re.fullmatch(r"XCE \S+", lines[0])
    assert (len(lines), lines[-2:]) == (6, ["My cluster name is demo", "My master name is h1"])
    assert "compatible with LSF 10.1" in lines[1]
    assert re.search(r"\d+.\d+.\d+.\d+", "\n".join(lines))[0] == "10.1.0.0"  # lsf_exporter's pattern
    assert sh("lsid ''") == sh("lsid")


def test_lsload_shows_the_chosen_indices(sh):
    sh.cluster.controller.report_load("h1", {"r1m": 6.0, "ut": 0.5, "io": 7.0})
    assert sh("lsload -I ut:cpu h1").rows == [["HOST_NAME", "status", "ut", "r1m"], ["h1", "ok", "50%", "6.0"]]
    assert sh("lsload -E -I r1m h1").rows[1] == ["h1", "ok", "1.5"]
    assert dict(zip(*sh("lsload -l h1").rows, strict=True))["io"] == "7"
    assert sh("lsload -I r1m:men") == ("", "-I: <men> is not a load index; did you mean mem?\n", 255)
    assert sh("lsload -o '*'") == sh("lsload -o all")


def test_lsload_shows_the_sites_indices_and_scales_by_cpu_factor(sh):
    config = b'[resources]\nScratch = { type = "number" }\n[hosts.h1]\nslots = 2\ncpuf = 2\nresources = { Scratch = 9 }'
    sh.cluster = VirtualCluster(read_config(config, "xce.toml"))
    sh.cluster.controller.report_load("h1", {"r1m": 6.0})
    assert sh("lsload -N -I Scratch:r1m").rows[1] == ["h1", "ok", "9", "1.5"]
    assert [row[-1] for row in sh("lsload -l").rows] == ["Scratch", "9"]


@pytest.mark.parametrize(
    ("requirement", "host"), [("select[mg]", "h1"), ("select[defined(mg)]", "h1"), ("select[!mg]", "h2")]
)
def test_mg_is_the_master_host(sh, requirement, host):
    assert sh(f"bhosts -noheader -o host_name -R '{requirement}'").rows == [[host]]
    sh.start(f"-R '{requirement}' true")
    assert sh("bjobs -noheader -o exec_host").rows == [[host]]


@pytest.mark.parametrize(
    ("config", "hosts"),
    [(b"", ["b", "c"]), (b'[resources]\nmg = { type = "boolean" }\n[hosts.a]\nresources = { mg = true }', ["a"])],
)
def test_mg_is_the_controllers_unless_the_site_declares_it(sh, config, hosts):
    probed = {name: Host(name, slots=1, mem=2**30) for name in "abc"}
    sh.cluster = VirtualCluster(
        Membership("x", probed, frozenset(), "root", ("b", "c", "head")).read_config(config, "x")
    )
    assert sh("bhosts -noheader -o host_name -R mg").out.split() == hosts


def test_showstatus_has_each_figure_where_lsf_has_it(sh):
    sh.start("true", "-n 2 true", "-n 3 true")
    sh.finish(1)
    sh("bstop 3")
    sh.submit("-H -J 'a[1-5]' true", user="bob")
    sh("badmin hclose h1", user="root")
    words = sh("badmin showstatus").out.split()
    assert words[9:18:2] == ["0/-", "2/-", "2/-", "8/-", "8/-"]
    assert words[21:30:2] == ["2", "1", "1", "0", "0"]
    assert words[33:42:2] == ["8", "1", "1", "5", "1"]
    assert words[45:56:5] == ["2", "0", "2"]


def test_no_host_providers(sh):
    assert json.loads(sh("badmin rc view -json").out) == {"numProviders": 0, "providers": []}


def test_period_counter():
    counter = PeriodCounter()
    counter.add(0, 4)
    assert counter.rate(0) == (4, 4, 4, 4, 4)
    counter.add(1, 10)
    counter.add(2, 1)
    assert counter.rate(2) == (10, 10, 4, 7, 15)
    assert counter.rate(3) == (1, 10, 1, 5, 15)
    assert counter.rate(5) == (0, 10, 0, 3, 15)


def test_the_daemons_figures(xce_cluster):
    run = xce_cluster.run
    run("bsub", "-H", "-J", "held[1-5]", "true")
    run("bkill", "1[1-3]")
    run("bsub", "-K", "true")
    run("bjobs")
    report = json.loads(run("badmin", "perfmon", "view", "-json").stdout)
    assert {record["name"]: record["total"] for record in report["record"]} == {
        "Processed requests: mbatchd": 5,
        "Job information queries": 1,
        "Host information queries": 0,
        "Queue information queries": 0,
        "Job submission requests": 2,
        "Jobs submitted": 6,
        "Jobs dispatched": 1,
        "Jobs completed": 4,
    }
    assert 0 < report["fd"]["used"] == report["fd"]["total"] - report["fd"]["free"]
    assert re.search(r"(?m)^Jobs submitted( +\d+){4} +6$", run("badmin", "perfmon", "view").stdout)
    assert run("badmin", "showstatus").stdout.split()[33:42:2] == ["6", "0", "0", "2", "4"]


@pytest.mark.parametrize("command", ["badmin", "lsadmin"])
def test_ckconfig_is_for_administrators(sh, command):
    assert sh(f"{command} ckconfig") == ("", "User permission denied\n", 255)
    assert sh(f"{command} ckconfig -v", user="root").out.endswith("No errors found.\n")
    assert sh.effects[0] == Reconfigure(check_only=True)


def test_ckconfig_checks_the_file_and_applies_nothing(xce_cluster):
    config = xce_cluster.home / "xce.toml"
    for text, cause in (("[queues.night\n", "xce.toml"), ('[cluster]\npicker = "nonesuch"\n', "no picker named")):
        config.write_text(text)
        result = xce_cluster.run("badmin", "ckconfig", check=False)
        assert (result.returncode, cause in result.stderr) == (255, True), result.stderr
    config.write_text("[queues.night]\n")
    assert "No errors found." in xce_cluster.run("badmin", "ckconfig").stdout
    assert "night" not in xce_cluster.run("bqueues").stdout
    assert "has changed since it was read" in xce_cluster.run("xce", "status").stdout
