"""esubs and epsubs, as real scripts, with bsub and bmod on a simulated cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.waiting import until
from xce.client.stop import is_running
from xce.commands.esub.files import read_assignments, write_assignments
from xce.model.spec import ATTRIBUTES

TEXTS = [
    "$(touch ran) `touch ran` $HOME ${IFS#??}",
    'it\'s "quoted" \\" and \\$ \\\\ \\n \\',
    'one"\nLSB_SUB_QUEUE="short"\n#two\n',
    '"',
    "caf\u00e9 ; * ! \t~",
]


@pytest.fixture
def hook(sh, tmp_path, monkeypatch):
    """Writes a hook into the site's server_dir. A shell script has sourced its parameters."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSB_ESUB_METHOD", raising=False)
    (folder := tmp_path / "etc").mkdir()
    sh.set(server_dir=str(folder))

    def write(name, body, shell="/bin/sh", *, head="#!{}\n. $LSB_SUB_PARM_FILE\n"):
        (folder / name).write_text(head.format(shell) + body + "\n")
        (folder / name).chmod(0o755)
        return folder / name

    return write


def writes(*lines, file="LSB_SUB_MODIFY_FILE"):
    return "\n".join([f"cat >> ${file} <<'END'", *lines, "END"])


def parameters(sh, hook, line):
    hook("esub", "cp $LSB_SUB_PARM_FILE seen; exit $LSB_SUB_ABORT_VALUE")
    assert sh(line).err.startswith("Request aborted by esub. Job not ")
    return set(Path("seen").read_text().splitlines())


def test_the_parameters_are_lsfs(sh, hook):
    hook("esub.x", "")
    line = (
        "bsub -q short -x -P p -R rusage[mem=2G] -R span[hosts=1] -n 2,4 -W 1:30 -M 1G -F 8 -J a[1-9]%2 -oo o -B -Lp v"
    )
    assert parameters(sh, hook, f"{line} -wa USR1 -wt 2 -a x sleep 10") == {
        'LSB_SUB_QUEUE="short"', "LSB_SUB_EXCLUSIVE=Y", 'LSB_SUB_PROJECT_NAME="p"', "LSB_SUB_MEM_USAGE=2048",
        'LSB_SUB_RES_REQ="rusage[mem=2048] span[hosts=1]"', "LSB_SUB_NUM_PROCESSORS=2", "LSB_SUB_NUM_TASKS=2",
        "LSB_SUB_MAX_NUM_PROCESSORS=4", "LSB_SUB_MAX_NUM_TASKS=4", "LSB_SUB_RLIMIT_RUN=5400", "LSB_SUB_RLIMIT_RSS=1024",
        "LSB_SUB_RLIMIT_FSIZE=8", 'LSB_SUB_JOB_NAME="a[1-9]%2"', 'LSB_SUB_OUT_FILE="o"', "LSB_SUB_NOTIFY_BEGIN=Y",
        'LSB_SUB2_LICENSE_PROJECT="v"', 'LSB_SUB_JOB_WARNING_ACTION="USR1"', "LSB_SUB_JOB_ACTION_WARNING_TIME=120",
        'LSB_SUB_ADDITIONAL="x"', 'LSB_SUB_COMMANDNAME="sleep"', 'LSB_SUB_COMMAND_LINE="sleep 10"',
    }  # fmt: skip
    assert parameters(sh, hook, "bmod -Wn -q short 1") == {
        "LSB_SUB_RLIMIT_RUN=SUB_RESET",
        'LSB_SUB_QUEUE="short"',
        "LSB_SUB_MODIFY=Y",
    }


def test_profiles_and_reservations_are_seen_and_set_even_where_they_are_ignored(sh, hook):
    assert {'LSB_SUB3_APP="a"', 'LSB_SUB2_USE_RSV="r"'} <= parameters(sh, hook, "bsub -app a -U r work")
    hook("esub", writes("LSB_SUB3_APP=sim", "LSB_SUB2_USE_RSV=r"))
    sh.submit("work")
    assert sh.spec(1).ignored == ("-app sim", "-U r")
    sh.configure("[applications.sim]\n")
    sh.set(server_dir=os.path.abspath("etc"))
    sh.submit("work")
    assert sh.spec(2).request.application == "sim"


