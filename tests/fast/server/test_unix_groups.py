"""UNIX groups through the real NSS, and what holds for every way of submitting."""

import asyncio
import grp
import os
import pwd
import sys
import time
from types import SimpleNamespace

import pytest

import xce
from tests.fast.core.scheduler.site import Site
from tests.fast.server.helpers import attempt, run
from xce.journal import Journal
from xce.server import unix_groups

ME = pwd.getpwuid(os.geteuid())
PRIMARY = grp.getgrgid(ME.pw_gid).gr_name
OTHER = next(each.gr_name for each in grp.getgrall() if each.gr_gid not in os.getgrouplist(ME.pw_name, ME.pw_gid))
CONFIG = f"""
[groups.own]
unix_groups = ["{PRIMARY}", "xce-no-such-group"]
[groups.foreign]
unix_groups = ["{OTHER}"]
[queues.normal]
users = ["own"]
[projects.closed]
members = ["foreign"]
"""


@pytest.mark.xce_cluster(config=CONFIG)
def test_a_primary_group_counts_from_the_first_command_and_is_stored(xce_cluster):
    run("bsub", "-H", "-G", "own", "true")
    assert ME.pw_name in run("bugroup", "own").split()
    assert "not in the specified user group" in attempt("bsub", "-G", "foreign", "true").stderr
    (xce_cluster.home / "xce.toml").write_text(CONFIG.replace(f'"{OTHER}"', f'"{PRIMARY}"'))
    run("xce", "config", "reload")
    run("bsub", "-H", "-P", "closed", "true")
    run("xce", "down")
    journal = Journal(xce_cluster.home / "journal.db")
    members = journal.snapshot().unix_members
    journal.close()
    assert list(members) == [PRIMARY] and ME.pw_name in members[PRIMARY]


@pytest.mark.xce_cluster(config=CONFIG + "[cluster]\nmax_pending_jobs_per_user = 1\nmax_array_size = 2")
def test_the_api_and_sweeps_are_held_to_the_same_rules(xce_cluster):
    client = xce.Client()
    with pytest.raises(xce.NotPermitted, match="not a member"):
        client.submit("true", project="closed")
    assert "not a member" in attempt("xce", "map", "--project", "closed", "true", ":::", "1").stderr
    with pytest.raises(xce.XceError, match="index too large"):
        client.submit("true", array=3)
    assert sorted(run("xce", "map", "echo", ":::", "1", "2", "3").split()) == ["1", "2", "3"]
    client.submit("true", hold=True)
    with pytest.raises(xce.XceError, match="Pending job threshold reached"):
        client.submit("true")
    assert "Pending job threshold reached" in attempt("xce", "map", "true", ":::", "1").stderr


async def refresh_until(site, condition, user=None):
    groups = unix_groups.UnixGroups(SimpleNamespace(controller=site.controller, current=lambda: site.controller))
    task = asyncio.create_task(groups.run())
    if user:
        await groups.wait_for_user(user)
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.02)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)


def test_a_refresh_drops_former_members_but_not_those_of_a_group_that_is_not_found():
    site = Site(CONFIG)
    site.controller.set_unix_members({OTHER: (ME.pw_name,), PRIMARY: (ME.pw_name,), "xce-no-such-group": ("ann",)})
    asyncio.run(refresh_until(site, lambda: ME.pw_name not in site.controller.config.groups["foreign"].members))
    assert {"ann", ME.pw_name} <= set(site.controller.config.groups["own"].members)


@pytest.mark.parametrize(("program", "logged"), [("import time; time.sleep(60)", "no answer"), ("1/0", "ZeroDivision")])
def test_the_last_known_members_stand_while_nss_hangs_or_fails(program, logged, monkeypatch, caplog):
    monkeypatch.setattr(unix_groups, "LOOKUP_COMMAND", (sys.executable, "-c", program))
    monkeypatch.setattr(unix_groups, "COMMAND_TIMEOUT", 0.05)
    monkeypatch.setattr(unix_groups, "LOOKUP_TIMEOUT", 1 if "sleep" in program else 60)
    site = Site(CONFIG)
    site.controller.set_unix_members({OTHER: ("ann",)})
    asyncio.run(refresh_until(site, lambda: caplog.text.count(logged) == 2, "ann"))
    assert site.controller.config.groups["foreign"].members == ("ann",)
