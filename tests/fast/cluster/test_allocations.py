"""The provider of allocations, with a private cluster as the other LSF cluster and scripts as a faulty Slurm."""

import asyncio
import os
import stat
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.waiting import until
from xce.cluster.elastic.allocations.provider import AllocationProvider
from xce.cluster.elastic.allocations.schedulers import Lsf, Slurm
from xce.config import read_cluster_config
from xce.model.errors import ConfigError, XceError
from xce.protocol.elastic import HostRequest, Machine

TOKEN = "xce1.secret@nowhere:1"


def configured(kind="slurm", provider="", template='lifetime = "1h"'):
    text = f"""
        [providers.centre]
        type = "{kind}"
        {provider}
        [templates.cpu]
        provider = "centre"
        slots = 1
        mem = "100M"
        max_hosts = 9
        {template}
    """
    config = read_cluster_config(text.encode(), "xce.toml", {})
    return HostRequest("cpu-7", config.templates["cpu"], config.providers["centre"], 2, time.time())


@pytest.fixture
def call(tmp_path):
    """Calls a new provider, as a new leader would."""
    (tmp_path / "ca.pem").write_text("authority")
    node = SimpleNamespace(folder=tmp_path, ca=tmp_path / "ca.pem", settings=SimpleNamespace(ca="ca.pem"))

    def call(method, request, *arguments):
        provider = AllocationProvider(request.provider, node)
        if method == "status":
            return asyncio.run(provider.status([request]))[request.key]
        return asyncio.run(getattr(provider, method)(request, *arguments))

    return call


@pytest.fixture
def fake_slurm(tmp_path):
    def make(provider="", **scripts):
        (tmp_path / "bin").mkdir()
        for name, text in {"sbatch": "exit 9", "squeue": "", **scripts}.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        return configured(provider=f'command_path = "{tmp_path}/bin"\n{provider}')

    return make


def tickets(tmp_path):
    return sorted(tmp_path.glob("providers/centre/*.json"))


def in_lsf(cluster, template):
    return configured("lsf", f'environment = {{ XCE_HOME = "{cluster.home}" }}', f'lifetime = "1h"\n{template}')


def test_a_new_leader_finds_and_cancels_allocations_in_lsf(xce_cluster, call, tmp_path):
    request = in_lsf(xce_cluster, "arguments = \"-H -P 'our lab'\"")
    assert call("find", request) is None
    assert call("request", request, TOKEN) == "1,2"
    assert [stat.S_IMODE(path.stat().st_mode) for path in tickets(tmp_path)] == [0o600] * 2
    assert "secret" not in xce_cluster.run("bjobs", "-UF").stdout
    assert xce_cluster.run("bjobs", "-noheader", "-o", "proj_name", "1").stdout == "our lab\n"
    assert call("find", replace(request, time=request.time + 1)) is None  # the same key, after a restore

    request.provider_id = call("find", request)
    report = call("status", request)
    assert report.message.endswith("is PSUSP")
    assert sorted((each.id, each.name, each.is_gone) for each in report.machines) == [
        ("1", "cpu-7-1", False),
        ("2", "cpu-7-2", False),
    ]
    assert all(request.time + 3500 < each.end < time.time() + 3600 for each in report.machines)

    first = [Machine("1", "cpu-7-1")]
    assert not call("release", request, first)
    assert until(lambda: call("release", request, first)) == {"1"}
    assert xce_cluster.run("bjobs", "-noheader", "-o", "jobid").stdout == "2\n"
    assert len(tickets(tmp_path)) == 1


def test_an_allocation_that_cannot_join_is_reported_with_the_cause(xce_cluster, call):
    request = replace(in_lsf(xce_cluster, ""), count=1)
    request.provider_id = call("request", request, TOKEN)
    xce_cluster.run("bwait", "-w", "ended(1)")
    (machine,) = call("status", request).machines
    assert machine.is_gone
    assert machine.message.startswith("LSF job 1 is EXIT")
    assert "The token is incomplete or mistyped" in machine.message


