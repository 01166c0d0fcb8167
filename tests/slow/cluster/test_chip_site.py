"""examples/chip-site, imported with no edits, runs two users' regressions on a real cluster through a failover."""

import fcntl
import json
import re
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.slow.cluster import accounts
from tests.slow.cluster.harness import Cluster, Machine, run
from tests.waiting import until

EXAMPLE = Path(__file__).parents[3] / "examples/chip-site"
SEEDS = 4  # for each user


class Note(NamedTuple):
    """A line of regress.log."""

    time: float
    job: str
    user: str
    host: str
    event: str
    detail: str = ""


def notes(users):
    logs = [log for user in users if (log := user.home / "regress.log").exists()]
    lines = [line.split() for log in logs for line in log.read_text().splitlines()]
    return sorted(Note(float(when), *rest) for when, *rest in lines)


def most_at_once(notes):
    """Of jobs between their pre_exec and their post_exec."""
    running = most = 0
    for note in notes:
        running += {"pre": 1, "post": -1}.get(note.event, 0)
        most = max(most, running)
    return most


def imported(site):
    saved = ["--lshosts", site / "saved/lshosts.txt", "--brsvs", site / "saved/brsvs.txt"]
    result = json.loads(run("xce", "import-lsf", site, *saved, "--json"))
    assert [note for note in result["notes"] if not note["carried"]] == []
    return result["toml"]


@contextmanager
def outsider(user, site, tokens):
    """Holds tokens outside the cluster, until its input is closed."""
    words = [site / "bin/lmrun", f"sim={tokens}", "cat"]
    ids = {"user": user.uid, "group": user.gid, "extra_groups": []}
    with subprocess.Popen(words, stdin=subprocess.PIPE, env=user.variables, cwd="/", **ids) as process:
        yield process


