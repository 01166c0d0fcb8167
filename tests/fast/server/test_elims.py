"""A private cluster's elims, with a real daemon."""

import os

from tests.fast.server.helpers import attempt, bsub, crash, field, finish, run, started
from tests.waiting import until
from xce.client.stop import is_running

CONFIG = """
[cluster]
server_dir = "etc"
[resources]
lic = { shared = 9, elim = true }
scratch = { type = "number", elim = true }
os = { type = "string", elim = true }
"""
ELIM = """#!/bin/sh
(trap '' TERM; exec sleep 300) > /dev/null 2>&1 &
echo $! > {0}/child.started
while cat {0}/report; do sleep 0.1; done
exit 4
"""


def test_jobs_follow_an_elim_through_its_failure_and_it_dies_with_its_daemon(home, tmp_path):
    (home / "etc").mkdir(parents=True)
    (home / "xce.toml").write_text(CONFIG)
    (elim := home / "etc" / "elim.site").write_text(ELIM.format(tmp_path))
    elim.chmod(0o755)
    (report := tmp_path / "report").write_text("3 lic 1 scratch 50 os rhel9\n")
    finish(bsub("-R", "select[os==rhel9] rusage[scratch=40,lic=1]", "true"))

    report.unlink()
    until(lambda: f"{elim} exited with code 4" in attempt("xce", "doctor").stdout)
    jobs = [bsub("-R", requirement, "true") for requirement in ("rusage[lic=1]", "select[os==rhel9]")]
    for job, name in zip(jobs, ("lic", "os"), strict=True):
        why = " ".join(run("xce", "why", job).split())
        assert f"{name} has no value" in why
        assert "elim.site exited with code 4" in why
        assert "never" not in why
    report.write_text("3 lic 1 scratch much os rhel9\n")
    until(lambda: field("stat", *jobs) == ["DONE", "DONE"])
    assert "'much', which is not a number" in attempt("xce", "doctor").stdout

    child = started("child")
    group = os.getpgid(child)
    crash()
    until(lambda: not is_running(child) and not is_running(group))
