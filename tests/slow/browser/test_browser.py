"""The dashboard in Chromium, against a real daemon."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.fast.server.helpers import gated, release, run, started
from tests.waiting import until

CONFIG = """
[resources]
solver = { shared = 2 }
[queues.normal]
[queues.short]
"""
MARKUP = "<img src=x onerror=alert(1)>\"'</td><script>alert(2)</script>"

pytestmark = pytest.mark.xce_cluster(hosts=2, slots=4, config=CONFIG)
expect.set_options(timeout=60_000)


def test_the_overview_follows_the_cluster(page, client):
    page.goto("./")
    expect(page.locator("#causes")).to_contain_text("Nothing is waiting")
    client.submit_many([gated("work")] * 3, tasks=2, requirement="rusage[solver=1]")
    run("badmin", "hclose", "host2")
    expect(page.locator("#running b")).to_have_text("2")
    expect(page.locator("#causes li")).to_have_text(re.compile(r"For solver\s*1"))
    expect(page.locator("#licences li")).to_have_text(re.compile(r"solver\s*2 of 2"))
    expect(page.locator(".map .closed")).to_contain_text("host2")
    expect(page.locator(".chart rect").nth(-1)).to_have_text(re.compile(r": (1|0\.[1-9])$"))  # jobs waiting
    page.get_by_label("7d").check()
    expect(page.locator(".ticks text").last).to_have_text("now")
    expect(page.locator(".ticks text").first).to_have_text(re.compile(r"[A-Z]"))
    page.locator("#waiting").click()
    expect(page.locator("tbody .label")).to_have_text(["3"])


def test_searching_filtering_and_paging_by_keyboard(page, client):
    client.submit_many([{"command": "true", "name": f"case-{number}"} for number in range(1, 61)], hold=True)
    client.wait(client.submit("false", name="Broken", queue="short", array=3))
    names = page.locator("tbody .name")
    page.goto("jobs")
    expect(names).to_have_count(50)
    expect(names.first).to_contain_text("Broken")
    page.get_by_role("link", name="Older").press("Enter")
    expect(names).to_have_text([f"case-{number}" for number in range(11, 0, -1)])

    page.wait_for_load_state()  # the rows are there before the script that takes the keys
    page.keyboard.press("/")
    page.keyboard.type("CASE-6")
    expect(names).to_have_text(["case-60", "case-6"])
    expect(page.get_by_role("searchbox")).to_be_focused()
    page.reload()
    page.keyboard.press("j")
    page.keyboard.press("j")
    client.submit("true", name="case-61", hold=True)
    expect(names).to_have_count(3)
    page.keyboard.press("Enter")  # the update has left the focus where it was
    expect(page.locator("h1")).to_have_text("case-6")

    page.goto("jobs")
    page.get_by_label("Failed").check()
    expect(names).to_have_count(1)
    page.get_by_label("Queue").select_option("normal")
    expect(page.locator("#listing")).to_contain_text("No job matches")
    page.goto("jobs/61")
    expect(page.locator("#elements tbody .label")).to_have_text(["61[3]", "61[2]", "61[1]"])


def test_a_job_from_waiting_to_its_end(page, client):
    client.submit("sleep 600", tasks=5)
    command = gated("first", "echo one; ") + gated("second", "echo two")
    job = client.submit(command, tasks=4, mem_limit="1GB", run_limit=600)
    page.goto(f"jobs/{job}")
    expect(page.locator(".verdict")).to_contain_text("is pending")
    page.get_by_text("Decision trace").click()
    expect(page.locator(".tree")).to_contain_text("Outcome pend")

    page.get_by_role("button", name="Copy").first.click()
    run("sh", "-c", until(lambda: page.evaluate("navigator.clipboard.readText()")))
    started("first")
    expect(page.locator(".heading .badge")).to_have_text("Running")
    release("first")
    expect(page.locator("#stdout")).to_have_text("one")
    release("second")
    expect(page.locator("#stdout")).to_have_text("one two")
    expect(page.locator(".verdict")).to_contain_text("succeeded")
    expect(page.locator("#use")).to_contain_text("of 10 min")
    expect(page).to_have_title(re.compile("done"))


def test_long_output_is_followed_at_its_end(page, client):
    job = client.submit("seq 100000; " + gated("work", "echo finally"))
    page.goto(f"jobs/{job}")
    output = page.locator("#stdout")
    expect(output).to_contain_text("100000")
    release("work")
    expect(output).to_contain_text("finally")
    expect(page.locator("#output")).to_contain_text("Only the end is shown")
    assert output.evaluate("log => log.scrollTop > 0 && log.scrollHeight - log.scrollTop - log.clientHeight < 9")


def test_names_and_output_stay_text(page, client):
    Path("text").write_text(MARKUP)
    job = client.wait(client.submit(["cat", "text", MARKUP], name=MARKUP, project=MARKUP, stderr="errors"))
    page.goto("jobs")
    page.get_by_role("searchbox").fill(MARKUP)
    expect(page).to_have_url(re.compile("q="))
    page.reload()
    expect(page.locator("tbody .name")).to_have_text(MARKUP)
    page.goto("shares")
    expect(page.locator("tbody td").first).to_have_text("default")  # as which an undeclared project counts
    page.goto(f"jobs/{job.id}")
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(page.locator("dt:text-is('Project') + dd")).to_have_text(MARKUP)
    expect(page.locator("#stdout")).to_have_text(MARKUP)
    expect(page.locator("#stderr")).to_contain_text("onerror")
    expect(page.locator("main img, main script")).to_have_count(0)


def test_hosts(page, client):
    job = client.submit("sleep 600", tasks=3, extra_args=["-m", "host2"])
    page.goto("hosts")
    page.get_by_role("searchbox").fill("2")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"host2\s+Open\s+3 of 4")])
    page.get_by_text("Open").last.click()
    expect(page.locator("tbody .label")).to_have_text([str(job)])


def test_every_page_fits_a_phone_in_both_themes(page, client):
    job = client.wait(client.submit("echo " + "wide" * 99, name="long" * 99, array=2)).id
    page.set_viewport_size({"width": 360, "height": 700})
    for scheme, background in (("light", "rgb(245, 246, 249)"), ("dark", "rgb(14, 17, 23)")):
        page.emulate_media(color_scheme=scheme)
        for path in ("./", "jobs", f"jobs/{job}", f"jobs/{job}[1]", "jobs/99", "hosts", "usage?period=dates", "shares"):
            page.goto(path)
            expect(page.locator(".loading:visible")).to_have_count(0)
            expect(page.locator("body")).to_have_css("background-color", background)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path
    page.goto(f"jobs/{job}")
    expect(page.locator("#progress")).to_be_in_viewport(ratio=1)
    page.locator("#theme").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 249)")


def test_the_page_comes_back_with_the_cluster(page, client):
    client.submit("true", name="kept", hold=True)
    page.goto("jobs")
    run("xce", "down")
    expect(page.locator("h1")).to_have_text("The cluster does not answer")
    expect(page.locator("#live")).to_have_text("Offline")
    run("xce", "up")
    expect(page.locator("tbody .name")).to_have_text("kept")
    expect(page.locator("#live")).to_have_text("Live")
