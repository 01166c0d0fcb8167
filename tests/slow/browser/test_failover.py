"""The dashboard in Chromium, on a login machine of a shared cluster whose leader is killed."""

import re
import signal
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.fast.server.helpers import gated, job_id, release
from tests.fast.web.helpers import dashboard
from tests.slow.cluster.harness import Cluster, Machine
from tests.waiting import until

CONFIG = '[cluster]\nkill_grace = "1s"\n[hosts.login]\nslots = 0\n[hosts."c[1-2]"]\nslots = 2\n'
HOLD_100_MB = 'import time; held = b"x" * 100 * 2**20; time.sleep(600)'

expect.set_options(timeout=60_000)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    founders = [Machine("login", server=True), Machine("c1", controller=True), Machine("c2", controller=True)]
    with Cluster(tmp_path, founders, config=CONFIG) as cluster:
        for name in ("c1", "c2"):
            cluster[name].start("controller", "agent")
        cluster.start()
        yield cluster


@pytest.fixture
def address(cluster):
    with dashboard("--allow-actions", server=cluster["login"].node.socket) as printed:
        yield printed


def confirm(page, button):
    page.locator("main").get_by_role("button", name=button).first.click()
    page.get_by_role("dialog").get_by_role("button", name=button).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_actions_and_memory_charts_through_a_failover(page, cluster):
    login, badge, chart = cluster["login"], page.locator(".heading .badge"), page.locator("#memory")
    on_both_hosts = ("-n", "2", "-R", "span[ptile=1] rusage[mem=150M/host]", "-M", "1GB")
    Path("hold.py").write_text(HOLD_100_MB)
    large = job_id(login.run("bsub", *on_both_hosts, f"blaunch {sys.executable} hold.py"))
    failing = job_id(login.run("bsub", gated("fail", "[ -e fixed ] || { echo no input >&2; exit 3; }")))
    held = job_id(login.run("bsub", "-H", "true"))

    def expect_chart():
        expect(chart).to_contain_text("Reserved 300 MB")
        expect(chart).to_contain_text("Limit 1 GB")
        expect(chart.locator("rect").last).to_contain_text(re.compile(r": 2\d\d(\.\d)? MB"))  # of both hosts

    page.goto(f"jobs/{failing}")
    expect(chart.locator("rect").first).to_be_attached()
    release("fail")
    expect(badge).to_have_text("Failed")

    page.goto(f"jobs/{large}")
    expect_chart()
    page.get_by_role("button", name="Kill").click()
    page.keyboard.press("Enter")  # Cancel has the focus
    confirm(page, "Stop")
    expect(badge).to_have_text("Stopped")

    page.get_by_role("button", name="Resume").click()  # the question stays open while the leader changes
    leader = login.leader()
    cluster[leader].stop("controller", how=signal.SIGKILL)
    until(lambda: login.leader() not in (None, leader))
    page.get_by_role("dialog").get_by_role("button", name="Resume").click()
    expect(badge).to_have_text("Running")
    expect(page.locator("#live")).to_have_text("Live")
    page.reload()
    expect_chart()

    page.goto(f"jobs/{failing}")
    expect(chart.locator("rect").first).to_be_attached()  # from the new leader's journal
    expect(page.locator("#why pre")).to_have_text("no input")
    release("fixed")
    confirm(page, "Rerun")
    expect(badge).to_have_text("Done")

    page.goto(f"jobs/{held}")
    confirm(page, "Apply")
    expect(badge).to_have_text("Done")

    page.goto(f"jobs/{large}")
    confirm(page, "Kill")
    expect(badge).to_have_text("Killed")
    page.reload()
    expect(chart.locator("rect", has_text=re.compile(r": 2\d\d(\.\d)? MB")).first).to_be_attached()
    page.goto("usage")
    expect(page.locator("#listing tbody .n").first).to_have_text("3")
