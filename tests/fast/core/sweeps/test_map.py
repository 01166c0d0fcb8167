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

from tests.fast.server.helpers import attempt, background, crash, field, kill, release, run, status
from tests.waiting import until
from xce import testing
from xce.cli.map.progress import RateMeter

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


def test_an_item_that_runs_too_long_prints_too_much_or_is_killed_fails_alone():
    Path("work").write_text("case $1 in 2) sleep 60;; 3) yes;; 4) sleep 60 & ;; 5) kill -9 $$;; esac")
    Path("work").chmod(0o755)
    told = json.loads(attempt("xce", "map", "--items", "1-6", "--timeout", "2s", "--json", "--", "./work").stdout)
    assert (told["done"], [each["detail"][:26] for each in told["failures"]]) == (
        3,
        ["It reached its time limit ", "It printed more than 8 MiB", "It was ended by signal 9 ("],
    )


def test_an_item_that_kills_its_shepherd_fails_alone():
    result = attempt(*shell("[ {} != bad ] || kill -9 $PPID", "--json"), input="good\nbad\nfine")
    told = json.loads(result.stdout)
    assert (told["done"], [(each["item"], each["tries"]) for each in told["failures"]]) == (2, [("bad", 5)])


def test_a_detached_sweep_survives_the_daemon_and_a_shepherd():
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


def test_ctrl_c_stops_a_sweep_and_with_a_rerun_no_output_is_missing():
    script = f"[ {{}} -lt 40 ] && exec echo {{}}; {GATED}"
    with background(*shell(script, "--items", "1-100", "-j", "1")) as command:
        output = command.stdout.readline()
        until(lambda: lines("started"))
        command.send_signal(signal.SIGINT)
        output, complaint = output + command.stdout.read(), command.stderr.read()
        command.wait()
    job = re.search(r"39 done, 61 not run.*--rerun (\d+)", complaint)[1]
    assert (command.returncode, field("stat", job)) == (-signal.SIGINT, ["EXIT"])
    release("gate")
    assert output + run("xce", "map", "--rerun", job, "-k") == numbers(100)


def test_bmod_changes_how_many_items_run_at_once():
    job = run(*shell(GATED, "--detach", "--items", "1-8", "-j", "1")).strip()
    run("bmod", "-J", "%3", job)
    until(lambda: len(lines("started")) == 3)
    release("gate")
    run("bwait", "-w", f"done({job})")


def test_output_that_cannot_be_written_is_kept():
    complaint = attempt("sh", "-c", "xce map echo ::: kept > /dev/full").stderr
    job = re.search(r"No space left on device.*'xce map --attach (\d+)'", complaint)[1]
    assert run("xce", "map", "--attach", job) == "kept\n"


def test_with_no_eligible_host_it_waits_and_shows_the_picks():
    with background("xce", "map", "--items", "1-2", "-k", "--program", "greet", "-m", "server", "--", "{}!") as command:
        assert "waits: no host is eligible" in command.stderr.readline()
        assert command.stderr.readline() == "  desk  pick system 0 rejected: not a member of the sweep\n"
        assert command.stderr.readline() == "  server  pick system 1 rejected: does not advertise greet\n"
        run("xce", "program", "offer", "greet", "--host", "server", "-R", "rusage[mem=1]", "--", "echo", "hello")
        assert command.stdout.read() == "hello 1!\nhello 2!\n"
    assert run("xce", "program", "withdraw", "greet", "--host", "server") == "No host advertises greet.\n"


@pytest.mark.parametrize(
    ("command", "code", "complaint"),
    [
        ("gzpi", 127, "xce: gzpi: command not found\n"),
        ("work", 127, "xce: work: command not found. Did you mean ./work?\n"),
        ("./work", 126, "xce: ./work: it is not executable; see chmod +x\n"),
    ],
)
def test_on_one_machine_a_command_that_cannot_run_fails_as_with_xargs(command, code, complaint):
    Path("work").touch()
    result = attempt("xce", "map", "--items", "1-9", command)
    assert (result.returncode, result.stderr) == (code, complaint)