def test_xce_never_submits_to_itself(xce_cluster, call, tmp_path, monkeypatch):
    own = os.environ["PATH"].partition(":")[0]
    monkeypatch.setenv("PATH", own)
    with pytest.raises(XceError, match="the only bsub on the leader's PATH is XCE's own"):
        call("request", configured("lsf"), TOKEN)
    with pytest.raises(XceError, match="names this cluster itself"):
        call("request", configured("lsf", f'environment = {{ XCE_SERVER = "{tmp_path}/daemon.sock" }}'), TOKEN)
    (tmp_path / "bsub").write_text(f'#!/bin/sh\nexec {own}/bsub "$@"\n')  # a site's wrapper
    (tmp_path / "bsub").chmod(0o755)
    monkeypatch.setenv("PATH", f"{own}:{tmp_path}")
    with pytest.raises(XceError, match=r"bsub ended with code .*not-for-allocations"):
        call("request", configured("lsf"), TOKEN)
    assert not xce_cluster.run("bjobs", "-a", check=False).stdout


def test_a_refusal_is_quoted_and_the_allocations_before_it_are_found(fake_slurm, call, tmp_path):
    request = fake_slurm(
        sbatch="""[ -e jobs ] && { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }
            for word; do case $word in --job-name=*) echo "41|PENDING|30:00|Priority|${word#*=}" >jobs; esac; done
            echo '41;centre'""",
        squeue="echo '40|RUNNING|1:00|None|mine|too'; cat jobs",
    )
    with pytest.raises(XceError, match='sbatch ended with code 1: "sbatch: error: QOSMaxSubmitJobPerUserLimit"'):
        call("request", request, TOKEN)
    request.provider_id = call("find", request)
    (machine,) = call("status", request).machines
    assert (machine.id, machine.name, machine.message) == ("41", "cpu-7-1", "Slurm job 41 is PENDING, Priority")
    assert machine.end < time.time() + 1800  # the site has cut its time limit
    assert [path.name[-12:] for path in tickets(tmp_path)] == ["cpu-7-1.json"]


def test_a_hanging_sbatch_is_killed_and_its_job_could_not_start(fake_slurm, call, tmp_path):
    request = fake_slurm('call_timeout = "1s"', sbatch="exec sleep 600")
    with pytest.raises(XceError, match="sbatch did not finish in"):
        call("request", request, TOKEN)
    assert tickets(tmp_path)
    assert call("find", replace(request, provider=replace(request.provider, call_timeout=120))) is None
    assert not tickets(tmp_path)


def test_a_failed_listing_does_not_count_as_an_empty_one(fake_slurm, call):
    request = replace(fake_slurm(squeue="echo 'Unable to contact slurm controller' >&2; exit 1"), provider_id="41")
    for method, *arguments in (["find"], ["status"], ["release", [Machine("41")]]):
        with pytest.raises(XceError, match="Unable to contact slurm controller"):
            call(method, request, *arguments)


def test_a_job_that_is_not_listed_is_gone_unless_it_is_new(fake_slurm, call):
    request = replace(fake_slurm(), provider_id="41,42", machines={"41": Machine("41", "cpu-7-1", "joined")})
    report = call("status", request)
    assert ([(each.id, each.is_gone) for each in report.machines], report.is_complete) == ([("41", True)], False)
    report = call("status", replace(request, time=request.time - 3600))
    assert ([each.is_gone for each in report.machines], report.is_complete) == ([True, True], True)


def test_the_users_arguments_replace_requests_that_they_would_contradict():
    def words(scheduler, arguments):
        template = configured(template=f'lifetime = "90s"\ngpus = 2\narguments = "{arguments}"').template
        return scheduler.submit(template, "name", "log")

    assert {"--mem=100M", "--gres=gpu:2", "--time=2"} <= set(words(Slurm(), ""))
    assert not {"--mem=100M", "--gres=gpu:2"} & set(words(Slurm(), "--mem-per-cpu 1G --gres=gpu:a100:2"))
    assert "num=2" in words(Lsf(), "")
    assert words(Lsf(), "-R 'span[hosts=1]'").count("-R") == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [("", "lifetime is missing"), ('lifetime = "1h"\narguments = "-A \'lab"', "every quotation mark closed")],
)
def test_a_wrong_template_is_refused(template, message):
    with pytest.raises(ConfigError, match=message):
        configured(template=template)