def test_sizes_follow_the_sites_unit(sh, hook):
    sh.set(unit_for_limits="GB")
    seen = parameters(sh, hook, "bsub -M 3 -R rusage[mem=2] work")
    assert {"LSB_SUB_RLIMIT_RSS=3", 'LSB_SUB_RES_REQ="rusage[mem=2]"', "LSB_SUB_MEM_USAGE=2"} <= seen
    hook("esub", writes("LSB_SUB_RLIMIT_RSS=4", 'LSB_SUB_RES_REQ="rusage[mem=1]"'))
    sh.submit("work")
    assert (sh.spec(1).request.mem_limit, sh.spec(1).request.requirements) == (4 * 2**30, ("rusage[mem=1GB]",))


EVERY_OPTION = (
    "-q short -P p -G g -n 1,2 -R mem>1 -gpu num=1 -x -W 5 -We 4 -M 2G -sp 7 -cwd /w -E pre -Ep post -c 3 -C 0 -D 9 "
    "-F 8 -S 7 -v 6 -p 5 -T 4 -w done(1) -H -b 2099:1:1:0:0 -t 2099:1:2:0:0 -r -Q 9 -g /a -Jd d -u me -J a[1-3]%2 "
    "-i in -o out -e err -L /bin/sh -B -N -wa USR1 -wt 1"
)


def test_the_parameters_of_one_job_make_the_same_job_of_another(sh, hook):
    host = next(iter(sh.cluster.controller.config.hosts))
    declared = {each.option.name for each in ATTRIBUTES.values() if each.option and each.option.esub}
    assert declared - set(EVERY_OPTION.split()) <= {"-m", "-app", "-U"}
    hook("esub", "cp $LSB_SUB_PARM_FILE seen")
    sh.submit("first", f"{EVERY_OPTION} -m {host} work")
    hook("esub", "cat seen > $LSB_SUB_MODIFY_FILE")
    assert sh("bsub other").err == ""
    assert sh.spec(3) == sh.spec(2)
    hook("esub", "sed '/COMMAND/d; s/=.*/=SUB_RESET/' $LSB_SUB_PARM_FILE > $LSB_SUB_MODIFY_FILE")
    sh.submit(f"{EVERY_OPTION} -m {host} first")
    assert sh.spec(4) == sh.spec(1)


@pytest.mark.parametrize("shell", ["/bin/dash", "/bin/bash"])
@pytest.mark.parametrize("text", TEXTS)
def test_users_text_stays_text_and_survives_a_copy(sh, hook, shell, text):
    body = """printf %s "$LSB_SUB_PRE_EXEC" > sourced
        printf 'LSB_SUB3_POST_EXEC="%s"\\nLSB_SUB_PROJECT_NAME="p"\\n' "$LSB_SUB_PRE_EXEC" >> $LSB_SUB_MODIFY_FILE
        printf 'LSB_SUB_COMMAND_LINE="nice %s"\\n' "$LSB_SUB_COMMAND_LINE" >> $LSB_SUB_MODIFY_FILE
        sed -n s/^LSB_SUB_PRE_EXEC/LSB_SUB_JOB_DESCRIPTION/p $LSB_SUB_PARM_FILE >> $LSB_SUB_MODIFY_FILE"""
    hook("esub", body, shell)
    assert sh(["bsub", "-E", text, text]).err == ""
    spec = sh.spec(1)
    assert Path("sourced").read_text() == spec.program.post_exec.decode() == spec.description == text
    assert (spec.program.command.decode(), spec.request.project) == (f"nice {text}", "p")
    assert spec.request.queue == "normal" and not Path("ran").exists()


@given(st.text("ab\"\\$`\n' #=", min_size=1))
def test_a_value_is_one_line_and_is_read_back(text):
    written = write_assignments({"A": text, "B": 1})
    assert written.count("\n") == 2
    assert read_assignments(written, {}) == read_assignments(written, {"A": text}) == {"A": text, "B": "1"}


def test_the_ways_in_which_scripts_write_values():
    text = (
        '\ufeff# note\r\nA=two words \r\n\r\nexport B = "x"\r\nC=\'y z\'\nD="select[t=="a"]"\nE=SUB_RESET\nF=\nG="1\n2"'
    )
    expected = {"A": "two words", "B": "x", "C": "y z", "D": 'select[t=="a"]', "E": None, "F": "", "G": "1\n2"}
    assert read_assignments(text, {}) == expected


