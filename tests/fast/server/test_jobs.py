"""Real jobs, from bsub to their files."""

import os
import sys
from pathlib import Path

import pytest

from tests.fast.server.helpers import (
    attempt,
    background,
    bsub,
    described,
    field,
    finish,
    gated,
    release,
    run,
    started,
)
from tests.waiting import until
from xce.client.stop import is_running

pytestmark = pytest.mark.usefixtures("xce_cluster")


def test_a_pipeline_with_an_array_and_dependencies():
    pipeline = """
        set -e
        bsub -J make 'seq 1 1000 > numbers; split -n r/5 --numeric-suffixes=1 -a 1 numbers part.'
        bsub -J 'sum[1-5]%2' -w 'done(make)' -i part.%I -e err.%I 'awk "{s+=\\$1} END {print s}" > sum.$LSB_JOBINDEX'
        bsub -K -w 'done(sum)' -o report.%J <<'END'
#!/bin/sh
#BSUB -J total
cat sum.* | awk '{s+=$1} END {print "total", s}'
END
    """
    run("sh", "-c", pipeline)
    assert "total 500500" in Path("report.3").read_text()
    assert "User input\n#!/bin/sh\n#BSUB -J total\ncat sum" in Path("report.3").read_text()
    assert field("stat") == ["DONE"] * 7


def test_the_demo():
    output = run(Path(__file__).parents[3] / "examples" / "demo.sh")
    assert "There are 148933 primes" in output
    assert "TERM_MEMLIMIT" in output


def test_a_job_gets_its_submitters_words_directory_environment_and_umask():
    folder = os.fsencode(Path.cwd()) + b"/caf\xe9"
    os.mkdir(folder)
    environment = {**os.environb, b"ODD": b"\xff=\n", b"LANG": b"C"}
    environment.pop(b"LC_CTYPE", None)
    script = 'printf "%s|" "$1" "$2" "$ODD" "$PWD" "$(umask)" "$LC_CTYPE" "$LSB_JOBID" > seen'
    run("bsub", "-K", "sh", "-c", script, "sh", b"\xfe a", "", env=environment, cwd=folder, umask=0o027)
    assert Path(os.fsdecode(folder), "seen").read_bytes() == b"\xfe a||\xff=\n|" + folder + b"|0027||1|"


def test_a_script_file_and_its_exit_code():
    Path("work.sh").write_text("#!/bin/sh\n#BSUB -J named -P physics\nexit 42\n")
    assert attempt("bsub", "-K", "./work.sh").returncode == 42
    assert field("job_name proj_name stat exit_code", "1") == ["named", "physics", "EXIT", "42"]


def test_kept_output_can_be_followed_and_read_after_the_end():
    job = bsub("echo one; " + gated("a", "printf 'two\\377'"))
    started("a")
    with background("bpeek", "-f", job, text=False) as follower:
        until(lambda: follower.stdout.readline() == b"one\n")
        release("a")
        assert follower.stdout.read().startswith(b"two\xff")
        assert follower.wait() == 0
    assert b"one\ntwo\xff" in run("bpeek", job, text=False)


@pytest.mark.xce_cluster(config='[resources]\nlic = {type="number", shared=1}\n[hosts.a]\nslots=4\nmem="2G"\ngpus=2')
@pytest.mark.parametrize(
    ("asks", "word"),
    [
        (("-n", "3"), "slot"),
        (("-R", "rusage[mem=1500]"), "mem"),
        (("-R", "rusage[lic=1]"), "lic"),
        (("-gpu", "num=2"), "gpu"),
    ],
)
def test_nothing_is_given_out_twice(asks, word):
    bsub(*asks, gated("a"))
    second = bsub(*asks, "true")
    started("a")
    assert field("stat", second) == ["PEND"]
    assert word in run("bjobs", "-p", second).lower()
    release("a")
    run("bwait", "-w", f"done({second})")


@pytest.mark.xce_cluster(config='[hosts.a]\nslots = 4\nmem = "2G"\ngpus = 2')
def test_each_job_sees_its_own_gpus():
    for name, asks in (("a", ("-gpu", "num=1")), ("b", ("-gpu", "num=1")), ("c", ())):
        bsub(*asks, f'echo "[${{CUDA_VISIBLE_DEVICES-unset}}]" > {name}.gpus; ' + gated(name))
        started(name)
    assert [Path(f"{name}.gpus").read_text() for name in "abc"] == ["[0]\n", "[1]\n", "[]\n"]


def test_holding_stopping_and_killing():
    job = bsub("-H", "(setsid sleep 1000 & echo $! > stray); " + gated("a"))
    assert field("stat", job) == ["PSUSP"]
    run("bresume", job)
    shell = started("a")
    run("bstop", job)
    assert field("stat", job) == ["USUSP"]
    run("bresume", job)
    assert field("stat", job) == ["RUN"]
    run("bkill", job)
    finish(job)
    assert "TERM_OWNER" in described(job)
    assert not is_running(shell)
    assert not is_running(int(Path("stray").read_text()))


def test_limits_and_failures_name_their_cause():
    hog = f"{sys.executable} -c 'import time; hoard = b\"x\" * 200_000_000; time.sleep(1000)'"
    causes = {
        bsub("-M", "40M", hog): "TERM_MEMLIMIT",
        bsub("-W", "0", "sleep 1000"): "TERM_RUNLIMIT",
        bsub("-cwd", "/proc/absent", "true"): "/proc/absent",
        bsub("-o", "/proc/absent/out", "true"): "No such file",
        bsub("no-such-command"): "not found",
    }
    finish(*causes)
    assert field("stat") == ["EXIT"] * len(causes)
    for job, cause in causes.items():
        assert cause in described(job)


def test_running_jobs_report_their_usage():
    job = bsub(gated("a"))
    until(lambda: field("max_mem", job)[0] not in ("-", "0"))


def test_a_refused_submission_makes_no_job():
    refusals = [
        (("-zz", "true"), {}, "-zz"),
        (("-q", "absent", "true"), {}, "absent"),
        (("-R", "select[mem>]", "true"), {}, "^"),
        (("-J", "a[1-1000001]", "true"), {}, "1,000,000"),
        ((), {"input": "#" * 17 * 2**20}, "16"),
    ]
    for words, options, word in refusals:
        result = attempt("bsub", *words, **options)
        assert (result.returncode, result.stdout) == (255, "")
        assert word in result.stderr
    assert bsub("true") == "1"


def test_a_million_elements_and_a_reader_that_stops_early():
    job = bsub("-H", "-J", "big[1-1000000]", "true")
    result = attempt("sh", "-c", f"bjobs {job} | head -2")
    assert (len(result.stdout.splitlines()), result.stderr) == (2, "")


def test_closed_standard_streams_do_no_harm():
    run("sh", "-c", "bsub -K 'touch ran' <&- >&- 2>&-")
    assert Path("ran").exists()


def test_the_notify_command(xce_cluster):
    log = Path("notices").absolute()
    command = f"(echo $XCE_EVENT $XCE_JOB $XCE_TO; cat) > {log}.$XCE_EVENT; echo >> {log}"
    (xce_cluster.home / "xce.toml").write_text(f"[cluster]\nnotify_command = '{command}'\n")
    run("xce", "config", "reload")
    finish(bsub("true"), bsub("-B", "-N", "-u", "ann@example.org", "-J", "$(touch x)", "exit 3"))
    until(lambda: log.exists() and log.read_text() == "\n\n")
    assert Path("notices.start").read_text().startswith("start 2 ann@example.org\nJob 2 ($(touch x)) started")
    assert "Exit code: 3" in Path("notices.end").read_text()
