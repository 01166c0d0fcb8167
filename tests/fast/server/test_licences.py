"""A private cluster that polls the example's stand-in licence server."""

import json
import re

from tests.fast.licences.farm import stand_in
from tests.fast.server.helpers import attempt, background, bsub, crash, field, finish, gated, release, run, started
from tests.waiting import until


def configure(home, programs, interval="0.5s"):
    command = f"echo >> runs; {programs}/lmutil lmstat -a -c 27000@lic"
    tables = [
        f'{name} = {{ flexlm = {{ command = "{command}", interval = "{interval}" }} }}' for name in ("sim", "lint")
    ]
    home.mkdir(parents=True, exist_ok=True)
    (home / "xce.toml").write_text("\n".join(["[hosts.pretend]\nslots = 8\n[resources]", *tables]))


def split():
    return tuple(map(int, re.findall(r"(?:TOTAL_\w+|OTHERS): (\d+)", run("blstat", "-t", "sim"))))


def test_jobs_and_outsiders_share_the_tokens_through_an_outage_and_a_restart(home, tmp_path):
    programs, server = stand_in(tmp_path, 3)
    configure(home, programs)
    with background(programs / "lmrun", "sim", "sh", "-c", gated("outsider")):
        started("outsider")
        user = bsub("-R", "rusage[sim=1]", f"{programs}/lmrun sim sh -c '{gated('user')}'")
        started("user")
        until(lambda: split() == (1, 0, 1, 1))
        (server / "down").touch()
        until(lambda: "Cannot connect" in run("blstat"))
        waiting = bsub("-R", "rusage[sim=2]", f"{programs}/lmrun sim=2 true")
        assert "Cannot connect" in run("xce", "why", waiting)
        assert "No job that needs sim starts" in attempt("xce", "doctor").stdout
        crash()
        (server / "down").unlink()
        until(lambda: split() == (1, 0, 1, 1))
        assert "outside XCE" in run("xce", "why", waiting) and field("stat", waiting) == ["PEND"]
        copy = run("xce", "sim", "shell", "--live", input=f"session\nblstat -t sim\nbjobs {waiting}\n")
        assert "TOTAL_FREE: 1 " in copy and "PEND" in copy
    finish(waiting)
    release("user")
    idle = bsub("-R", "rusage[lint=1]", "sleep 2")
    finish(user, idle)
    assert field("stat", user, waiting) == ["DONE", "DONE"]
    assert "Licence sim: no job that needs it starts" in (home / "daemon.log").read_text()
    crash()
    report = json.loads(run("xce", "report", "--json"))
    assert {row["resource"]: row["never_checked_out"] for row in report["licences"]} == {"sim": 0, "lint": 1}
    assert [job["job"] for job in report["waste"] if job["resource"] == "lint"] == [idle]
    assert "NEVER CHECKED OUT" in run("xce", "report")


def test_a_reload_starts_polling_and_a_jobs_end_brings_the_next_poll_forward(home, tmp_path):
    programs, _ = stand_in(tmp_path, 1)
    assert "No license feature" in attempt("blstat").stderr
    configure(home, programs, "1h")
    run("xce", "config", "reload")
    until(lambda: split() == (0, 0, 1, 0))
    assert (home / "runs").read_text() == "\n"  # one run for both features
    jobs = [bsub("-R", "rusage[sim=1]", f"{programs}/lmrun sim true") for _ in range(2)]
    finish(*jobs)
    assert field("stat", *jobs) == ["DONE", "DONE"]
