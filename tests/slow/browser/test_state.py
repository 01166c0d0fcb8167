"""The dashboard shows the state that holds now, of the job that was asked for, or says that it cannot."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from playwright.sync_api import expect

from tests.fast.server.helpers import gated, run, started
from tests.fast.web.helpers import stopped
from tests.waiting import until
from xce.client.requests import request

pytestmark = pytest.mark.xce_cluster(hosts=2, slots=4)
expect.set_options(timeout=60_000)


def pid_of(process, address):
    if process == "daemon":
        return request("status")["pid"]
    port = urlsplit(address).port
    children = psutil.Process().children(recursive=True)
    return next(
        child.pid
        for child in children
        if "web" in child.cmdline() and any(each.laddr.port == port for each in child.net_connections())
    )


@pytest.mark.parametrize("process", ["daemon", "web server"])
def test_the_page_says_that_it_is_stale_and_catches_up(page, client, address, process):
    job = client.submit(gated("work"))
    started("work")
    page.clock.install()
    page.goto("jobs")
    expect(page.locator("tbody .badge")).to_have_text("Running")
    expect(page.locator("#stale")).to_be_hidden()
    with stopped(pid_of(process, address)):
        with page.expect_request("**/jobs"):
            page.clock.fast_forward(3000)
        page.clock.fast_forward(15_000)  # eight times this would be a rest of two minutes
        expect(page.locator("#live")).to_have_text("Stale")
        expect(page.locator("#stale")).to_contain_text("Out of date")
    client.kill(job)
    expect(page.locator("tbody .badge")).to_have_text("Killed")
    expect(page.locator("#live")).to_have_text("Live")
    expect(page.locator("#stale")).to_be_hidden()


def test_a_request_that_is_lost_while_a_laptop_sleeps_is_made_again(page, client):
    page.clock.install()
    page.goto("jobs")
    lost = []
    with page.expect_request("**/jobs"):
        page.route("**/jobs", lambda route: lost.append(route), times=1)
    client.submit("true", name="meanwhile", hold=True)
    page.clock.set_system_time(page.evaluate("Date.now() / 1000") + 3600)  # no timer runs in a sleep
    expect(page.locator("#live")).to_have_text("Stale")
    page.clock.fast_forward(21_000)
    expect(page.locator("tbody .name")).to_have_text("meanwhile")
    expect(page.locator("#live")).to_have_text("Live")
    assert len(lost) == 1


def test_a_rerun_between_two_updates_replaces_the_exit_code_and_the_output(page, client):
    Path("code").write_text("3")
    job = client.wait(client.submit("echo failing with $(cat code); exit $(cat code)", stdout="out")).id
    page.goto(f"jobs/{job}")
    expect(page.locator(".verdict")).to_contain_text("code 3")
    expect(page.locator("#stdout")).to_have_text("failing with 3")
    page.locator("#live").click()
    Path("code").write_text("4")
    run("brequeue", "-e", str(job))
    assert client.wait(job).starts == 2
    page.locator("#live").click()
    expect(page.locator(".verdict")).to_contain_text("code 4")
    expect(page.locator("#stdout")).to_have_text("failing with 4")

    run("brequeue", "-e", "-H", str(job))
    client.kill(job)
    expect(page.locator(".verdict")).to_contain_text("started 2 times, was requeued, and ended while it waited")
    expect(page.locator("#details")).to_contain_text(re.compile(r"Earlier runs\s*2"))


def test_a_failed_element_in_a_shared_file(page, client):
    command = "echo output of $LSB_JOBINDEX; case $LSB_JOBINDEX in 2) exit 7;; 3) seq 50000;; esac"
    run("bsub", "-J", "arr[1-3]%1", "-o", "shared.out", command)
    client.wait(1)
    page.goto("jobs/1")
    expect(page.locator(".verdict")).to_contain_text("Array 1 has 2 DONE and 1 EXIT")
    expect(page.locator("#why :is(#use, .story)")).to_have_count(0)
    page.get_by_role("link", name="Open 1[2]").click()
    expect(page.locator("#stdout")).to_have_text(re.compile(r"output of 2\s*$"))
    expect(page.locator("#output .file")).to_contain_text(str(Path("shared.out").absolute()))
    expect(page.locator("#output")).not_to_contain_text("Successfully completed")
    expect(page.locator("#report pre")).to_be_hidden()
    page.get_by_text("Job report").click()
    expect(page.locator("#report pre")).to_contain_text("Exited with exit code 7.")


def test_a_sweep_shows_its_failed_items(page, client):
    script = 'case "$1" in *bad*) echo "cannot read $1" >&2; exit 5;; esac'
    job = client.submit_sweep(["sh", "-c", script, "sh", "{}"], ["good", "<b>bad", "fine", "bad2"])
    page.goto(f"jobs/{job}")
    expect(page.locator(".failure code")).to_have_text(["<b>bad", "bad2"])
    expect(page.locator("#item-2")).to_contain_text(re.compile(r"Exit code 5.*Item 2.*cannot read <b>bad", re.DOTALL))


def test_a_host_lists_all_that_holds_its_slots(page, client):
    client.wait(client.submit("true", extra_args=["-m", "host2"]))
    job = client.submit("sleep 600", array=2, extra_args=["-m", "host2"])
    until(lambda: client.job(job).elements == {"RUN": 2})
    run("bstop", f"{job}[1]")
    page.goto("hosts")
    page.locator("tbody").get_by_text("host2").click()
    expect(page.locator("tbody .label")).to_have_text([f"{job}[2]", f"{job}[1]"])
    expect(page.locator("tbody .badge")).to_have_text(["Running", "Stopped"])
