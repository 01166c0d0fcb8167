"""`xce why` after a failure and `xce rerun`, with real processes."""

import json
from pathlib import Path

import pytest

from tests.fast.server.helpers import attempt, bsub, crash, field, finish, run
from xce.api.connection import Connection


def why(job):
    return json.loads(run("xce", "why", str(job), "--json"))


def stderr_of(job):
    return why(job)["failures"][0]["stderr"]


def paste(job):
    return run("sh", "-c", why(job)["next_step"]["command"])


def test_the_end_of_stderr_is_that_runs_own(home):
    noisy = "echo out; seq 1000 >&2; exit 1"
    bsub("-e", "err", "echo earlier >&2; exit 1")
    finish(1)
    bsub("-e", "err", "exit 1")
    bsub("-o", "out", "echo one; echo two >&2; exit 1")
    bsub(noisy)
    bsub("-e", "/dev/null", noisy)
    finish(2, 3, 4, 5)
    Path("out").unlink()
    assert list(map(stderr_of, range(1, 6))) == [["earlier"], [], ["one", "two"], list(map(str, range(991, 1001))), []]


def test_an_element_shows_no_line_of_another_in_a_shared_file(home):
    run("xce", "up", "--slots", "2")
    turns = (
        'after() { until grep -qs "$1" out; do sleep 0.02; done; }; '
        "if [ $LSB_JOBINDEX = 1 ]; then echo a1; after b1; echo a2; after Sender; else after a1; echo b1; after a2; "
        "echo b2; fi; exit 1"
    )
    bsub("-J", "pair[1-2]", "-o", "out", turns)
    finish(1)
    assert (stderr_of("pair[1]"), stderr_of("pair[2]")) == (["a2"], ["b2"])


def test_a_sweep_gets_more_time_and_its_dependant_follows_the_copy(home):
    script = "[ {} = ok ] || [ -e fixed ] || { echo bad {} >&2; [ {} = slow ] && sleep 60; exit 3; }"
    assert attempt("xce", "map", "--timeout", "1s", "sh", "-c", script, ":::", "ok", "slow", "x1", "x2").returncode
    bsub("-w", "done(1)", "touch child")
    assert [(each["count"], each["text"], each["stderr"]) for each in why(1)["failures"]] == [
        (2, "it exited with code 3", ["bad x1"]),
        (1, "it reached its run limit", ["bad slow"]),
    ]
    Path("fixed").touch()
    assert "3 items of sweep 1 will run again, as sweep 3.\n  with a run limit of 2 s instead of 1 s" in paste(2)
    finish(2)
    assert Path("child").exists()


def test_a_repeated_request_reruns_nothing_more_even_after_a_crash(home):
    bsub("echo . >> runs; exit 1")
    finish(1)
    first = Connection(30).ask("rerun", job="1", key="a", time=60)
    finish(1)
    crash()
    assert Connection(30).ask("rerun", job="1", key="a", time=60) == first
    assert (field("stat", "1"), Path("runs").read_text()) == (["EXIT"], ".\n.\n")


@pytest.mark.parametrize("submit", [("bsub", "-K", "false"), ("xce", "map", "false", ":::", "1")])
def test_the_esubs_see_new_limits_as_a_bmod(home, submit):
    (home / "etc").mkdir(parents=True)
    (home / "xce.toml").write_text('[cluster]\nserver_dir = "etc"\n')
    (home / "etc/esub").write_text(
        '#!/bin/sh\n. $LSB_SUB_PARM_FILE\n[ "$LSF_INVOKE_CMD" = bmod ] || exit 0\n'
        "[ $LSB_SUB_RLIMIT_RUN -gt 3600 ] && exit $LSB_SUB_ABORT_VALUE\n"
        "echo LSB_SUB_RLIMIT_RUN=120 > $LSB_SUB_MODIFY_FILE\n"
    )
    (home / "etc/esub").chmod(0o755)
    assert attempt(*submit).returncode
    assert "aborted by esub" in attempt("xce", "rerun", "1", "--time", "2h").stderr
    (group,) = json.loads(run("xce", "rerun", "1", "--time", "1:00", "--json"))["groups"]
    assert (group["run_limit"], group["text"]) == (120, "a run limit of 2 min")
