"""tests/slow/cluster/test_users.py has the same with real users, across a cluster."""

import os

import pytest

from xce.worker.job_setup.failures import CannotStart
from xce.worker.os import accounts


def test_a_host_that_root_does_not_run_runs_only_its_own_users_jobs(monkeypatch):
    own = accounts.Account(4242, None)
    monkeypatch.setattr(accounts, "own_account", lambda: own)
    assert accounts.account_of("4242", allow_root=False) is own
    with pytest.raises(CannotStart, match="runs only the jobs of 4242"):
        accounts.account_of("nobody", allow_root=True)


def test_a_stranger_fails_alone_and_not_as_the_hosts_fault(rig):
    outcome, _ = rig.run("touch ran", user="no-such-user")
    assert (outcome.exit_code, outcome.host_fault) == (None, False)
    assert ("no account for user no-such-user" if os.geteuid() == 0 else "runs only the jobs of") in outcome.detail
    assert not (rig.work / "ran").exists()
    assert rig.run("true")[0].exit_code == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_host_refuses_root_whatever_the_controller_sends(rig):
    rig.configure(root_jobs=False)
    assert "does not run root's jobs" in rig.run("true")[0].detail


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_a_folder_that_users_cannot_pass_is_the_hosts_fault(rig):
    rig.home.chmod(0o700)
    outcome, _ = rig.run("true", user="nobody")
    assert outcome.host_fault
    assert f"Users cannot reach {rig.home}" in outcome.detail
