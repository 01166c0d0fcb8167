"""Starting and stopping the daemon."""

import json
import os
import pty
import shutil
import signal
import stat
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import xce
from tests.fast.server.helpers import (
    attempt,
    background,
    bsub,
    crash,
    field,
    finish,
    gated,
    job_id,
    release,
    run,
    started,
    status,
)
from tests.waiting import until
from xce.api.connection import Connection, Unreachable
from xce.client.requests import request
from xce.client.stop import is_running

TWO_QUEUES = "[queues.normal]\ndefault = true\n[queues.night]\n"


def test_twenty_racing_first_commands_start_one_daemon(home):
    with ExitStack() as stack:
        racers = [stack.enter_context(background("bsub", "-H", "true")) for _ in range(20)]
        replies = [racer.communicate() for racer in racers]
    assert sorted(int(job_id(out)) for out, _ in replies) == list(range(1, 21))
    assert (home / "daemon.log").read_text().count("Serving") == 1
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert status()["jobs"]["PSUSP"] == 20


def test_up_and_down(home):
    assert attempt("xce", "status").returncode == 1
    Path("site.toml").write_text(TWO_QUEUES)
    run("xce", "up", "--config", "site.toml", "--slots", "3")
    refusal = attempt("xce", "up", "--slots", "5")
    assert refusal.returncode == 1
    assert "already up with --config" in refusal.stderr

    crash()
    job = bsub("-q", "night", gated("a"))
    facts = status()
    assert [host["slots"] for host in facts["hosts"]] == [3]
    assert facts["tracking"] in run("xce", "status")

    shell = started("a")
    assert "1 running job continues" in run("xce", "down")
    assert not is_running(facts["pid"])
    assert is_running(shell)
    run("xce", "down", "--kill")
    assert not is_running(shell)
    assert not is_running(facts["launcher_pid"])

    run("xce", "up", "--reset")
    assert field("stat", job) == ["EXIT"]
    assert "night" not in run("bqueues")


def test_a_bad_configuration_reaches_the_user(home):
    home.mkdir(parents=True)
    (home / "xce.toml").write_text("[queues.normal]\npriorty = 3\n")
    for command, code in ((("bsub", "true"), 255), (("xce", "up"), 1)):
        result = attempt(*command)
        assert (result.returncode, result.stdout) == (code, "")
        assert all(word in result.stderr for word in ("xce.toml", "priorty", "priority"))
        assert "Traceback" not in result.stderr
    assert "No such file" in attempt("xce", "up", "--config", "absent.toml").stderr


def test_a_damaged_journal_is_refused_and_left_untouched(home):
    home.mkdir(parents=True)
    journal = home / "journal.db"
    journal.write_bytes(b"not a journal" * 100)
    result = attempt("bjobs")
    assert (result.returncode, journal.read_bytes()) == (255, b"not a journal" * 100)
    assert "is damaged" in result.stderr
    journal.unlink()


def test_an_unreachable_cluster_is_an_error_and_never_a_local_run(home, monkeypatch, tmp_path):
    monkeypatch.setenv("XCE_SERVER", str(tmp_path / "absent.sock"))
    for command in (("bsub", "true"), ("xce", "status"), ("xce", "up")):
        result = attempt(*command)
        assert result.returncode != 0
        assert "XCE_SERVER" in result.stderr
    assert not home.exists()