def test_a_python_esub_that_rewrites_every_parameter_changes_only_what_it_changed(sh, hook):
    body = """import os, sys
sys.path.insert(0, os.environ["LSF_SERVERDIR"])
from site_rules import PROJECT
given = dict(line.strip().split("=", 1) for line in open(os.environ["LSB_SUB_PARM_FILE"]))
given["LSB_SUB_PROJECT_NAME"] = PROJECT
open(os.environ["LSB_SUB_MODIFY_FILE"], "w").writelines(f"{k}={v}\\n" for k, v in given.items())"""
    script = '#BSUB -oo out -M 1500K -Jd "a $b"\necho "$x"\nmore\n'
    sh("bsub -P p", stdin=script)
    hook("esub", body, sys.executable, head="#!{} -B\n").with_name("site_rules.py").write_text("PROJECT = 'p'")
    assert sh("bsub", stdin=script).err == ""
    assert (sh.spec(2).request, sh.spec(2).program) == (sh.spec(1).request, sh.spec(1).program)


def test_a_wrapper_gets_the_whole_of_a_script(sh, hook):
    hook(
        "esub", """printf 'LSB_SUB_COMMAND_LINE="env X=wrapped %s"\\n' "$LSB_SUB_COMMAND_LINE" >$LSB_SUB_MODIFY_FILE"""
    )
    sh("bsub", stdin='#!/bin/sh\n# it\'s a comment\nif true; then\n  echo "$X"\nfi\n')
    assert subprocess.check_output(["sh", "-c", sh.spec(1).program.command]) == b"wrapped\n"


def test_the_order_of_esubs_and_what_bjobs_shows(sh, hook, monkeypatch):
    body = 'echo "${0##*/} $LSF_INVOKE_CMD $# $*" >&2; echo x; echo LSB_SUB_PROJECT_NAME=${0##*.}>$LSB_SUB_MODIFY_FILE'
    for name in ("esub", "esub.site", "esub.mine", "esub.one", "esub.two", "epsub.two", "esub.unused"):
        hook(name, body)
    sh.set(esub_method=("site",))
    monkeypatch.setenv("LSB_ESUB_METHOD", "mine")
    reply = sh("bsub -a 'one site two(a b, c)' work")
    assert reply.out == "Job <1> is submitted to default queue <normal>.\n"
    plain = [f"{name} bsub 0 " for name in ("esub", "esub.site", "esub.mine", "esub.one")]
    assert reply.err.splitlines() == [*plain, "esub.two bsub 2 a b c", "epsub.two bsub 2 a b c"]
    assert sh("bjobs -noheader -o 'project esub' 1").out == "two esub site mine one two\n"
    assert "Esub <esub site mine one two>" in sh("bjobs -UF 1").out
    assert sh.spec(1).ignored == ()
    monkeypatch.setenv("LSB_ESUB_METHOD", "")
    assert sh("bmod -W 5 1").err.splitlines() == ["esub bmod 0 ", "esub.site bmod 0 "]
    assert (sh.spec(1).request.project, sh.spec(1).request.run_limit) == ("site", 300)


def test_without_an_esub_the_option_is_ignored(sh, hook):
    hook("elim.x", "")
    assert sh("bsub -a fluent work").err == ""
    sh.set(server_dir=None)
    assert sh("bsub -a fluent work").err == ""
    assert sh.spec(1).ignored == sh.spec(2).ignored == ("-a fluent",)