def test_an_imported_site_runs_a_regression_through_a_failover(monkeypatch):
    # At noon on any day, the window of Sunday 02:00 to 04:00 is 14 to 158 hours away: after a simulation ends, and
    # before a job of the long queue does.
    monkeypatch.setenv("TZ", f"NOON{time.gmtime().tm_hour - 12:+}")
    with accounts.site() as machine, ExitStack() as stack:
        ann, bob, eve = (machine.user(name) for name in ("ann", "bob", "eve"))
        site = shutil.copytree(EXAMPLE, machine.folder / "chip-site", ignore=shutil.ignore_patterns("checkouts"))
        (site / "licence-server/checkouts").mkdir()
        (gate := site / "gate").touch()
        (machine.folder / "cluster").mkdir()
        run("chmod", "-R", "go+rX", site, machine.folder / "cluster")
        (site / "licence-server/checkouts").chmod(0o1777)
        (machine.folder / "bin/python3").symlink_to("python-for-all")  # for lmutil

        heads = [Machine("bus", server=True), Machine("head1", controller=True), Machine("head2", controller=True)]
        cluster = Cluster(machine.folder / "cluster", heads, jobs=False, config=imported(site), root_jobs=False)
        stack.enter_context(cluster).start()
        scratch = {name: machine.folder / f"scratch-{name}" for name in ("farm1", "farm2")}
        scratch["farm2"].mkdir()
        for name, folder in scratch.items():
            cluster.add(name, prefix=("env", f"CHIP_SCRATCH={folder}")).start()
        cluster.await_hosts()
        login = cluster["farm1"]
        for user in (ann, bob):
            user.variables |= login.variables | {"SIM_MODEL": f"flock --shared {gate} sleep 0.2"}

        def licences():
            return {key: int(n) for key, n in re.findall(r"(INUSE|OTHERS): (\d+)", login.attempt("blstat").stdout)}

        def reasons(*jobs):
            return login.attempt("bjobs", "-u", "all", "-p", *jobs).stdout

        def hosts_with_scratch():
            rows = [line.split() for line in login.attempt("lsload", "-l").stdout.splitlines()]
            return [row[0] for row in rows if row[0] in scratch and row[-1] not in ("0.0", "-")]

        # The esub refuses a job, and the maintenance window holds one back.
        refused = ann.attempt("bsub", "true")
        assert refused.returncode != 0 and "Name your chip with -P" in refused.stderr
        assert "Job <1>" in ann.run("bsub", "-P", "alu", "-q", "long", "touch routed")
        until(lambda: "advance reservation (patching)" in reasons("1"))
        login.run("badmin", "qclose", "-C", "until the tape-out", "long")

        # An outsider holds two of the four tokens. Simulations run for as long as the gate is locked.
        closed = stack.enter_context(gate.open())
        fcntl.flock(closed, fcntl.LOCK_EX)
        with outsider(eve, site, 2):
            until(lambda: licences() == {"INUSE": 0, "OTHERS": 2} and hosts_with_scratch() == ["farm2"])
            for user, chip in ((ann, "alu"), (bob, "fpu")):
                user.run(site / "bin/regress", chip, SEEDS)
            until(lambda: licences() == {"INUSE": 2, "OTHERS": 2})

            leader = login.leader()
            cluster[leader].stop(how=signal.SIGKILL)
            successor = until(lambda: (name := login.leader()) != leader and name)
            until(lambda: licences() == {"INUSE": 2, "OTHERS": 2} and hosts_with_scratch() == ["farm2"])
            waiting = login.run("bjobs", "-u", "all", "-app", "sim", "-p", "-noheader", "-o", "jobid jobindex").split()
            assert eve.name in login.run("xce", "why", f"{waiting[0]}[{waiting[1]}]")

            scratch["farm2"].rename(scratch["farm1"])
            until(lambda: hosts_with_scratch() == ["farm1"])
            assert [note.host for note in notes([ann, bob]) if note.event == "pre"] == ["farm2"] * 2

        # Now four tokens are free for jobs, and the job group's limit of three is what holds.
        until(lambda: licences() == {"INUSE": 3, "OTHERS": 0})
        assert "job group" in reasons().lower()
        closed.close()
        for user in (ann, bob):
            user.run("bwait", "-w", 'ended("count.*")')
            assert [path.read_text() for path in user.home.glob("*/passed")] == [f"{SEEDS}\n"]

        log = notes([ann, bob])
        assert most_at_once(log) == 3
        assert [note.host for note in log if note.event == "pre"] == ["farm2"] * 2 + ["farm1"] * (2 * SEEDS - 2)
        runs = {job: [note.event for note in log if note.job == job] for job in {note.job for note in log}}
        assert list(runs.values()) == [["pre", "start", "end", "post"]] * (2 * SEEDS)
        assert {note.detail for note in log if note.event == "post"} == {"status=0"}
        for user in (ann, bob):
            assert {note.user for note in notes([user])} == {user.name}
            # Only the job starter puts lint on PATH.
            assert [path.read_text().count("no warnings") for path in user.home.glob("*/lint.out")] == [1]
            listed = user.run("bjobs", "-d", "-noheader", "-o", "stat app job_group").splitlines()
            assert Counter(listed) == {f"DONE sim /chip/regress/{user.name}": SEEDS, "DONE lint -": 1, "DONE - -": 1}

        why = login.run("xce", "why", "1")
        assert "advance reservation patching for maintenance" in why and re.search(r"Start .* 04:00", why)
        assert not (ann.home / "routed").exists()
        assert json.loads(login.run("xce", "sim", "run", "--live", "--json"))["never_ran"] == []

        findings = json.loads(login.attempt("xce", "doctor", "--json").stdout)
        assert [each for each in findings if each["check"] == "hosts" and "configuration" in each["detail"]] == []

        history = login.run("badmin", "hist")
        assert "until the tape-out" in history and f"Daemon <{successor}> became the leader" in history

        records = login.run("xce", "export", "acct")
        assert len(records.splitlines()) == 2 * (SEEDS + 2)
        (cluster.folder / "lsb.acct").write_text(records)
        replay = json.loads(login.run("xce", "sim", "run", "lsb.acct", "--config", "xce.toml", "--json"))
        # The simulations' profile selects on an elim's value, which no log holds.
        (unrun,) = replay["never_ran"]
        assert (replay["bad_lines"], replay["jobs"], unrun["jobs"]) == (0, 4, 2 * SEEDS)
        assert "the simulator runs no elim, and the configuration gives scratch no value" in unrun["reason"]
