"""`xce map` on a real private cluster."""

import json
import os
import pty
import re
import signal
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.daemon.helpers import attempt, background, crash, field, kill, release, run, status
from tests.waiting import until
from xce import testing

CONFIG = '[cluster]\nkill_grace = "1s"\n[hosts.desk]\nslots = 2\n[hosts.server]\nslots = 2\n'
GATED = "echo $PPID >> started; until [ -e gate ]; do sleep 0.02; done; echo {}"


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    (folder / "xce.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XCE_HOME", str(folder))
        patch.delenv("XCE_SERVER", raising=False)
        patch.setenv("PATH", str(testing._commands_folder()), prepend=os.pathsep)
        yield folder
        testing._remove(folder)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shell(script, *options):
    return ("xce", "map", *options, "--", "sh", "-c", script)


def lines(name):
    return Path(name).read_text().split() if Path(name).exists() else []


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


def stored(home, query):
    with closing(sqlite3.connect(home / "journal.db")) as journal:
        return journal.execute(query).fetchone()[0]


def test_output_comes_in_order_and_the_journal_keeps_nothing_for_each_item(home):
    records = "SELECT (SELECT count(*) FROM live) + (SELECT count(*) FROM history)"
    run("xce", "up")
    before = stored(home, records)
    assert run(*shell("[ {} != 1 ] || sleep 0.3; echo {}", "-k", "--items", "1-500")) == numbers(500)
    assert stored(home, records) == before + 1
    job = stored(home, "SELECT max(id) FROM history")
    assert stored(home, f"SELECT count(*) FROM contents WHERE CAST(digest AS TEXT) LIKE 'output {job:020} %'") == 0
    assert "no longer kept" in attempt("xce", "map", "--attach", str(job)).stderr


def test_items_arrive_as_they_are():
    items = [b"a  b", b"$(touch hacked); '\"", b"caf\xe9", b"-n", b"two\nlines"]
    Path("list").write_bytes(b"\0".join(items))
    output = run("xce", "map", "-0", "-k", "-a", "list", "--", "printf", "%s|", text=False)
    assert (output, os.listdir()) == (b"|".join(items) + b"|", ["list"])
    assert run("xce", "map", "--", "false", input="\r\n\n") == ""


def test_failures_are_retried_listed_and_rerun():
    script = "echo {} >> tries; [ {} -le 2 ] || [ -e mended ] || { echo no {} > /dev/stderr; exit 3; }; echo ok {}"
    first = attempt(*shell(script, "--retries", "1"), input=numbers(4))
    assert (first.returncode, Counter(lines("tries"))) == (1, {"1": 1, "2": 1, "3": 2, "4": 2})
    assert re.search(r"Item 4 \(number 4\) failed 2 times, last on \w+\. Exit code 3\.\n    no 4\n", first.stderr)
    job = re.search(r"2 done, 2 failed.*'xce map --rerun (\d+)'", first.stderr)[1]
    told = json.loads(attempt("xce", "map", "--attach", job, "--json").stdout)
    assert [(each["item"], each["stderr"]) for each in told["failures"]] == [("3", "no 3\n"), ("4", "no 4\n")]
    release("mended")
    assert run("xce", "map", "--rerun", job, "-k") == "ok 3\nok 4\n"


def test_an_item_that_runs_too_long_or_prints_too_much_fails_alone():
    Path("work").write_text("case $1 in 2) sleep 60;; 3) yes;; 4) sleep 60 & ;; esac")
    Path("work").chmod(0o755)
    told = json.loads(attempt("xce", "map", "--items", "1-6", "--timeout", "2s", "--json", "--", "./work").stdout)
    assert (told["done"], [each["detail"][:26] for each in told["failures"]]) == (
        4,
        ["It reached its time limit ", "It printed more than 8 MiB"],
    )


def test_an_item_that_kills_its_keeper_fails_alone():
    result = attempt(*shell("[ {} != bad ] || kill -9 $PPID", "--json"), input="good\nbad\nfine")
    told = json.loads(result.stdout)
    assert (told["done"], [(each["item"], each["tries"]) for each in told["failures"]]) == (2, [("bad", 5)])


