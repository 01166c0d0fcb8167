"""A new cluster has no hosts until the first is added."""

import pytest

from tests.fast.core.jobs.chaos import COMPOUNDS, REQUIREMENTS
from tests.fast.core.scheduler.site import config_of
from tests.fast.explain.desk import Desk

EMPTY = """
[resources]
lic.shared = 3
rack.type = "string"
[queues.normal]
preempts = ["low"]
accept_interval = 5
[queues.low]
priority = 10
[limits.each]
slots = 8
per = ["host"]
"""
HOSTS = '[hosts."h[1-3]"]\nslots = 8\nmem = "32G"\ngpus = 2\nmodel = "B"\nresources.rack = "p"\n'
SHAPES = [
    "",
    "-x",
    "-gpu num=1",
    "-n 2,4 -R 'span[ptile=!]'",
    *(f"-n 2 -R '{each}'" for each in sorted(set(REQUIREMENTS) - {""})),
    *(f"-R '{each}'" for each in COMPOUNDS),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_job_says_that_there_are_no_hosts_and_starts_when_there_are(shape):
    desk = Desk(EMPTY)
    job = desk.submit(shape)
    desk.do("session", "trace on 1", "session", "trace", "bjobs -p", "bjobs -l", "bhosts", "bqueues", "blimits")
    told = desk.why(job, "--hosts")
    assert told["never"]
    assert [reason["text"] for reason in told["reasons"]] == ["the cluster has no hosts"]
    desk.controller.reconfigure(config_of(EMPTY + HOSTS))
    desk.do("session")
    assert desk.state(job) == "RUN"
