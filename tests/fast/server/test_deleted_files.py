"""Files that a cleaner of temporary folders deletes, and commands that come after the cluster is gone."""

import json
import shutil

import pytest

import xce
from tests.fast.server.helpers import attempt, bsub, field, finish, gated, kill, release, run, started, status
from tests.waiting import until
from xce.client import wire
from xce.client.requests import request
from xce.client.stop import is_running
from xce.model.errors import NoSuchJob


def delete_sockets_and_locks(home):
    for pattern in ("daemon.sock", "*.lock", "worker/socket", "worker/lock", "worker/keepers/*/socket"):
        paths = list(home.glob(pattern))
        assert paths, pattern
        for path in paths:
            path.unlink()


def test_the_same_daemon_answers_and_stops_after_its_socket_and_lock_are_deleted(home):
    bsub("-H", "true")
    daemon, birthmark = status()["pid"], wire.cluster_identity(str(home))
    delete_sockets_and_locks(home)
    assert bsub("-H", "true", timeout=30) == "2"
    assert until(lambda: wire.cluster_identity(str(home)) == birthmark)
    (home / "daemon.sock").unlink()
    assert run("xce", "down") == "XCE is down\n"
    assert not is_running(daemon)
    assert (home / "daemon.log").read_text().count("Serving") == 1


@pytest.mark.parametrize("victim", ["pid", "launcher_pid"])
def test_a_job_outlives_deleted_sockets_and_locks_and_a_crash(home, victim):
    job = bsub(gated("a", "exit 7"))
    started("a")
    facts = status()
    delete_sockets_and_locks(home)
    kill(facts[victim])
    assert until(lambda: request("status")["launcher_pid"])
    assert field("stat", job) == ["RUN"]
    release("a")
    finish(job)
    assert field("exit_code", job) == ["7"]


def test_emptying_the_folder_ends_the_cluster(home):
    bsub(gated("a"))
    job, facts = started("a"), status()
    run("find", home, "-mindepth", "1", "-delete")
    assert bsub("-H", "true") == "1"
    until(lambda: not any(map(is_running, (job, facts["pid"], facts["launcher_pid"]))))


def test_commands_about_jobs_answer_as_a_new_cluster_would_and_create_none(home):
    def answers():
        commands = ("bkill 7", "bjobs -json -o id", "bwait -w done(7)", "bsub -h", "lsid -V", "xce why 7")
        results = [attempt(*command.split()) for command in commands]
        return [(result.returncode, result.stdout, result.stderr) for result in results]

    run("xce", "up")
    expected = answers()
    run("xce", "down")
    shutil.rmtree(home)
    assert answers() == expected
    with pytest.raises(NoSuchJob):
        xce.Client().job(7)
    assert not home.exists()


def test_help_starts_no_daemon_but_a_command_about_jobs_does(home):
    job = bsub("-H", "true")
    run("xce", "down")
    assert "bjobs" in attempt("bjobs", "-h").stderr
    assert attempt("xce", "status").returncode == 1
    assert field("stat", job) == ["PSUSP"]


def test_commits_that_a_damaged_wal_has_lost_are_reported_everywhere(home):
    for _ in range(6):
        bsub("-H", "true")
    kill(status()["pid"])
    wal = bytearray((home / "journal.db-wal").read_bytes())
    wal[len(wal) // 2] ^= 1
    (home / "journal.db-wal").write_bytes(wal)

    def doctor():
        findings = json.loads(attempt("xce", "doctor", "--json").stdout)
        return next(each for each in findings if each["check"] == "journal")

    assert doctor()["status"] == "fail" and "to 6 are lost" in doctor()["detail"]
    assert bsub("-H", "true") == "7"
    for report in (run("xce", "status"), doctor()["detail"], (home / "daemon.log").read_text()):
        assert "to 6 are lost" in report
    next(home.glob("journal-damaged-*.db")).unlink()
    assert (doctor()["status"], status()["notes"]) == ("ok", [])