def test_a_command_is_looked_for_only_after_the_job_that_may_build_it():
    run("bsub", "-J", "build", "until [ -e gate ]; do sleep 0.02; done; ln -s /bin/echo built")
    built, typo = (
        run("xce", "map", "--detach", "-w", "build", "--items", "1", name) for name in ("./built", "./bulit")
    )
    release("gate")
    assert run("xce", "map", "--attach", built.strip()) == "1\n"
    result = attempt("xce", "map", "--attach", typo.strip())
    assert (result.returncode, "The command ./bulit was not found" in result.stderr) == (127, True)


def test_a_command_that_goes_missing_midway_is_a_pending_reason():
    Path("work").write_text("rm work")
    Path("work").chmod(0o755)
    with background("xce", "map", "--items", "1-9", "-j", "1", "./work") as command:
        job = re.match(r"Sweep (\d+) waits: the command ./work was not found on any host", command.stderr.readline())[1]
        assert command.stderr.readline() == "  desk  pick system 0 rejected: does not have the sweep's command\n"
        assert "(does not have the sweep's command): 2 hosts" in run("bjobs", "-p", job)
        run("bkill", job)


def test_the_habits_of_xargs_and_parallel():
    assert (
        run("xce", "map", "-0rn1", "-kP2", "-I%", "echo", "-k", "{}", "<%>", input="a\0b") == "-k {} <a>\n-k {} <b>\n"
    )
    tagged = run("xce", "map", "-k", "--tag", "-j+0", "printf", r"%s\n-", "{/.}", ":::", "in/a.txt", "b c")
    assert tagged == "in/a.txt\ta\nin/a.txt\t-\nb c\tb c\nb c\t-\n"


def test_a_dry_run_prints_what_a_shell_would_need_to_do_the_same():
    words = ("sh", "-c", 'echo {.} {#} "$1" >> ran', "_", "{}", ":::", "it's.txt", "$HOME")
    script = run("xce", "map", "--dry-run", *words)
    assert os.listdir() == []
    run("sh", "-c", script)
    assert Path("ran").read_text() == "it's 1 it's.txt\n$HOME 2 $HOME\n"


def test_halting_soon_starts_no_item_after_the_failure():
    result = attempt(*shell("echo {}; [ {} != 30 ]", "--items", "1-1000", "-j1", "--halt", "soon,fail=1"))
    assert (result.returncode, result.stdout) == (1, numbers(30))
    assert re.search("29 done, 1 failed, 970 not run.*halted after 1 failure", result.stderr)


def test_halting_now_kills_the_items_that_run():
    told = json.loads(
        attempt(*shell(f"[ {{}} != 3 ] || exit 1; {GATED}", "--items=1-9", "--halt=now", "--json")).stdout
    )
    assert (told["state"], told["done"], told["failed"]) == ("EXIT", 0, 1)


def test_a_closed_pipe_stops_a_sweep():
    assert run("sh", "-c", "xce map -J piped -k --items 1-10000000 echo | head -2") == numbers(2)
    run("bwait", "-w", "exit(piped)")


def test_ctrl_backslash_detaches():
    with background(*shell(f"[ {{}} = 1 ] || {{ {GATED}; }}; echo", "--items", "1-2")) as command:
        command.stdout.readline()
        command.send_signal(signal.SIGQUIT)
        job = re.search(r"keeps running. 'xce map --attach (\d+)'", command.communicate()[1])[1]
    release("gate")
    assert run("xce", "map", "--attach", job).split() == ["2"]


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


def test_the_rate_holds_between_the_ends_of_long_items_and_sinks_in_a_stall():
    meter = RateMeter()
    assert {meter.rate(second, second // 100 * 4) for second in range(100, 1000)} == {0.04}
    assert meter.rate(2000, 36) < 0.01


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-a", "missing", "--", "echo"], "Cannot read missing: No such file"),
        (["--items", "1-3", "--", "echo {} > out"], "sh -c"),
        (["--items", "1-3", "-m", "sever", "--", "echo"], "did you mean server"),
        (["--halt", "2", "echo"], "now or soon"),
        (["--items", "1-3", "echo", ":::", "a"], "in one way"),
        (["--attach", "999"], "Job <999> is not found"),
    ],
)
def test_mistakes(words, complaint):
    result = attempt("xce", "map", *words)
    assert (result.returncode, complaint in result.stderr) == (1, True), result
