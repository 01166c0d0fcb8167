"""esubs and epsubs with a real daemon: every way of submitting, and a retry."""

import signal
from pathlib import Path

import pytest

import xce
from tests.fast.server.helpers import attempt, background, bsub, crash, field, finish, gated, release, run, started
from xce.client.requests import request
from xce.client.stop import is_running
from xce.client.wire import ClientError

ESUB = """#!/bin/sh
. $LSB_SUB_PARM_FILE
echo "esub $LSF_INVOKE_CMD" >> log
[ "$LSB_SUB_JOB_NAME" = banned ] && { echo "Not that name" >&2; exit $LSB_SUB_ABORT_VALUE; }
echo LSB_SUB_PROJECT_NAME=$LSF_INVOKE_CMD >> $LSB_SUB_MODIFY_FILE
[ "$LSB_SUB_MODIFY" = Y ] && exit
echo "LSB_SUB_COMMAND_LINE=\\"env A=wrapped $LSB_SUB_COMMAND_LINE\\"" >> $LSB_SUB_MODIFY_FILE
echo B=added >> $LSB_SUB_MODIFY_ENVFILE
"""
SHOW = ["sh", "-c", "echo $A $B >> ran; exit $0"]


@pytest.fixture
def folder(home):
    (folder := home / "etc").mkdir(parents=True)
    (home / "xce.toml").write_text('[cluster]\nserver_dir = "etc"\n')
    for name, text in {"esub": ESUB, "epsub": "#!/bin/sh\necho epsub $LSB_SUB_JOB_ID >> log\n"}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    return folder


def test_every_way_to_submit_or_modify(folder, capsys):
    client = xce.Client()
    bsub(*SHOW, "0")
    client.submit_many([{"command": [*SHOW, "0"]}] * 2)
    client.submit_sweep(SHOW, ["0"])
    assert attempt("xce", "map", *SHOW, input="1\n").returncode
    assert attempt("xce", "map", "--rerun", "5").returncode
    finish(1, 2, 3, 4, 5, 6)
    assert Path("ran").read_text() == "wrapped added\n" * 6
    assert field("project", *"123456") == ["bsub"] * 6
    assert run("bjobs", "-noheader", "-o", "command", "6").count("wrapped") == 1
    client.modify(client.submit("true", hold=True), name="new")
    assert field("project", "7") == ["bmod"]
    log = Path("log").read_text().splitlines()
    assert sorted(log) == [*(f"epsub {n}" for n in "12345677"), "esub bmod", *["esub bsub"] * 7]

    for rejected in (
        lambda: client.submit_many([{"command": "true"}, {"command": "true", "name": "banned"}]),
        lambda: client.submit_sweep(["true"], ["1"], name="banned"),
        lambda: client.modify(7, name="banned"),
    ):
        with pytest.raises(xce.XceError, match="Request aborted by esub"):
            rejected()
        assert capsys.readouterr().err == "Not that name\n"
    with pytest.raises(ClientError, match="this client cannot run its esubs"):
        request("act", command="bmod", words=["-J", "banned", "7"])
    assert len(field("jobid")) == 7


@pytest.mark.parametrize("hook", ["esub", "epsub"])
def test_a_slow_hook_delays_nobody_else_and_a_retry_runs_it_once(folder, hook):
    (folder / f"{hook}.slow").write_text(gated("gate", f"echo {hook}.slow >> log"))
    (folder / f"{hook}.slow").chmod(0o755)
    with background("bsub", "-H", "-a", "slow", "-J", "slow", "true") as slow:
        started("gate")
        bsub("-H", "true")
        crash()
        release("gate")
        out, err = slow.communicate(timeout=60)
    assert (slow.returncode, out.count("is submitted"), err) == (0, 1, "")
    assert field("job_name").count("slow") == 1
    log = Path("log").read_text().splitlines()
    assert (log.count("esub bsub"), log.count(f"{hook}.slow"), len(log)) == (2, 1, 5)


def test_an_esub_ends_with_its_bsub(folder):
    (folder / "esub").write_text(gated("gate"))
    with background("bsub", "true") as submitting:
        pid = started("gate")
        submitting.terminate()
        assert submitting.wait(60) == -signal.SIGTERM
    assert not is_running(pid) and not field("jobid")


def test_the_folder_is_checked(folder, home):
    assert run("xce", "config", "check") == f"{home}/xce.toml: OK\n{folder}: epsub, esub\n"
    (home / "xce.toml").write_text('[cluster]\nserver_dir = "etc"\nesub_method = "site"\n')
    (folder / "epsub").write_text("#!/bin/sh\r\n")
    (folder / "esub").chmod(0o644)
    checked, doctor = attempt("xce", "config", "check"), attempt("xce", "doctor")
    assert checked.returncode == doctor.returncode == 1
    for problem in ("esub.site is missing", "esub is not executable", "epsub has a byte order mark or Windows line"):
        assert f"{folder}/{problem}" in checked.stderr and f"{folder}/{problem}" in doctor.stdout
