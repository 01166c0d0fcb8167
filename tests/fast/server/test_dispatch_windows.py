"""Dispatch windows on a real daemon, which follows them by its own clock and time zone."""

import time
from pathlib import Path

from tests.fast.server.helpers import bsub, field, finish, run

DAY = 24 * 3600
CONFIG = """
[queues.normal]
dispatch_windows = ["12:00-13:00"]
[queues.night]
dispatch_windows = ["20:00-06:00"]
"""


def test_a_job_starts_when_its_window_opens_with_no_command_to_wake_the_daemon(home, monkeypatch):
    noon = int(time.time()) + 4
    behind = (noon - DAY // 2) % DAY  # seconds behind UTC, in a zone in which that moment is noon
    monkeypatch.setenv("TZ", time.strftime("XCE+%H:%M:%S", time.gmtime(behind)))
    Path("xce.toml").write_text(CONFIG)
    run("xce", "up", "--config", "xce.toml")
    night, day = bsub("-q", "night", "true"), bsub("-q", "normal", "date +%s > started")
    finish(day)
    assert int(Path("started").read_text()) >= noon
    assert field("stat", night, day) == ["PEND", "DONE"]
    assert "inactivated by its time windows" in run("bjobs", "-p", night)