def test_a_detached_sweep_survives_the_daemon_and_a_keeper():
    job = run(*shell(GATED, "--detach", "--items", "1-30")).strip()
    until(lambda: len(lines("started")) == 4)
    assert field("stat exec_host", job) == ["RUN", "2*desk:2*server"]
    with background("xce", "map", "--attach", job, "-k") as follower:
        kill(int(lines("started")[0]))
        until(lambda: len(lines("started")) == 5)
        kill(status()["launcher_pid"])
        crash()
        run("xce", "up")
        release("gate")
        assert follower.communicate() == (numbers(30), "")
    assert len(lines("started")) == 31


def test_other_commands_see_one_job():
    job = run(*shell(GATED, "--detach", "--items", "1-8", "--project", "fold")).strip()
    until(lambda: len(lines("started")) == 4)
    assert status()["jobs"]["RUN"] == 1
    assert f"xce map --attach {job}" in attempt("bpeek", job).stderr
    script = f"finish {job}\nsession\nwhy {job}"
    assert "is running: 4 of 8 items done" in run("xce", "sim", "shell", "--live", input=script)
    release("gate")
    run("bwait", "-w", f"done({job})")
    assert run("bhist", "-a", "-P", "fold").count(f"\n{job} ") == 1


def test_ctrl_c_stops_a_sweep_and_a_rerun_does_the_rest():
    with background(*shell(f"[ {{}} = 1 ] && exit; {GATED}", "--items", "1-3", "-j", "1")) as command:
        until(lambda: lines("started"))
        command.send_signal(signal.SIGINT)
        job = re.search(r"--rerun (\d+)", command.communicate()[1])[1]
    assert (command.returncode, field("stat", job)) == (130, ["EXIT"])
    release("gate")
    assert run("xce", "map", "--rerun", job, "-k") == "2\n3\n"


def test_with_no_eligible_host_it_waits_and_shows_the_picks():
    with background("xce", "map", "--items", "1-2", "-k", "--program", "greet", "-m", "server", "--", "{}!") as command:
        assert "waits: no host is eligible" in command.stderr.readline()
        assert command.stderr.readline() == "  desk  pick system 0 rejected: not a member of the sweep\n"
        assert command.stderr.readline() == "  server  pick system 1 rejected: does not advertise greet\n"
        run("xce", "program", "offer", "greet", "--host", "server", "-R", "rusage[mem=1]", "--", "echo", "hello")
        assert command.stdout.read() == "hello 1!\nhello 2!\n"
    assert run("xce", "program", "withdraw", "greet", "--host", "server") == "No host advertises greet.\n"


def test_a_command_that_no_host_has_is_a_pending_reason():
    job = run("xce", "map", "--detach", "--items", "1-9", "--", "no-such-command").strip()
    until(lambda: run("xce", "why", job).count("rejected: does not have the sweep's command") == 2)
    assert "No host is eligible" in run("bjobs", "-p", job)
    run("bkill", job)


def test_a_busy_host_is_spared():
    assert run("xce", "owner", "busy", "--host", "desk").startswith("desk  busy: its owner has said so")
    assert set(run(*shell("echo $LSB_HOSTS", "--items", "1-20")).split()) == {"server"}
    assert run("xce", "owner", "auto", "--host", "desk") == "desk  idle\n"


def test_a_terminal_shows_progress_rate_and_time_left():
    ours, theirs = pty.openpty()
    with background(*shell(f"[ {{}} -lt 10 ] || {{ {GATED}; }}", "--items", "1-10"), stderr=theirs):
        os.close(theirs)
        shown = b""
        while not re.search(rb"9/10 \(90%\)  [\d.,]+/s  [\d.]+ s left  1 at once on 1 host", shown):
            shown += os.read(ours, 4096)
        release("gate")
        with suppress(OSError):
            while True:
                shown += os.read(ours, 4096)
    os.close(ours)
    assert b"10 done, in " in shown


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-a", "missing", "--", "echo"], "Cannot read missing: No such file"),
        (["--items", "1-3", "--", "echo {} > out"], "sh -c"),
        (["--items", "1-3", "-m", "sever", "--", "echo"], "did you mean server"),
        (["--attach", "999"], "Job <999> is not found"),
    ],
)
def test_mistakes(words, complaint):
    result = attempt("xce", "map", *words)
    assert (result.returncode, complaint in result.stderr) == (1, True), result