def test_a_named_server_is_used(xce_cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("XCE_SERVER", str(xce_cluster.home / "daemon.sock"))
    monkeypatch.setenv("XCE_HOME", str(tmp_path / "unused"))
    run("bsub", "-K", "true")
    assert not (tmp_path / "unused").exists()


def test_the_daemon_holds_none_of_its_starters_descriptors(home):
    reader, writer = os.pipe()
    run("lsid", pass_fds=[writer])
    os.close(writer)
    os.set_blocking(reader, False)
    assert os.read(reader, 1) == b""
    os.close(reader)
    assert psutil.Process(request("options")["pid"]).cwd() == "/"


def test_reloading(xce_cluster):
    config = xce_cluster.home / "xce.toml"
    config.write_text(TWO_QUEUES.replace("normal", "day"))
    run("xce", "config", "reload")
    assert "<day>" in run("bsub", "true")
    assert "day" in next(xce_cluster.home.rglob("lsb.params")).read_text()

    config.write_text("[queues.night\n")
    for command in (("xce", "config", "reload"), ("badmin", "reconfig")):
        result = attempt(*command)
        assert result.returncode != 0
        assert "xce.toml" in result.stderr
    bsub("-q", "day", "true")


def test_shells_and_jobs_get_the_clusters_environment(xce_cluster):
    bare = {name: os.environ[name] for name in ("PATH", "XCE_HOME")}
    show = 'cat "$LSF_ENVDIR/lsf.conf"; echo "$XCE_HOME"'
    in_shell = run("sh", "-c", f'eval "$(xce env)"; {show}', env=bare)
    assert "LSF_UNIT_FOR_LIMITS=MB" in in_shell
    run("bsub", "-K", "-env", "none", f"({show}) > seen", env=bare)
    assert Path("seen").read_text() == in_shell
    bare["PATH"] = "/usr/bin:/bin"
    assert "XCE" in run("sh", "-c", 'eval "$("$0" env)"; lsid', shutil.which("xce"), env=bare)


@pytest.mark.parametrize("way", ["down", "signal"])
def test_a_waiting_command_does_not_undo_a_shutdown(xce_cluster, way):
    daemon = request("options")["pid"]
    with background("bsub", "-K", gated("a")) as waiting:
        job = job_id(waiting.stdout.readline())
        started("a")
        run("xce", "down") if way == "down" else os.kill(daemon, signal.SIGTERM)
        assert "shut down" in waiting.communicate()[1]
        assert waiting.returncode == 255
    release("a")
    finish(job)
    assert field("stat", job) == ["DONE"]


def test_the_daemon_leaves_when_its_folder_is_deleted(home):
    facts = request("status")
    shutil.rmtree(home)
    until(lambda: not is_running(facts["pid"]) and not is_running(facts["launcher_pid"]))
    assert not home.exists()


def test_a_waiting_submission_does_not_run_again_in_a_new_cluster(home):
    with background("bsub", "-K", gated("a")) as waiting:
        job, daemon = started("a"), request("options")["pid"]
        waiting.stdout.readline()
        waiting.send_signal(signal.SIGSTOP)
        shutil.rmtree(home)
        until(lambda: not is_running(daemon) and not is_running(job))
        run("xce", "up")
        waiting.send_signal(signal.SIGCONT)
        assert "was deleted" in waiting.communicate()[1]
    assert field("id") == []


def test_the_api_does_not_wait_on_in_a_new_cluster(home):
    link = Connection()
    link.ask("options")
    run("xce", "down")
    shutil.rmtree(home)
    run("xce", "up")
    with pytest.raises(Unreachable, match="was deleted"):
        link.ask("options", is_waiting=True)
    assert link.ask("options") == link.ask("options", is_waiting=True)


def test_a_changed_configuration_is_noted_until_it_is_read(home):
    def at_a_terminal(*words):
        ours, theirs = pty.openpty()
        attempt(*words, capture_output=False, stdout=theirs, stderr=theirs)
        os.write(theirs, b"END")
        seen = b""
        while not seen.endswith(b"END"):
            seen += os.read(ours, 65536)
        os.close(ours)
        os.close(theirs)
        return seen.decode()

    assert "Note" not in at_a_terminal("bqueues")
    (home / "xce.toml").write_text("[queues.long]\nprority = 1")
    assert attempt("xce", "config", "reload").returncode == 1
    assert "'xce config reload' applies it" in at_a_terminal("bsub", "-q", "long", "true")
    assert "'xce config reload' applies it" in run("xce", "status")
    assert attempt("bqueues").stderr == ""
    (home / "xce.toml").write_text("[queues.long]")
    assert "Note" not in at_a_terminal("badmin", "reconfig")


def test_a_reinstallation_is_noted_until_the_daemon_restarts(home, monkeypatch):
    shutil.copytree(Path(xce.__file__).parent, "installed/xce")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("installed"))
    assert request("status")["notes"] == []
    shutil.copytree("installed", "newer", copy_function=shutil.copy)
    os.rename("installed", "older")
    os.rename("newer", "installed")
    assert "was reinstalled" in run("xce", "status")
    run("xce", "down")
    assert request("status")["notes"] == []


def test_output_that_cannot_be_written(xce_cluster):
    submitted = attempt("sh", "-c", "bsub -H true > /dev/full")
    assert (submitted.returncode, "Job <1> is submitted" in submitted.stderr) == (0, True)
    listed = attempt("sh", "-c", "bjobs > /dev/full")
    assert (listed.returncode, listed.stderr) == (255, "bjobs: Cannot write the output: No space left on device\n")
    for command in ("bjobs", "xce status", "xce why 1"):
        closed = attempt("sh", "-c", f"{command} <&- >&-")
        assert (closed.returncode, closed.stderr) == (0, "")


def test_a_command_loads_next_to_nothing(xce_cluster):
    def imports(*words):
        report = attempt(sys.executable, "-X", "importtime", *words).stderr
        return {line.rpartition("|")[2].strip() for line in report.splitlines()}

    extra = imports("-c", "from xce.client.command import main; main('bsub')", "true") - imports("-c", "pass")
    assert extra == {"xce", "xce.client", "xce.client.command", "xce.client.wire", "_socket"}


def test_the_fixture_leaves_nothing_behind_and_costs_nothing_unused(home):
    Path("test_theirs.py").write_text(
        """
import pathlib, sys, pytest

def test_unused():
    assert {name for name in sys.modules if name.startswith("xce")} == {"xce", "xce.testing"}

@pytest.mark.xce_cluster(hosts=3, slots=2)
def test_used(xce_cluster):
    xce_cluster.run("bsub", "-n", "6", "echo $$ $LSB_HOSTS > seen; sleep 1000")
    xce_cluster.run("sh", "-c", "until [ -s seen ]; do sleep 0.02; done")
    pathlib.Path("status").write_text(xce_cluster.run("xce", "status", "--json").stdout)
"""
    )
    run(sys.executable, "-m", "pytest", "--basetemp=base", env={"PATH": "/usr/bin:/bin"})
    shell, *hosts = Path("seen").read_text().split()
    facts = json.loads(Path("status").read_text())
    assert sorted(hosts) == ["host1", "host1", "host2", "host2", "host3", "host3"]
    assert not any(map(is_running, (int(shell), facts["pid"], facts["launcher_pid"])))
    assert not Path(facts["home"]).exists()
