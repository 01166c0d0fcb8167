"""A private cluster's report script, with a real daemon."""

import pytest

from tests.fast.server.helpers import bsub, field, finish, run
from tests.waiting import until
from xce.config.membership import Membership
from xce.config.schema import Host
from xce.model.errors import ConfigError

RESOURCES = """
[resources]
seats = { shared = 10 }
scratch = { type = "number" }
fast = { type = "boolean" }
"""
SCRIPT = '[cluster]\nreport_script = "cat report"\n'


def configure(home, text, report):
    home.mkdir(parents=True, exist_ok=True)
    (home / "xce.toml").write_text(text)
    (home / "report").write_text(report)


def free_seats():
    return float(next(line for line in run("bhosts", "-s").splitlines() if line.startswith("seats")).split()[1])


def test_jobs_are_scheduled_by_what_the_script_reports(home):
    configure(home, SCRIPT + RESOURCES, "seats 1\nscratch=50\nfast yes\n")
    finish(bsub("-R", "select[fast] rusage[scratch=40]", "true"))
    waiting = bsub("-R", "rusage[seats=2]", "true")
    finish(bsub("-R", "rusage[seats=1]", "true"))
    assert field("stat", waiting) == ["PEND"]
    (home / "report").write_text("seats 2\n")
    until(lambda: field("stat", waiting) == ["DONE"])


def test_a_reload_starts_and_stops_the_script(home):
    configure(home, RESOURCES, "fast yes\nseats 3\n")
    waiting = bsub("-R", "select[fast]", "true")
    configure(home, SCRIPT + RESOURCES, "fast yes\nseats 3\n")
    run("xce", "config", "reload")
    until(lambda: field("stat", waiting) == ["DONE"])
    assert free_seats() == 3
    configure(home, RESOURCES, "")
    run("xce", "config", "reload")
    assert free_seats() == 10
    waiting = bsub("-R", "select[fast]", "true")
    finish(bsub("true"))
    assert field("stat", waiting) == ["PEND"]


def test_declared_hosts_get_the_shared_resources(home):
    configure(home, SCRIPT + RESOURCES + '[hosts."n[1-2]"]\nslots = 1\n', "seats 3\n")
    finish(bsub("true"))
    until(lambda: free_seats() == 3)
    configure(home, RESOURCES + '[hosts."n[1-2]"]\nslots = 1\n', "")
    run("xce", "config", "reload")
    assert free_seats() == 10


def test_a_shared_cluster_says_where_the_key_belongs():
    membership = Membership("lab", {"n1": Host("n1", 1, 2**30)}, frozenset(), "root")
    with pytest.raises(ConfigError, match=r"each host's node\.toml"):
        membership.read_config(SCRIPT.encode(), "xce.toml")