def test_a_missing_hook(sh, hook):
    folder = hook("esub", "exit 1").parent  # only the abort value rejects
    reply = sh("bsub -a '../etc/esub' work")
    assert (reply.code, reply.err) == (0, f"Warning: -a: There is no {folder}/esub.../etc/esub.\n")
    assert "reserved" in sh("bsub -a user work").err
    sh.set(esub_method=("site",))
    assert sh("bsub work").err.startswith(f"{folder}/esub.site is missing")
    sh.set(server_dir=f"{folder}/gone")
    assert f"server_dir {folder}/gone: No such file or directory. Job not submitted." in sh("bsub work").err


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("kill -9 $$", "was killed by signal 9"),
        ("yes >&2", "wrote more than 1 MB to stderr"),
        ("yes > $LSB_SUB_MODIFY_FILE", "wrote more than 256 KB to LSB_SUB_MODIFY_FILE"),
        ("yes A=1 | head -3000 > $LSB_SUB_MODIFY_FILE", "may have 2,000 assignments"),
        (writes("A=1", "what is this"), "wrote a bad LSB_SUB_MODIFY_FILE: Line 2: Expected NAME=value: what is this"),
        (writes('A="1', file="LSB_SUB_MODIFY_ENVFILE"), "ENVFILE: Line 1: The quote is not closed"),
        (writes("LSB_SUB_NUM_PROCESSORS=many"), "LSB_SUB_NUM_PROCESSORS=many: Expected a whole number"),
        (writes("LSB_SUB2_JOB_PRIORITY=101"), "LSB_SUB2_JOB_PRIORITY=101: Expected a whole number from 1 to 100"),
        (writes("LSB_SUB_COMMAND_LINE=SUB_RESET"), "No command is specified"),
    ],
)
def test_a_broken_esub_is_named_and_no_job_is_submitted(sh, hook, body, message):
    path = hook("esub", body)
    reply = sh("bsub work")
    last = reply.err.splitlines()[-1]
    assert reply.code == 255 and last.startswith(f"{path} ") and message in last
    assert not sh("bjobs -a").out


def test_an_esub_that_cannot_run(sh, hook):
    path = hook("esub", "", head="#!{}\r\n")
    assert f"{path} cannot be run: its #! line" in sh("bsub work").err
    path.chmod(0o644)
    assert f"{path} cannot be run: Permission denied" in sh("bsub work").err
    hook("esub", "exit $LSB_SUB_ABORT_VALUE", head="")
    assert sh("bsub work").err == "Request aborted by esub. Job not submitted.\n"


def test_an_esub_that_hangs_is_killed_with_its_children(sh, hook):
    path = hook("esub", "echo $LSB_SUB_PARM_FILE > file; sleep 100 & echo $! > pid; wait")
    sh.set(esub_timeout=1)
    assert sh("bsub work").err == f"{path} did not finish within 1 s (esub_timeout). Job not submitted.\n"
    until(lambda: not is_running(int(Path("pid").read_text())))
    assert not os.path.exists(Path("file").read_text().strip())


def test_changes_pass_admission_and_epsubs_hear_the_outcome(sh, hook):
    path = hook(
        "esub",
        'echo "LSB_SUB_QUEUE=$LSB_SUB_JOB_NAME" >$LSB_SUB_MODIFY_FILE; echo LSB_SUB_NEW=1 >>$LSB_SUB_MODIFY_FILE',
    )
    epsub = hook("epsub", 'echo "$LSB_SUB_JOB_ID $LSB_SUB_JOB_QUEUE $LSB_SUB_QUEUE $LSB_SUB_JOB_ERR" >>log; kill -9 $$')
    reply = sh("bsub -J short work")
    assert (reply.code, reply.out) == (0, "Job <1> is submitted to queue <short>.\n")
    assert reply.err == f"Warning: {path} cannot set LSB_SUB_NEW.\nWarning: {epsub} was killed by signal 9.\n"
    rejection = sh("bsub -J zzz work").err
    assert "zzz: No such queue" in rejection and f"{path} changed the request: LSB_SUB_QUEUE=zzz, " in rejection
    assert Path("log").read_text() == "1 short short \n-1  zzz zzz: No such queue\n"


def test_each_line_of_a_pack_has_its_own_run(sh, hook):
    hook("esub", '[ -n "$LSB_SUB_PROJECT_NAME" ] || { echo Use -P >&2; exit $LSB_SUB_ABORT_VALUE; }')
    hook("epsub", "echo $LSB_SUB_JOB_ID >> log")
    sh.save("jobs", "-P a work\nwork\n-P b work\n")
    reply = sh("bsub -pack jobs", key="k", environment={"LSB_PACK_SKIP_ERROR": "Y"})
    assert reply.err == "Use -P\nLine#2 Request aborted by esub. Job not submitted.\n"
    assert reply.out.endswith("3 lines parsed, 2 jobs submitted, 1 errors found.\n")
    assert Path("log").read_text() == "1\n2\n"
