"""Dispatch windows of queues and hosts: no job starts outside them, and started jobs run on."""

import pytest

from tests.fast.core.scheduler.site import Site, hosts
from xce.explain.shell import COMMANDS
from xce.model.reasons import Code
from xce.sim.shell.shell import Shell

HOUR = 3600
WINDOW = 'dispatch_windows = ["01:00-02:00"]\n'
ON_HOST = hosts(2) + WINDOW
ON_QUEUE = hosts(2) + "[queues.normal]\n" + WINDOW
either = pytest.mark.parametrize("toml", [ON_HOST, ON_QUEUE], ids=["host", "queue"])


def explained(site, line):
    reply = Shell(site.cluster, COMMANDS).execute(line)
    assert reply.code == 0, reply.err
    return " ".join(reply.out.split())


@either
def test_jobs_start_only_in_the_window_and_run_on_after_it(toml):
    site = Site(toml)
    first = site.start("", "sleep 900000")
    assert site.codes(first) == [Code.HOST_DISPATCH_WINDOW if toml is ON_HOST else Code.DISPATCH_WINDOW]
    site.do("advance 2h")
    second = site.start("", "sleep 5")
    assert (site.started(first), site.states(first, second)) == (HOUR, "RUN PEND")
    restarted = site.restarted()
    for each in (site, restarted):
        each.do("advance 1d")
        assert (each.states(first, second), each.job(second).run.started) == ("RUN DONE", site.began + 25 * HOUR)


@either
def test_why_names_the_opening_and_estimates_the_start(toml):
    site = Site(toml)
    text = explained(site, f"why {site.start('-W 5')}")
    assert f"The next dispatch window of {'host h1' if toml is ON_HOST else 'queue normal'} opens" in text
    assert text.count("01:00") == 2


@either
def test_a_sweep_gets_leases_only_in_the_window(toml):
    site = Site(toml)
    site.do("map --items 1-4 -- sleep 10", "advance 59m")
    assert site.state(1) == "PEND"
    site.do("advance 10m")
    assert site.state(1) == "DONE"


@either
def test_a_reload_brun_and_a_change_of_time_zone_take_effect_at_once(toml):
    site = Site(toml)
    forced, waiting = site.start(), site.start()
    site.do(f"brun -m h1 {forced}", "session")
    assert site.states(forced, waiting) == "RUN PEND"
    site.controller.set_utc_offset(site.controller.utc_offset + HOUR)
    site.do("advance 1s", f"finish {forced}")
    assert site.state(waiting) == "RUN"
    site.controller.set_utc_offset(site.controller.utc_offset - HOUR)
    last = site.start()
    assert site.state(last) == "PEND"
    site.reload(toml.replace(WINDOW, ""))
    site.do("session")
    assert site.state(last) == "RUN"


def test_other_hosts_take_the_jobs_and_listings_show_the_windows():
    site = Site(hosts(2, 2) + 'dispatch_windows = ["mon 01:00-02:00"]\n[queues.normal]\n[queues.night]\n' + WINDOW)
    jobs = [site.start("-n 2"), site.start("-n 2")]
    assert site.states(*jobs) == "RUN PEND"
    assert "Dispatch windows closed" in site.do(f"bjobs -p {jobs[1]}")
    listing = "bhosts -noheader -o 'status dispatch_window'"
    assert site.do(listing) == "closed_Full -\nclosed_Wind Mon:01:00-Mon:02:00\n"
    assert "Mon:01:00-Mon:02:00" in site.do("bhosts -l h2")
    assert "Open:Inact" in site.do("bqueues night")
    assert "DISPATCH_WINDOW:  Mon:01:00-Mon:02:00 Tue:01:00" in site.do("bqueues -l night")
    site.do(f"bkill {jobs[1]}", "advance 1h")
    assert site.do(listing).splitlines()[1].startswith("ok ")
    assert "Open:Active" in site.do("bqueues night")
