"""What a job finds when it starts, and what it leaves."""

import os
import signal

import psutil
import pytest

from xce.model.job import Bucket, Hold, Term
from xce.model.orders import Running, Signal, Terminate


def variables(output):
    return dict(entry.split(b"=", 1) for entry in output.split(b"\0") if entry)


def test_exit_codes_and_signals(rig):
    outcome, output = rig.run("echo out; echo err >&2; exit 42")
    assert (outcome.exit_code, outcome.signal, outcome.term, output) == (42, None, None, b"out\nerr\n")
    outcome, _ = rig.run("kill -USR1 $$")
    assert (outcome.exit_code, outcome.signal) == (128 + signal.SIGUSR1, signal.SIGUSR1)
    assert not [report for report in rig.reports if isinstance(report, Running)]


def test_many_jobs_each_get_their_own_script_and_environment(rig):
    jobs = [
        rig.start("s", env=b"V=%d" % (n // 3), text=b"echo $V %d $LSB_JOBID" % (n // 2) if n % 5 else b"echo plain")
        for n in range(40)
    ]
    for n, job in enumerate(jobs):
        rig.ended(job)
        assert rig.output(job) == (b"%d %d %d\n" % (n // 3, n // 2, job.id) if n % 5 else b"plain\n")


def test_environment_of_an_array_element(rig):
    buckets = (Bucket("h1", 2, 2, gpus=("1", "3")), Bucket("h2", 1, 1, gpus=("0",)), Bucket("h1", 1, 1, gpus=("4",)))
    job = rig.start('cp "$LSB_DJOB_HOSTFILE" hosts; env -0', buckets=buckets, index=5, array="1-9:2", name="sweep")
    rig.ended(job)
    expected = {
        b"LSB_JOBID": b"1",
        b"LSB_JOBINDEX": b"5",
        b"LSB_JOBINDEX_END": b"9",
        b"LSB_JOBINDEX_STEP": b"2",
        b"LSB_JOBNAME": b"sweep[5]",
        b"LSB_QUEUE": b"normal",
        b"LSB_HOSTS": b"h1 h1 h2 h1",
        b"LSB_MCPU_HOSTS": b"h1 3 h2 1",
        b"LSB_MAX_NUM_PROCESSORS": b"4",
        b"LSB_EXEC_CLUSTER": b"test",
        b"LSF_ENVDIR": b"/etc/xce",
        b"LS_SUBCWD": bytes(rig.work),
        b"CUDA_VISIBLE_DEVICES": b"1,3,4",
    }
    assert expected.items() <= variables(rig.output(job)).items()
    assert (rig.work / "hosts").read_text() == "h1\nh1\nh2\nh1\n"


def test_a_submitting_jobs_variables_do_not_leak(rig):
    stale = b"LSB_JOBID=77\0LSB_JOBINDEX=3\0LSB_JOBINDEX_END=9\0LSB_OUTDIR=/x\0LSB_HOSTS=old\0CUDA_VISIBLE_DEVICES=0"
    _, output = rig.run("env -0", env=stale + b"\0LSB_DEFAULTQUEUE=q", buckets=(Bucket("h1", 2000, 2000),))
    found = variables(output)
    assert (found[b"LSB_JOBID"], found[b"LSB_JOBINDEX"], found[b"CUDA_VISIBLE_DEVICES"]) == (b"1", b"0", b"")
    assert found[b"LSB_DEFAULTQUEUE"] == b"q"
    assert not found.keys() & {b"LSB_JOBINDEX_END", b"LSB_OUTDIR", b"LSB_HOSTS"}


def test_bytes_that_are_not_utf8_pass_unchanged(rig):
    job = rig.start(b'printf "%s|%s" "$V" \xfe', env=b"V=\xff=\n\xc3", stdout=b"out\xe9")
    assert rig.ended(job).outcome.exit_code == 0
    assert (rig.work / os.fsdecode(b"out\xe9")).read_bytes().startswith(b"\xff=\n\xc3|\xfe\n---")


def test_a_job_starts_clean(rig):
    assert rig.run("ls /proc/$$/fd; true")[1].split() == [b"0", b"1", b"2"]
    masks = dict(line.split() for line in rig.run("exec grep '^Sig[BI]' /proc/self/status")[1].splitlines())
    reserved_by_libc = 0b11 << 31
    assert int(masks[b"SigBlk:"], 16) == int(masks[b"SigIgn:"], 16) & ~reserved_by_libc == 0
    assert rig.run("umask; cat", umask=0o027)[1] == b"0027\n"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (b'echo "$1|$2"', b"a b|c\n"),
        (b'#!/bin/bash -e\necho "${BASH_VERSION:+bash}"; false; echo not reached', b"bash\n"),
        (b'#! /usr/bin/env bash\r\necho "${BASH_VERSION:+bash}"', b"bash\n"),
        (b'rm -f "$0"; echo again', b"again\n"),
        (b"#" * 2**22 + b"\necho long", b"long\n"),
    ],
    ids=["sh", "bash", "env", "removes itself", "long"],
)
def test_scripts(rig, script, expected):
    for _ in range(2):
        assert rig.run("script", text=script, arguments=(b"a b", b"c"))[1] == expected


def test_a_command_too_long_for_one_argument(rig):
    assert rig.run("echo " + "x" * 200_000 + " | wc -c")[1] == b"200001\n"


@pytest.mark.parametrize(
    ("command", "options", "code", "words"),
    [
        ("no-such-program", {}, 127, "no-such-program: not found"),
        ("/etc/passwd", {}, 126, "Permission denied"),
        ("s", {"text": b"#!/no/shell\n"}, 127, "/no/shell: No such file"),
        ("true", {"cwd": "nowhere"}, None, "nowhere: No such file"),
        ("true", {"stdin": "absent"}, None, "absent: No such file"),
        ("true", {"stdin": "/etc"}, None, "/etc: Is a directory"),
        ("true", {"stdout": "/etc/passwd/out"}, None, "output file /etc/passwd/out: Not a directory"),
        ("true", {"stderr": "/no-such-mount/me/err"}, None, "error file /no-such-mount/me/err: No such file"),
        ("true", {"stdout": "a\0b"}, None, "embedded null"),
        ("a\0b", {}, 126, "embedded null"),
    ],
)
def test_a_job_that_cannot_start_says_why_and_harms_no_other(rig, command, options, code, words):
    outcome, _ = rig.run(command, **options)
    assert outcome.exit_code == code
    assert words in outcome.detail
    assert outcome.term == (Term.CWD_NOTEXIST if "cwd" in options else None)
    assert rig.run("echo fine")[1] == b"fine\n"


@pytest.mark.skipif(not os.path.realpath("/bin/sh").endswith("dash"), reason="/bin/sh is not dash")
def test_a_script_for_bash_is_told_that_the_shell_is_not_bash(rig):
    rig.configure(job_shell="/bin/sh")
    for script in (b"source /dev/null", b"a=(1 2)", b"echo ${PWD:0:1}", b"cat <<< x"):
        assert "#!/bin/bash" in rig.run("s", text=script)[0].detail
    assert rig.run("echo wrong; exit 2")[0].detail == ""
    assert "bash" not in rig.run("no-such-program")[0].detail


def test_a_fifo_blocks_only_its_own_job_which_can_still_be_ended(rig):
    for name in "abc":
        os.mkfifo(rig.work / name)
    killed, served = rig.start("true", stdout="a"), rig.start("cat", stdin="b")
    timed_out = rig.start("true", stdin="c", run_limit=0)
    assert rig.run("echo through > b")[0].exit_code == rig.ended(served).outcome.exit_code == 0
    assert rig.output(served) == b"through\n"
    assert rig.ended(timed_out).outcome.term == Term.RUNLIMIT
    assert not rig.reported(killed)
    rig.send(Terminate, killed, Term.OWNER)
    assert rig.ended(killed).outcome.term == Term.OWNER


def test_output_files(rig):
    rig.configure(job_report=False)
    both = "echo out; echo err >&2"
    rig.run(both, stdout="new/deep/o.%J.%I", stderr="logs/", index=7, array="7")
    assert (rig.work / "new/deep/o.1.7").read_text() == "out\n"
    assert (rig.work / "logs/1.7.err").read_text() == "err\n"
    rig.run(both, stdout="logs")
    assert (rig.work / "logs/2.out").read_text() == "out\nerr\n"
    rig.run(both, stdout="one", stderr="./one")
    assert rig.run("echo more", stdout="one")[1] == b"out\nerr\nmore\n"
    assert rig.run(both, stdout="one", stderr="one", overwrite_stdout=True, overwrite_stderr=True)[1] == b"out\nerr\n"


def test_directories(rig):
    _, output = rig.run('pwd; test -d "$LSB_OUTDIR" && echo "$LSB_OUTDIR"', cwd="run.%J", outdir="results")
    assert output.decode().split() == [f"{rig.work}/run.1", f"{rig.work}/results"]
    assert [(rig.work / name).stat().st_mode & 0o777 for name in ("run.1", "results")] == [0o700, 0o700]
    assert rig.run("printenv PWD", cwd="run.1/../results/")[1] == bytes(rig.work / "results") + b"\n"


def test_the_report_suits_the_tools_that_read_it(rig):
    buckets = (Bucket("h1", 1, 1, (Hold("mem", 2**31),)),)
    job = rig.start("seq 100; printf end; printf oops >&2; exit 3", stdout="o", stderr="e", buckets=buckets)
    rig.ended(job)
    text = (rig.work / "o").read_text()
    output, _, report = text.partition("\n" + "-" * 60 + "\n")
    assert output.split() == [*map(str, range(1, 101)), "end"]
    assert report.startswith("Sender: XCE <xce@h1>\nSubject: Job 1: <seq 100; ")
    assert "> in cluster <test> Exited\n" in report
    assert "LSF" not in text.replace(str(rig.work), "")
    assert "\nThe output (if any) is above this job summary.\n" in report
    tail = text.splitlines()[-30:]
    assert tail[tail.index("Resource usage summary:") - 2] == "Exited with exit code 3."
    assert "    Total Requested Memory :                     2048.00 MB" in tail
    assert (rig.work / "e").read_text() == "oops"
    assert b"\nSuccessfully completed.\n\nResource usage summary:" in rig.run("true", stdout="good")[1]
    assert rig.run("echo bare", stdout="off", env=b"LSB_JOB_REPORT_MAIL=N")[1] == b"bare\n"


def test_output_is_written_live(rig):
    job = rig.start("echo $((6 * 7)); sleep 60", stdout="o")
    rig.until(lambda: rig.output(job) == b"42\n")


def test_the_file_of_a_silent_job_stays_empty_until_it_ends(rig):
    job = rig.start("echo $$ >&2; exec sleep 60", stdout="o", stderr="e")
    process = psutil.Process(int(rig.until(lambda: rig.output(job, "stderr"))))
    rig.until(lambda: process.name() == "sleep")  # bash drops an INT that comes as one of its commands ends
    assert rig.output(job) == b""
    rig.send(Terminate, job, Term.OWNER)
    rig.ended(job)
    assert b"\nTERM_OWNER: job killed by owner.\nExited with exit code 130.\n" in rig.output(job)


def test_only_the_last_failure_of_a_pre_exec_command_gets_a_report(rig):
    assert rig.run("true", pre_exec="exit 1", stdout="o")[1] == b""
    assert b"TERM_PRE_EXEC_FAIL" in rig.run("true", pre_exec="exit 99", stdout="o")[1]


def test_elements_that_share_a_file_each_append_a_whole_report(rig):
    jobs = [rig.start("echo $LSB_JOBINDEX", stdout="o", index=n, array="1-8") for n in range(1, 9)]
    for job in jobs:
        rig.ended(job)
    reports = (rig.work / "o").read_text().split("Sender: ")[1:]
    assert len(reports) == 8
    assert all(report.count("Successfully completed.") == report.count("job summary.") == 1 for report in reports)


def test_a_job_whose_report_is_mailed_has_only_its_output_in_the_file(rig):
    assert rig.run("echo a,b", stdout="table.csv", mail_report=True)[1] == b"a,b\n"


def test_pinning_ignores_threads_that_the_machine_lacks(rig):
    everywhere = os.sched_getaffinity(0)
    last = max(everywhere)
    pinned = (Bucket("h1", 2, 2, pinned=((last,), (5000,)), memory_nodes=(0, 900)), Bucket("h2", 1, 1, pinned=((0,),)))
    show = "nproc; grep Cpus_allowed_list /proc/self/status; head -1 /proc/self/numa_maps"
    _, output = rig.run(show, buckets=pinned)
    assert output.split()[:3] == [b"1", b"Cpus_allowed_list:", b"%d" % last]
    assert b"bind:0" in output or not os.path.exists("/proc/self/numa_maps")
    for buckets in [(Bucket("h1", 1, 1),), (Bucket("h1", 1, 1, pinned=((5000,),), memory_nodes=(900,)),)]:
        _, output = rig.run(show, buckets=buckets)
        assert int(output.split()[0]) == len(everywhere)
        assert b"bind:" not in output


def test_login_shell(rig):
    (rig.work / ".bash_profile").write_text("export FROM_PROFILE=yes")
    _, output = rig.run("echo \"$FROM_PROFILE\" 'it'\\''s'", login_shell="/bin/bash", env=b"HOME=" + bytes(rig.work))
    assert output.endswith(b"yes it's\n")


def test_pre_and_post_exec(rig):
    outcome, output = rig.run("echo main; exit 3", pre_exec="echo pre", post_exec="echo $LSB_JOBEXIT_STAT; exit 1")
    assert (outcome.exit_code, output) == (3, b"pre\nmain\n768\n")
    assert "post-execution" in outcome.detail
    outcome, output = rig.run("echo main", pre_exec="exit 9")
    assert (outcome.exit_code, outcome.term, output) == (9, Term.PRE_EXEC_FAIL, b"")
    outcome, output = rig.run("sleep 60", post_exec="echo tidy", run_limit=0)
    assert (outcome.term, output) == (Term.RUNLIMIT, b"tidy\n")


def test_a_kill_signal_reaches_a_job_that_is_still_opening_its_files(rig):
    os.mkfifo(rig.work / "fifo")
    job = rig.start("true", stdout="fifo")
    rig.send(Signal, job, signal.SIGKILL)
    assert rig.ended(job).outcome.term == Term.OWNER
