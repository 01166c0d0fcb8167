"""xce resreq and xce check."""

import json
import subprocess
import sys

import pytest

from xce.cli.check import check

CONFIG = """
[resources]
bigmem = { type = "boolean" }
lic = { shared = 4 }
tmp = { per = "task" }
[hosts."n[1-3]"]
slots = 4
mem = "16G"
[queues.normal]
requirement = "rusage[mem=200]"
max_run_limit = "2h"
"""


@pytest.fixture
def xce(tmp_path):
    (tmp_path / "xce.toml").write_text(CONFIG)

    def run(*words):
        return subprocess.run([sys.executable, "-m", "xce.cli", *words], cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.fixture
def checked(tmp_path, capsys):
    (tmp_path / "xce.toml").write_text(CONFIG)

    def read(script, configured=False):
        (tmp_path / "job.sh").write_bytes(script if isinstance(script, bytes) else script.encode())
        code = check([str(tmp_path / "job.sh")], config=tmp_path / "xce.toml" if configured else None, json=True)
        (reading,) = json.loads(capsys.readouterr().out)
        assert code == (not reading["ok"])
        return reading

    return read


def test_resreq_shows_the_tree_and_what_is_reserved(xce):
    first = "1*{bigmem rusage[mem=(900 300):duration=5:decay=1]} + {rusage[tmp=1G,lic=2] span[ptile=4]}"
    result = xce("resreq", "-n", "11", "--config", "xce.toml", f"{{{first}}} || {{rusage[mem=1G/job]}}@90")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1:] == [
        "Alternative: the first branch that fits",
        "  Branch 1: Compound, 11 tasks",
        "    Term 1: Primary, 1 task on 1 host",
        "      select    bigmem",
        "      rusage    mem: 900 MB per host, decaying to 300 MB over 5 min, then 300 MB to the end",
        "      Reserved  Per host  Cluster-wide",
        "        slots   1         1",
        "        mem     900 MB    900 MB",
        "    Term 2: Primary, 10 tasks on 3 hosts",
        "      select    any host",
        "      rusage    tmp: 1 GB per task for the whole run",
        "                lic: 2 per job for the whole run",
        "      span      ptile=4",
        "      Reserved  Per host      Cluster-wide",
        "        slots   2 to 4        10",
        "        tmp     2 GB to 4 GB  10 GB",
        "        lic     (shared)      2",
        "  Branch 2, after waiting 1 h 30 min: Primary, 11 tasks on 1 to 11 hosts",
        "    select    any host",
        "    rusage    mem: 1 GB per job for the whole run",
        "    Reserved  Per host           Cluster-wide",
        "      slots   1 to 11            11",
        "      mem     1 GB on the first  1 GB",
    ]


def test_resreq_gives_a_json_object_for_each_string(xce):
    result = xce("resreq", "--json", "-n", "3", "anything rusage[x=0.1/task]", '["a"]', "", b"\xff")
    good, bad, empty, binary = json.loads(result.stdout)
    assert result.returncode == 1
    assert (good["ok"], good["canonical"]) == (True, "select[anything] rusage[x=0.1/task]")
    assert good["tree"]["rusage"][0][0]["total"] == [0.3, 0.3]
    assert (bad["ok"], bad["input"], bad["error"][-1]) == (False, '["a"]', "^")
    assert (empty["ok"], binary["ok"]) == (True, False)


def test_resreq_needs_no_task_count(xce):
    result = xce("resreq", "2*{a} + {b}", "span[block=4]")
    assert result.returncode == 0
    assert "Term 2: Primary, the remaining tasks" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["resreq", "--config", "xce.toml", "bigmen"], 'Did you mean "bigmem"?\n  bigmen\n  ^\n'),
        (["resreq", "-n", "4,2", "a"], "-n 4,2: The minimum"),
        (["resreq", "--config", "none.toml", "a"], "none.toml: No such file"),
        (["check", "none.sh"], "none.sh: No such file"),
    ],
)
def test_a_refusal_goes_to_stderr(xce, words, message):
    result = xce(*words)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_check_shows_directives_meanings_and_what_is_ignored(xce, tmp_path):
    (tmp_path / "job.sh").write_text("#BSUB -J a[1-9:2] -W 1:30\n#BSUB -Lp \x1b[2J\n#BSUB -gpu mps=yes -w 7\nls\n")
    result = xce("check", "job.sh")
    assert result.returncode == 0
    for text in ("-Lp \\x1b[2J  (ignored)", "5 elements", "1 h 30 min", "done(7)", "Note: mps=yes has no effect"):
        assert text in result.stdout


@pytest.mark.parametrize(
    ("script", "configured", "error"),
    [
        ('#BSUB -R a\n#BSUB -R "rusage[mem=x]"\n#BSUB -R b', False, "Line 2: Error in rusage section"),
        ("#BSUB -R a\n#BSUB -gpu nun=1", False, "Line 2: Error in -gpu"),
        ("\n#BSUB -w done(", False, "Line 2: Dependency condition syntax error"),
        ("#BSUB -n 3\n#BSUB -R 2*{a}", False, "Line 2: Bad resource requirement. The terms add up to 2"),
        ("#BSUB -nope", False, "Line 1: "),
        ("#BSUB -q nromal", True, 'Line 1: No such queue "nromal". Did you mean "normal"?'),
        ("#BSUB -R a", True, 'Line 1: Error in select section: Unknown resource "a"'),
        ("#BSUB -W 3:00", True, "RUNLIMIT"),
        ("#BSUB -m n9", True, "n9: Bad host name"),
    ],
)
def test_check_refuses_what_bsub_would(checked, script, configured, error):
    assert checked(script + "\nls\n", configured)["error"].startswith(error)


def test_check_adds_the_queue_and_says_if_the_job_can_never_run(checked):
    reading = checked("#BSUB -n 5 -R span[hosts=1]\nls\n", configured=True)
    assert (reading["queue"], reading["run_limit"]) == ("normal", 7200)
    assert reading["canonical"] == "rusage[mem=200] span[hosts=1]"
    assert "cannot run even on the idle cluster" in reading["notes"][0]
    assert checked("#BSUB -n 4 -R span[hosts=1]\nls\n", configured=True)["notes"] == []


def test_every_real_directive_is_checked(checked, shared_data):
    for line in (shared_data / "bsub-lines.txt").read_bytes().splitlines():
        reading = checked(line + b"\nls\n")
        assert reading["ok"], (line, reading["error"])
